// mircuda bench moe and mircuda bench router.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "bench/bench_text.h"
#include "command/command.h"
#include "verify/moe.h"

enum axis { HIDDEN, WIDTH, EXPERTS, TOP_K, AXES };

struct request {
    const char *operation;
    int64_t shapes[MOST_SHAPES][AXES], tokens[MOST_COUNTS];
    int shape_count, token_count;
    struct random_recipe recipe;
    mircuda_dtype dtype;
    enum moe_spread spread;
    bool with_router, norm, csv;
};

// One shape, and the token count and mode that it is being timed in.
struct bench {
    const struct request *request;
    const struct bench_gpu *gpu;
    struct moe_case layer;
    char shape[96];
    int64_t tokens;
    int routings, copy_count;
    enum bench_mode mode;
    mircuda_moe *layers[BENCH_MODES]; // NULL for a router alone
};

// Few tokens need many routings to touch the usual number of experts on average.
static void set_tokens(struct bench *bench, int64_t tokens)
{
    bench->tokens = tokens;
    bench->routings = (int)MIN(MAX(512 / tokens, 4), 64);
    progress("%s: checking and timing %" PRId64 " tokens", bench->shape, tokens);
}

static int take_verdict(const struct bench *bench, struct trial_verdict verdict,
                        struct bench_result *result)
{
    result->error = fmax(result->error, verdict.error);
    if (verdict.status)
        return exit_status(verdict.status);
    return verdict.passed ? EXIT_OK
                          : input_error("wrong at %" PRId64 " tokens, %s: %s", bench->tokens,
                                        bench->mode == PLAIN ? "plain" : "chained", verdict.text);
}

// `bench` is the first member of what `enqueue` takes.
static int time_and_print(struct bench *bench, mircuda_status (*enqueue)(void *user, int call),
                          struct bench_result *result)
{
    struct bench_work work = {enqueue, bench, roundup(bench->routings, bench->copy_count),
                              result->floor_us, .tokens = bench->tokens};
    double *times[BENCH_MODES] = {&result->plain_us, &result->chained_us};
    int status = EXIT_OK;
    for (bench->mode = 0; bench->mode < BENCH_MODES && !status; bench->mode++) {
        work.moe = bench->layers[bench->mode];
        status = exit_status(bench_time(bench->gpu, &work, times[bench->mode]));
    }
    const struct request *request = bench->request;
    return status ? status
                  : bench_print_row(request->csv, request->operation, bench->shape, bench->tokens,
                                    result);
}

struct layer_bench {
    struct bench bench;
    struct moe_trial trial;
    struct packed_block *copies; // the first is the trial's
    struct moe_run run;
};

static mircuda_status run_layer(const struct layer_bench *layer,
                                const struct mircuda_moe_call *call)
{
    return mircuda_moe_run(layer->bench.layers[layer->bench.mode], call);
}

static struct mircuda_moe_call layer_call(const struct layer_bench *layer, int call)
{
    return moe_batch(&layer->run, &layer->copies[call % layer->bench.copy_count],
                     call % layer->bench.routings);
}

static mircuda_status enqueue_layer(void *user, int call)
{
    const struct layer_bench *layer = user;
    struct mircuda_moe_call timed = layer_call(layer, call);
    // As in a model, activations stay in the cache, unless they are what changes the routing.
    timed.output = layer->run.call.output;
    if (timed.scores)
        timed.input = layer->run.call.input;
    return run_layer(layer, &timed);
}

static mircuda_status open_layer(struct layer_bench *layer)
{
    struct bench *bench = &layer->bench;
    struct moe_trial *trial = &layer->trial;
    mircuda_device *const *devices = bench->gpu->devices;
    RETURN_IF_FAILED(moe_open(trial, devices[PLAIN], bench->gpu->stream, &bench->layer));
    bench->layers[PLAIN] = trial->moe;
    RETURN_IF_FAILED(
        mircuda_moe_create(devices[CHAINED], &trial->plan.params, &bench->layers[CHAINED]));
    // Every call reads one token's experts at least.
    bench->copy_count =
        bench_copies(trial->block.common.routing.top_k * bench_expert_bytes(trial->block.experts));
    layer->copies = allocate(bench->copy_count, sizeof *layer->copies);
    layer->copies[0] = trial->packed;
    for (int i = 1; i < bench->copy_count; i++)
        RETURN_IF_FAILED(block_pack(&layer->copies[i], trial->device, trial->stream, &trial->source,
                                    &trial->plan));
    return MIRCUDA_OK;
}

