// mircuda bench moe and mircuda bench router.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "bench/bench_operation.h"

enum axis { HIDDEN, WIDTH, EXPERTS, TOP_K, AXES };

static int check_shapes(struct bench_request *request)
{
    for (int i = 0; i < request->shape_count; i++) {
        const int64_t *shape = request->shapes + i * AXES;
        if (shape[EXPERTS] > MIRCUDA_MAX_EXPERTS || shape[TOP_K] > shape[EXPERTS])
            return usage_error("--shape: expected TOPK <= EXPERTS <= %d, got %" PRId64
                               " of %" PRId64,
                               MIRCUDA_MAX_EXPERTS, shape[TOP_K], shape[EXPERTS]);
    }
    return EXIT_OK;
}

// Few tokens need many routings to touch the usual number of experts on average.
static int routings(const struct bench *bench)
{
    return (int)MIN(MAX(512 / bench->tokens, 4), 64);
}

static struct mircuda_routing routing_of(const struct bench *bench)
{
    return (struct mircuda_routing){
        .experts = bench->shape[EXPERTS], .top_k = bench->shape[TOP_K], .renormalize = true};
}

static enum moe_spread spread_of(const struct bench *bench)
{
    return bench->request->skewed ? SPREAD_SKEWED : SPREAD_UNIFORM;
}

struct timed_moe {
    struct bench bench;
    struct cold_moe layer;
    struct moe_run run;
};

static struct mircuda_moe_call layer_call(const struct timed_moe *timed, int call)
{
    return moe_batch(&timed->run, &timed->layer.copies[call % timed->layer.copy_count],
                     call % routings(&timed->bench));
}

static mircuda_status enqueue_layer(void *state, int call)
{
    const struct timed_moe *timed = state;
    struct mircuda_moe_call moved = layer_call(timed, call);
    // As in a model, activations stay in the cache, unless they are what changes the routing.
    moved.output = timed->run.call.output;
    if (moved.scores)
        moved.input = timed->run.call.input;
    return mircuda_moe_run(timed->layer.layers[timed->bench.mode], &moved);
}

static mircuda_status open_layer(void *state)
{
    struct timed_moe *timed = state;
    const struct bench *bench = &timed->bench;
    const struct bench_request *request = bench->request;
    const struct moe_case layer = {
        .recipe = {bench->shape[HIDDEN], bench->shape[WIDTH], routing_of(bench),
                   MIRCUDA_ACTIVATION_SILU, request->recipe,
                   .router = {MIRCUDA_FORMAT_PLAIN, .scale_dtype = request->dtype},
                   .input_norm = request->norm},
        .options = {.start =
                        request->with_router ? MIRCUDA_MOE_FROM_INPUT : MIRCUDA_MOE_FROM_SCORES,
                    .dtype = request->dtype,
                    .max_tokens = request->max_tokens,
                    .activations = request->activations}};
    return cold_moe_open(&timed->layer, bench->gpu, layer, 0);
}

static mircuda_status run_every_routing(struct timed_moe *timed)
{
    struct guarded *output = &timed->run.arrays[MOE_OUTPUT];
    guarded_poison(output);
    RETURN_IF_FAILED(guarded_upload(output));
    for (int i = 0; i < routings(&timed->bench); i++) {
        const struct mircuda_moe_call call = layer_call(timed, i);
        RETURN_IF_FAILED(mircuda_moe_run(timed->layer.layers[timed->bench.mode], &call));
    }
    return guarded_download(output);
}

// The reference is slow, so the second mode needs it only if it gives other bits than the first.
static int check_layer(struct timed_moe *timed)
{
    struct bench *bench = &timed->bench;
    const struct guarded *output = &timed->run.arrays[MOE_OUTPUT];
    void *accepted = allocate(output->bytes, 1);
    int status = EXIT_OK;
    for (bench->mode = 0; bench->mode < BENCH_MODES && !status; bench->mode++) {
        status = exit_status(run_every_routing(timed));
        if (!status && memcmp(accepted, output->mirror, output->bytes) != 0)
            status = bench_accept(bench, moe_judge(&timed->layer.trial, &timed->run));
        memcpy(accepted, output->mirror, output->bytes);
    }
    free(accepted);
    return status;
}

static double layer_floor_us(const struct timed_moe *timed)
{
    const struct bench *bench = &timed->bench;
    const struct reference_block *block = &timed->layer.trial.block;
    const int32_t *ids = guarded_row(&timed->run.arrays[MOE_IDS], 0);
    const int64_t pairs = bench->tokens * bench->shape[TOP_K];
    double touched = 0;
    for (int i = 0; i < routings(bench); i++) {
        bool seen[MIRCUDA_MAX_EXPERTS] = {0};
        for (int64_t pair = i * pairs; pair < (i + 1) * pairs; pair++) {
            touched += !seen[ids[pair]];
            seen[ids[pair]] = true;
        }
    }
    double bytes = touched / routings(bench) * bench_expert_bytes(block->experts);
    double rows = 3.0 * pairs * bench->shape[WIDTH] *
                  bench_operation_cost(moe_rounding(&timed->layer.trial, bench->tokens));
    if (bench->request->with_router) {
        bytes += reference_matrix_bytes(&block->common.router);
        rows += bench->tokens * bench->shape[EXPERTS];
    }
    return bench_floor_us(bench->gpu, bytes, 2 * rows * bench->shape[HIDDEN]);
}

