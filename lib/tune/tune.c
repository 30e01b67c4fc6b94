// Tuning an operation: a contest for each of its products and token counts.
#include "mircuda/tune.h"

#include <stdlib.h>

#include "jit/disk_cache.h"
#include "ops/checks.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"
#include "tune/contest.h"

static const int64_t usual_tokens[] = {1, 2, 4, 8, 16, 24, 32, 48, 64, 128, 256};

// Also lowers `*max_tokens`, the operation's, to the largest count that will be timed.
static mircuda_status read_options(struct mircuda_tune_params *options,
                                   const struct mircuda_tune_params *params, int64_t *max_tokens)
{
    *options = (struct mircuda_tune_params){0};
    if (params)
        TRY(READ_PARAMS(*options, params));
    REQUIRE(options->tokens ? options->token_count > 0 : !options->token_count,
            "token_count: expected %s, got %d", options->tokens ? "at least 1" : "0 without tokens",
            options->token_count);
    if (!options->tokens) {
        options->tokens = usual_tokens;
        options->token_count = COUNT_OF(usual_tokens);
    }
    TRY(mc_check_max_tokens(max_tokens, 1));
    int64_t largest = 0;
    for (int i = 0; i < options->token_count; i++) {
        const int64_t tokens = options->tokens[i];
        REQUIRE(tokens >= 1 && tokens <= MIRCUDA_TUNE_MAX_TOKENS,
                "tokens[%d]: expected 1 to %d, got %" PRId64, i, MIRCUDA_TUNE_MAX_TOKENS, tokens);
        largest = tokens <= *max_tokens ? MAX(largest, tokens) : largest;
    }
    REQUIRE(largest, "tokens: expected a count of at most max_tokens, %" PRId64, *max_tokens);
    *max_tokens = largest;
    return MIRCUDA_OK;
}

static void report(const struct mircuda_tune_params *options, const struct mc_contest *contest,
                   const char *product)
{
    const struct mc_launch_set *planned = &contest->planned.ranges->launches;
    char planned_name[MC_MAX_LAUNCHES * sizeof(struct mc_plan_name)] = "";
    for (int i = 0; i < planned->count; i++)
        MC_APPEND(planned_name, "%s%s", i ? "+" : "", mc_plan_name(&planned->plans[i]).text);
    const struct mc_plan_name winner_name =
        mc_plan_name(contest->winner ? contest->winner->launches.plans : planned->plans);
    const struct mc_problem *problem = &contest->planned.problem;
    options->report(options->user,
                    &(struct mircuda_tune_result){
                        .struct_size = sizeof(struct mircuda_tune_result),
                        .product = product,
                        .inputs = (int64_t)problem->k_tiles * RECORD_COLUMNS,
                        .outputs = problem->rows,
                        .tokens = contest->call_tokens,
                        .planned = planned_name,
                        .winner = contest->winner ? winner_name.text : NULL,
                        .planned_us = contest->planned_us,
                        .winner_us = contest->winner ? contest->winner_us : contest->planned_us,
                        .timed = contest->contenders.range_count,
                        .wrong = contest->wrong,
                    });
}

static mircuda_status load_contest(void *contests, int index)
{
    return mc_contest_load((struct mc_contest *)contests + index);
}

static mircuda_status run_contests(struct mc_workload *work, struct mc_contest *contests, int count,
                                   const char *name, const struct mircuda_tune_params *options)
{
    TRY(mc_workload_open(work));
    TRY(mc_parallel_for(count, load_contest, contests));
    const struct mc_contest *settled = contests;
    for (struct mc_contest *contest = contests; contest < contests + count; contest++) {
        const struct mc_gemm *gemm = contest->point.gemm;
        // The products of one call are timed with each other's winners.
        for (; settled->call_tokens != contest->call_tokens; settled++)
            mc_contest_restore(settled);
        work->tokens = contest->call_tokens;
        TRY(mc_contest_run(contest, work));
        const uint64_t winner =
            contest->winner ? mc_plan_fingerprint(contest->winner->launches.plans) : 0;
        TRY(mc_winner_write(work->device, &gemm->problem,
                            (struct mc_winner){contest->point.tokens, winner}));
        const bool down = work->moe && (gemm == &work->moe->gemms.direct[MC_DOWN] ||
                                        gemm == &work->moe->gemms.grouped[MC_DOWN]);
        if (options->report)
            report(options, contest, !work->moe ? name : down ? "experts down" : "experts up");
    }
    return MIRCUDA_OK;
}

