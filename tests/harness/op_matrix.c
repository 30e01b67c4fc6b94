// The operations over one packed matrix: linear, dequantize and the head.
#include <math.h>
#include <stdlib.h>

#include "harness/op_harness.h"

mircuda_status op_pack(struct job *job, mircuda_dtype linear_dtype)
{
    job->asked.layer.options.input_dtype = linear_dtype;
    return trial_open(&job->trial, job->device, &job->asked.layer);
}

static mircuda_status open_linear(struct job *job)
{
    return op_pack(job, job->asked.dtype);
}

static mircuda_status begin_linear(struct job *job)
{
    struct trial_run *run = &job->run;
    RETURN_IF_FAILED(trial_begin(&job->trial, &job->call, run));
    op_borrow(job, OP_INPUT, READ, &run->input);
    op_borrow(job, OP_RESIDUAL, READ, &run->residual);
    op_borrow(job, OP_NORM_WEIGHT, CONSTANT, &run->norm_weight);
    op_borrow(job, OP_OUTPUT, WRITTEN, &run->output);
    op_borrow(job, OP_SCRATCH, SCRATCH, &run->scratch);
    return MIRCUDA_OK;
}

// The run's call gives the weights, the strides and what to prefetch.
static mircuda_status launch_linear(const struct job *job, const struct binding *to)
{
    struct mircuda_linear_call call = job->run.call;
    call.tokens = to->tokens;
    call.input = to->at[OP_INPUT];
    call.output = to->at[OP_OUTPUT];
    call.residual = to->at[job->run.asked.in_place ? OP_OUTPUT : OP_RESIDUAL];
    call.norm_weight = to->at[OP_NORM_WEIGHT];
    call.scratch = to->at[OP_SCRATCH];
    call.scratch_bytes = to->scratch_bytes;
    call.stream = to->stream;
    return mircuda_linear_run(job->trial.linear, &call);
}

static struct trial_verdict judge_linear(struct job *job)
{
    return trial_judge(&job->trial, &job->run);
}

static size_t linear_scratch(const struct job *job, int64_t tokens)
{
    return mircuda_linear_scratch_bytes(job->trial.linear, tokens);
}

const struct op_kind linear_op = {"linear",      open_linear,  begin_linear,
                                  launch_linear, judge_linear, linear_scratch};

static mircuda_status open_dequantize(struct job *job)
{
    RETURN_IF_FAILED(op_pack(job, MIRCUDA_DTYPE_NONE));
    return mircuda_dequantize_create(
        job->device,
        mircuda_dequantize_params(mircuda_weights_layout(job->trial.weights), job->asked.dtype),
        &job->dequantize);
}

// The first id is the last row's, and some others lie just outside the matrix.
static mircuda_status begin_dequantize(struct job *job)
{
    const struct mircuda_weights_params *source = &job->trial.source;
    const mircuda_dtype id_dtype = job->asked.id_dtype;
    const int64_t tokens = job->call.tokens, rows = reference_outputs(source);
    RETURN_IF_FAILED(op_add(job, OP_IDS, READ, id_dtype, tokens, id_dtype ? 1 : 0));
    for (int64_t i = 0; id_dtype && i < tokens; i++)
        op_store(job, OP_IDS, i, 0,
                 i ? (int64_t)(random_bits(job->call.seed, i) % (rows + 2)) - 1 : rows - 1);
    return op_add(job, OP_OUTPUT, WRITTEN, job->asked.dtype, tokens, reference_inputs(source));
}

static mircuda_status launch_dequantize(const struct job *job, const struct binding *to)
{
    return mircuda_dequantize_run(
        job->dequantize,
        mircuda_dequantize_call(job->trial.weights, to->at[OP_IDS], job->asked.id_dtype, to->tokens,
                                to->at[OP_OUTPUT],
                                guarded_stride_argument(op_array(job, OP_OUTPUT)), to->stream));
}

