#include "reference/elements.h"

#include <err.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

union word {
    uint32_t bits;
    int32_t integer;
    float value;
};

// A finite float with a sign, `exponent_bits` under the usual bias, and `mantissa_bits`.
static double small_float(unsigned bits, int exponent_bits, int mantissa_bits)
{
    const unsigned sign = 1u << (exponent_bits + mantissa_bits), magnitude = bits & (sign - 1);
    const unsigned exponent = magnitude >> mantissa_bits, one = 1u << mantissa_bits;
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const union word unit = {(127 + (exponent ? exponent : 1) - bias - mantissa_bits) << 23};
    const double value = ((exponent ? one : 0) + magnitude % one) * (double)unit.value;
    return bits & sign ? -value : value;
}

static double from_f16(unsigned bits)
{
    if ((bits & 0x7c00) != 0x7c00)
        return small_float(bits, 5, 10);
    return bits & 0x3ff ? NAN : bits >> 15 ? -INFINITY : INFINITY;
}

double e2m1_value(unsigned nibble)
{
    return small_float(nibble, 2, 1);
}

double element_load(const void *array, mircuda_dtype dtype, int64_t index)
{
    const uint8_t *bytes = array;
    uint16_t half;
    union word word;
    switch (dtype) {
    case MIRCUDA_F8_E4M3:
        return (bytes[index] & 0x7f) == 0x7f ? NAN : small_float(bytes[index], 4, 3);
    case MIRCUDA_F8_E8M0:
        return bytes[index] == 0xff ? NAN : ldexp(1, bytes[index] - 127);
    case MIRCUDA_I8:
        return (int8_t)bytes[index];
    case MIRCUDA_U8:
        return bytes[index];
    case MIRCUDA_BF16:
    case MIRCUDA_F16:
        memcpy(&half, bytes + index * sizeof half, sizeof half);
        word.bits = (uint32_t)half << 16;
        return dtype == MIRCUDA_F16 ? from_f16(half) : word.value;
    default:
        memcpy(&word, bytes + index * sizeof word, sizeof word);
        return dtype == MIRCUDA_F32   ? (double)word.value
               : dtype == MIRCUDA_I32 ? (double)word.integer
                                      : (double)word.bits;
    }
}

static uint32_t shift_to_nearest_even(uint32_t bits, int shift)
{
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static uint16_t to_f16(float value)
{
    const union word size = {.value = fabsf(value)};
    const uint32_t bits = size.value >= 65520 ? 0x7c00
                          : size.value < 0x1p-14f
                              ? (uint32_t)lrintf(size.value * 0x1p24f)
                              : shift_to_nearest_even(size.bits - ((127u - 15) << 23), 13);
    return bits | (signbit(value) ? 0x8000 : 0);
}

static uint8_t to_e4m3(float value)
{
    const union word size = {.value = fminf(fabsf(value), 448)};
    const uint32_t bits = size.value < 0x1p-6f
                              ? (uint32_t)lrintf(size.value * 0x1p9f)
                              : shift_to_nearest_even(size.bits - ((127u - 7) << 23), 20);
    return isnan(value) ? 0x7f : bits | (signbit(value) ? 0x80 : 0);
}

void element_store(void *array, mircuda_dtype dtype, int64_t index, float value)
{
    if (dtype == MIRCUDA_F8_E4M3 || dtype == MIRCUDA_F8_E8M0) {
        ((uint8_t *)array)[index] = dtype == MIRCUDA_F8_E4M3 ? to_e4m3(value)
                                    : value                  ? 127 + lroundf(log2f(value))
                                                             : 0;
        return;
    }
    if (dtype == MIRCUDA_F32) {
        memcpy((char *)array + index * sizeof value, &value, sizeof value);
        return;
    }
    const uint16_t half = isnan(value) ? 0x7fff
                          : dtype == MIRCUDA_F16
                              ? to_f16(value)
                              : shift_to_nearest_even((union word){.value = value}.bits, 16);
    memcpy((char *)array + index * sizeof half, &half, sizeof half);
}

double element_round(mircuda_dtype dtype, float value)
{
    float stored = 0;
    element_store(&stored, dtype, 0, value);
    return element_load(&stored, dtype, 0);
}

void *elements_convert(const void *array, mircuda_dtype from, mircuda_dtype to, int64_t count)
{
    void *converted = allocate(count, sizeof(float));
    for (int64_t i = 0; i < count; i++)
        element_store(converted, to, i, element_load(array, from, i));
    return converted;
}

double element_precision(mircuda_dtype dtype)
{
    return dtype == MIRCUDA_BF16 ? 0x1p-8 : dtype == MIRCUDA_F16 ? 0x1p-11 : 0x1p-24;
}

double element_rounding(mircuda_dtype dtype, double value)
{
    return element_precision(dtype) * fabs(value) + (dtype == MIRCUDA_F16 ? 0x1p-25 : 0);
}

void *allocate(size_t count, size_t each)
{
    void *memory = calloc(count ? count : 1, each);
    if (!memory)
        errx(EXIT_FAILURE, "out of host memory for %zu elements of %zu bytes", count, each);
    return memory;
}
