// What all kinds of operation share.
#include "harness/op_harness.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

mircuda_status op_open(struct job *job, struct op_case asked)
{
    op_close(job);
    asked.layer.options.max_tokens = asked.moe.options.max_tokens = asked.max_tokens;
    asked.moe.options.dtype = asked.dtype;
    job->asked = asked;
    RETURN_IF_FAILED(asked.kind->open(job));
    job->stream = job->moe.stream     ? job->moe.stream
                  : job->trial.stream ? job->trial.stream
                                      : job->attention.stream;
    if (!job->stream && asked.bits_only) {
        RETURN_IF_FAILED(mircuda_stream_create(job->device, &job->own_stream));
        job->stream = job->own_stream;
    }
    return MIRCUDA_OK;
}

// NOLINTNEXTLINE(misc-no-recursion): a job has a few children
void op_close(struct job *job)
{
    while (job->child) {
        struct job *child = job->child;
        job->child = child->sibling;
        op_close(child);
        free(child);
    }
    op_end(job);
    for (int i = 0; i < OPERANDS; i++)
        guarded_destroy(&job->kept[i]);
    if (!job->shares) {
        mircuda_dequantize_destroy(job->dequantize);
        mircuda_experts_destroy(job->experts);
        mircuda_normalize_destroy(job->normalize);
        mircuda_fp8_destroy(job->fp8);
        head_close(&job->head);
        attention_close(&job->attention);
        random_matrix_free(&job->original);
        moe_close(&job->moe);
        trial_close(&job->trial);
    }
    if (job->own_stream)
        mircuda_stream_destroy(job->device, job->own_stream);
    *job = (struct job){job->index, job->portable, job->device, .sibling = job->sibling};
}

struct job *op_spawn(struct job *job, bool shares)
{
    struct job *child = allocate(1, sizeof *child);
    memcpy(child, job, shares ? offsetof(struct job, own_stream) : offsetof(struct job, asked));
    child->shares = shares;
    child->sibling = job->child;
    return job->child = child;
}

void op_end(struct job *job)
{
    for (int i = 0; i < OPERANDS; i++) {
        guarded_destroy(&job->arrays[i]);
        job->operands[i] = (struct operand){0};
    }
    guarded_destroy(&job->before);
    trial_end(&job->run);
    moe_end(&job->moe_run);
    select_close(&job->select);
    head_end(&job->head_run);
    attention_end(&job->attention_run);
    random_matrix_free(&job->input);
}

void op_borrow(struct job *job, enum operand_id id, enum role role, struct guarded *array)
{
    job->operands[id] = (struct operand){array, array->data ? role : ABSENT};
}

mircuda_status op_add(struct job *job, enum operand_id id, enum role role, mircuda_dtype dtype,
                      int64_t rows, int64_t columns)
{
    const struct placement placements[OPERANDS] = {[OP_INPUT] = job->call.input,
                                                   [OP_ORIGINAL] = job->call.input,
                                                   [OP_OUTPUT] = job->call.output};
    if (columns)
        RETURN_IF_FAILED(guarded_create(&job->arrays[id], job->device, job->stream, dtype, rows,
                                        columns, placements[id]));
    op_borrow(job, id, role, &job->arrays[id]);
    return MIRCUDA_OK;
}

static mircuda_status upload(struct job *job, const struct operand *operand)
{
    if (operand->role >= WRITTEN)
        guarded_poison(operand->array);
    if (operand->role == UPDATED) {
        guarded_destroy(&job->before);
        job->before = guarded_snapshot(operand->array);
    }
    return operand->role ? guarded_upload(operand->array) : MIRCUDA_OK;
}

mircuda_status op_begin(struct job *job, struct trial_call call, const struct moe_call *routed)
{
    op_end(job);
    job->call = call;
    job->moe_call =
        routed ? *routed : (struct moe_call){call.tokens, call.seed, call.seed % SPREADS};
    RETURN_IF_FAILED(job->asked.kind->begin(job));
    if (!op_array(job, OP_SCRATCH))
        RETURN_IF_FAILED(
            op_add(job, OP_SCRATCH, SCRATCH, MIRCUDA_U8, 1, op_scratch_bytes(job, call.tokens)));
    for (int i = 0; i < OPERANDS; i++)
        if (job->arrays[i].data)
            RETURN_IF_FAILED(upload(job, &job->operands[i]));
    return MIRCUDA_OK;
}

