#include "tune/candidates.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "gemm/cost.h"

enum { MOST_CANDIDATES = 1024 };

struct candidates {
    struct mc_plan_query query;
    int max_tokens;
    const struct mc_tuning_point *point;
    void *user;
    double most_us;
    struct mc_gemm *all;
};

int mc_list_tuning_points(const mircuda_linear *linear, const mircuda_moe *moe, int tokens,
                          struct mc_tuning_point points[MC_MAX_TUNING_POINTS])
{
    int count = 0;
    for (int part = 0; linear && part < linear->layout.part_count; part++)
        points[count++] = (struct mc_tuning_point){linear->device, &linear->gemms[part], tokens};
    for (enum mc_projection projection = 0; moe && projection < MC_PROJECTIONS; projection++) {
        const struct mc_expert_gemms *gemms = &moe->gemms;
        const struct mc_gemm *path =
            tokens <= gemms->direct_tokens ? gemms->direct : gemms->grouped;
        if (mc_has_projection(gemms, projection))
            points[count++] = (struct mc_tuning_point){gemms->device, &path[projection], tokens};
    }
    return count;
}

struct mc_token_range *mc_range_at_point(const struct mc_tuning_point *point)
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
        found->all->range_count == MOST_CANDIDATES)
        return;
    struct mc_token_range range = {found->max_tokens, found->query.problem, {1, {*plan}}};
    if (!found->point->admit ||
        found->point->admit(found->user, &found->query, range.launches.plans))
        found->all->ranges[found->all->range_count++] = range;
}

mircuda_status mc_load_candidates(const struct mc_tuning_point *point, double margin, void *user,
                                  struct mc_gemm *all)
{
    const struct mc_token_range *chosen = mc_range_at_point(point);
    struct mc_hardware hardware;
    *all = (struct mc_gemm){.ranges = calloc(MOST_CANDIDATES, sizeof *all->ranges)};
    if (!all->ranges)
        return OUT_OF_MEMORY;
    TRY(mc_hardware_of(point->device, &hardware));
    struct candidates found = {{&hardware, chosen->problem, point->tokens},
                               chosen->max_tokens,
                               point,
                               user,
                               INFINITY,
                               all};
    mc_for_each_plan(&found.query, find_least, &found);
    found.most_us *= margin;
    mc_for_each_plan(&found.query, collect, &found);
    return mc_gemm_load(all, point->device);
}

mircuda_status mc_for_each_candidate(const struct mc_tuning_point *point, double margin,
                                     mc_candidate_visitor *visit, void *user)
{
    struct mc_token_range *range = mc_range_at_point(point);
    const struct mc_token_range chosen = *range;
    struct mc_hardware hardware;
    TRY(mc_hardware_of(point->device, &hardware));
    const struct mc_plan_query query = {&hardware, chosen.problem, point->tokens};
    struct mc_gemm all;
    mircuda_status status = mc_load_candidates(point, margin, user, &all);
    for (int i = 0; i < all.range_count && !status; i++) {
        *range = all.ranges[i];
        status = visit(user, &query, range->launches.plans);
    }
    *range = chosen;
    mc_gemm_free(&all);
    return status;
}

struct mc_plan_name mc_plan_name(const struct mc_plan *plan)
{
    const struct mc_launch_config *config = &plan->config;
    const struct mc_kernel_config *kernel = &config->kernel;
    struct mc_plan_name name;
    snprintf(name.text, sizeof name.text, "%s%dt%dw%dk%dc%dr%db%ds%d%s%s%s",
             mc_families[kernel->family]->name, kernel->tokens, kernel->tiles, kernel->row_warps,
             kernel->k_slices, config->split_k, kernel->blocks, config->blocks_per_sm,
             config->weight_stages, kernel->fused ? "F" : "", kernel->swapped ? "X" : "",
             kernel->staged_store ? "S" : "");
    return name;
}
