// The lists of cases that tests of every operation go through, and what they are built from.
#ifndef TEST_KERNEL_CASES_H
#define TEST_KERNEL_CASES_H

#include "harness/jobs.h"

// Small calls that between them launch every kernel, and take every path through an operation. Each
// is meant for `max_tokens` tokens.
enum { KERNEL_CASES = 42 };
struct op_case kernel_case(int index);

// Each way to call an operation, `bits_only`, for tests of what goes on around a call. One token
// and the most take both kinds of matrix kernel, and both paths through the experts.
enum { OPERATION_CASES = 13, OPERATION_TOKENS = 50 };
struct op_case operation_case(int index);

// Cases to adjust, with the common matrix under BF16. The MoE layer has nothing but its experts.
struct op_case matrix_op_case(const struct op_kind *kind, int64_t tokens, int64_t inputs,
                              int64_t outputs);
struct op_case moe_op_case(const struct op_kind *kind, int64_t tokens, int64_t hidden,
                           int64_t width, int32_t experts, int32_t top_k);

// What a few sequences' positions are split over. A portable device has no clusters, and takes one
// block instead.
enum attention_path { IN_ONE_BLOCK, IN_A_CLUSTER, BY_STREAM_K, ATTENTION_PATHS };

// With norm, rotation and sinks, one new token and pages of 16 positions. Paths share their
// kernels.
struct op_case attention_op_case(enum attention_path path, int64_t sequences);

// Adjustments.
struct op_case gathered(struct op_case asked);   // act-order
struct op_case with_fp8(struct op_case asked);   // block FP8, of the input too
struct op_case with_norm(struct op_case asked);  // and a residual
struct op_case from_input(struct op_case asked); // with a shared expert and a residual
struct op_case with_new_tokens(int32_t count, struct op_case asked);
struct op_case of_type(mircuda_dtype dtype, struct op_case asked);
struct op_case of_kind(mircuda_experts_kind kind, struct op_case asked);

#endif
