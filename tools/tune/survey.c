// `mircuda bench`, but timing every plan that has a chance. Its table shows the chosen ones.
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/bench.h"
#include "bench/model_shape.h"
#include "command/command.h"
#include "runtime/clock.h"
#include "runtime/device.h"
#include "runtime/numbers.h"
#include "tune/cases.h"
#include "tune/green_context.h"

static const double shortest_replay_us = 300, long_replay_us = 1000;

enum { HOT_TOKENS = 48 };

static struct cases cases;
static int asked_multiprocessors; // 0 for all
static struct green_context green;

// The devices then pass for a smaller card, with the whole card's memory.
mircuda_status bench_open_stream(struct bench_gpu *gpu)
{
    mircuda_device *device = gpu->devices[PLAIN];
    if (!asked_multiprocessors)
        return mircuda_stream_create(device, &gpu->stream);
    REQUIRE(device->features < 90, "--multiprocessors needs MIRCUDA_PORTABLE=1: a part of the card "
                                   "that is cut so finely has no clusters");
    TRY(green_context_open(&green, device, asked_multiprocessors, false));
    gpu->stream = green.stream;
    int used;
    TRY(count_multiprocessors(device, green.stream, &used));
    complain("asked for %d of %d multiprocessors, got %d, and a graph ran on %d",
             asked_multiprocessors, device->info.multiprocessors, green.multiprocessors, used);
    if (used != green.multiprocessors)
        return FAIL(MIRCUDA_ERROR_DRIVER, "the green context does not confine as it says");
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++)
        gpu->devices[mode]->info.multiprocessors = used;
    return MIRCUDA_OK;
}

void bench_close_stream(struct bench_gpu *gpu)
{
    if (asked_multiprocessors)
        green_context_close(&green);
    else
        mircuda_stream_destroy(gpu->devices[PLAIN], gpu->stream);
}

struct timing {
    const struct bench_gpu *gpu;
    const struct bench_work *work;
    const struct mc_tuning_point *point;
    bool recorded;
    double best_us;
    struct mc_token_range best;
};

// A plan that is timed again, at another context for one, gets the mean.
static void record(const struct timing *timing, const struct mc_plan_query *query,
                   const struct mc_plan *plan, double us)
{
    const struct bench_work *work = timing->work;
    const struct timed_case *timed =
        find_case(&cases, (struct timed_case){*query->hardware, query->problem, query->tokens,
                                              work->blocks > 0});
    for (struct timed_plan *known = timed->plans; known < timed->plans + timed->count; known++) {
        if (strcmp(mc_plan_name(&known->plan).text, mc_plan_name(plan).text) != 0)
            continue;
        double *figure = timing->point->device->chaining ? &known->chained_us : &known->plain_us;
        *figure = *figure ? (*figure + us) / 2 : us;
        if (!timing->gpu->devices[CHAINED]->chaining)
            known->chained_us = known->plain_us;
    }
}

static mircuda_status time_candidate(void *user, const struct mc_plan_query *query,
                                     const struct mc_plan *installed)
{
    struct timing *timing = user;
    const struct bench_work *work = timing->work;
    const int replays = work->copies * work->floor_us > long_replay_us ? 1 : 3;
    const double start = mc_seconds();
    double us;
    RETURN_IF_FAILED(bench_replay(timing->gpu, work, shortest_replay_us, replays, &us));
    // Without a rest the card lowers its clock, and later plans seem slower.
    if (work->tokens >= HOT_TOKENS)
        usleep((useconds_t)(1e6 * (mc_seconds() - start)));
    if (timing->recorded)
        record(timing, query, installed, us / MAX(work->blocks, 1));
    if (us < timing->best_us) {
        timing->best_us = us;
        timing->best = *mc_range_at_point(timing->point);
    }
    return MIRCUDA_OK;
}

// Leaves the best plan installed.
static mircuda_status tune_point(struct timing *timing)
{
    const struct mc_tuning_point *point = timing->point;
    timing->best_us = INFINITY;
    RETURN_IF_FAILED(mc_for_each_candidate(point, MC_LIKELY_MARGIN, time_candidate, timing));
    *mc_range_at_point(point) = timing->best;
    return MIRCUDA_OK;
}

// At decode a plan's time depends on its neighbours, so a first round finds good ones.
static mircuda_status tune_points(struct timing *timing, const struct mc_tuning_point *points,
                                  int count)
{
    for (int round = count > 1 && timing->work->tokens <= MMA_TOKENS ? 0 : 1; round < 2; round++) {
        timing->recorded = round;
        for (timing->point = points; timing->point < points + count; timing->point++)
            RETURN_IF_FAILED(tune_point(timing));
    }
    return MIRCUDA_OK;
}

mircuda_status bench_time(const struct bench_gpu *gpu, const struct bench_work *work, double *us)
{
    struct mc_tuning_point points[(BENCH_LINEARS + 1) * MIRCUDA_MAX_JOINED + MC_PROJECTIONS];
    const int tokens = (int)work->tokens;
    int count = 0;
    for (int i = 0; i < BENCH_LINEARS; i++)
        count += mc_list_tuning_points(work->linears[i], NULL, tokens, points + count);
    if (work->moe)
        count +=
            mc_list_tuning_points(work->moe->linears[MC_ROUTER], work->moe, tokens, points + count);
    // Without dependent launch the two modes are one.
    if (count && points->device == gpu->devices[CHAINED] && !points->device->chaining)
        count = 0;
    struct mc_token_range *chosen = allocate(count + 1, sizeof *chosen);
    for (int i = 0; i < count; i++)
        chosen[i] = *mc_range_at_point(&points[i]);

    const mircuda_status status = tune_points(&(struct timing){gpu, work}, points, count);
    for (int i = 0; i < count; i++)
        *mc_range_at_point(&points[i]) = chosen[i];
    free(chosen);
    return status ? status : bench_replay(gpu, work, shortest_replay_us, BENCH_REPLAYS, us);
}

// A plan's time is that of a block, in which the embedding and the head have no part.
static int run_bench(int argc, char **argv)
{
    char **arguments = memcpy(allocate(argc + 2, sizeof *argv), argv, argc * sizeof *argv);
    if (!strcmp(argv[1], "model"))
        arguments[argc++] = (char *)"--blocks-only";
    const int status = command_bench(argc, arguments);
    free(arguments);
    return status;
}

int survey_plans(const char *path, int multiprocessors, int argc, char **argv)
{
    asked_multiprocessors = multiprocessors;
    int status = access(path, F_OK) ? EXIT_OK : read_cases(path, &cases);
    if (!status)
        status = run_bench(argc, argv);
    FILE *file = status ? NULL : fopen(path, "w");
    if (file)
        write_cases(file, &cases);
    if (!status && (!file || fclose(file)))
        status = input_error("cannot write %s: %s", path, strerror(errno));
    free_cases(&cases);
    return status;
}
