// Turns one lane's share of a record into 8-bit operands, whose fragments have 32 columns. Within
// 16 columns they keep the record's order, which the input pass gives the activations too.
//
// Codes that are no such operands go through f16. Each row is stretched so that its peak fills the
// operands' range, and its weights are rounded with their scales in them, so that a mainloop has
// nothing to scale.
#pragma once

#include "record/converter.cuh"

template <int TYPE>
class ByteConverter : public Converter<TYPE_F16> {
    static constexpr bool INT8 = TYPE == TYPE_I8;

    // What a peak becomes. For E2M1, powers of two stay exact, and the factor must fit in f16.
    static constexpr float TOP = E2M1 ? INT8 ? 120 : 12 : INT8 ? 127 : 448;
    float2 stretch = {};

    // An integer is rounded by the sum with a number whose last place is 1, and is then its low
    // byte. For E2M1 that number is subnormal, as the factor would overflow otherwise.
    static constexpr float UNIT = !E2M1 ? 1 : INT8 ? 0x1p-10f : 0x1p14f;
    static constexpr u32 ADDEND = !INT8  ? 0x80008000
                                  : E2M1 ? 0x01000100
                                         : pair_constant<TYPE_F16>(1536);

    template <bool SCALED>
    DEVICE u32 convert_quad(int fragment, int row) const
    {
        const float2 scales = SCALED ? scale(fragment * 16 / GROUP) : float2{1, 1};
        const u32 factor = both(narrow<TYPE_F16>(scales.x * stretch.x, scales.y * stretch.y), row);
        u32 pairs[2];
        UNROLL
        for (int pair = 0; pair < 2; pair++) {
            const int i = 2 * pair + row;
            pairs[pair] = E2M1 ? tiny_e2m1(fragment, i) : decode(fragment, i, 0, FIXED_ZERO);
            if constexpr (SCALED)
                pairs[pair] = pair_fma<TYPE_F16>(pairs[pair], factor, ADDEND);
        }
        return INT8 ? pick_bytes(pairs[0], pairs[1], 0x6240)
                    : pick_bytes(e4m3_of_f16_pairs(pairs[0], pairs[1]), 0x3120);
    }

  public:
    static constexpr bool AS_THEY_ARE =
        codes_are_operands(FORMAT, TYPE) && (SCALE_TYPE == TYPE_NONE || Config::scale_sums);
    static constexpr bool STRETCHES = !AS_THEY_ARE && !Config::scale_sums;
    static constexpr float FACTOR = STRETCHES ? 1 / TOP : 1; // and then times the row's peak
    static constexpr int TERMS = 1;

    DEVICE void set_peaks(float2 peaks)
    {
        stretch = {__fdividef(TOP, fmaxf(peaks.x, 0x1p-100f)) * UNIT,
                   __fdividef(TOP, fmaxf(peaks.y, 0x1p-100f)) * UNIT};
    }

    template <bool SCALED>
    DEVICE void convert(u32 (&operand)[4], int fragment, int /*term*/ = 0) const
    {
        UNROLL
        for (int i = 0; i < 4; i++) {
            if constexpr (AS_THEY_ARE)
                operand[i] = words[4 * fragment + i] ^ (INT8 ? 0x80808080 : 0);
            else
                operand[i] = convert_quad<SCALED>(2 * fragment + i / 2, i % 2);
        }
    }
};

template <int TYPE, bool IS_BYTE = type_bits(TYPE) == 8>
struct ConverterFor {
    using Type = Converter<TYPE>;
};
template <int TYPE>
struct ConverterFor<TYPE, true> {
    using Type = ByteConverter<TYPE>;
};
