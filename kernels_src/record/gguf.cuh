// The blocks of GGUF's types, in the terms of a record. lib/weights/gguf_types.c has their sizes.
#pragma once

#include "common/numbers.cuh"
#include "record/gguf_codebooks.h"
#include "record/pack_args.h"
#include "record/tables.h"

// With two levels, scale and offset are small integers, and the others the bits of an f16.
struct GgufWeight {
    u32 code;
    float scale, offset;
    u16 super_scale, super_offset;
};

// Weight i of a block.
struct GgufBlock {
    const u8 *bytes;
    u32 i;

    DEVICE u16 two(u32 at) const { return bytes[at] | bytes[at + 1] << 8; }
    DEVICE u32 four(u32 at) const { return two(at) | two(at + 2) << 16; }
    DEVICE float f16(u32 at) const { return widen<TYPE_F16>(two(at)).x; }

    // Fields of `bits` bits from `at` on. Each run of bytes gives its lowest fields first.
    DEVICE u32 plane(u32 at, u32 bits, u32 run, u32 index) const
    {
        const u32 fields = 8 / bits;
        const u32 byte = bytes[at + index / (run * fields) * run + index % run];
        return (byte >> index / run % fields * bits) % (1 << bits);
    }
    DEVICE u32 plane(u32 at, u32 bits, u32 run) const { return plane(at, bits, run, i); }

    // Q4_K's and Q5_K's 6-bit scale, or with `is_minimum` the number that is subtracted.
    DEVICE float six_bits(u32 is_minimum) const
    {
        const u32 j = i / 32, at = 4 * is_minimum + j;
        return (float)(j < 4 ? bytes[4 + at] % 64
                             : (bytes[8 + j] >> 4 * is_minimum) % 16 + bytes[at] / 64 * 16);
    }

    // A super-scale of 0 moves into the scale, as SuperConverter divides by it.
    DEVICE GgufWeight with_minimum(u32 code, float scale, float minimum, u32 supers_at) const
    {
        constexpr u16 ONE = pair_constant<TYPE_F16>(1) % 65536;
        const bool is_flat = f16(supers_at) == 0;
        return {code, is_flat ? 0 : scale, -minimum, is_flat ? ONE : two(supers_at),
                two(supers_at + 2)};
    }

    // Five base-3 digits to a byte, which holds them as a fraction of 256.
    DEVICE u32 trit() const
    {
        const u32 at = i < 160 ? i % 32 : i < 240 ? 32 + i % 16 : 48 + i % 4;
        const u32 digit = i < 160 ? i / 32 : i < 240 ? (i - 160) / 16 : (i - 240) / 4;
        const u32 power = 0x511b090301ull >> 8 * digit & 0xff;
        return bytes[at] * power % 256 * 3 / 256;
    }

    template <int COLUMNS>
    DEVICE int level(const signed char *levels, u32 row) const
    {
        return levels[(row >> i % COLUMNS * (16 / COLUMNS)) % (1 << 16 / COLUMNS)];
    }

    // Seven signs are stored, and the eighth makes their number even.
    DEVICE bool is_negative(u32 signs) const
    {
        return (signs % 128 | __popc(signs % 128) << 7) >> i % 8 & 1;
    }

    template <int TABLE_TYPE, int CODE = 0>
    static DEVICE u32 code_of(int value)
    {
        constexpr int ENTRY = (int)table_entry(TABLE_TYPE, CODE);
        if constexpr (CODE < 15)
            return value == ENTRY ? CODE : code_of<TABLE_TYPE, CODE + 1>(value);
        return CODE;
    }

    // The codebook types all have odd scales, which they store halved.
    template <int TABLE_TYPE>
    static DEVICE GgufWeight expanded(int value, bool is_negative, u32 half_scale, u16 super_scale)
    {
        return {code_of<TABLE_TYPE>(is_negative ? -value : value), (float)(2 * half_scale + 1), 0,
                super_scale};
    }

    // In eighths, as each weight is moved up or down by one.
    DEVICE GgufWeight iq1(u32 row, bool is_lowered, u32 half_scale, u16 super_scale) const
    {
        const int eighths = 8 * level<8>(iq1_s_levels, iq1_s_rows[row]) + (is_lowered ? -1 : 1);
        return expanded<TYPE_ODD>(eighths, false, half_scale % 8, super_scale);
    }

