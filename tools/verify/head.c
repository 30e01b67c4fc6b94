#include "verify/head.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct placement dense = {0};

mircuda_status upload_plain(struct guarded *to, mircuda_device *device, void *stream,
                            const struct mircuda_matrix *from, const int32_t *rows, int64_t count,
                            struct placement placement)
{
    RETURN_IF_FAILED(
        guarded_create(to, device, stream, from->codes.dtype, count, from->inputs, placement));
#pragma omp parallel for if (count > 4096)
    for (int64_t i = 0; i < count; i++)
        memcpy(guarded_row(to, i), plain_row(from, rows ? rows[i] : i), guarded_row_bytes(to));
    return guarded_upload(to);
}

mircuda_status upload_poison(struct guarded *to, mircuda_device *device, void *stream,
                             mircuda_dtype dtype, int64_t rows, int64_t columns)
{
    RETURN_IF_FAILED(guarded_create(to, device, stream, dtype, rows, columns, dense));
    return guarded_upload(to);
}

mircuda_status head_open(struct head_trial *trial, const struct head_case *asked)
{
    *trial = (struct head_trial){*asked};
    const struct trial *layer = asked->layer;
    struct mircuda_head_params *options = &trial->asked.options;
    options->struct_size = sizeof *options;
    options->dtype = asked->original->codes.dtype;
    options->layout = mircuda_weights_layout(layer->weights);
    options->top_k = options->top_k ? options->top_k : 1;
    RETURN_IF_FAILED(mircuda_head_create(layer->device, options, &trial->head));

    const int64_t rows = mircuda_layout_outputs(options->layout);
    RETURN_IF_FAILED(upload_plain(&trial->original, layer->device, layer->stream, asked->original,
                                  asked->rows, rows, dense));
    RETURN_IF_FAILED(
        upload_poison(&trial->error_norms, layer->device, layer->stream, MIRCUDA_F32, 1, rows));
    trial->weights = (struct mircuda_head_weights){layer->weights, trial->original.data,
                                                   trial->error_norms.data};
    RETURN_IF_FAILED(mircuda_head_measure(trial->head, &trial->weights, layer->stream));
    return guarded_download(&trial->error_norms);
}

void head_close(struct head_trial *trial)
{
    mircuda_head_destroy(trial->head);
    guarded_destroy(&trial->original);
    guarded_destroy(&trial->error_norms);
    *trial = (struct head_trial){0};
}

mircuda_status head_begin(const struct head_trial *trial, const struct mircuda_matrix *tokens,
                          int64_t count, struct placement placement, struct head_run *run)
{
    *run = (struct head_run){.tokens = tokens};
    const struct trial *layer = trial->asked.layer;
    const int top_k = trial->asked.options.top_k;
    const size_t scratch_bytes = mircuda_head_scratch_bytes(trial->head, count);
    RETURN_IF_FAILED(
        upload_plain(&run->input, layer->device, layer->stream, tokens, NULL, count, placement));
    RETURN_IF_FAILED(
        upload_poison(&run->ids, layer->device, layer->stream, MIRCUDA_I32, count, top_k));
    RETURN_IF_FAILED(
        upload_poison(&run->logits, layer->device, layer->stream, MIRCUDA_F32, count, top_k));
    RETURN_IF_FAILED(
        upload_poison(&run->recomputed, layer->device, layer->stream, MIRCUDA_I32, 1, count));
    RETURN_IF_FAILED(
        upload_poison(&run->scratch, layer->device, layer->stream, MIRCUDA_U8, 1, scratch_bytes));
    run->call =
        *mircuda_head_call(.weights = trial->weights, .tokens = count, .input = run->input.data,
                           .input_stride = guarded_stride_argument(&run->input),
                           .ids = run->ids.data, .logits = run->logits.data,
                           .recomputed = run->recomputed.data, .scratch = run->scratch.data,
                           .scratch_bytes = scratch_bytes, .stream = layer->stream);
    return MIRCUDA_OK;
}

mircuda_status head_download(struct head_run *run)
{
    RETURN_IF_FAILED(guarded_download(&run->ids));
    RETURN_IF_FAILED(guarded_download(&run->logits));
    RETURN_IF_FAILED(guarded_download(&run->recomputed));
    return guarded_download(&run->scratch);
}

