// Timing the linear layer.
#include "bench/bench_operation.h"

struct timed_linear {
    struct bench bench;
    struct bench_linear layer;
    struct trial_run run;
};

static mircuda_status enqueue(void *state, int call)
{
    struct timed_linear *timed = state;
    timed->run.call.weights = timed->layer.copies[call % timed->layer.copy_count];
    return mircuda_linear_run(timed->layer.linears[timed->bench.mode], &timed->run.call);
}

double bench_linear_floor_us(const struct bench_gpu *gpu, const struct trial *trial, int64_t tokens)
{
    const double weights = (double)reference_inputs(&trial->source) *
                           (double)reference_outputs(&trial->source) *
                           (trial->source.gated ? 2 : 1);
    const double cost = bench_operation_cost(
        trial_rounding(trial->device, &trial->source, &trial->options, tokens));
    return bench_floor_us(gpu, bench_source_bytes(&trial->source),
                          2 * weights * (double)tokens * cost);
}

static mircuda_status open_linear(void *state)
{
    struct timed_linear *timed = state;
    const struct bench_request *request = timed->bench.request;
    struct trial_case layer = {.options = {.input_dtype = request->dtype,
                                           .max_tokens = request->max_tokens,
                                           .activation = request->gated ? MIRCUDA_ACTIVATION_SILU
                                                                        : MIRCUDA_ACTIVATION_NONE,
                                           .residual = request->residual,
                                           .rms_norm = request->norm,
                                           .norm_epsilon = 1e-6F,
                                           .batch_invariant = request->invariant,
                                           .activations = request->activations}};
    for (int i = 0; i < (request->gated ? 2 : 1); i++) {
        layer.recipes[i] = request->recipe;
        layer.recipes[i].inputs = timed->bench.shape[0];
        layer.recipes[i].outputs = timed->bench.shape[1];
    }
    return bench_linear_open(&timed->layer, timed->bench.gpu, layer, 0);
}

static int measure_linear(void *state)
{
    struct timed_linear *timed = state;
    struct bench *bench = &timed->bench;
    bench->mode = CHAINED;
    const struct trial trial = bench_linear_trial(&timed->layer, bench->mode);
    trial_end(&timed->run);
    RETURN_IF_FAILED(exit_status(
        trial_begin(&trial, &(struct trial_call){bench->tokens, .seed = 1}, &timed->run)));
    RETURN_IF_FAILED(exit_status(enqueue(timed, 0)));
    RETURN_IF_FAILED(bench_accept(bench, trial_judge(&trial, &timed->run)));
    bench->result.floor_us = bench_linear_floor_us(bench->gpu, &trial, bench->tokens);
    return bench_time_modes(bench, enqueue, timed->layer.copy_count, timed->layer.linears, NULL);
}

static void close_linear(void *state)
{
    struct timed_linear *timed = state;
    trial_end(&timed->run);
    bench_linear_close(&timed->layer);
}

const struct bench_operation linear_bench = {sizeof(struct timed_linear), open_linear,
                                             measure_linear, close_linear};

int bench_linear_once(const struct mircuda_matrix *matrix, mircuda_dtype dtype, int64_t tokens,
                      struct bench_result *result)
{
    struct bench_gpu gpu;
    struct timed_linear timed = {{.gpu = &gpu, .tokens = tokens}};
    const struct trial_case layer = {.matrix = matrix,
                                     .options = {.input_dtype = dtype, .max_tokens = tokens}};
    int status = exit_status(bench_gpu_open(&gpu));
    if (!status)
        status = exit_status(bench_linear_open(&timed.layer, &gpu, layer, 0));
    if (!status)
        status = measure_linear(&timed);
    *result = timed.bench.result;
    close_linear(&timed);
    bench_gpu_close(&gpu);
    return status;
}
