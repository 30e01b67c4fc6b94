// Single elements of host arrays, which need not be aligned.
#ifndef REFERENCE_ELEMENTS_H
#define REFERENCE_ELEMENTS_H

#include "mircuda/matrix.h"

static inline bool is_fp8(mircuda_format format)
{
    return format == MIRCUDA_FORMAT_FP8 || format == MIRCUDA_FORMAT_FP8_DIVIDING ||
           format == MIRCUDA_FORMAT_FP8_TRANSPOSED;
}

// Those whose codes are E2M1, two to a byte.
static inline bool is_fp4(mircuda_format format)
{
    return format == MIRCUDA_FORMAT_MXFP4 || format == MIRCUDA_FORMAT_NVFP4 ||
           format == MIRCUDA_FORMAT_NVFP4_TRANSPOSED;
}

double e2m1_value(unsigned nibble);

// Reads BF16, F16, F32, F8_E4M3, F8_E8M0, I8, U8, I32 or U32.
double element_load(const void *array, mircuda_dtype dtype, int64_t index);

// Writes BF16, F16, F32 or F8_E4M3, rounding to nearest even; the last saturates. F8_E8M0 takes the
// nearest exponent.
void element_store(void *array, mircuda_dtype dtype, int64_t index, float value);

// The nearest BF16, F16, F32 or F8_E4M3.
double element_round(mircuda_dtype dtype, float value);

// A new array of `count` elements, each rounded to the type `to`. Free it.
void *elements_convert(const void *array, mircuda_dtype from, mircuda_dtype to, int64_t count);

// The largest relative error of rounding a normal number to BF16, F16 or F32.
double element_precision(mircuda_dtype dtype);

// The largest absolute error of rounding `value`, subnormal F16 included.
double element_rounding(mircuda_dtype dtype, double value);

// Zeroed memory for `count` elements of `each` bytes. Ends the program if there is none.
__attribute__((malloc, returns_nonnull)) void *allocate(size_t count, size_t each);

#endif