static mircuda_status run_every_routing(struct layer_bench *layer)
{
    for (int i = 0; i < layer->bench.routings; i++) {
        const struct mircuda_moe_call call = layer_call(layer, i);
        RETURN_IF_FAILED(run_layer(layer, &call));
    }
    return guarded_download(&layer->run.arrays[MOE_OUTPUT]);
}

// The reference is slow, so the second mode needs it only if it gives other bits than the first.
static int check_layer(struct layer_bench *layer, struct bench_result *result)
{
    struct bench *bench = &layer->bench;
    const struct guarded *output = &layer->run.arrays[MOE_OUTPUT];
    void *accepted = allocate(output->bytes, 1);
    int status = EXIT_OK;
    for (bench->mode = 0; bench->mode < BENCH_MODES && !status; bench->mode++) {
        if (bench->mode) {
            guarded_poison(&layer->run.arrays[MOE_OUTPUT]);
            status = exit_status(guarded_upload(output));
        }
        if (!status)
            status = exit_status(run_every_routing(layer));
        if (!status && memcmp(accepted, output->mirror, output->bytes) != 0)
            status = take_verdict(bench, moe_judge(&layer->trial, &layer->run), result);
        memcpy(accepted, output->mirror, output->bytes);
    }
    free(accepted);
    return status;
}

static double layer_floor_us(const struct layer_bench *layer)
{
    const struct bench *bench = &layer->bench;
    const struct random_block_recipe *recipe = &bench->layer.recipe;
    const int32_t *ids = guarded_row(&layer->run.arrays[MOE_IDS], 0);
    const int64_t pairs = bench->tokens * recipe->routing.top_k;
    double touched = 0;
    for (int i = 0; i < bench->routings; i++) {
        bool seen[MIRCUDA_MAX_EXPERTS] = {0};
        for (int64_t pair = i * pairs; pair < (i + 1) * pairs; pair++) {
            touched += !seen[ids[pair]];
            seen[ids[pair]] = true;
        }
    }
    double bytes = touched / bench->routings * bench_expert_bytes(layer->trial.block.experts);
    double rows = 3.0 * pairs * recipe->width;
    if (bench->request->with_router) {
        bytes += reference_matrix_bytes(&layer->trial.block.common.router);
        rows += bench->tokens * recipe->routing.experts;
    }
    return bench_floor_us(bench->gpu, bytes, 2 * rows * recipe->hidden);
}

static int bench_layer(struct bench shape)
{
    struct layer_bench layer = {shape};
    struct bench *bench = &layer.bench;
    const struct request *request = shape.request;
    int status = exit_status(open_layer(&layer));
    for (int i = 0; i < request->token_count && !status; i++) {
        set_tokens(bench, request->tokens[i]);
        const struct moe_call call = {bench->tokens, .spread = request->spread,
                                      .batches = bench->routings};
        struct bench_result result = {0};
        status = exit_status(moe_begin(&layer.trial, &call, &layer.run));
        if (!status)
            status = check_layer(&layer, &result);
        if (!status) {
            result.floor_us = layer_floor_us(&layer);
            status = time_and_print(bench, enqueue_layer, &result);
        }
        moe_end(&layer.run);
    }
    for (int i = 1; i < bench->copy_count; i++)
        block_destroy(&layer.copies[i]);
    free(layer.copies);
    mircuda_moe_destroy(bench->layers[CHAINED]);
    moe_close(&layer.trial);
    return status;
}

// Selecting and, with the router, the projection before it.
struct router_bench {
    struct bench bench;
    struct select_trial selects[BENCH_MODES];
    struct mircuda_matrix matrix;
    struct trial projections[BENCH_MODES];
    mircuda_weights **copies;
    struct trial_run run;
};

