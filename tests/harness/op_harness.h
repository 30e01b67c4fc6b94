// Any operation behind one interface: a random call, its launch on any memory, and its verdict.
#ifndef TEST_OP_HARNESS_H
#define TEST_OP_HARNESS_H

#include "harness/jobs.h"
#include "mircuda/mircuda.h"
#include "verify/head.h"

struct exercise;

// The memory of one launch. Its arrays are dense, and in the order of the exercise's operands.
enum { MOST_OPERANDS = MOE_ARRAYS };
struct binding {
    int64_t tokens;
    void *at[MOST_OPERANDS];
    size_t scratch_bytes;
    void *stream;
};

struct exercise_kind {
    const char *name;
    mircuda_status (*open)(struct exercise *exercise);
    mircuda_status (*begin)(struct exercise *exercise, uint64_t seed);
    mircuda_status (*launch)(const struct exercise *exercise, const struct binding *binding);
    struct trial_verdict (*judge)(struct exercise *exercise);
    size_t (*scratch_bytes)(const struct exercise *exercise, int64_t tokens); // optional
};

// The tokens of dequantize are row ids. Those of quantize are the source's rows, and it can only be
// launched with `max_tokens` of them.
extern const struct exercise_kind linear_kind, dequantize_kind, head_kind, moe_kind, experts_kind,
    select_kind, normalize_kind, quantize_kind, refine_kind;

struct exercise_case {
    const struct exercise_kind *kind;
    int64_t max_tokens;
    mircuda_dtype dtype;
    struct trial_case layer; // normalize, quantize and refine take only its shape
    struct moe_case mixture; // select takes only its routing
    mircuda_experts_kind experts;
    int32_t top_k;    // of a head
    float multiplier; // of normalize
    bool wide_ids;    // of dequantize
};

// From READ to WRITTEN, an array has an equal share for each token.
enum role { ABSENT, CONSTANT, READ, UPDATED, WRITTEN, SCRATCH };

struct exercise {
    struct exercise_case asked;
    struct job *job; // for reports
    mircuda_device *device;
    void *stream;

    int64_t tokens;
    struct operand {
        struct guarded *array;
        enum role role;
    } operands[MOST_OPERANDS];

    // Each kind uses a few of these.
    struct guarded arrays[MOST_OPERANDS], old_logits;
    struct mircuda_matrix original, input;
    struct trial trial;
    struct trial_run run;
    struct moe_trial moe;
    struct moe_run moe_run;
    struct select_trial select;
    struct head_trial head;
    struct head_run head_run;
    mircuda_dequantize *dequantize;
    mircuda_experts *experts;
    mircuda_normalize *normalize;
    mircuda_fp8 *fp8;
};

// Those that return a bool report a failure to the job. Close the exercise after a failure too, and
// do not move it in between.
bool exercise_open(struct exercise *exercise, struct job *job, struct exercise_case asked);
bool exercise_begin(struct exercise *exercise, int64_t tokens, uint64_t seed);
bool exercise_launch(const struct exercise *exercise, const struct binding *binding);
bool exercise_judge(struct exercise *exercise); // what is in its own arrays
void exercise_close(struct exercise *exercise);

bool exercise_check(struct exercise *exercise); // launches on its own arrays, and judges
struct binding exercise_binding(const struct exercise *exercise);
size_t exercise_scratch_bytes(const struct exercise *exercise, int64_t tokens);

static inline size_t operand_bytes(const struct operand *operand)
{
    return operand->role ? operand->array->rows * guarded_row_bytes(operand->array) : 0;
}

// For the kinds. An array that a kind adds is uploaded after its begin(), and downloaded before its
// judge(). One without columns is absent.
mircuda_status exercise_add(struct exercise *exercise, int index, enum role role,
                            mircuda_dtype dtype, int64_t rows, int64_t columns);
void exercise_borrow(struct exercise *exercise, int index, enum role role, struct guarded *array);

// Holds all of a downloaded array against `values`, and frees them.
struct trial_verdict compare_array(const struct guarded *array, struct reference_value *values,
                                   double l2_limit);

// A plain matrix with elements of unit scale.
struct mircuda_matrix random_plain(mircuda_dtype dtype, int64_t rows, int64_t columns,
                                   uint64_t seed);

#endif
