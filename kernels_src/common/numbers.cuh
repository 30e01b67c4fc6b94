// Floating-point types by their TYPE_ constant. Two 16-bit numbers travel as one u32, a pair.
#pragma once

#include "common/ptx.cuh"
#include "common/types.h"

DEVICE float not_a_number()
{
    return __uint_as_float(0x7fffffff);
}

// One instruction, within a last place, for normal numbers.
DEVICE float quick_reciprocal(float value)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

template <int TYPE>
DEVICE float2 widen(u32 pair)
{
    if constexpr (TYPE == TYPE_BF16)
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
    float2 wide;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, "
        "high; }"
        : "=f"(wide.x), "=f"(wide.y)
        : "r"(pair));
    return wide;
}

template <int TYPE>
DEVICE u32 narrow(float low, float high)
{
    u32 pair;
    if constexpr (TYPE == TYPE_BF16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <int TYPE>
DEVICE u32 pair_fma(u32 a, u32 b, u32 c)
{
    if constexpr (TYPE == TYPE_BF16)
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

template <int TYPE>
DEVICE u32 pair_multiply(u32 a, u32 b)
{
    return pair_fma<TYPE>(a, b, 0x80008000); // sm_80 has no bf16 product, and adding -0 is free
}

// The pair of two `mantissa` * 2^`exponent`, for a product that the type holds as a normal number.
template <int TYPE>
DEVICE constexpr u32 pair_constant(int mantissa, int exponent = 0)
{
    const int fraction_bits = TYPE == TYPE_BF16 ? 7 : 10, bias = TYPE == TYPE_BF16 ? 127 : 15;
    const u32 magnitude = mantissa < 0 ? -mantissa : mantissa;
    int top = 0;
    UNROLL
    for (int bit = 1; bit <= fraction_bits; bit++)
        top = magnitude >> bit ? bit : top;
    const u32 bits = ((bias + exponent + top - 1) << fraction_bits) +
                     (magnitude << (fraction_bits - top)) + (mantissa < 0 ? 0x8000 : 0);
    return mantissa ? bits * 0x10001 : 0;
}

// The bits of a term of a constant. Term 0 is the nearest number, and each later one the nearest to
// what is left. They must be normal numbers or zero.
template <int TYPE>
DEVICE constexpr u32 constant_term(double value, int term)
{
    const int fraction_bits = TYPE == TYPE_BF16 ? 7 : 10;
    int exponent = fraction_bits;
    double step = 1;
    const double size = value < 0 ? -value : value;
    while (size != 0 && size < step * (1 << fraction_bits))
        step /= 2, exponent--;
    const u32 steps = ((u32)(2 * size / step) + 1) / 2;
    if (term)
        return constant_term<TYPE>(value - (value < 0 ? -step : step) * steps, term - 1);
    const u32 bits = (((TYPE == TYPE_BF16 ? 127 : 15) + exponent - 1) << fraction_bits) + steps;
    return size == 0 ? 0 : bits | (value < 0 ? 0x8000 : 0);
}

// Adding 2^20 times its power of two leaves a number three mantissa bits, rounded to nearest even.
DEVICE u32 e4m3_by_arithmetic(float value)
{
    constexpr u32 SMALLEST_NORMAL = (127 - 6) << 23;
    const float size = fminf(fabsf(value), 448);
    const u32 power = max(__float_as_uint(size) & 0x7f800000, SMALLEST_NORMAL);
    const u32 large = power + (20 << 23);
    const u32 eighths = __float_as_uint(size + __uint_as_float(large)) - large;
    const u32 code = eighths + ((power - SMALLEST_NORMAL) >> 20);
    return isnan(value) ? 0x7f : code | __float_as_uint(value) >> 31 << 7;
}

DEVICE u32 e4m3_pair(float low, float high)
{
    if constexpr (MIRCUDA_ARCH < 89)
        return e4m3_by_arithmetic(low) | e4m3_by_arithmetic(high) << 8;
    u16 codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
}

// Four numbers, in this order.
DEVICE u32 e4m3_of_f16_pairs(u32 low, u32 high)
{
    if constexpr (MIRCUDA_ARCH >= 89)
        asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %0; cvt.rn.satfinite.e4m3x2.f16x2 "
            "b, %1;"
            "mov.b32 %0, {a, b}; }"
            : "+r"(low)
            : "r"(high));
    return low;
}

// Without the sign, and with 0x7f as the number 480.
DEVICE float e4m3_magnitude(u32 code)
{
    return __uint_as_float(code % 128 << 20) * 0x1p120f;
}

// Takes the leading bf16 term off two floats. Three terms give an f32 exactly, two an f16.
DEVICE u32 take_bf16_term(float2 &rest, bool may_be_infinite = true)
{
    const u32 term = __byte_perm(__float_as_uint(rest.x), __float_as_uint(rest.y), 0x7632);
    const float2 taken = widen<TYPE_BF16>(term);
    // The comparison keeps an infinity from leaving NaN behind.
    rest = {may_be_infinite && rest.x == taken.x ? 0 : rest.x - taken.x,
            may_be_infinite && rest.y == taken.y ? 0 : rest.y - taken.y};
    return term;
}

template <int TYPE>
DEVICE float rounded(float value)
{
    return TYPE == TYPE_F32 ? value : widen<TYPE>(narrow<TYPE>(value, 0)).x;
}

template <int TYPE>
DEVICE float load_number(const void *array, i64 index)
{
    if constexpr (TYPE == TYPE_F32)
        return ((const float *)array)[index];
    else
        return widen<TYPE>(((const u16 *)array)[index]).x;
}

template <int TYPE>
DEVICE void store_number(void *array, i64 index, float value)
{
    if constexpr (TYPE == TYPE_F32)
        ((float *)array)[index] = value;
    else
        ((u16 *)array)[index] = (u16)narrow<TYPE>(value, 0);
}

// Elements `index` and `index + 1`, aligned to their joint size.
template <int TYPE>
DEVICE float2 load_two(const void *array, i64 index)
{
    if constexpr (TYPE == TYPE_F32)
        return *(const float2 *)((const float *)array + index);
    else
        return widen<TYPE>(*(const u32 *)((const u16 *)array + index));
}

template <int TYPE>
DEVICE void store_two(void *array, i64 index, float low, float high)
{
    if constexpr (TYPE == TYPE_F32)
        *(float2 *)((float *)array + index) = {low, high};
    else
        *(u32 *)((u16 *)array + index) = narrow<TYPE>(low, high);
}

// A number that may still be on its way. Nothing waits for it until it is widened.
template <int TYPE>
class Pending {
    u32 bits = 0;

  public:
    DEVICE void load(bool wanted, const void *array, i64 index)
    {
        load_if<type_bits(TYPE) / 8>(wanted, (const u8 *)array + index * (type_bits(TYPE) / 8),
                                     &bits);
    }
    DEVICE float value() const
    {
        return TYPE == TYPE_F32 ? __uint_as_float(bits) : widen<TYPE>(bits).x;
    }
};

// COUNT words from an address aligned to their size or to 16 bytes, in the widest loads.
template <int COUNT>
DEVICE void load_words(u32 *to, const void *from)
{
    if constexpr (COUNT >= 4) {
        UNROLL
        for (int i = 0; i < COUNT; i += 4) {
            const uint4 four = ((const uint4 *)from)[i / 4];
            to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
        }
    } else if constexpr (COUNT == 2) {
        const uint2 two = *(const uint2 *)from;
        to[0] = two.x, to[1] = two.y;
    } else if constexpr (COUNT == 1) {
        to[0] = *(const u32 *)from;
    }
}

// Numbers 2 * index and 2 * index + 1 of words that are in registers.
template <int TYPE>
DEVICE float2 two_of(const u32 *words, int index)
{
    if constexpr (TYPE == TYPE_F32)
        return {__uint_as_float(words[2 * index]), __uint_as_float(words[2 * index + 1])};
    else
        return widen<TYPE>(words[index]);
}

template <int TYPE>
DEVICE float number_of(const u32 *words, int index)
{
    return index % 2 ? two_of<TYPE>(words, index / 2).y : two_of<TYPE>(words, index / 2).x;
}

// From L2, for what another kernel has written since this multiprocessor's L1 was last cleared.
template <int TYPE>
DEVICE float load_fresh(const void *array, i64 index)
{
    u32 bits;
    if constexpr (TYPE == TYPE_F32)
        asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];"
                     : "=r"(bits)
                     : "l"((const u32 *)array + index)
                     : "memory");
    else
        asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];"
                     : "=r"(bits)
                     : "l"((const u16 *)array + index)
                     : "memory");
    return TYPE == TYPE_F32 ? __uint_as_float(bits) : widen<TYPE>(bits).x;
}