static mircuda_status enqueue_router(void *user, int call)
{
    const struct router_bench *router = user;
    const struct bench *bench = &router->bench;
    const struct select_trial *trial = &router->selects[bench->mode];
    struct mircuda_select_call select = trial->call;
    select.tokens = bench->tokens;
    select.scores += call % bench->routings * bench->tokens * trial->routing.experts;
    if (router->copies) {
        struct mircuda_linear_call project = router->run.call;
        project.weights = router->copies[call % bench->copy_count];
        RETURN_IF_FAILED(mircuda_linear_run(router->projections[bench->mode].linear, &project));
        select.scores = project.output;
    }
    return mircuda_select_run(trial->select, &select);
}

static mircuda_status open_projection(struct router_bench *router)
{
    struct bench *bench = &router->bench;
    struct random_recipe recipe = bench->layer.recipe.router;
    recipe.inputs = bench->layer.recipe.hidden;
    recipe.outputs = bench->layer.recipe.routing.experts;
    router->matrix = random_matrix(&recipe);
    const struct mircuda_weights_params *source =
        mircuda_weights_params(.matrices = {&router->matrix});
    bench->copy_count = bench_copies(reference_matrix_bytes(&router->matrix));
    router->copies = allocate(bench->copy_count, sizeof *router->copies);
    for (int i = 0; i < bench->copy_count; i++)
        RETURN_IF_FAILED(
            mircuda_weights_create(bench->gpu->devices[PLAIN], source, &router->copies[i]));
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++) {
        struct trial *trial = &router->projections[mode];
        *trial = (struct trial){
            bench->gpu->devices[mode], bench->gpu->stream, *source,
            *mircuda_linear_params(.layout = mircuda_weights_layout(router->copies[0]),
                                   .input_dtype = bench->request->dtype,
                                   .output_dtype = MIRCUDA_F32,
                                   .max_tokens = bench->layer.options.max_tokens),
            router->copies[0]};
        RETURN_IF_FAILED(mircuda_linear_create(trial->device, &trial->options, &trial->linear));
    }
    return MIRCUDA_OK;
}

static int check_router(struct router_bench *router, struct bench_result *result)
{
    const struct bench *bench = &router->bench;
    struct select_trial *trial = &router->selects[bench->mode];
    mircuda_status status =
        select_open(trial, bench->gpu->devices[bench->mode], bench->gpu->stream,
                    (struct mircuda_select_params){.weight_dtype = MIRCUDA_F32,
                                                   .routing = &bench->layer.recipe.routing},
                    bench->tokens * bench->routings, bench->request->spread);
    if (!status)
        status = mircuda_select_run(trial->select, &trial->call);
    const int selected =
        take_verdict(bench, status ? trial_failure(status) : select_judge(trial), result);
    if (selected || !router->copies)
        return selected;
    return take_verdict(
        bench, trial_check(&router->projections[bench->mode], &(struct trial_call){bench->tokens}),
        result);
}

static int bench_router(struct bench shape)
{
    struct router_bench router = {shape};
    struct bench *bench = &router.bench;
    const struct request *request = shape.request;
    const struct random_block_recipe *recipe = &shape.layer.recipe;
    bench->copy_count = 1;
    int status = request->with_router ? exit_status(open_projection(&router)) : EXIT_OK;
    for (int i = 0; i < request->token_count && !status; i++) {
        set_tokens(bench, request->tokens[i]);
        const double scores = (double)bench->tokens * recipe->routing.experts;
        struct bench_result result = {
            .floor_us = router.copies
                            ? bench_floor_us(bench->gpu, reference_matrix_bytes(&router.matrix),
                                             2 * scores * recipe->hidden)
                            : bench_floor_us(bench->gpu, scores * sizeof(float), 0)};
        for (bench->mode = 0; bench->mode < BENCH_MODES && !status; bench->mode++)
            status = check_router(&router, &result);
        if (!status && router.copies)
            status = exit_status(
                trial_begin(router.projections, &(struct trial_call){bench->tokens}, &router.run));
        if (!status)
            status = time_and_print(bench, enqueue_router, &result);
        trial_end(&router.run);
        for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++)
            select_close(&router.selects[mode]);
    }
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++)
        mircuda_linear_destroy(router.projections[mode].linear);
    for (int i = 0; router.copies && i < bench->copy_count; i++)
        mircuda_weights_destroy(router.copies[i]);
    free(router.copies);
    random_matrix_free(&router.matrix);
    return status;
}