    template <int TYPE>
    DEVICE GgufWeight codebook_weight() const
    {
        const u32 eighth = i / 8 % 4;
        if constexpr (TYPE == GGUF_IQ1_S) {
            const u32 high = two(34 + i / 32 * 2);
            return iq1(bytes[2 + i / 8] + (high >> 3 * eighth) % 8 * 256, high >> 15, high >> 12,
                       two(0));
        } else if constexpr (TYPE == GGUF_IQ1_M) {
            const u32 high = plane(32, 4, 1, i / 8);
            const u16 super_scale =
                bytes[49] / 16 | bytes[51] / 16 << 4 | bytes[53] / 16 << 8 | bytes[55] / 16 << 12;
            return iq1(bytes[i / 8] + high % 8 * 256, high / 8,
                       two(48 + i / 64 * 2) >> i / 16 % 4 * 3, super_scale);
        } else if constexpr (TYPE == GGUF_IQ2_XXS) {
            const u32 word = four(6 + i / 32 * 8),
                      row = iq2_xxs_rows[bytes[2 + i / 32 * 8 + eighth]];
            return expanded<TYPE_IQ2>(level<8>(iq2_xxs_levels, row),
                                      is_negative(word >> 7 * eighth), word >> 28, two(0));
        } else if constexpr (TYPE == GGUF_IQ2_XS) {
            const u32 word = two(2 + i / 8 * 2);
            return expanded<TYPE_IQ2>(level<8>(iq2_xs_levels, iq2_xs_rows[word % 512]),
                                      is_negative(word >> 9), plane(66, 4, 1, i / 16), two(0));
        } else if constexpr (TYPE == GGUF_IQ2_S) {
            const u32 row = iq2_s_rows[bytes[2 + i / 8] + 256 * plane(66, 2, 1, i / 8)];
            return expanded<TYPE_IQ2>(level<8>(iq2_s_levels, row), plane(34, 1, 1),
                                      plane(74, 4, 1, i / 16), two(0));
        } else if constexpr (TYPE == GGUF_IQ3_XXS) {
            const u32 word = four(66 + i / 32 * 4), row = iq3_xxs_rows[bytes[2 + i / 4]];
            return expanded<TYPE_IQ3>(level<4>(iq3_xxs_levels, row),
                                      is_negative(word >> 7 * eighth), word >> 28, two(0));
        } else {
            static_assert(TYPE == GGUF_IQ3_S || TYPE < 0, "this type has no reader");
            const u32 row = iq3_s_rows[bytes[2 + i / 4] + 256 * plane(66, 1, 1, i / 4)];
            return expanded<TYPE_ODD>(level<4>(iq3_s_levels, row), plane(74, 1, 1),
                                      plane(106, 4, 1, i / 32), two(0));
        }
    }

    template <int TYPE>
    DEVICE GgufWeight weight() const
    {
        if constexpr (TYPE == GGUF_Q4_0 || TYPE == GGUF_IQ4_NL)
            return {plane(2, 4, 16), f16(0)};
        else if constexpr (TYPE == GGUF_Q4_1)
            return {plane(4, 4, 16), f16(0), f16(2)};
        else if constexpr (TYPE == GGUF_Q5_0)
            return {plane(6, 4, 16) + 16 * plane(2, 1, 1), f16(0)};
        else if constexpr (TYPE == GGUF_Q5_1)
            return {plane(8, 4, 16) + 16 * plane(4, 1, 1), f16(0), f16(2)};
        else if constexpr (TYPE == GGUF_Q8_0)
            return {bytes[2 + i] ^ 128u, f16(0)};
        else if constexpr (TYPE == GGUF_Q2_K)
            return with_minimum(plane(16, 2, 32), (float)(bytes[i / 16] % 16),
                                (float)(bytes[i / 16] >> 4), 80);
        else if constexpr (TYPE == GGUF_Q3_K)
            return {plane(32, 2, 32) + 4 * plane(0, 1, 32),
                    (float)(plane(96, 4, 8, i / 16) + 16 * plane(104, 2, 4, i / 16)) - 32, 0,
                    two(108)};
        else if constexpr (TYPE == GGUF_Q4_K)
            return with_minimum(plane(16, 4, 32), six_bits(0), six_bits(1), 0);
        else if constexpr (TYPE == GGUF_Q5_K)
            return with_minimum(plane(48, 4, 32) + 16 * plane(16, 1, 32), six_bits(0), six_bits(1),
                                0);
        else if constexpr (TYPE == GGUF_Q6_K)
            return {plane(0, 4, 64) + 16 * plane(128, 2, 32),
                    (float)(signed char)bytes[192 + i / 16], 0, two(208)};
        else if constexpr (TYPE == GGUF_IQ4_XS)
            return {plane(8, 4, 16),
                    (float)(plane(4, 4, 1, i / 32) + 16 * plane(2, 2, 1, i / 32)) - 32, 0, two(0)};
        else if constexpr (TYPE == GGUF_MXFP4)
            return {plane(1, 4, 16), (float)bytes[0]};
        else if constexpr (TYPE == GGUF_NVFP4)
            return {plane(4, 4, 8), bytes[i / 16] == 0x7f ? 0 : e4m3_magnitude(bytes[i / 16])};
        else if constexpr (TYPE == GGUF_Q1_0)
            return {2 * plane(2, 1, 1), f16(0)};
        else if constexpr (TYPE == GGUF_Q2_0)
            return {plane(2, 2, 1), f16(0)};
        else if constexpr (TYPE == GGUF_TQ1_0)
            return {trit(), f16(52)};
        else if constexpr (TYPE == GGUF_TQ2_0)
            return {plane(0, 2, 32), f16(64)};
        else
            return codebook_weight<TYPE>();
    }
};
