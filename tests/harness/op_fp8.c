// The operations of block FP8: quantize and refine.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "harness/op_harness.h"

static mircuda_status prepare(struct job *job, int64_t outputs)
{
    const struct op_case *asked = &job->asked;
    return mircuda_fp8_create(
        job->device, mircuda_fp8_params(asked->dtype, asked->layer.recipes[0].inputs, outputs),
        &job->fp8);
}

static mircuda_status add_random(struct job *job, enum operand_id id, enum role role, int64_t rows,
                                 uint64_t seed)
{
    const int64_t inputs = job->asked.layer.recipes[0].inputs;
    RETURN_IF_FAILED(op_add(job, id, role, job->asked.dtype, rows, inputs));
    for (int64_t i = 0; i < rows * inputs; i++)
        op_store(job, id, 0, i, random_bell(random_bits(seed, i)));
    return MIRCUDA_OK;
}

// An operand's mirror, which a test may have changed, as the reference takes it.
static struct mircuda_matrix as_matrix(const struct job *job, enum operand_id id)
{
    const struct guarded *array = op_array(job, id);
    return *mircuda_matrix(.format = MIRCUDA_FORMAT_PLAIN, .inputs = array->columns,
                           .outputs = array->rows,
                           .codes = {op_row(job, id, 0),
                                     operand_bytes(&job->operands[id]),
                                     .dtype = array->dtype,
                                     2,
                                     {array->rows, array->columns}});
}

static mircuda_status open_quantize(struct job *job)
{
    return prepare(job, job->asked.max_tokens);
}

// With `bits_only`, every call has all the rows.
static mircuda_status begin_quantize(struct job *job)
{
    const int64_t rows = job->asked.bits_only ? job->asked.max_tokens : job->call.tokens;
    const int64_t inputs = job->asked.layer.recipes[0].inputs;
    RETURN_IF_FAILED(add_random(job, OP_ORIGINAL, READ, rows, job->call.seed));
    RETURN_IF_FAILED(op_add(job, OP_OUTPUT, WRITTEN, MIRCUDA_F8_E4M3, rows, inputs));
    return op_add(job, OP_SCALES, WRITTEN, MIRCUDA_F32, rows, howmany(inputs, MIRCUDA_FP8_BLOCK));
}

static mircuda_status launch_quantize(const struct job *job, const struct binding *to)
{
    return mircuda_fp8_quantize(job->fp8,
                                mircuda_fp8_quantize_call(to->at[OP_ORIGINAL], to->at[OP_OUTPUT],
                                                          to->at[OP_SCALES], to->stream));
}

static struct trial_verdict compare_bytes(const char *name, const uint8_t *got,
                                          const struct mircuda_tensor *tensor)
{
    const uint8_t *expected = tensor->data;
    struct trial_verdict verdict = {true};
    for (size_t i = 0; verdict.passed && i < tensor->bytes; i++)
        if (!(verdict.passed = got[i] == expected[i]))
            snprintf(verdict.text, sizeof verdict.text, "%s: expected %02x at byte %zu, got %02x",
                     name, expected[i], i, got[i]);
    return verdict;
}

static struct trial_verdict judge_quantize(struct job *job)
{
    const struct mircuda_matrix source = as_matrix(job, OP_ORIGINAL);
    struct mircuda_matrix expected = reference_fp8_quantize(&source);
    struct trial_verdict verdict =
        compare_bytes("scales", op_row(job, OP_SCALES, 0), &expected.scales);
    if (verdict.passed)
        verdict = compare_bytes("codes", op_row(job, OP_OUTPUT, 0), &expected.codes);
    random_matrix_free(&expected);
    return verdict;
}

const struct op_kind quantize_op = {"quantize", open_quantize, begin_quantize, launch_quantize,
                                    judge_quantize};

// Refining works in place. With `bits_only`, a linear layer makes the logits anew for each call.
static mircuda_status open_refine(struct job *job)
{
    if (job->asked.bits_only)
        RETURN_IF_FAILED(op_pack(job, job->asked.dtype));
    return prepare(job, job->asked.layer.recipes[0].outputs);
}

