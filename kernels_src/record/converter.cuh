// Turns one lane's share of a record into tensor-core operands of type TYPE.
#pragma once

#include "record/record.cuh"
#include "record/tables.h"

template <int TYPE>
class Converter {
  protected:
    static constexpr bool BF16 = TYPE == TYPE_BF16;
    static constexpr int SCALE_WORDS = GROUPS * type_bits(SCALE_TYPE) / 16;
    static constexpr int OFFSET_WORDS = GROUPS * type_bits(OFFSET_TYPE) / 16;
    static constexpr int ZERO_BYTES = GROUPS * ZERO_BITS / 4;
    static constexpr bool E2M1 = CODE_TYPE == TYPE_E2M1;
    static constexpr bool WHOLE_NUMBERS = INTEGER || CODE_KIND == KIND_INTEGER_TABLE;

    // A code at bit p of a half becomes a float without a conversion. In bf16 it is the subnormal
    // code * 2^(p - 133), and one fma lifts it to (code - zero) / 64. In f16 it is set into the
    // mantissa of 1024, and one fma gives code - zero. Both are exact.
    static constexpr u32 HOST_BITS = BF16 ? 0 : 0x64006400;
    static constexpr int LIFT = BF16 ? 127 : 0;

    u32 words[LANE_WORDS], scales[SCALE_WORDS + 1], offsets[OFFSET_WORDS + 1];
    u32 zeros[ZERO_BYTES / 4 + 1], supers[SUPER_BYTES / 4 + 1];

    static DEVICE u32 field(u32 halves, int position, int bits)
    {
        return mask_and_set(halves, (((1u << bits) - 1) << position) * 0x10001, HOST_BITS);
    }

    // What the fma adds to a code at bit `position`.
    DEVICE u32 minus_zero(int group, int row, int position, int fixed_zero) const
    {
        const int host = BF16 ? 0 : 1024 >> position;
        if constexpr (!ZERO_BITS)
            return pair_constant<TYPE>(-host - fixed_zero, BF16 ? -6 : 0);
        const int bit = (2 * group + row) * ZERO_BITS, at = bit % 8;
        const u32 zero = field(pick_bytes(zeros[bit / 32], bit / 8 % 4 * 0x1111), at, ZERO_BITS);
        return pair_fma<TYPE>(zero, pair_constant<TYPE>(-1, LIFT - at),
                              pair_constant<TYPE>(BF16 ? 0 : (1024 >> at) - host));
    }

    DEVICE u32 quad_word(int index) const
    {
        if (index < LANE_WORDS)
            return words[index];
        u32 joined = 0;
        UNROLL
        for (int word = 0; word < LANE_WORDS; word++) {
            const SparePiece piece(index, word);
            joined |= words[word] >> piece.shift & piece.mask;
        }
        return joined;
    }

    // Bits `shift` on of four entries of the table, from `first` on, as a source of prmt.
    static DEVICE constexpr u32 table_bytes(int first, int term = 0, int shift = 0)
    {
        u32 bytes = 0;
        for (int i = 0; i < 4; i++) {
            const float entry = table_entry(CODE_TYPE, first + i);
            const u32 bits = WHOLE_NUMBERS ? (u32)(entry < 0 ? -entry : entry)
                                           : constant_term<TYPE>(entry, term);
            bytes |= (bits >> shift & 0xff) << 8 * i;
        }
        return bytes;
    }

    template <int FIRST, int TERM = 0, int SHIFT = 0>
    static DEVICE u32 look_up(u32 selectors)
    {
        constexpr u32 LOW = table_bytes(FIRST, TERM, SHIFT);
        constexpr u32 HIGH = table_bytes(FIRST + 4, TERM, SHIFT);
        return pick_bytes(LOW, HIGH, selectors);
    }

    // The decoders each give register i of a fragment, exactly.

