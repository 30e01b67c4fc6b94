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
    const struct contest *contest;
    bool recorded;
    double best_us;
    struct mc_token_range best;
};

static mircuda_status time_rival(void *user, const struct mc_hardware *hardware,
                                 const struct mc_token_range *installed)
{
    struct timing *timing = user;
    const struct bench_work *work = timing->work;
    const bool plain = timing->contest->device == timing->gpu->devices[PLAIN];
    const int replays = work->copies * work->floor_us > long_replay_us ? 1 : 3;
    const double start = mc_seconds();
    double us;
    RETURN_IF_FAILED(bench_replay(timing->gpu, work, shortest_replay_us, replays, &us));
    // Without a rest the card lowers its clock, and later plans seem slower.
    if (work->tokens >= HOT_TOKENS)
        usleep((useconds_t)(1e6 * (mc_seconds() - start)));
    if (timing->recorded)
        write_sample(samples, &(struct sample){*hardware, installed->problem,
                                               timing->contest->tokens, installed->plans->choice,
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
static mircuda_status hold_contest(struct timing *timing)
{
    const struct contest *contest = timing->contest;
    timing->best_us = INFINITY;
    RETURN_IF_FAILED(for_each_rival(contest, margin(contest->tokens), time_rival, timing));
    *contest_place(contest) = timing->best;
    return MIRCUDA_OK;
}

// At decode a plan's time depends on its neighbours, so a first round finds good ones.
static mircuda_status hold_contests(struct timing *timing, const struct contest *contests,
                                    int count)
{
    for (int round = count > 1 && timing->work->tokens <= OCTET ? 0 : 1; round < 2; round++) {
        timing->recorded = round;
        for (timing->contest = contests; timing->contest < contests + count; timing->contest++)
            RETURN_IF_FAILED(hold_contest(timing));
    }
    return MIRCUDA_OK;
}

mircuda_status bench_time(const struct bench_gpu *gpu, const struct bench_work *work, double *us)
{
    struct contest contests[(BENCH_LINEARS + 1) * MIRCUDA_MAX_JOINED + MC_STAGES];
    const int tokens = (int)work->tokens;
    int count = 0;
    for (int i = 0; i < BENCH_LINEARS; i++)
        count += list_contests(work->linears[i], NULL, tokens, contests + count);
    if (work->moe)
        count += list_contests(work->moe->linears[MC_ROUTER], work->moe, tokens, contests + count);
    struct mc_token_range *chosen = allocate(count + 1, sizeof *chosen);
    for (int i = 0; i < count; i++)
        chosen[i] = *contest_place(&contests[i]);

    const mircuda_status status = hold_contests(&(struct timing){gpu, work}, contests, count);
    fflush(samples);
    for (int i = 0; i < count; i++)
        *contest_place(&contests[i]) = chosen[i];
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
