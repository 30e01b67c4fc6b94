#include "tune/candidates.h"

#include <math.h>
#include <stdlib.h>

#include "gemm/hardware.h"
#include "gemm/search.h"
#include "runtime/error.h"

enum { MOST_CANDIDATES = 1024 };

struct candidates {
    struct mc_hardware hardware;
    struct mc_token_range chosen;
    const struct tuning_point *point;
    void *user;
    double most_us;
    struct mc_gemm all;
};

int list_tuning_points(const mircuda_linear *linear, const mircuda_moe *moe, int tokens,
                       struct tuning_point points[MC_PROJECTIONS + MIRCUDA_MAX_JOINED])
{
    int count = 0;
    for (int part = 0; linear && part < linear->layout.part_count; part++)
        points[count++] = (struct tuning_point){linear->device, &linear->gemms[part], tokens};
    for (enum mc_projection projection = 0; moe && projection < MC_PROJECTIONS; projection++) {
        const struct mc_expert_gemms *gemms = &moe->gemms;
        const struct mc_gemm *path =
            tokens <= gemms->direct_tokens ? gemms->direct : gemms->grouped;
        if (mc_has_projection(gemms, projection))
            points[count++] = (struct tuning_point){gemms->device, &path[projection], tokens};
    }
    return count;
}

struct mc_token_range *range_at_point(const struct tuning_point *point)
{
    return (struct mc_token_range *)mc_gemm_range(point->gemm, point->tokens);
}

static double predict(const struct candidates *candidates, const struct mc_plan *plan)
{
    return mc_plan_cost(mc_fitted_rates, &candidates->hardware, &candidates->chosen.problem,
                        candidates->point->tokens, plan);
}

static void find_least(void *context, const struct mc_plan *plan)
{
    struct candidates *candidates = context;
    candidates->most_us = fmin(candidates->most_us, predict(candidates, plan));
}

static void collect(void *context, const struct mc_plan *plan)
{
    struct candidates *candidates = context;
    if (predict(candidates, plan) > candidates->most_us ||
        candidates->all.range_count == MOST_CANDIDATES)
        return;
    struct mc_token_range range = {
        candidates->chosen.max_tokens, candidates->chosen.problem, 1, {*plan}};
    if (!candidates->point->admit ||
        candidates->point->admit(candidates->user, &candidates->hardware, &range.problem,
                                 range.plans))
        candidates->all.ranges[candidates->all.range_count++] = range;
}

mircuda_status for_each_candidate(const struct tuning_point *point, double margin,
                                  candidate_visitor *visit, void *user)
{
    struct mc_token_range *place = range_at_point(point);
    struct candidates candidates = {
        .chosen = *place, .point = point, .user = user, .most_us = INFINITY};
    TRY(mc_hardware_of(point->device, &candidates.hardware));
    mc_for_each_plan(&candidates.hardware, &place->problem, point->tokens, find_least, &candidates);
    candidates.most_us *= margin;
    if (!(candidates.all.ranges = calloc(MOST_CANDIDATES, sizeof *candidates.all.ranges)))
        return OUT_OF_MEMORY;
    mc_for_each_plan(&candidates.hardware, &place->problem, point->tokens, collect, &candidates);
    mircuda_status status = mc_gemm_load(&candidates.all, point->device);
    for (int i = 0; i < candidates.all.range_count && !status; i++) {
        *place = candidates.all.ranges[i];
        status = visit(user, &candidates.hardware, place);
    }
    *place = candidates.chosen;
    mc_gemm_free(&candidates.all);
    return status;
}
