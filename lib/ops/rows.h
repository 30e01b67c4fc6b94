// A caller's array of rows in device memory, and the checks that every operation makes of one.
#ifndef MC_ROWS_H
#define MC_ROWS_H

#include "mircuda/base.h"

struct mc_rows {
    const char *name;
    const void *data;
    int64_t count, width, stride; // in elements; checking turns a stride of 0 into the width
    int64_t element_bytes;
};

mircuda_status mc_check_rows(struct mc_rows *rows);

// Whether the start of every row is aligned to `bytes`.
bool mc_rows_aligned(const struct mc_rows *rows, int64_t bytes);

// Rows of one stride may interleave, as column ranges of one wider array do. Arrays without data
// overlap nothing.
mircuda_status mc_require_apart(const struct mc_rows *a, const struct mc_rows *b);

mircuda_status mc_require_float_type(const char *name, mircuda_dtype dtype);

#endif
