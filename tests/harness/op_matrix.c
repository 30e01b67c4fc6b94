// The exercises over one packed matrix: linear, dequantize and the head.
#include <math.h>
#include <stdlib.h>

#include "harness/op_harness.h"

enum { INPUT, RESIDUAL, NORM_WEIGHT, OUTPUT, IDS, RECOMPUTED, WORKSPACE };

static mircuda_status pack(struct exercise *exercise)
{
    return trial_open(&exercise->trial, exercise->device, &exercise->asked.layer);
}

static mircuda_status open_linear(struct exercise *exercise)
{
    exercise->asked.layer.options.input_dtype = exercise->asked.dtype;
    return pack(exercise);
}

static mircuda_status begin_linear(struct exercise *exercise, uint64_t seed)
{
    struct trial_run *run = &exercise->run;
    RETURN_IF_FAILED(
        trial_begin(&exercise->trial, &(struct trial_call){exercise->tokens, seed}, run));
    exercise_borrow(exercise, INPUT, READ, &run->input);
    exercise_borrow(exercise, RESIDUAL, READ, &run->residual);
    exercise_borrow(exercise, NORM_WEIGHT, CONSTANT, &run->norm_weight);
    exercise_borrow(exercise, OUTPUT, WRITTEN, &run->output);
    exercise_borrow(exercise, WORKSPACE, SCRATCH, &run->scratch);
    return MIRCUDA_OK;
}

static mircuda_status launch_linear(const struct exercise *exercise, const struct binding *to)
{
    return mircuda_linear_run(
        exercise->trial.linear,
        mircuda_linear_call(exercise->trial.weights, to->tokens, .input = to->at[INPUT],
                            .output = to->at[OUTPUT], .residual = to->at[RESIDUAL],
                            .norm_weight = to->at[NORM_WEIGHT], to->at[WORKSPACE],
                            to->scratch_bytes, to->stream));
}

static struct trial_verdict judge_linear(struct exercise *exercise)
{
    return trial_judge(&exercise->trial, &exercise->run);
}

static size_t linear_scratch(const struct exercise *exercise, int64_t tokens)
{
    return mircuda_linear_scratch_bytes(exercise->trial.linear, tokens);
}

const struct exercise_kind linear_kind = {"linear",      open_linear,  begin_linear,
                                          launch_linear, judge_linear, linear_scratch};

static mircuda_status pack_only(struct exercise *exercise)
{
    exercise->asked.layer.options.input_dtype = MIRCUDA_DTYPE_NONE;
    return pack(exercise);
}

static mircuda_status open_dequantize(struct exercise *exercise)
{
    RETURN_IF_FAILED(pack_only(exercise));
    return mircuda_dequantize_create(
        exercise->device,
        mircuda_dequantize_params(mircuda_weights_layout(exercise->trial.weights),
                                  exercise->asked.dtype),
        &exercise->dequantize);
}

// The first id is the last row's, and some others lie just outside the matrix.
static mircuda_status begin_dequantize(struct exercise *exercise, uint64_t seed)
{
    const struct mircuda_weights_params *source = &exercise->trial.source;
    const bool wide = exercise->asked.wide_ids;
    RETURN_IF_FAILED(
        exercise_add(exercise, IDS, READ, wide ? MIRCUDA_I64 : MIRCUDA_I32, exercise->tokens, 1));
    const int64_t rows = reference_outputs(source);
    for (int64_t i = 0; i < exercise->tokens; i++) {
        const int64_t id = i ? (int64_t)(random_bits(seed, i) % (rows + 2)) - 1 : rows - 1;
        void *place = guarded_row(&exercise->arrays[IDS], i);
        if (wide)
            *(int64_t *)place = id;
        else
            *(int32_t *)place = (int32_t)id;
    }
    return exercise_add(exercise, OUTPUT, WRITTEN, exercise->asked.dtype, exercise->tokens,
                        reference_inputs(source));
}

static mircuda_status launch_dequantize(const struct exercise *exercise, const struct binding *to)
{
    return mircuda_dequantize_run(exercise->dequantize,
                                  mircuda_dequantize_call(exercise->trial.weights, to->at[IDS],
                                                          exercise->arrays[IDS].dtype, to->tokens,
                                                          to->at[OUTPUT], .stream = to->stream));
}

static struct trial_verdict judge_dequantize(struct exercise *exercise)
{
    const struct mircuda_weights_params *source = &exercise->trial.source;
    const struct guarded *output = &exercise->arrays[OUTPUT];
    const int64_t inputs = source->matrices[0]->inputs, first = source->first_input;
    double *weights = allocate(2 * inputs, sizeof *weights), *sizes = weights + inputs;
    struct reference_value *values = allocate(output->rows * output->columns, sizeof *values);
    for (int64_t i = 0; i < output->rows; i++) {
        const void *id = guarded_row(&exercise->arrays[IDS], i);
        int64_t row = exercise->asked.wide_ids ? *(const int64_t *)id : *(const int32_t *)id;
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
    return compare_array(output, values, INFINITY);
}

const struct exercise_kind dequantize_kind = {"dequantize", open_dequantize, begin_dequantize,
                                              launch_dequantize, judge_dequantize};

static mircuda_status open_head(struct exercise *exercise)
{
    const struct exercise_case *asked = &exercise->asked;
    RETURN_IF_FAILED(pack_only(exercise));
    exercise->original = random_original(exercise->trial.source.matrices[0], asked->dtype, 0.025);
    return head_open(&exercise->head, &(struct head_case){&exercise->trial, &exercise->original,
                                                          .options.max_tokens = asked->max_tokens,
                                                          .options.top_k = asked->top_k});
}

static mircuda_status begin_head(struct exercise *exercise, uint64_t seed)
{
    struct head_run *run = &exercise->head_run;
    exercise->input =
        random_plain(exercise->asked.dtype, exercise->tokens, exercise->original.inputs, seed);
    RETURN_IF_FAILED(head_begin(&exercise->head, &exercise->input, exercise->tokens,
                                (struct placement){0}, run));
    exercise_borrow(exercise, INPUT, READ, &run->input);
    exercise_borrow(exercise, IDS, WRITTEN, &run->ids);
    exercise_borrow(exercise, OUTPUT, WRITTEN, &run->logits);
    exercise_borrow(exercise, RECOMPUTED, WRITTEN, &run->recomputed);
    exercise_borrow(exercise, WORKSPACE, SCRATCH, &run->scratch);
    return MIRCUDA_OK;
}

static mircuda_status launch_head(const struct exercise *exercise, const struct binding *to)
{
    return mircuda_head_run(exercise->head.head,
                            mircuda_head_call(exercise->head.weights, to->tokens, to->at[INPUT],
                                              .ids = to->at[IDS], to->at[OUTPUT],
                                              to->at[RECOMPUTED], to->at[WORKSPACE],
                                              to->scratch_bytes, to->stream));
}

static struct trial_verdict judge_head(struct exercise *exercise)
{
    return head_judge(&exercise->head, &exercise->head_run);
}

static size_t head_scratch(const struct exercise *exercise, int64_t tokens)
{
    return mircuda_head_scratch_bytes(exercise->head.head, tokens);
}

const struct exercise_kind head_kind = {"head",      open_head,  begin_head,
                                        launch_head, judge_head, head_scratch};
