// The checks that operations share, most of them of a caller's array of rows in device memory.
#ifndef MC_OPS_CHECKS_H
#define MC_OPS_CHECKS_H

#include "mircuda/linear.h"
#include "runtime/arena.h"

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

// The first `written` arrays overlap none of the others.
mircuda_status mc_require_all_apart(const struct mc_rows *arrays, size_t written, size_t count);

// The residual, or nothing if it is the output.
struct mc_rows mc_unless_in_place(struct mc_rows residual, const struct mc_rows *output);

// Rows that must be there if the operation was `prepared` for them, and else NULL.
mircuda_status mc_check_optional(struct mc_rows *rows, bool prepared);

// Rows that kernels read 16 bytes at a time, if their width allows it.
mircuda_status mc_require_vector_rows(const struct mc_rows *rows);

// Checks the caller's scratch, and describes the part of it that is `needed`.
mircuda_status mc_check_scratch(struct mc_rows *scratch, void *data, size_t bytes, size_t needed);

// Fills in the default. A token makes `rows_per_token` rows.
mircuda_status mc_check_max_tokens(int64_t *max_tokens, int rows_per_token);
mircuda_status mc_check_tokens(int64_t tokens, int64_t max_tokens);

mircuda_status mc_require_half_type(const char *name, mircuda_dtype dtype);
mircuda_status mc_require_float_type(const char *name, mircuda_dtype dtype);
mircuda_status mc_check_activation(const mircuda_layout *layout, mircuda_activation activation,
                                   float limit);
mircuda_status mc_check_activations(mircuda_activations activations);
mircuda_status mc_check_norm(bool has_norm, bool adds_one, float epsilon);
mircuda_status mc_require_norm_weight_aligned(const void *weight);

#endif