static mircuda_status begin_refine(struct job *job)
{
    const struct op_case *asked = &job->asked;
    const struct random_recipe *shape = asked->layer.recipes;
    RETURN_IF_FAILED(add_random(job, OP_ORIGINAL, CONSTANT, shape->outputs, ~shape->seed));
    RETURN_IF_FAILED(add_random(job, OP_INPUT, READ, job->call.tokens, job->call.seed));
    RETURN_IF_FAILED(op_add(job, OP_OUTPUT, asked->bits_only ? WRITTEN : UPDATED, asked->dtype,
                            job->call.tokens, shape->outputs));
    moe_randomize(op_array(job, OP_OUTPUT), ~job->call.seed, SPREAD_UNIFORM);
    return MIRCUDA_OK;
}

static mircuda_status launch_refine(const struct job *job, const struct binding *to)
{
    if (job->asked.bits_only)
        RETURN_IF_FAILED(mircuda_linear_run(
            job->trial.linear,
            mircuda_linear_call(job->trial.weights, to->tokens, to->at[OP_INPUT],
                                .output = to->at[OP_OUTPUT], .scratch = to->at[OP_SCRATCH],
                                to->scratch_bytes, to->stream)));
    return mircuda_fp8_refine(job->fp8, mircuda_fp8_refine_call(to->tokens, to->at[OP_ORIGINAL],
                                                                to->at[OP_INPUT], to->at[OP_OUTPUT],
                                                                to->at[OP_SCRATCH],
                                                                to->scratch_bytes, to->stream));
}

struct ranked {
    double logit; // -infinity for any that is not finite
    int64_t row;
};

// +0 outranks -0.
static int best_first(const void *left, const void *right)
{
    const struct ranked *a = left, *b = right;
    if (a->logit != b->logit)
        return a->logit > b->logit ? -1 : 1;
    if (!signbit(a->logit) != !signbit(b->logit))
        return signbit(a->logit) ? 1 : -1;
    return (a->row > b->row) - (a->row < b->row);
}

// The largest finite logits must be exact, and the others keep their bits.
static struct trial_verdict judge_refine(struct job *job)
{
    const struct mircuda_matrix source = as_matrix(job, OP_ORIGINAL),
                                input = as_matrix(job, OP_INPUT);
    const mircuda_dtype dtype = job->asked.dtype;
    const int64_t rows = source.outputs;
    struct reference_value *values = reference_logits(&source, &input, input.outputs);
    struct ranked *order = allocate(rows, sizeof *order);
    struct reference_tally tally = {0};
    for (int64_t token = 0; token < input.outputs; token++) {
        const uint16_t *got = op_row(job, OP_OUTPUT, token),
                       *old = guarded_row(&job->before, token);
        for (int64_t row = 0; row < rows; row++) {
            const double logit = element_load(old, dtype, row);
            order[row] = (struct ranked){isfinite(logit) ? logit : -INFINITY, row};
        }
        qsort(order, rows, sizeof *order, best_first);
        for (int64_t rank = 0; rank < rows; rank++) {
            const int64_t row = order[rank].row;
            struct reference_value value = values[token * rows + row];
            value.allowed += element_rounding(dtype, fabs(value.exact) + value.allowed);
            if (rank < MIRCUDA_REFINED_LOGITS && isfinite(order[rank].logit))
                reference_compare(&tally, token, row, element_load(got, dtype, row), value);
            else
                reference_compare(&tally, token, row, got[row], (struct reference_value){old[row]});
        }
    }
    free(order);
    free(values);
    return trial_summary(&tally, INFINITY);
}

// Without a linear layer, its share is 0.
static size_t refine_scratch(const struct job *job, int64_t tokens)
{
    return mircuda_fp8_refine_scratch_bytes(job->fp8, tokens) +
           mircuda_linear_scratch_bytes(job->trial.linear, tokens);
}

const struct op_kind refine_op = {"refine",      open_refine,  begin_refine,
                                  launch_refine, judge_refine, refine_scratch};