static int bench_shape(const struct request *request, const struct bench_gpu *gpu,
                       const int64_t *shape)
{
    struct bench bench = {
        request,
        gpu,
        {.recipe = {shape[HIDDEN],
                    shape[WIDTH],
                    {.experts = shape[EXPERTS], .top_k = shape[TOP_K], .renormalize = true},
                    MIRCUDA_ACTIVATION_SILU,
                    request->recipe,
                    .router = {MIRCUDA_FORMAT_PLAIN, .scale_dtype = request->dtype},
                    .input_norm = request->norm,
                    .distinct = BENCH_DISTINCT_EXPERTS},
         .options = {.start =
                         request->with_router ? MIRCUDA_MOE_FROM_INPUT : MIRCUDA_MOE_FROM_SCORES,
                     .dtype = request->dtype},
         .from_device = true}};
    for (int i = 0; i < request->token_count; i++)
        bench.layer.options.max_tokens = MAX(bench.layer.options.max_tokens, request->tokens[i]);
    snprintf(bench.shape, sizeof bench.shape, "%" PRId64 "x%" PRId64 "x%" PRId64 "x%" PRId64,
             shape[HIDDEN], shape[WIDTH], shape[EXPERTS], shape[TOP_K]);
    progress("%s: packing and compiling", bench.shape);
    return strcmp(request->operation, "router") ? bench_layer(bench) : bench_router(bench);
}

static int parse_request(int argc, char **argv, struct request *request)
{
    const char *shapes = NULL, *tokens = "1,16", *format = NULL, *bits = NULL, *group = NULL;
    const char *dtype = NULL, *act_order = NULL, *with_router = NULL, *skewed = NULL, *csv = NULL,
               *norm = NULL;
    const struct argument arguments[] = {
        {"the operation", &request->operation, true},
        {"--shape", &shapes, true},
        {"--tokens", &tokens},
        {"--format", &format},
        {"--bits", &bits},
        {"--group", &group},
        {"--dtype", &dtype},
        {"--act-order", &act_order, .is_switch = true},
        {"--with-router", &with_router, .is_switch = true},
        {"--norm", &norm, .is_switch = true},
        {"--skewed", &skewed, .is_switch = true},
        {"--csv", &csv, .is_switch = true},
        {0},
    };
    if (parse_arguments(argc, argv, arguments) ||
        parse_shapes(shapes, "HIDDENxINTERMEDIATExEXPERTSxTOPK", request->shapes[0],
                     &request->shape_count) ||
        parse_tokens(tokens, request->tokens, &request->token_count) ||
        parse_dtype(dtype, &request->dtype))
        return EXIT_USAGE;
    for (int i = 0; i < request->shape_count; i++) {
        const int64_t *shape = request->shapes[i];
        if (shape[EXPERTS] > MIRCUDA_MAX_EXPERTS || shape[TOP_K] > shape[EXPERTS])
            return usage_error("--shape: expected TOPK <= EXPERTS <= %d, got %" PRId64
                               " of %" PRId64,
                               MIRCUDA_MAX_EXPERTS, shape[TOP_K], shape[EXPERTS]);
    }
    if (norm && strcmp(request->operation, "moe") != 0)
        return usage_error("bench router: --norm does not apply");
    request->spread = skewed ? SPREAD_SKEWED : SPREAD_UNIFORM;
    request->with_router = with_router;
    request->norm = norm;
    request->csv = csv;
    return parse_recipe(format, bits, group, act_order, request->dtype, &request->recipe);
}

int bench_moe_command(int argc, char **argv)
{
    struct request request = {.operation = argv[1], .dtype = MIRCUDA_BF16};
    if (parse_request(argc, argv, &request))
        return EXIT_USAGE;
    struct bench_gpu gpu;
    int status = exit_status(bench_gpu_open(&gpu));
    if (!status)
        bench_print_header(request.csv, &gpu);
    for (int i = 0; i < request.shape_count && !status; i++)
        status = bench_shape(&request, &gpu, request.shapes[i]);
    bench_gpu_close(&gpu);
    return status;
}
