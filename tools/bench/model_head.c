#include "bench/model_head.h"

#include <string.h>
#include <sys/param.h>

#include "command/command.h"

enum { JUDGED_TOKENS = 4 };

static mircuda_status open_weights(struct model_head *head, int bits)
{
    const struct model_layers *layers = head->layers;
    mircuda_device *device = layers->gpu->devices[PLAIN];
    struct trial_case layer = {.recipes = {bench_first_pass(bits, 128, layers->dtype)},
                               .stream = layers->gpu->stream};
    layer.recipes[0].inputs = layers->shape->hidden;
    layer.recipes[0].outputs = layers->shape->vocabulary;
    RETURN_IF_FAILED(trial_open(&head->first_pass, device, &layer));
    head->original = bench_original(head->first_pass.generated, layers->dtype);
    return trial_open(&head->embedding, device,
                      &(struct trial_case){.matrix = &head->original, .stream = layer.stream});
}

static mircuda_status prepare(struct model_head *head)
{
    const struct model_layers *layers = head->layers;
    mircuda_device *const *devices = layers->gpu->devices;
    RETURN_IF_FAILED(
        head_open(&head->trial, &(struct head_case){&head->first_pass, &head->original,
                                                    .options.max_tokens = layers->max_tokens}));
    RETURN_IF_FAILED(
        mircuda_head_create(devices[CHAINED], &head->trial.asked.options, &head->chained));
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++) {
        RETURN_IF_FAILED(mircuda_dequantize_create(
            devices[mode],
            mircuda_dequantize_params(.layout = mircuda_weights_layout(head->embedding.weights),
                                      .output_dtype = layers->dtype),
            &head->embeds[mode]));
        RETURN_IF_FAILED(mircuda_normalize_create(
            devices[mode],
            mircuda_normalize_params(.dtype = layers->dtype, .width = layers->shape->hidden,
                                     .epsilon = (float)layers->shape->norm_epsilon,
                                     .multiplier = 1),
            &head->norms[mode]));
    }
    return MIRCUDA_OK;
}

mircuda_status model_head_open(struct model_head *head, const struct model_layers *layers, int bits)
{
    *head = (struct model_head){layers};
    const int64_t tokens = layers->max_tokens;
    progress("embedding and head: packing and compiling");
    RETURN_IF_FAILED(open_weights(head, bits));
    RETURN_IF_FAILED(prepare(head));
    RETURN_IF_FAILED(guarded_create(&head->token_ids, layers->gpu->devices[PLAIN],
                                    layers->gpu->stream, MIRCUDA_I32, tokens, 1,
                                    (struct placement){0}));
    for (int64_t token = 0; token < tokens; token++)
        *(int32_t *)guarded_row(&head->token_ids, token) =
            (int32_t)(random_bits(0, token) % layers->shape->vocabulary);
    RETURN_IF_FAILED(guarded_upload(&head->token_ids));
    head->normalized = plain_matrix(layers->dtype, tokens, layers->shape->hidden);
    RETURN_IF_FAILED(
        head_begin(&head->trial, &head->normalized, tokens, (struct placement){0}, &head->run));
    return MIRCUDA_OK;
}

void model_head_close(struct model_head *head)
{
    head_end(&head->run);
    guarded_destroy(&head->token_ids);
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++) {
        mircuda_dequantize_destroy(head->embeds[mode]);
        mircuda_normalize_destroy(head->norms[mode]);
    }
    mircuda_head_destroy(head->chained);
    head_close(&head->trial);
    trial_close(&head->embedding);
    trial_close(&head->first_pass);
    random_matrix_free(&head->normalized);
    random_matrix_free(&head->original);
}

mircuda_status model_head_embed(const struct model_head *head, enum bench_mode mode, int64_t tokens,
                                void *hidden)
{
    return mircuda_dequantize_run(
        head->embeds[mode],
        mircuda_dequantize_call(.weights = head->embedding.weights, .ids = head->token_ids.data,
                                .id_dtype = MIRCUDA_I32, .rows = tokens, .output = hidden,
                                .stream = head->layers->gpu->stream));
}

mircuda_status model_head_predict(const struct model_head *head, enum bench_mode mode,
                                  int64_t tokens, const void *hidden, const void *norm_weight)
{
    struct mircuda_head_call call = head->run.call;
    call.tokens = tokens;
    RETURN_IF_FAILED(mircuda_normalize_run(
        head->norms[mode],
        mircuda_normalize_call(.tokens = tokens, .input = hidden, .scale = norm_weight,
                               .output = head->run.input.data, .stream = call.stream)));
    return mircuda_head_run(mode == PLAIN ? head->trial.head : head->chained, &call);
}

struct trial_verdict model_head_judge(struct model_head *head, int64_t tokens, double *recomputed)
{
    struct head_run *run = &head->run;
    const mircuda_status status = guarded_download(&run->input);
    if (status)
        return trial_failure(status);
    memcpy(plain_row(&head->normalized, 0), guarded_row(&run->input, 0),
           tokens * guarded_row_bytes(&run->input));
    run->call.tokens = MIN(tokens, JUDGED_TOKENS);
    const struct trial_verdict verdict = head_judge(&head->trial, run);
    *recomputed = head_mean_recomputed(run, tokens);
    return verdict;
}

double model_head_floor_us(const struct model_head *head, int64_t tokens)
{
    const struct bench_gpu *gpu = head->layers->gpu;
    return bench_floor_us(gpu, (double)(tokens * guarded_row_bytes(&head->run.input)), 0) +
           bench_linear_floor_us(gpu, &head->first_pass, tokens);
}