static mircuda_status tune(struct mc_workload *work, const char *name,
                           const struct mircuda_tune_params *options)
{
    struct mc_contest *contests =
        calloc((size_t)options->token_count * MC_MAX_TUNING_POINTS, sizeof *contests);
    if (!contests)
        return OUT_OF_MEMORY;
    int count = 0;
    for (int i = 0; i < options->token_count; i++) {
        struct mc_tuning_point points[MC_MAX_TUNING_POINTS];
        const int tokens = (int)options->tokens[i];
        const int products = tokens <= work->max_tokens
                                 ? mc_list_tuning_points(work->linear, work->moe, tokens, points)
                                 : 0;
        for (int product = 0; product < products; product++)
            contests[count++].point = points[product];
    }
    const mircuda_status status = run_contests(work, contests, count, name, options);
    mc_workload_close(work);
    for (int i = 0; i < count; i++)
        mc_contest_free(&contests[i]);
    free(contests);
    return status;
}

static mircuda_status tune_linear(const mircuda_linear *linear, const mircuda_weights *weights,
                                  const char *name, const struct mircuda_tune_params *options)
{
    TRY(mc_require_weights(weights, linear->device, &linear->layout));
    return tune(
        &(struct mc_workload){linear->device, (int)linear->params.max_tokens, linear, weights},
        name, options);
}

mircuda_status mircuda_linear_tune(mircuda_device *device,
                                   const struct mircuda_linear_params *layer,
                                   const mircuda_weights *weights,
                                   const struct mircuda_tune_params *params)
{
    TRY(mc_require_gpu(device));
    struct mircuda_linear_params own;
    struct mircuda_tune_params options;
    TRY(READ_PARAMS(own, layer));
    TRY(read_options(&options, params, &own.max_tokens));
    mircuda_linear *linear;
    TRY(mircuda_linear_create(device, &own, &linear));
    const mircuda_status status = tune_linear(linear, weights, "linear", &options);
    mircuda_linear_destroy(linear);
    return status;
}

// The dense parts are timed alone: within the layer, a router's last bits could change the routing.
static mircuda_status tune_moe(const mircuda_moe *moe, const struct mircuda_moe_call *weights,
                               const struct mircuda_tune_params *options)
{
    static const char *const names[MC_DENSE_PARTS] = {"router", "shared up", "shared down"};
    const mircuda_weights *dense[MC_DENSE_PARTS] = {weights->router, weights->shared_up,
                                                    weights->shared_down};
    const struct mc_expert_gemms *gemms = &moe->gemms;
    TRY(mc_require_bank(weights->up, gemms->device, &gemms->up, gemms->experts));
    TRY(mc_require_bank(weights->down, gemms->device, &gemms->down, gemms->experts));
    TRY(tune(&(struct mc_workload){gemms->device, gemms->max_tokens, .moe = moe,
                                   .moe_weights = *weights},
             NULL, options));
    for (int i = 0; i < MC_DENSE_PARTS; i++)
        if (moe->linears[i])
            TRY(tune_linear(moe->linears[i], dense[i], names[i], options));
    return MIRCUDA_OK;
}

mircuda_status mircuda_moe_tune(mircuda_device *device, const struct mircuda_moe_params *layer,
                                const struct mircuda_moe_call *weights,
                                const struct mircuda_tune_params *params)
{
    TRY(mc_require_gpu(device));
    struct mircuda_moe_params own;
    struct mircuda_moe_call packed;
    struct mircuda_tune_params options;
    TRY(READ_PARAMS(own, layer));
    TRY(READ_PARAMS(packed, weights));
    TRY(read_options(&options, params, &own.max_tokens));
    mircuda_moe *moe;
    TRY(mircuda_moe_create(device, &own, &moe));
    const mircuda_status status = tune_moe(moe, &packed, &options);
    mircuda_moe_destroy(moe);
    return status;
}

mircuda_status mircuda_tune_undo(const char *cache_dir)
{
    return mc_disk_remove(cache_dir, MC_WINNERS);
}