struct Eight {
    float2 pairs[4];
};

template <int TYPE>
DEVICE Eight eight_of(const u32 *words)
{
    return {two_of<TYPE>(words, 0), two_of<TYPE>(words, 1), two_of<TYPE>(words, 2),
            two_of<TYPE>(words, 3)};
}

// In place of a count of elements: all eight are there, and aligned to 16 bytes.
constexpr int WHOLE_AND_ALIGNED = 1 << 30;

// Elements past the first `count` are zero.
template <int TYPE>
DEVICE Eight load_eight(const void *array, i64 index, int count = WHOLE_AND_ALIGNED)
{
    constexpr int WORDS = type_bits(TYPE) / 4;
    if (count == WHOLE_AND_ALIGNED) {
        u32 words[WORDS];
        load_words<WORDS>(words, (const u8 *)array + index * (WORDS / 2));
        return eight_of<TYPE>(words);
    }
    Eight values;
    const auto one = [&](int i) { return i < count ? load_number<TYPE>(array, index + i) : 0; };
    UNROLL
    for (int i = 0; i < 4; i++)
        values.pairs[i] = {one(2 * i), one(2 * i + 1)};
    return values;
}

template <int TYPE>
DEVICE void store_eight(void *array, i64 index, const Eight &values, int count = WHOLE_AND_ALIGNED)
{
    const float2 *pairs = values.pairs;
    if (TYPE != TYPE_F32 && count == WHOLE_AND_ALIGNED) {
        *(uint4 *)((u16 *)array + index) = {
            narrow<TYPE>(pairs[0].x, pairs[0].y), narrow<TYPE>(pairs[1].x, pairs[1].y),
            narrow<TYPE>(pairs[2].x, pairs[2].y), narrow<TYPE>(pairs[3].x, pairs[3].y)};
        return;
    }
    UNROLL
    for (int i = 0; i < 8; i++)
        if (i < count)
            store_number<TYPE>(array, index + i, i % 2 ? pairs[i / 2].y : pairs[i / 2].x);
}

DEVICE float warp_sum(float value)
{
    UNROLL
    for (int distance = 16; distance; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// The sum of the lanes before this one.
DEVICE int sum_before(int value, int lane)
{
    int sum = value;
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
        const int other = __shfl_up_sync(~0u, sum, distance);
        sum += lane >= distance ? other : 0;
    }
    return sum - value;
}

// sums += a * b, of 16 x 16 and 16 x 8 numbers, or twice as deep if they are bytes.
template <int TYPE, class Sum>
DEVICE void mma(Sum (&sums)[4], const u32 (&a)[4], u32 b_low, u32 b_high)
{
#define MMA(depth, sum, type, kept)                                                                \
    asm("mma.sync.aligned.m16n8k" depth ".row.col." sum "." type "." type "." sum                  \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
        : kept(sums[0]), kept(sums[1]), kept(sums[2]), kept(sums[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))
    if constexpr (TYPE == TYPE_I8)
        MMA("32", "s32", "s8", "+r");
    else if constexpr (TYPE == TYPE_E4M3)
        MMA("32", "f32", "e4m3", "+f");
    else if constexpr (TYPE == TYPE_BF16)
        MMA("16", "f32", "bf16", "+f");
    else
        MMA("16", "f32", "f16", "+f");
}