mircuda_status op_upload(struct job *job)
{
    for (int i = 0; i < OPERANDS; i++)
        RETURN_IF_FAILED(upload(job, &job->operands[i]));
    return MIRCUDA_OK;
}

size_t op_scratch_bytes(const struct job *job, int64_t tokens)
{
    return job->asked.kind->scratch_bytes ? job->asked.kind->scratch_bytes(job, tokens) : 0;
}

struct binding op_binding(const struct job *job)
{
    struct binding binding = {.tokens = job->call.tokens,
                              .scratch_bytes = operand_bytes(&job->operands[OP_SCRATCH]),
                              .stream = job->stream};
    for (int i = 0; i < OPERANDS; i++)
        if (job->operands[i].role)
            binding.at[i] = op_array(job, i)->data;
    return binding;
}

mircuda_status op_launch(const struct job *job, const struct binding *to)
{
    return job->asked.kind->launch(job, to);
}

struct trial_verdict op_judge(struct job *job)
{
    const char *overrun = NULL;
    for (int i = 0; i < OPERANDS; i++) {
        if (job->operands[i].role < UPDATED)
            continue;
        const mircuda_status status = guarded_download(&job->arrays[i]);
        if (status)
            return trial_failure(status);
        if (!guarded_intact(&job->arrays[i]))
            overrun = i == OP_SCRATCH ? "the scratch" : "a result";
    }
    return trial_overrun(job->asked.kind->judge(job), overrun);
}

struct trial_label op_label(const struct job *job)
{
    const struct op_case *asked = &job->asked;
    const bool begun = job->call.tokens;
    const struct trial_label details =
        asked->kind == &attention_op
            ? attention_label(&job->attention.params, begun ? &job->attention_run.asked : NULL)
        : asked->kind == &select_op   ? select_label(&asked->moe.recipe.routing)
        : asked->moe.recipe.up.format ? moe_label(&asked->moe, begun ? &job->moe_call : NULL)
                                      : trial_label(&asked->layer, begun ? &job->call : NULL);
    struct trial_label label = {""};
    if (asked->kind)
        snprintf(label.text, sizeof label.text, "%s of %" PRId64 " %s tokens, %.700s",
                 asked->kind->name, job->call.tokens, mircuda_dtype_name(asked->dtype),
                 details.text);
    return label;
}

void *op_row(const struct job *job, enum operand_id id, int64_t row)
{
    return guarded_row(op_array(job, id), row);
}

double op_load(const struct job *job, enum operand_id id, int64_t row, int64_t column)
{
    const void *values = op_row(job, id, row);
    const mircuda_dtype dtype = op_array(job, id)->dtype;
    return dtype == MIRCUDA_I64 ? (double)((const int64_t *)values)[column]
                                : element_load(values, dtype, column);
}

void op_store(const struct job *job, enum operand_id id, int64_t row, int64_t column, double value)
{
    void *values = op_row(job, id, row);
    const mircuda_dtype dtype = op_array(job, id)->dtype;
    if (dtype == MIRCUDA_I64)
        ((int64_t *)values)[column] = (int64_t)value;
    else if (dtype == MIRCUDA_I32)
        ((int32_t *)values)[column] = (int32_t)value;
    else
        element_store(values, dtype, column, (float)value);
}

struct trial_verdict compare_array(const struct guarded *array, struct reference_value *values,
                                   double l2_limit,
                                   void (*adjust)(double *got, struct reference_value *value))
{
    struct reference_tally tally = {0};
    for (int64_t at = 0; at < array->rows * array->columns; at++) {
        const int64_t row = at / array->columns, column = at % array->columns;
        double got = element_load(guarded_row(array, row), array->dtype, column);
        if (adjust)
            adjust(&got, &values[at]);
        reference_compare(&tally, row, column, got, values[at]);
    }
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
