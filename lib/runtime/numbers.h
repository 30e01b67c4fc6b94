// Small arithmetic that every folder needs.
#ifndef MC_NUMBERS_H
#define MC_NUMBERS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static inline int64_t ceil_div(int64_t value, int64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

static inline int64_t round_up(int64_t value, int64_t multiple)
{
    return ceil_div(value, multiple) * multiple;
}

// `bytes` is a power of two.
static inline bool is_aligned(const void *pointer, size_t bytes)
{
    return ((uintptr_t)pointer & (bytes - 1)) == 0;
}

#endif
