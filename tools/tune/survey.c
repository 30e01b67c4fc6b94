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
#include "tune/candidates.h"
#include "tune/samples.h"

// A plan has a chance if the model puts it within this factor of the best. Long calls are easier to
// predict, and dearer to time.
static double margin(int tokens)
{
    return tokens > 300 ? 1.3 : 1.5;
}

static const double shortest_replay_us = 300, long_replay_us = 1000;

enum { HOT_TOKENS = 48 };

static FILE *samples;

struct timing {
    const struct bench_gpu *gpu;
    const struct bench_work *work;
    const struct tuning_point *point;
    bool recorded;
    double best_us;
    struct mc_token_range best;
};

static mircuda_status time_candidate(void *user, const struct mc_hardware *hardware,
                                     const struct mc_token_range *installed)
{
    struct timing *timing = user;
    const struct bench_work *work = timing->work;
    const bool plain = timing->point->device == timing->gpu->devices[PLAIN];
    const int replays = work->copies * work->floor_us > long_replay_us ? 1 : 3;
    const double start = mc_seconds();
    double us;
    RETURN_IF_FAILED(bench_replay(timing->gpu, work, shortest_replay_us, replays, &us));
    // Without a rest the card lowers its clock, and later plans seem slower.
    if (work->tokens >= HOT_TOKENS)
        usleep((useconds_t)(1e6 * (mc_seconds() - start)));
    if (timing->recorded)
        write_sample(samples, &(struct sample){*hardware, installed->problem, timing->point->tokens,
                                               installed->plans->config,
                                               plain               ? SAMPLE_PLAIN
                                               : work->untriggered ? SAMPLE_UNTRIGGERED
                                                                   : SAMPLE_CHAINED,
                                               work->blocks > 0, us / MAX(work->blocks, 1)});
    if (us < timing->best_us) {
        timing->best_us = us;
        timing->best = *installed;
    }
    return MIRCUDA_OK;
}

// Leaves the best plan in its place.
static mircuda_status tune_point(struct timing *timing)
{
    const struct tuning_point *point = timing->point;
    timing->best_us = INFINITY;
    RETURN_IF_FAILED(for_each_candidate(point, margin(point->tokens), time_candidate, timing));
    *range_at_point(point) = timing->best;
    return MIRCUDA_OK;
}

// At decode a plan's time depends on its neighbours, so a first round finds good ones.
static mircuda_status tune_points(struct timing *timing, const struct tuning_point *points,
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
    struct tuning_point points[(BENCH_LINEARS + 1) * MIRCUDA_MAX_JOINED + MC_PROJECTIONS];
    const int tokens = (int)work->tokens;
    int count = 0;
    for (int i = 0; i < BENCH_LINEARS; i++)
        count += list_tuning_points(work->linears[i], NULL, tokens, points + count);
    if (work->moe)
        count +=
            list_tuning_points(work->moe->linears[MC_ROUTER], work->moe, tokens, points + count);
    struct mc_token_range *chosen = allocate(count + 1, sizeof *chosen);
    for (int i = 0; i < count; i++)
        chosen[i] = *range_at_point(&points[i]);

    const mircuda_status status = tune_points(&(struct timing){gpu, work}, points, count);
    fflush(samples);
    for (int i = 0; i < count; i++)
        *range_at_point(&points[i]) = chosen[i];
    free(chosen);
    return status ? status : bench_replay(gpu, work, shortest_replay_us, BENCH_REPLAYS, us);
}

const char *model_reader_error(void)
{
    return mircuda_last_error();
}

int survey_plans(const char *path, int argc, char **argv)
{
    if (!(samples = fopen(path, "a")))
        return input_error("cannot open %s: %s", path, strerror(errno));
    const int status = command_bench(argc, argv);
    return fclose(samples) ? input_error("cannot write %s: %s", path, strerror(errno)) : status;
}
