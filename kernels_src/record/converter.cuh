// Turns one lane's share of a record into tensor-core operands of type TYPE.
#pragma once

#include "record/record.cuh"

template <int TYPE>
class Converter {
    static constexpr bool BF16 = TYPE == TYPE_BF16;
    static constexpr int SCALE_WORDS = GROUPS * type_bits(SCALE_TYPE) / 16;
    static constexpr int OFFSET_WORDS = GROUPS * type_bits(OFFSET_TYPE) / 16;
    static constexpr int ZERO_BYTES = GROUPS * ZERO_BITS / 4;

    // A code at bit p of a half becomes a float without a conversion. In bf16 it is the subnormal
    // code * 2^(p - 133), and one fma lifts it to (code - zero) / 64. In f16 it is set into the
    // mantissa of 1024, and one fma gives code - zero. Both are exact.
    static constexpr u32 HOST_BITS = BF16 ? 0 : 0x64006400;
    static constexpr int LIFT = BF16 ? 127 : 0;

    u32 words[LANE_WORDS], scales[SCALE_WORDS + 1], offsets[OFFSET_WORDS + 1];
    u32 zeros[ZERO_BYTES / 4 + 1];

    static DEVICE u32 field(u32 halves, int position, int bits)
    {
        return mask_and_set(halves, (((1u << bits) - 1) << position) * 0x10001, HOST_BITS);
    }

    // What the fma adds to a code at bit `position`.
    DEVICE u32 minus_zero(int group, int row, int position) const
    {
        const int host = BF16 ? 0 : 1024 >> position;
        if constexpr (!ZERO_BITS)
            return pair_constant<TYPE>(-host - FIXED_ZERO, BF16 ? -6 : 0);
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

    // The decoders each give register i of a fragment, exactly.

    DEVICE u32 decode_integer(int fragment, int i) const
    {
        const int quad = 2 * fragment + i % 2, position = quad % WORD_QUADS * BITS;
        const u32 codes = field(quad_word(quad / WORD_QUADS) >> i / 2 * 8, position, BITS);
        return pair_fma<TYPE>(codes, pair_constant<TYPE>(1, LIFT - position),
                              minus_zero(fragment * 16 / GROUP, i % 2, position));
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
        float2 rest = two_of<CODE_TYPE>(words, 4 * fragment + i);
        u32 taken = 0;
        UNROLL
        for (int earlier = 0; earlier <= term; earlier++)
            taken = take_bf16_term(rest);
        return taken;
    }

    DEVICE u32 decode(int fragment, int i, int term) const
    {
        static_assert(INTEGER || CODE_TYPE == TYPE_E4M3 || PLAIN, "this type has no decoder");
        if constexpr (CODE_TYPE == TYPE) // for FP8 operands a fragment has 32 columns
            return words[4 * fragment + i];
        else if constexpr (INTEGER)
            return decode_integer(fragment, i);
        else if constexpr (CODE_TYPE == TYPE_E4M3)
            return decode_e4m3(fragment, i);
        else
            return decode_plain(fragment, i, term);
    }

    static DEVICE u32 both(u32 pair, int row) { return pick_bytes(pair, row ? 0x3232 : 0x1010); }

  public:
    // Operands are the weights over this.
    static constexpr float FACTOR = INTEGER && BF16 ? 64 : 1;
    // Plain weights of another type are exact only as a sum of bf16 terms.
    static constexpr int TERMS = terms_of(CODE_TYPE, TYPE);
    static_assert(!PLAIN || CODE_TYPE == TYPE || BF16);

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
        if constexpr (SCALE_TYPE == TYPE_NONE)
            return {1, 1};
        else
            return two_of<SCALE_TYPE>(scales, group);
    }

    // Over FACTOR, like the operands.
    DEVICE float2 offset(int group) const
    {
        if constexpr (OFFSET_TYPE == TYPE_NONE)
            return {0, 0};
        const float2 stored = two_of<OFFSET_TYPE>(offsets, group);
        return {stored.x / FACTOR, stored.y / FACTOR};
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
            const u32 exact = decode(fragment, i, term);
            if constexpr (!SCALED || (SCALE_TYPE == TYPE_NONE && OFFSET_TYPE == TYPE_NONE)) {
                operand[i] = exact;
            } else if constexpr (OFFSET_TYPE != TYPE_NONE) {
                static_assert(SCALE_TYPE == TYPE);
                static_assert(OFFSET_TYPE == TYPE);
                const u32 shrunk =
                    BF16 ? pair_multiply<TYPE>(offsets[group], pair_constant<TYPE>(1, -6))
                         : offsets[group];
                operand[i] = pair_fma<TYPE>(exact, both(scales[group], row), both(shrunk, row));
            } else if constexpr (SCALE_TYPE == TYPE) {
                operand[i] = pair_multiply<TYPE>(exact, both(scales[group], row));
            } else {
                // A scale rounded to bf16 would shift its whole group, so it comes in two terms.
                static_assert(BF16);
                const float2 wide = scale(group);
                const u32 high = narrow<TYPE>(wide.x, wide.y);
                const float2 taken = widen<TYPE>(high);
                const u32 low = narrow<TYPE>(wide.x - taken.x, wide.y - taken.y);
                operand[i] = pair_fma<TYPE>(exact, both(high, row),
                                            pair_multiply<TYPE>(exact, both(low, row)));
            }
        }
    }
};
