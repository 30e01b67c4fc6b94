// Each contender is timed once. The fastest few are then checked, and timed in turns with the
// planner's choice, so that neither luck nor a drifting clock makes a winner.
#include "tune/contest.h"

#include <math.h>
#include <stdlib.h>

#include "mircuda/stream.h"
#include "runtime/numbers.h"
#include "tune/agreement.h"

enum { FINALISTS = 3, ROUNDS = 5, REPLAYS = 3, MOST_CALLS = 512 };

// A winner gains this much in every round.
static const double least_gain = 0.02;

// Long enough to hide the launch of the graph itself.
static const double shortest_replay_us = 400;

struct timing {
    struct mc_contest *contest;
    const struct mc_workload *work;
    int calls;
    double *contender_us;
    void *expected, *got;
};

static bool admit(void *user, const struct mc_plan_query *query, struct mc_plan *plan)
{
    const struct mc_launch_set *planned = user;
    if (query->problem.invariant && !mc_adds_alike(plan, planned->plans))
        return false;
    return planned->count > 1 || mc_plan_fingerprint(plan) != mc_plan_fingerprint(planned->plans);
}

mircuda_status mc_contest_load(struct mc_contest *contest)
{
    struct mc_tuning_point *point = &contest->point;
    contest->call_tokens = point->tokens;
    point->tokens = mc_planned_tokens(point->tokens);
    point->admit = admit;
    contest->prepared = *mc_range_at_point(point);
    contest->planned = (struct mc_gemm){point->gemm->problem, .min_tokens = point->tokens};
    TRY(mc_gemm_prepare_with(&contest->planned, point->device, point->tokens, NULL));
    return mc_load_candidates(point, MC_LIKELY_MARGIN, &contest->planned.ranges->launches,
                              &contest->contenders);
}

void mc_contest_free(struct mc_contest *contest)
{
    mc_gemm_free(&contest->planned);
    mc_gemm_free(&contest->contenders);
}

void mc_contest_restore(const struct mc_contest *contest)
{
    *mc_range_at_point(&contest->point) = contest->prepared;
}

static void install(const struct timing *timing, const struct mc_token_range *plan)
{
    struct mc_token_range *range = mc_range_at_point(&timing->contest->point);
    const int max_tokens = range->max_tokens;
    *range = *plan;
    range->max_tokens = max_tokens;
}

static mircuda_status capture(const struct timing *timing, const struct mc_token_range *plan,
                              bool apart, mircuda_graph **graph)
{
    install(timing, plan);
    return mc_workload_capture(timing->work, timing->calls, apart, graph);
}

static mircuda_status replay(const struct timing *timing, mircuda_graph *graph, double *us)
{
    float milliseconds = 0;
    TRY(mircuda_graph_time(graph, REPLAYS, &milliseconds));
    *us = 1000.0 * milliseconds / timing->calls;
    return MIRCUDA_OK;
}

static mircuda_status time_plan(const struct timing *timing, const struct mc_token_range *plan,
                                double *us)
{
    mircuda_graph *graph;
    TRY(capture(timing, plan, false, &graph));
    const mircuda_status status = replay(timing, graph, us);
    mircuda_graph_destroy(graph);
    return status;
}

struct duel {
    double planned_us, contender_us; // means
    double worst_ratio;
};

static mircuda_status time_in_turns(const struct timing *timing,
                                    const struct mc_token_range *contender, bool apart,
                                    struct duel *duel)
{
    *duel = (struct duel){0};
    mircuda_graph *graphs[2] = {0};
    mircuda_status status = capture(timing, timing->contest->planned.ranges, apart, &graphs[0]);
    if (!status)
        status = capture(timing, contender, apart, &graphs[1]);
    for (int round = 0; round < ROUNDS && !status; round++) {
        double us[2] = {1, 1};
        for (int turn = round; turn < round + 2 && !status; turn++)
            status = replay(timing, graphs[turn % 2], &us[turn % 2]);
        duel->planned_us += us[0] / ROUNDS;
        duel->contender_us += us[1] / ROUNDS;
        duel->worst_ratio = fmax(duel->worst_ratio, us[1] / us[0]);
    }
    mircuda_graph_destroy(graphs[0]);
    mircuda_graph_destroy(graphs[1]);
    return status;
}

static mircuda_status judge(struct timing *timing, const struct mc_token_range *finalist)
{
    struct mc_contest *contest = timing->contest;
    install(timing, finalist);
    TRY(mc_workload_run(timing->work, timing->got));
    if (!mc_outputs_agree(timing->work, &finalist->problem, timing->expected, timing->got)) {
        contest->wrong++;
        mc_log(MIRCUDA_LOG_WARNING, "the plan %s gives another result than %s at %d tokens",
               mc_plan_name(finalist->launches.plans).text,
               mc_plan_name(contest->planned.ranges->launches.plans).text, contest->call_tokens);
        return MIRCUDA_OK;
    }
    struct duel duel, apart = {0};
    TRY(time_in_turns(timing, finalist, false, &duel));
    if (duel.worst_ratio > 1 - least_gain)
        return MIRCUDA_OK;
    // A plan may gain only from how it overlaps itself, whereas a model has other kernels around
    // it.
    if (timing->work->device->chaining)
        TRY(time_in_turns(timing, finalist, true, &apart));
    if (apart.contender_us > apart.planned_us)
        return MIRCUDA_OK;
    contest->winner = finalist;
    contest->planned_us = duel.planned_us;
    contest->winner_us = duel.contender_us;
    return MIRCUDA_OK;
}

static mircuda_status find_winner(struct timing *timing)
{
    struct mc_contest *contest = timing->contest;
    const struct mc_gemm *contenders = &contest->contenders;
    double *us = timing->contender_us;
    timing->calls = mc_workload_lap(timing->work);
    TRY(time_plan(timing, contest->planned.ranges, &contest->planned_us));
    const double laps = ceil(shortest_replay_us / (timing->calls * contest->planned_us));
    timing->calls *= (int)fmin(laps, (double)ceil_div(MOST_CALLS, timing->calls));
    TRY(mc_workload_run(timing->work, timing->expected));
    for (int i = 0; i < contenders->range_count; i++)
        TRY(time_plan(timing, &contenders->ranges[i], &us[i]));
    // Last, since a card slows down as it warms up.
    TRY(time_plan(timing, contest->planned.ranges, &contest->planned_us));
    for (int judged = 0; judged < FINALISTS && !contest->winner; judged++) {
        int fastest = 0;
        for (int i = 1; i < contenders->range_count; i++)
            fastest = us[i] < us[fastest] ? i : fastest;
        if (!contenders->range_count || us[fastest] > (1 - least_gain) * contest->planned_us)
            break;
        us[fastest] = INFINITY;
        TRY(judge(timing, &contenders->ranges[fastest]));
    }
    install(timing, contest->winner ? contest->winner : contest->planned.ranges);
    return MIRCUDA_OK;
}

mircuda_status mc_contest_run(struct mc_contest *contest, const struct mc_workload *work)
{
    const size_t bytes = mc_workload_output_bytes(work);
    struct timing timing = {
        contest, work, .contender_us = calloc(contest->contenders.range_count + 1, sizeof(double)),
        .expected = malloc(bytes), .got = malloc(bytes)};
    const mircuda_status status =
        timing.contender_us && timing.expected && timing.got ? find_winner(&timing) : OUT_OF_MEMORY;
    free(timing.contender_us);
    free(timing.expected);
    free(timing.got);
    return status;
}