double head_mean_recomputed(const struct head_run *run, int64_t tokens)
{
    double rows = 0;
    for (int64_t token = 0; token < tokens; token++)
        rows += element_load(guarded_row(&run->recomputed, 0), MIRCUDA_I32, token);
    return rows / (double)tokens;
}

void head_end(struct head_run *run)
{
    guarded_destroy(&run->input);
    guarded_destroy(&run->ids);
    guarded_destroy(&run->logits);
    guarded_destroy(&run->recomputed);
    guarded_destroy(&run->scratch);
}

// `products` are one token's, with each row of the original.
static struct reference_value logit_of(const struct head_case *asked,
                                       const struct reference_value *products, int64_t row)
{
    struct reference_value value = products[asked->rows ? asked->rows[row] : row];
    const struct mircuda_tensor *bias = &reference_find_row(&asked->layer->source, &row)->bias;
    if (bias->data) {
        value.exact += element_load(bias->data, bias->dtype, row);
        value.allowed += 0x1p-23 * fabs(value.exact);
    }
    return (struct reference_value){value.exact, isfinite(value.exact) ? value.allowed : 0};
}

// fmax() turns NaN into -infinity.
static bool outranks(double logit, int64_t row, double other_logit, int64_t other_row)
{
    const double own = fmax(logit, -INFINITY), other = fmax(other_logit, -INFINITY);
    return own > other || (own == other && row < other_row);
}

// Returns what is wrong with `*row`, or NULL. Finite logits go into the tally.
static const char *judge_token(const struct head_trial *trial, const struct head_run *run,
                               int64_t token, const struct reference_value *products,
                               struct reference_tally *tally, int64_t *row)
{
    const struct head_case *asked = &trial->asked;
    const int32_t *ids = guarded_row(&run->ids, token);
    const float *logits = guarded_row(&run->logits, token);
    const int64_t offset = asked->options.vocabulary_offset, rows = trial->original.rows;
    const int top_k = asked->options.top_k;
    for (int i = 0; i < top_k; i++) {
        *row = ids[i] - offset;
        if (*row < 0 || *row >= rows)
            return "does not exist";
        if (i && !outranks(logits[i - 1], ids[i - 1], logits[i], ids[i]))
            return "is out of order";
        const struct reference_value value = logit_of(asked, products, *row);
        if (isfinite(value.exact))
            reference_compare(tally, token, *row, logits[i], value);
        else if (isnan(value.exact) ? !isnan(logits[i]) : logits[i] != value.exact)
            return "has a logit that is not the reference's NaN or infinity";
    }
    for (*row = 0; *row < rows; ++*row) {
        const struct reference_value value = logit_of(asked, products, *row);
        bool excused = !outranks(value.exact - value.allowed, *row + offset, logits[top_k - 1],
                                 ids[top_k - 1]);
        for (int i = 0; i < top_k && !excused; i++)
            excused = ids[i] == *row + offset;
        if (!excused)
            return "is missing";
    }
    return NULL;
}

struct trial_verdict head_judge(const struct head_trial *trial, struct head_run *run)
{
    const mircuda_status status = head_download(run);
    if (status)
        return trial_failure(status);
    if (!guarded_intact(&run->ids) || !guarded_intact(&run->logits) ||
        !guarded_intact(&run->recomputed) || !guarded_intact(&run->scratch) ||
        !guarded_intact(&trial->error_norms))
        return (struct trial_verdict){.error = NAN, .text = "wrote outside an array"};

    const struct mircuda_matrix *original = trial->asked.original;
    struct reference_value *products = reference_logits(original, run->tokens, run->call.tokens);
    struct reference_tally tally = {0};
    struct trial_verdict verdict = {.error = NAN};
    for (int64_t token = 0; token < run->call.tokens && !*verdict.text; token++) {
        int64_t row;
        const char *fault =
            judge_token(trial, run, token, products + token * original->outputs, &tally, &row);
        if (fault)
            snprintf(verdict.text, sizeof verdict.text, "token %" PRId64 ": row %" PRId64 " %s",
                     token, row, fault);
    }
    free(products);
    return *verdict.text ? verdict : trial_summary(&tally, INFINITY);
}