static struct trial_verdict judge_dequantize(struct job *job)
{
    const struct mircuda_weights_params *source = &job->trial.source;
    const struct guarded *output = op_array(job, OP_OUTPUT);
    const int64_t inputs = source->matrices[0]->inputs, first = source->first_input;
    double *weights = allocate(2 * inputs, sizeof *weights), *sizes = weights + inputs;
    struct reference_value *values = allocate(output->rows * output->columns, sizeof *values);
    for (int64_t i = 0; i < output->rows; i++) {
        int64_t row = job->asked.id_dtype ? (int64_t)op_load(job, OP_IDS, i, 0) : i;
        const struct mircuda_matrix *matrix = reference_find_row(source, &row);
        if (!matrix)
            continue;
        reference_decode_row(matrix, row, weights, sizes);
        for (int64_t k = first; k < first + output->columns; k++)
            values[i * output->columns + k - first] = (struct reference_value){
                weights[k], element_rounding(output->dtype, weights[k]) +
                                4 * element_rounding(MIRCUDA_F32, sizes[k])};
    }
    free(weights);
    return compare_array(output, values, job->asked.l2_limit ? job->asked.l2_limit : INFINITY,
                         NULL);
}

const struct op_kind dequantize_op = {"dequantize", open_dequantize, begin_dequantize,
                                      launch_dequantize, judge_dequantize};

static mircuda_status open_head(struct job *job)
{
    const struct op_case *asked = &job->asked;
    RETURN_IF_FAILED(op_pack(job, MIRCUDA_DTYPE_NONE));
    job->original = random_original(job->trial.source.matrices[0], asked->dtype, 0.025);
    return head_open(&job->head, &(struct head_case){&job->trial, &job->original,
                                                     .options.max_tokens = asked->max_tokens,
                                                     .options.top_k = asked->top_k});
}

// With `bits_only`, a call measures its own error norms first, and does not count what it
// recomputes.
static mircuda_status begin_head(struct job *job)
{
    struct head_run *run = &job->head_run;
    const int64_t tokens = job->call.tokens;
    job->input = random_plain(job->asked.dtype, tokens, job->original.inputs, job->call.seed);
    RETURN_IF_FAILED(head_begin(&job->head, &job->input, tokens, (struct placement){0}, run));
    op_borrow(job, OP_ORIGINAL, CONSTANT, &job->head.original);
    op_borrow(job, OP_INPUT, READ, &run->input);
    op_borrow(job, OP_IDS, WRITTEN, &run->ids);
    op_borrow(job, OP_OUTPUT, WRITTEN, &run->logits);
    op_borrow(job, OP_SCRATCH, SCRATCH, &run->scratch);
    if (job->asked.bits_only)
        return op_add(job, OP_SCALES, WRITTEN, MIRCUDA_F32, 1, job->original.outputs);
    op_borrow(job, OP_SECOND_OUTPUT, WRITTEN, &run->recomputed);
    return MIRCUDA_OK;
}

static mircuda_status launch_head(const struct job *job, const struct binding *to)
{
    struct mircuda_head_weights weights = job->head.weights;
    weights.original = to->at[OP_ORIGINAL];
    if (job->asked.bits_only) {
        weights.error_norms = to->at[OP_SCALES];
        RETURN_IF_FAILED(mircuda_head_measure(job->head.head, &weights, to->stream));
    }
    return mircuda_head_run(job->head.head,
                            mircuda_head_call(weights, to->tokens, to->at[OP_INPUT],
                                              .ids = to->at[OP_IDS], to->at[OP_OUTPUT],
                                              to->at[OP_SECOND_OUTPUT], to->at[OP_SCRATCH],
                                              to->scratch_bytes, to->stream));
}

static struct trial_verdict judge_head(struct job *job)
{
    return head_judge(&job->head, &job->head_run);
}

static size_t head_scratch(const struct job *job, int64_t tokens)
{
    return mircuda_head_scratch_bytes(job->head.head, tokens);
}

const struct op_kind head_op = {"head",      open_head,  begin_head,
                                launch_head, judge_head, head_scratch};
