// Small calls that between them launch every kernel, and take every path through an operation.
#ifndef TEST_KERNEL_CASES_H
#define TEST_KERNEL_CASES_H

#include "harness/op_harness.h"

enum { REPERTOIRE = 22 };

// Each is meant for a call of `max_tokens` tokens.
struct exercise_case repertoire(int index);

// Cases to adjust, with the common matrix under BF16. The mixture has nothing but its experts.
struct exercise_case matrix_case(const struct exercise_kind *kind, int64_t tokens, int64_t inputs,
                                 int64_t outputs);
struct exercise_case mixture_case(const struct exercise_kind *kind, int64_t tokens, int64_t hidden,
                                  int64_t width, int32_t experts, int32_t top_k);

// Adjustments.
struct exercise_case gathered(struct exercise_case asked);   // act-order
struct exercise_case with_fp8(struct exercise_case asked);   // block FP8, of the input too
struct exercise_case with_norm(struct exercise_case asked);  // and a residual
struct exercise_case from_input(struct exercise_case asked); // with a shared expert and a residual
struct exercise_case of_type(mircuda_dtype dtype, struct exercise_case asked);
struct exercise_case of_kind(mircuda_experts_kind kind, struct exercise_case asked);

#endif
