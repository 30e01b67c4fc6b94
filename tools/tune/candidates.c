#include "tune/candidates.h"

#include <math.h>
#include <stdlib.h>

#include "gemm/cost.h"

enum { MOST_CANDIDATES = 1024 };

struct candidates {
    struct mc_plan_query query;
    int max_tokens;
    const struct tuning_point *point;
    void *user;
    double most_us;
    struct mc_gemm all;
};

int list_tuning_points(const mircuda_linear *linear, const mircuda_moe *moe, int tokens,
                       struct tuning_point points[MAX_TUNING_POINTS])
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

static void find_least(void *context, const struct mc_plan *plan)
{
    struct candidates *found = context;
    found->most_us = fmin(found->most_us, mc_plan_cost(mc_cost_table(), &found->query, plan));
}

static void collect(void *context, const struct mc_plan *plan)
{
    struct candidates *found = context;
    if (mc_plan_cost(mc_cost_table(), &found->query, plan) > found->most_us ||
        found->all.range_count == MOST_CANDIDATES)
        return;
    struct mc_token_range range = {found->max_tokens, found->query.problem, {1, {*plan}}};
    if (!found->point->admit ||
        found->point->admit(found->user, &found->query, range.launches.plans))
        found->all.ranges[found->all.range_count++] = range;
}

mircuda_status for_each_candidate(const struct tuning_point *point, double margin,
                                  candidate_visitor *visit, void *user)
{
    struct mc_token_range *range = range_at_point(point);
    const struct mc_token_range chosen = *range;
    struct mc_hardware hardware;
    TRY(mc_hardware_of(point->device, &hardware));
    struct candidates found = {
        {&hardware, chosen.problem, point->tokens}, chosen.max_tokens, point, user, INFINITY};
    mc_for_each_plan(&found.query, find_least, &found);
    found.most_us *= margin;
    if (!(found.all.ranges = calloc(MOST_CANDIDATES, sizeof *found.all.ranges)))
        return OUT_OF_MEMORY;
    mc_for_each_plan(&found.query, collect, &found);
    mircuda_status status = mc_gemm_load(&found.all, point->device);
    for (int i = 0; i < found.all.range_count && !status; i++) {
        *range = found.all.ranges[i];
        status = visit(user, &found.query, range->launches.plans);
    }
    *range = chosen;
    mc_gemm_free(&found.all);
    return status;
}