    DEVICE u32 decode_integer(int fragment, int i, int fixed_zero) const
    {
        const int quad = 2 * fragment + i % 2, position = quad % WORD_QUADS * BITS;
        const u32 codes = field(quad_word(quad / WORD_QUADS) >> i / 2 * 8, position, BITS);
        return pair_fma<TYPE>(codes, pair_constant<TYPE>(1, LIFT - position),
                              minus_zero(fragment * 16 / GROUP, i % 2, position, fixed_zero));
    }

    // Two bytes as whole numbers. Selector 5 picks their high halves.
    DEVICE u32 less_128(u32 bytes, u32 selectors) const
    {
        return pair_fma<TYPE>(pick_bytes(bytes, HOST_BITS, selectors), pair_constant<TYPE>(1, LIFT),
                              minus_zero(0, 0, 0, 128));
    }

    // A selector past 7 spreads the sign of a magnitude, which is 0. So each half of the table
    // answers for its own codes alone, and together they give bytes with a zero point of 128.
    DEVICE u32 decode_integer_table(int fragment, int i) const
    {
        const u32 word = words[fragment], shift = i % 2 * 16;
        const u32 bytes =
            0x80808080 + look_up<8>((word ^ 0x88888888) >> shift) - look_up<0>(word >> shift);
        return less_128(bytes, i / 2 ? 0x5351 : 0x5250);
    }

    template <int TERM = 0>
    DEVICE u32 decode_float_table(int fragment, int i, int term) const
    {
        if constexpr (TERM + 1 < TERMS)
            if (term > TERM)
                return decode_float_table<TERM + 1>(fragment, i, term);
        const u32 word = words[fragment], selectors = (word & 0x77777777) >> i % 2 * 16;
        const u32 is_upper = pick_bytes(word << 4, word, i % 2 ? 0xfbea : 0xd9c8);
        const u32 low =
            look_up<8, TERM>(selectors) & is_upper | look_up<0, TERM>(selectors) & ~is_upper;
        const u32 high =
            look_up<8, TERM, 8>(selectors) & is_upper | look_up<0, TERM, 8>(selectors) & ~is_upper;
        return pick_bytes(low, high, i / 2 ? 0x7351 : 0x6240);
    }

    // The codes times 2^-126, or in f16, whose exponent lies 3 bits higher, times 2^-14.
    DEVICE u32 tiny_e2m1(int fragment, int i) const
    {
        const u32 tiny = e2m1_register(words[fragment], i);
        return BF16 ? tiny : tiny * 9 & 0x8e008e00;
    }

    // Shifted into a wider float, E4M3's bits differ only by the exponent's bias. Packing has moved
    // any NaN into a scale.
    DEVICE u32 decode_e4m3(int fragment, int i) const
    {
        const u32 extended = pick_bytes(words[2 * fragment + i % 2], i / 2 ? 0xb391 : 0xa280);
        const u32 shifted = BF16 ? extended << 4 & 0x87f087f0 : extended << 7 & 0xbf80bf80;
        return pair_multiply<TYPE>(shifted, pair_constant<TYPE>(1, BF16 ? 120 : 8));
    }

    DEVICE u32 decode_plain(int fragment, int i, int term) const
    {
        static_assert(!PLAIN || BF16);
        float2 rest = two_of<CODE_TYPE>(words, 4 * fragment + i);
        u32 taken = 0;
        UNROLL
        for (int earlier = 0; earlier <= term; earlier++)
            taken = take_bf16_term(rest);
        return taken;
    }

    DEVICE u32 decode(int fragment, int i, int term, int fixed_zero) const
    {
        if constexpr (CODE_TYPE == TYPE)
            return words[4 * fragment + i];
        else if constexpr (INTEGER)
            return decode_integer(fragment, i, fixed_zero);
        else if constexpr (CODE_KIND == KIND_INTEGER_TABLE)
            return decode_integer_table(fragment, i);
        else if constexpr (CODE_KIND == KIND_FLOAT_TABLE)
            return decode_float_table(fragment, i, term);
        else if constexpr (E2M1)
            return pair_multiply<TYPE>(tiny_e2m1(fragment, i),
                                       pair_constant<TYPE>(1, BF16 ? SCALE_LIFT : 7));
        else if constexpr (CODE_TYPE == TYPE_E4M3)
            return decode_e4m3(fragment, i);
        else
            return decode_plain(fragment, i, term);
    }