static int measure_layer(void *state)
{
    struct timed_moe *timed = state;
    struct bench *bench = &timed->bench;
    const struct moe_call call = {bench->tokens, .spread = spread_of(bench),
                                  .batches = routings(bench)};
    moe_end(&timed->run);
    RETURN_IF_FAILED(exit_status(moe_begin(&timed->layer.trial, &call, &timed->run)));
    RETURN_IF_FAILED(check_layer(timed));
    bench->result.floor_us = layer_floor_us(timed);
    return bench_time_modes(bench, enqueue_layer, roundup(routings(bench), timed->layer.copy_count),
                            NULL, timed->layer.layers);
}

static void close_layer(void *state)
{
    struct timed_moe *timed = state;
    moe_end(&timed->run);
    cold_moe_close(&timed->layer);
}

const struct bench_operation moe_bench = {sizeof(struct timed_moe), open_layer, measure_layer,
                                          close_layer, check_shapes};

// Selecting and, with the router, the projection before it.
struct timed_router {
    struct bench bench;
    struct select_trial selects[BENCH_MODES];
    struct bench_linear projection;
    struct trial_run run;
};

static mircuda_status enqueue_router(void *state, int call)
{
    const struct timed_router *timed = state;
    const struct bench *bench = &timed->bench;
    const struct select_trial *trial = &timed->selects[bench->mode];
    struct mircuda_select_call select = trial->call;
    select.tokens = bench->tokens;
    select.scores += call % routings(bench) * bench->tokens * trial->routing.experts;
    if (bench->request->with_router) {
        struct mircuda_linear_call project = timed->run.call;
        project.weights = timed->projection.copies[call % timed->projection.copy_count];
        RETURN_IF_FAILED(mircuda_linear_run(timed->projection.linears[bench->mode], &project));
        select.scores = project.output;
    }
    return mircuda_select_run(trial->select, &select);
}

static mircuda_status open_router(void *state)
{
    struct timed_router *timed = state;
    const struct bench *bench = &timed->bench;
    const struct bench_request *request = bench->request;
    const struct trial_case layer = {
        {{MIRCUDA_FORMAT_PLAIN, .inputs = bench->shape[HIDDEN], .outputs = bench->shape[EXPERTS],
          .scale_dtype = request->dtype}},
        .options = {.input_dtype = request->dtype,
                    .output_dtype = MIRCUDA_F32,
                    .max_tokens = request->max_tokens}};
    return request->with_router ? bench_linear_open(&timed->projection, bench->gpu, layer, 0)
                                : MIRCUDA_OK;
}

static int check_router(struct timed_router *timed)
{
    struct bench *bench = &timed->bench;
    struct select_trial *trial = &timed->selects[bench->mode];
    const struct mircuda_routing routing = routing_of(bench);
    select_close(trial);
    RETURN_IF_FAILED(exit_status(select_open(
        trial, bench->gpu->devices[bench->mode], bench->gpu->stream,
        (struct mircuda_select_params){.weight_dtype = MIRCUDA_F32, .routing = &routing},
        bench->tokens * routings(bench), spread_of(bench))));
    RETURN_IF_FAILED(exit_status(mircuda_select_run(trial->select, &trial->call)));
    RETURN_IF_FAILED(bench_accept(bench, select_judge(trial)));
    const struct trial projection = bench_linear_trial(&timed->projection, bench->mode);
    return projection.linear
               ? bench_accept(bench, trial_check(&projection, &(struct trial_call){bench->tokens}))
               : EXIT_OK;
}

static int measure_router(void *state)
{
    struct timed_router *timed = state;
    struct bench *bench = &timed->bench;
    const struct trial *projection = &timed->projection.trial;
    for (bench->mode = 0; bench->mode < BENCH_MODES; bench->mode++)
        RETURN_IF_FAILED(check_router(timed));
    trial_end(&timed->run);
    if (projection->linear)
        RETURN_IF_FAILED(
            exit_status(trial_begin(projection, &(struct trial_call){bench->tokens}, &timed->run)));
    const double score_bytes = (double)(bench->tokens * bench->shape[EXPERTS]) * sizeof(float);
    bench->result.floor_us = projection->linear
                                 ? bench_linear_floor_us(bench->gpu, projection, bench->tokens)
                                 : bench_floor_us(bench->gpu, score_bytes, 0);
    const int copies = MAX(timed->projection.copy_count, 1);
    return bench_time_modes(bench, enqueue_router, roundup(routings(bench), copies), NULL, NULL);
}

static void close_router(void *state)
{
    struct timed_router *timed = state;
    trial_end(&timed->run);
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++)
        select_close(&timed->selects[mode]);
    bench_linear_close(&timed->projection);
}

const struct bench_operation router_bench = {sizeof(struct timed_router), open_router,
                                             measure_router, close_router, check_shapes};
