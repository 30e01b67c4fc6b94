// Turns one lane's share of a record into 8-bit operands, whose fragments have 32 columns. Within
// 16 columns they keep the record's order, which the input pass gives the activations too.
//
// Codes that are no such operands go through 16 bits. Each row is stretched so that its peak fills
// the operands' range, and its weights are rounded with their scales in them, so that a mainloop
// has nothing to scale.
#pragma once

#include "record/converter.cuh"

// Each decodes fastest to this.
constexpr int THROUGH_TYPE = CODE_TYPE == TYPE_E2M1 ? TYPE_BF16 : TYPE_F16;

template <int TYPE>
class ByteConverter : public Converter<THROUGH_TYPE> {
    static constexpr bool INT8 = TYPE == TYPE_I8;

    // What a peak becomes. For E2M1 it keeps powers of two exact.
    static constexpr float TOP = E2M1 ? INT8 ? 120 : 384 : INT8 ? 127 : 448;
    float2 stretch = {};

    // In bf16, an E4M3 number times 2^-120 has its bits at 4 to 10, and an integer times 2^-133 at
    // 0 to 7 once 128 is added.
    DEVICE u32 e2m1_quad(int fragment, int row) const
    {
        constexpr int EXPONENT = 126 - SCALE_LIFT - 120;
        const float unit = __uint_as_float((127 + EXPONENT) << 23);
        u32 factors =
            pair_multiply<TYPE_BF16>(lifted_scales<TYPE_BF16>(fragment * 16 / GROUP),
                                     narrow<TYPE_BF16>(stretch.x * unit, stretch.y * unit));
        if constexpr (INT8) // as part of `unit`, this would make the stretch subnormal
            factors = pair_multiply<TYPE_BF16>(factors, pair_constant<TYPE_BF16>(1, 120 - 133));
        const auto pair = [&](int index) {
            return pair_fma<TYPE_BF16>(tiny_e2m1(fragment, 2 * index + row), both(factors, row),
                                       INT8 ? 0x00800080 : 0x80008000);
        };
        if constexpr (INT8)
            return pick_bytes(pair(0), pair(1), 0x6240) ^ 0x80808080;
        // The addend rounds the bytes that are kept.
        const u32 sizes = pick_bytes(pair(0) * 16 + 0x00800080, pair(1) * 16 + 0x00800080, 0x7351);
        return sizes | pick_bytes(pair(0), pair(1), 0x7351) & 0x80808080;
    }

    // The sum with 1536, whose last place is 1, has the rounded integer as its low byte.
    DEVICE u32 quad(int fragment, int row) const
    {
        const float2 scales = scale(fragment * 16 / GROUP);
        const u32 factor = both(narrow<TYPE_F16>(scales.x * stretch.x, scales.y * stretch.y), row);
        const auto pair = [&](int index) {
            return pair_fma<TYPE_F16>(decode(fragment, 2 * index + row, 0, FIXED_ZERO), factor,
                                      INT8 ? pair_constant<TYPE_F16>(1536) : 0x80008000);
        };
        return INT8 ? pick_bytes(pair(0), pair(1), 0x6240)
                    : pick_bytes(e4m3_of_f16_pairs(pair(0), pair(1)), 0x3120);
    }

  public:
    static constexpr bool STRETCHES =
        !codes_are_operands(FORMAT, TYPE) || (SCALE_TYPE != TYPE_NONE && !Config::scale_sums);
    static constexpr float FACTOR = STRETCHES ? 1 / TOP : 1; // and then times the row's peak
    static constexpr int TERMS = 1;

    DEVICE void set_peaks(float2 peaks)
    {
        stretch = {TOP * quick_reciprocal(fmaxf(peaks.x, 0x1p-100f)),
                   TOP * quick_reciprocal(fmaxf(peaks.y, 0x1p-100f))};
    }

    template <bool SCALED>
    DEVICE void convert(u32 (&operand)[4], int fragment, int /*term*/ = 0) const
    {
        UNROLL
        for (int i = 0; i < 4; i++) {
            if constexpr (!STRETCHES)
                operand[i] = words[4 * fragment + i] ^ (INT8 ? 0x80808080 : 0);
            else if constexpr (E2M1)
                operand[i] = e2m1_quad(2 * fragment + i / 2, i % 2);
            else
                operand[i] = quad(2 * fragment + i / 2, i % 2);
        }
    }
};
