// The exercises of block FP8: quantize and refine.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "harness/op_harness.h"

enum { SOURCE, INPUT, CODES, SCALES, LOGITS, WORKSPACE };

static mircuda_status prepare(struct exercise *exercise, int64_t outputs)
{
    const struct exercise_case *asked = &exercise->asked;
    return mircuda_fp8_create(
        exercise->device, mircuda_fp8_params(asked->dtype, asked->layer.recipes[0].inputs, outputs),
        &exercise->fp8);
}

static mircuda_status add_plain(struct exercise *exercise, int index, enum role role,
                                const struct mircuda_matrix *matrix)
{
    RETURN_IF_FAILED(
        exercise_add(exercise, index, role, matrix->codes.dtype, matrix->outputs, matrix->inputs));
    memcpy(guarded_row(&exercise->arrays[index], 0), matrix->codes.data, matrix->codes.bytes);
    return MIRCUDA_OK;
}

static mircuda_status add_tokens(struct exercise *exercise, int index, uint64_t seed)
{
    const struct exercise_case *asked = &exercise->asked;
    exercise->input =
        random_plain(asked->dtype, exercise->tokens, asked->layer.recipes[0].inputs, seed);
    return add_plain(exercise, index, READ, &exercise->input);
}

static mircuda_status open_quantize(struct exercise *exercise)
{
    return prepare(exercise, exercise->asked.max_tokens);
}

static mircuda_status begin_quantize(struct exercise *exercise, uint64_t seed)
{
    RETURN_IF_FAILED(add_tokens(exercise, SOURCE, seed));
    const int64_t rows = exercise->tokens, inputs = exercise->input.inputs;
    RETURN_IF_FAILED(exercise_add(exercise, CODES, WRITTEN, MIRCUDA_U8, rows, inputs));
    return exercise_add(exercise, SCALES, WRITTEN, MIRCUDA_F32, rows,
                        howmany(inputs, MIRCUDA_FP8_BLOCK));
}

static mircuda_status launch_quantize(const struct exercise *exercise, const struct binding *to)
{
    return mircuda_fp8_quantize(
        exercise->fp8,
        mircuda_fp8_quantize_call(to->at[SOURCE], to->at[CODES], to->at[SCALES], to->stream));
}

static struct trial_verdict compare_bytes(const char *name, const struct guarded *got,
                                          const struct mircuda_tensor *expected)
{
    const uint8_t *a = guarded_row(got, 0), *b = expected->data;
    struct trial_verdict verdict = {true};
    for (size_t i = 0; verdict.passed && i < expected->bytes; i++)
        if (!(verdict.passed = a[i] == b[i]))
            snprintf(verdict.text, sizeof verdict.text, "%s: expected %02x at byte %zu, got %02x",
                     name, b[i], i, a[i]);
    return verdict;
}

static struct trial_verdict judge_quantize(struct exercise *exercise)
{
    struct mircuda_matrix expected = reference_fp8_quantize(&exercise->input);
    struct trial_verdict verdict =
        compare_bytes("scales", &exercise->arrays[SCALES], &expected.scales);
    if (verdict.passed)
        verdict = compare_bytes("codes", &exercise->arrays[CODES], &expected.codes);
    random_matrix_free(&expected);
    return verdict;
}

const struct exercise_kind quantize_kind = {"quantize", open_quantize, begin_quantize,
                                            launch_quantize, judge_quantize};

static mircuda_status open_refine(struct exercise *exercise)
{
    const struct random_recipe *shape = exercise->asked.layer.recipes;
    exercise->original =
        random_plain(exercise->asked.dtype, shape->outputs, shape->inputs, ~shape->seed);
    return prepare(exercise, shape->outputs);
}

static size_t refine_scratch(const struct exercise *exercise, int64_t tokens)
{
    return mircuda_fp8_refine_scratch_bytes(exercise->fp8, tokens);
}

static mircuda_status begin_refine(struct exercise *exercise, uint64_t seed)
{
    RETURN_IF_FAILED(add_plain(exercise, SOURCE, CONSTANT, &exercise->original));
    RETURN_IF_FAILED(add_tokens(exercise, INPUT, seed));
    RETURN_IF_FAILED(exercise_add(exercise, LOGITS, UPDATED, exercise->asked.dtype,
                                  exercise->tokens, exercise->original.outputs));
    moe_randomize(&exercise->arrays[LOGITS], ~seed, SPREAD_UNIFORM);
    exercise->old_logits = guarded_snapshot(&exercise->arrays[LOGITS]);
    return exercise_add(exercise, WORKSPACE, SCRATCH, MIRCUDA_U8, 1,
                        refine_scratch(exercise, exercise->tokens));
}

static mircuda_status launch_refine(const struct exercise *exercise, const struct binding *to)
{
    return mircuda_fp8_refine(exercise->fp8,
                              mircuda_fp8_refine_call(to->tokens, to->at[SOURCE], to->at[INPUT],
                                                      to->at[LOGITS], to->at[WORKSPACE],
                                                      to->scratch_bytes, to->stream));
}

struct ranked {
    double logit;
    int64_t row;
};

static int best_first(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    if (a->logit != b->logit)
        return a->logit > b->logit ? -1 : 1;
    return (a->row > b->row) - (a->row < b->row);
}

static struct trial_verdict judge_refine(struct exercise *exercise)
{
    const struct guarded *old = &exercise->old_logits;
    const int64_t rows = old->columns;
    struct reference_value *values =
        reference_logits(&exercise->original, &exercise->input, old->rows);
    struct ranked *order = allocate(rows, sizeof *order);
    for (int64_t token = 0; token < old->rows; token++) {
        for (int64_t row = 0; row < rows; row++)
            order[row] =
                (struct ranked){element_load(guarded_row(old, token), old->dtype, row), row};
        qsort(order, rows, sizeof *order, best_first);
        for (int64_t rank = 0; rank < rows; rank++) {
            struct reference_value *value = &values[token * rows + order[rank].row];
            if (rank < MIRCUDA_REFINED_LOGITS)
                value->allowed += element_rounding(old->dtype, fabs(value->exact) + value->allowed);
            else
                *value = (struct reference_value){order[rank].logit};
        }
    }
    free(order);
    return compare_array(&exercise->arrays[LOGITS], values, INFINITY);
}

const struct exercise_kind refine_kind = {"refine",      open_refine,  begin_refine,
                                          launch_refine, judge_refine, refine_scratch};
