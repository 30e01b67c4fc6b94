// Timing the linear layer.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "bench/bench.h"
#include "command/command.h"

struct layer {
    struct trial trial;
    mircuda_linear *linears[BENCH_MODES];
    mircuda_weights **copies;
    int copy_count;
};

struct timed_call {
    const struct layer *layer;
    enum bench_mode mode;
    struct mircuda_linear_call call;
};

static mircuda_status enqueue(void *user, int call)
{
    struct timed_call *timed = user;
    timed->call.weights = timed->layer->copies[call % timed->layer->copy_count];
    return mircuda_linear_run(timed->layer->linears[timed->mode], &timed->call);
}

double bench_linear_floor_us(const struct bench_gpu *gpu, const struct trial *trial, int64_t tokens)
{
    const double weights = (double)reference_inputs(&trial->source) *
                           (double)reference_outputs(&trial->source) *
                           (trial->source.gated ? 2 : 1);
    const bool fp8 = trial_fp8_input(trial->device, &trial->source, &trial->options, tokens) !=
                     MIRCUDA_FP8_INPUT_NEVER;
    return bench_floor_us(gpu, bench_source_bytes(&trial->source),
                          2 * weights * (double)tokens * (fp8 ? BENCH_FP8_OPERATION : 1));
}

static mircuda_status prepare(const struct bench_gpu *gpu, struct layer *layer)
{
    struct trial *trial = &layer->trial;
    for (int i = 0; i < layer->copy_count; i++)
        RETURN_IF_FAILED(mircuda_weights_create(trial->device, &trial->source, &layer->copies[i]));
    trial->weights = layer->copies[0];
    trial->options.layout = mircuda_weights_layout(trial->weights);
    for (int mode = 0; mode < BENCH_MODES; mode++)
        RETURN_IF_FAILED(
            mircuda_linear_create(gpu->devices[mode], &trial->options, &layer->linears[mode]));
    trial->linear = layer->linears[CHAINED];
    return MIRCUDA_OK;
}

static mircuda_status check_and_time(const struct bench_gpu *gpu, const struct layer *layer,
                                     struct trial_run *run, struct bench_result *result)
{
    const struct trial *trial = &layer->trial;
    RETURN_IF_FAILED(mircuda_linear_run(trial->linear, &run->call));
    const struct trial_verdict verdict = trial_judge(trial, run);
    RETURN_IF_FAILED(verdict.status);
    *result = (struct bench_result){NAN, NAN, bench_linear_floor_us(gpu, trial, run->call.tokens),
                                    verdict.passed ? verdict.error : NAN};
    if (!verdict.passed) {
        complain("wrong at %" PRId64 " tokens: %s", run->call.tokens, verdict.text);
        return MIRCUDA_OK;
    }
    struct timed_call timed = {layer, PLAIN, run->call};
    struct bench_work work = {enqueue,
                              &timed,
                              layer->copy_count,
                              result->floor_us,
                              {layer->linears[PLAIN]},
                              .tokens = run->call.tokens};
    RETURN_IF_FAILED(bench_time(gpu, &work, &result->plain_us));
    timed.mode = CHAINED;
    work.linears[0] = layer->linears[CHAINED];
    return bench_time(gpu, &work, &result->chained_us);
}

mircuda_status bench_linear(const struct bench_gpu *gpu,
                            const struct mircuda_weights_params *source,
                            struct mircuda_linear_params options, const int64_t *tokens, int count,
                            struct bench_result *results)
{
    options.struct_size = sizeof options;
    for (int i = 0; i < count; i++)
        options.max_tokens = tokens[i] > options.max_tokens ? tokens[i] : options.max_tokens;
    struct layer layer = {.trial = {gpu->devices[PLAIN], gpu->stream, *source, options},
                          .copy_count = bench_copies((size_t)bench_source_bytes(source))};
    layer.copies = allocate(layer.copy_count, sizeof *layer.copies);
    mircuda_status status = prepare(gpu, &layer);
    for (int i = 0; i < count && !status; i++) {
        struct trial_run run;
        status =
            trial_begin(&layer.trial, &(struct trial_call){.tokens = tokens[i], .seed = 1}, &run);
        if (!status)
            status = check_and_time(gpu, &layer, &run, &results[i]);
        trial_end(&run);
    }
    for (int mode = 0; mode < BENCH_MODES; mode++)
        mircuda_linear_destroy(layer.linears[mode]);
    for (int i = 0; i < layer.copy_count; i++)
        mircuda_weights_destroy(layer.copies[i]);
    free(layer.copies);
    return status;
}

mircuda_status bench_linear_once(const struct mircuda_matrix *matrix, mircuda_dtype dtype,
                                 int64_t tokens, struct bench_result *result)
{
    struct bench_gpu gpu;
    mircuda_status status = bench_gpu_open(&gpu);
    if (!status)
        status =
            bench_linear(&gpu, mircuda_weights_params(.matrices = {matrix}),
                         (struct mircuda_linear_params){.input_dtype = dtype}, &tokens, 1, result);
    bench_gpu_close(&gpu);
    return status;
}