    // In this form ptxas makes it a part of the instruction that uses it.
    static DEVICE u32 both(u32 pair, int row)
    {
        u32 low, high;
        asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
            : "=r"(low), "=r"(high)
            : "r"(pair));
        return row ? high : low;
    }

    // E2M1's scales for the two rows, as record.cuh describes them.
    template <int AS>
    DEVICE u32 lifted_scales(int group) const
    {
        const u32 bytes = pick_bytes(scales[group / 2], group % 2 ? 0x4342 : 0x4140);
        return SCALE_TYPE == TYPE_E5M3 && AS == TYPE_BF16 ? bytes * 16 + 0x70007000 : bytes << 7;
    }

    // A byte goes into the mantissa of 2^15, and one fma gives (byte - 128) * super. That is exact
    // if `super` has at most 15 significant bits.
    static DEVICE float2 of_two_levels(const u32 *bytes, int group, float2 super)
    {
        const auto of_row = [&](int row, float factor) {
            const u32 selectors = 0x7404 | (group % 2 * 2 + row) << 4;
            const float hosted =
                __uint_as_float(pick_bytes(bytes[group / 2], 0x47000000, selectors));
            return fmaf(hosted, factor, factor * -(32768 + 128));
        };
        return {of_row(0, super.x), of_row(1, super.y)};
    }

    static constexpr int MIDDLE = OFFSET_TYPE == TYPE_NONE ? FIXED_ZERO : 1 << (BITS - 1);

    // A scale rounded to 16 bits would shift its whole group, so it comes in two terms. An offset
    // is first moved to the middle code, where it is small beside the weights.
    DEVICE u32 with_wide_scale(int fragment, int i) const
    {
        const int group = fragment * 16 / GROUP, row = i % 2;
        const u32 exact = decode(fragment, i, 0, MIDDLE);
        const float2 wide = scale(group), base = offset(group);
        const u32 high = narrow<TYPE>(wide.x, wide.y);
        const float2 taken = widen<TYPE>(high);
        const u32 low = narrow<TYPE>(wide.x - taken.x, wide.y - taken.y);
        constexpr float STEPS = (MIDDLE - FIXED_ZERO) / FACTOR;
        const u32 rest = OFFSET_TYPE == TYPE_NONE
                             ? pair_multiply<TYPE>(exact, both(low, row))
                             : pair_fma<TYPE>(exact, both(low, row),
                                              both(narrow<TYPE>(fmaf(wide.x, STEPS, base.x),
                                                                fmaf(wide.y, STEPS, base.y)),
                                                   row));
        return pair_fma<TYPE>(exact, both(high, row), rest);
    }

  public:
    // Operands are the weights over this.
    static constexpr float FACTOR = E2M1 ? 128 : WHOLE_NUMBERS && BF16 ? 64 : 1;
    // Plain weights of another type are exact only as a sum of bf16 terms.
    static constexpr int TERMS = Config::rounds_table ? 1 : terms_of(CODE_TYPE, TYPE);
    static constexpr bool STRETCHES = false; // see ByteConverter

    // Reads all that it needs, so the record may then be overwritten.
    template <bool WARP_FROM_SHARED = true>
    DEVICE void load(const u8 *record, int lane)
    {
        UNROLL
        for (int word = 0; word + 4 <= LANE_WORDS; word += 4) {
            if constexpr (CODE_TYPE != TYPE_E4M3) {
                load_words<4>(words + word, record + word_offset(lane, word));
            } else if constexpr (WARP_FROM_SHARED) {
                load_matrices((u32(&)[4])words[word],
                              shared_address(record) + word_offset(4 * lane, word));
            } else {
                UNROLL
                for (int i = word; i < word + 4; i++)
                    load_words<1>(words + i, record + word_offset(lane, i));
            }
        }
        load_words<LANE_WORDS % 4>(words + LANE_WORDS / 4 * 4,
                                   record + word_offset(lane, LANE_WORDS / 4 * 4));
        const int first = field_index(lane / 4, 0);
        load_words<SCALE_WORDS>(scales, record + SCALES_AT + first * type_bits(SCALE_TYPE) / 8);
        load_words<OFFSET_WORDS>(offsets, record + OFFSETS_AT + first * type_bits(OFFSET_TYPE) / 8);
        load_words<SUPER_BYTES / 4>(supers, record + SUPERS_AT + lane / 4 * SUPER_BYTES);
        const u8 *my_zeros = record + ZEROS_AT + lane / 4 * ZERO_BYTES;
        if constexpr (ZERO_BYTES == 1)
            zeros[0] = *my_zeros;
        else if constexpr (ZERO_BYTES == 2)
            zeros[0] = *(const u16 *)my_zeros;
        else
            load_words<ZERO_BYTES / 4>(zeros, my_zeros);
    }

    // For the lane's two rows.
    DEVICE float2 scale(int group) const
    {
        if constexpr (SCALE_TYPE == TYPE_NONE) {
            return {1, 1};
        } else if constexpr (SUPER_TYPE != TYPE_NONE) {
            return of_two_levels(scales, group, two_of<SUPER_TYPE>(supers, 0));
        } else if constexpr (E2M1) {
            const float2 lifted = widen<TYPE_BF16>(lifted_scales<TYPE_BF16>(group));
            const float down = __uint_as_float((127 - SCALE_LIFT) << 23);
            return {lifted.x * down, lifted.y * down};
        } else {
            return two_of<SCALE_TYPE>(scales, group);
        }
    }

    // Over FACTOR, like the operands.
    DEVICE float2 offset(int group) const
    {
        const auto shrunk = [](float2 two) { return float2{two.x / FACTOR, two.y / FACTOR}; };
        if constexpr (OFFSET_TYPE == TYPE_NONE)
            return {0, 0};
        else if constexpr (SUPER_TYPE != TYPE_NONE)
            return of_two_levels(offsets, group, shrunk(two_of<SUPER_TYPE>(supers, 1)));
        else
            return shrunk(two_of<OFFSET_TYPE>(offsets, group));
    }

    // Without SCALED the operand is exact, and scale and offset are left to the caller. With it the
    // operand is the weight, rounded once.
    template <bool SCALED>
    DEVICE void convert(u32 (&operand)[4], int fragment, int term = 0) const
    {
        const int group = fragment * 16 / GROUP;
        UNROLL
        for (int i = 0; i < 4; i++) {
            const int row = i % 2;
            const auto exact = [&] { return decode(fragment, i, term, FIXED_ZERO); };
            if constexpr (!SCALED || (SCALE_TYPE == TYPE_NONE && OFFSET_TYPE == TYPE_NONE)) {
                operand[i] = exact();
            } else if constexpr (E2M1) {
                static_assert(BF16 || SCALE_TYPE == TYPE_E5M3);
                operand[i] = pair_multiply<TYPE>(tiny_e2m1(fragment, i),
                                                 both(lifted_scales<TYPE>(group), row));
            } else if constexpr (SCALE_TYPE == TYPE && OFFSET_TYPE == SCALE_TYPE) {
                const u32 shrunk =
                    BF16 ? pair_multiply<TYPE>(offsets[group], pair_constant<TYPE>(1, -6))
                         : offsets[group];
                operand[i] = pair_fma<TYPE>(exact(), both(scales[group], row), both(shrunk, row));
            } else if constexpr (SCALE_TYPE == TYPE && OFFSET_TYPE == TYPE_NONE) {
                operand[i] = pair_multiply<TYPE>(exact(), both(scales[group], row));
            } else {
                static_assert(BF16 || SUPER_TYPE == TYPE_F16);
                operand[i] = with_wide_scale(fragment, i);
            }
        }
    }
};
