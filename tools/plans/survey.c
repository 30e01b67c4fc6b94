// `mircuda bench`, but timing every plan that has a chance. Its table shows the best of them.
#include <errno.h>
#include <math.h>
#include <string.h>

#include "command/bench.h"
#include "command/command.h"
#include "plans/rivals.h"
#include "plans/samples.h"
#include "runtime/device.h"

// A plan has a chance if the model puts it within this factor of the best. Long calls are easier to
// predict, and dearer to time.
static double margin(int tokens)
{
    return tokens > 300 ? 1.3 : 1.5;
}

static const double shortest_replay_us = 300, long_replay_us = 1000;

static FILE *samples;

struct timing {
    const struct bench_gpu *gpu;
    const struct bench_work *work;
    const struct contest *contest;
    double best_us;
};

static mircuda_status time_rival(void *user, const struct mc_hardware *hardware,
                                 const struct mc_token_range *installed)
{
    struct timing *timing = user;
    const struct bench_work *work = timing->work;
    struct sample sample = {*hardware, installed->problem, timing->contest->tokens,
                            installed->plans->choice,
                            timing->contest->device == timing->gpu->devices[CHAINED]};
    const int replays = work->copies * work->floor_us > long_replay_us ? 1 : 3;
    RETURN_IF_FAILED(bench_replay(timing->gpu, work, shortest_replay_us, replays, &sample.us));
    write_sample(samples, &sample);
    timing->best_us = fmin(timing->best_us, sample.us);
    return MIRCUDA_OK;
}

mircuda_status bench_time(const struct bench_gpu *gpu, const struct bench_work *work, double *us)
{
    struct contest contests[MC_STAGES + MIRCUDA_MAX_JOINED];
    const int count = list_contests(work->linear, work->moe, (int)work->tokens, contests);
    struct timing timing = {gpu, work, contests, INFINITY};
    for (; timing.contest < contests + count; timing.contest++)
        RETURN_IF_FAILED(
            for_each_rival(timing.contest, margin(timing.contest->tokens), time_rival, &timing));
    fflush(samples);
    *us = timing.best_us;
    return MIRCUDA_OK;
}

int survey_plans(const char *path, int argc, char **argv)
{
    if (!(samples = fopen(path, "a")))
        return input_error("cannot open %s: %s", path, strerror(errno));
    const int status = command_bench(argc, argv);
    return fclose(samples) ? input_error("cannot write %s: %s", path, strerror(errno)) : status;
}
