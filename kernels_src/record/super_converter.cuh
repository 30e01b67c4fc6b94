// A converter for two levels of scales that leaves only the upper one to the sums, once a record.
// The lower one is exact in 16 bits, so one fma applies it, where a whole scale takes two.
#pragma once

#include "record/converter.cuh"

template <int TYPE>
class SuperConverter : public Converter<TYPE> {
    using Base = Converter<TYPE>;

    // With the 15 bits that of_two_levels() keeps exact, or an offset of 0 would not stay 0.
    static DEVICE float ratio(float super_offset, float super)
    {
        const float full = super_offset * quick_reciprocal(super * FACTOR);
        return __uint_as_float(__float_as_uint(full) & ~0x1ffu);
    }

  public:
    static constexpr float FACTOR = Base::FACTOR * Base::FACTOR;

    DEVICE float2 scale(int /*group*/) const { return two_of<SUPER_TYPE>(this->supers, 0); }
    DEVICE float2 offset(int /*group*/) const { return {}; }

    // The operand is the weight over its super-scale, which packing has kept from being 0 where
    // there are offsets.
    template <bool SCALED>
    DEVICE void convert(u32 (&operand)[4], int fragment, int /*term*/ = 0) const
    {
        const int group = fragment * 16 / GROUP;
        const u32 scales = this->less_128(this->scales[group / 2], group % 2 ? 0x5352 : 0x5150);
        u32 at_middle = 0;
        if constexpr (OFFSET_TYPE != TYPE_NONE) {
            const float2 super = scale(0), super_offset = two_of<SUPER_TYPE>(this->supers, 1);
            const float2 offsets = Base::of_two_levels(
                this->offsets, group,
                {ratio(super_offset.x, super.x), ratio(super_offset.y, super.y)});
            const float2 wide = widen<TYPE>(scales);
            constexpr float STEPS = Base::MIDDLE / Base::FACTOR;
            at_middle =
                narrow<TYPE>(fmaf(wide.x, STEPS, offsets.x), fmaf(wide.y, STEPS, offsets.y));
        }
        UNROLL
        for (int i = 0; i < 4; i++) {
            const u32 exact = this->decode(fragment, i, 0, Base::MIDDLE),
                      own = Base::both(scales, i % 2);
            operand[i] = OFFSET_TYPE == TYPE_NONE
                             ? pair_multiply<TYPE>(exact, own)
                             : pair_fma<TYPE>(exact, own, Base::both(at_middle, i % 2));
        }
    }
};
