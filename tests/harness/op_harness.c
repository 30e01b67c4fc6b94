// What all kinds of exercise share.
#include "harness/op_harness.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void name_job(const struct exercise *exercise)
{
    const struct exercise_case *asked = &exercise->asked;
    const struct trial_label details =
        asked->kind == &select_kind       ? select_label(&asked->mixture.recipe.routing)
        : asked->mixture.recipe.up.format ? moe_label(&asked->mixture, NULL)
                                          : trial_label(&asked->layer, NULL);
    struct trial_label *label = &exercise->job->label;
    snprintf(label->text, sizeof label->text, "%s of %" PRId64 " %s tokens, %.600s",
             asked->kind->name, exercise->tokens, mircuda_dtype_name(asked->dtype), details.text);
}

bool exercise_open(struct exercise *exercise, struct job *job, struct exercise_case asked)
{
    asked.layer.options.max_tokens = asked.mixture.options.max_tokens = asked.max_tokens;
    asked.mixture.options.dtype = asked.dtype;
    *exercise = (struct exercise){asked, job, job->device};
    name_job(exercise);
    if (!job_ok(job, asked.kind->open(exercise)))
        return false;
    exercise->stream = exercise->moe.stream ? exercise->moe.stream : exercise->trial.stream;
    return true;
}

static void end_call(struct exercise *exercise)
{
    for (int i = 0; i < MOST_OPERANDS; i++) {
        guarded_destroy(&exercise->arrays[i]);
        exercise->operands[i] = (struct operand){0};
    }
    guarded_destroy(&exercise->old_logits);
    trial_end(&exercise->run);
    moe_end(&exercise->moe_run);
    select_close(&exercise->select);
    head_end(&exercise->head_run);
    random_matrix_free(&exercise->input);
}

void exercise_close(struct exercise *exercise)
{
    end_call(exercise);
    mircuda_dequantize_destroy(exercise->dequantize);
    mircuda_experts_destroy(exercise->experts);
    mircuda_normalize_destroy(exercise->normalize);
    mircuda_fp8_destroy(exercise->fp8);
    head_close(&exercise->head);
    random_matrix_free(&exercise->original);
    moe_close(&exercise->moe);
    trial_close(&exercise->trial);
}

void exercise_borrow(struct exercise *exercise, int index, enum role role, struct guarded *array)
{
    exercise->operands[index] = (struct operand){array, array->data ? role : ABSENT};
}

mircuda_status exercise_add(struct exercise *exercise, int index, enum role role,
                            mircuda_dtype dtype, int64_t rows, int64_t columns)
{
    struct guarded *array = &exercise->arrays[index];
    if (columns)
        RETURN_IF_FAILED(guarded_create(array, exercise->device, exercise->stream, dtype, rows,
                                        columns, (struct placement){0}));
    exercise_borrow(exercise, index, role, array);
    return MIRCUDA_OK;
}

bool exercise_begin(struct exercise *exercise, int64_t tokens, uint64_t seed)
{
    end_call(exercise);
    exercise->tokens = tokens;
    name_job(exercise);
    mircuda_status status = exercise->asked.kind->begin(exercise, seed);
    for (int i = 0; i < MOST_OPERANDS && !status; i++)
        status = guarded_upload(&exercise->arrays[i]);
    return job_ok(exercise->job, status);
}

size_t exercise_scratch_bytes(const struct exercise *exercise, int64_t tokens)
{
    const struct exercise_kind *kind = exercise->asked.kind;
    return kind->scratch_bytes ? kind->scratch_bytes(exercise, tokens) : 0;
}

struct binding exercise_binding(const struct exercise *exercise)
{
    struct binding binding = {exercise->tokens,
                              .scratch_bytes = exercise_scratch_bytes(exercise, exercise->tokens),
                              exercise->stream};
    for (int i = 0; i < MOST_OPERANDS; i++)
        if (exercise->operands[i].role)
            binding.at[i] = exercise->operands[i].array->data;
    return binding;
}

bool exercise_launch(const struct exercise *exercise, const struct binding *binding)
{
    return job_ok(exercise->job, exercise->asked.kind->launch(exercise, binding));
}

bool exercise_judge(struct exercise *exercise)
{
    const char *overrun = NULL;
    for (int i = 0; i < MOST_OPERANDS; i++) {
        if (exercise->operands[i].role < UPDATED)
            continue;
        if (!job_ok(exercise->job, guarded_download(&exercise->arrays[i])))
            return false;
        if (!guarded_intact(&exercise->arrays[i]))
            overrun = "an array";
    }
    return job_passed(exercise->job, trial_overrun(exercise->asked.kind->judge(exercise), overrun));
}

bool exercise_check(struct exercise *exercise)
{
    const struct binding binding = exercise_binding(exercise);
    return exercise_launch(exercise, &binding) && exercise_judge(exercise);
}

struct trial_verdict compare_array(const struct guarded *array, struct reference_value *values,
                                   double l2_limit)
{
    struct reference_tally tally = {0};
    for (int64_t at = 0; at < array->rows * array->columns; at++)
        reference_compare(&tally, at / array->columns, at % array->columns,
                          element_load(guarded_row(array, 0), array->dtype, at), values[at]);
    free(values);
    return trial_summary(&tally, l2_limit);
}

struct mircuda_matrix random_plain(mircuda_dtype dtype, int64_t rows, int64_t columns,
                                   uint64_t seed)
{
    const struct mircuda_matrix matrix = plain_matrix(dtype, rows, columns);
    for (int64_t i = 0; i < rows * columns; i++)
        plain_store(&matrix, 0, i, random_bell(random_bits(seed, i)));
    return matrix;
}
