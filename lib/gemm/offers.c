#include "gemm/offers.h"

#include <math.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/numbers.h"

// A second launch takes at least this long besides its work, and must gain more than the model
// errs.
static const double launch_us = 2, least_gain = 0.04;

struct search {
    struct mc_plan_query demand;
    bool later_rows; // which only the wgmma kernel can start at
    struct mc_launch_set best;
};

bool mc_same_kernel(const struct mc_plan *a, const struct mc_plan *b)
{
    return !memcmp(&a->config.kernel_config, &b->config.kernel_config,
                   sizeof a->config.kernel_config);
}

// Two sums add up the same in either order, so it does not matter which block owns them.
static bool keeps_order(const struct mc_plan_query *demand, const struct mc_plan *plan)
{
    const struct mc_plan *like = demand->like;
    return !like || (plan->config.split_k == like->config.split_k &&
                     plan->config.kernel_config.k_slices == like->config.kernel_config.k_slices);
}

static double cost_of(const struct mc_plan_query *demand, const struct mc_plan *plan)
{
    return mc_plan_cost(mc_fitted_rates, demand->hardware, &demand->problem, demand->tokens, plan);
}

static void try_one_launch(void *context, const struct mc_plan *plan)
{
    struct search *search = context;
    if (!keeps_order(&search->demand, plan) ||
        (search->later_rows && !plan->config.kernel_config.wgmma))
        return;
    const double us = cost_of(&search->demand, plan);
    if (us < search->best.us)
        search->best = (struct mc_launch_set){us, 1, {*plan}};
}

static void run_search(struct search *search, mc_plan_visitor *visit)
{
    const struct mc_plan_query *demand = &search->demand;
    mc_for_each_plan(demand->hardware, &demand->problem, demand->tokens, visit, search);
}

// Tries `whole` on the rows that fill whole waves, and the best plan on the rest.
static void try_two_launches(void *context, const struct mc_plan *whole)
{
    struct search *search = context;
    const struct mc_plan_query *demand = &search->demand;
    const struct mc_kernel_config *kernel_config = &whole->config.kernel_config;
    const int64_t token_blocks = ceil_div(demand->tokens, kernel_config->tokens);
    const int64_t wave = (int64_t)demand->hardware->multiprocessors * whole->config.blocks_per_sm;
    const int64_t waves = whole->tiling.row_blocks * token_blocks / wave;
    struct mc_plan plan = *whole;
    plan.tiling.row_blocks = (int)(waves * wave / token_blocks);
    if (!kernel_config->wgmma || kernel_config->is_split_k || !keeps_order(demand, whole) ||
        waves < 1 + kernel_config->staged_store || !plan.tiling.row_blocks ||
        plan.tiling.row_blocks == whole->tiling.row_blocks)
        return;
    struct mc_plan_query first = *demand;
    struct search rest = {*demand, .later_rows = true, .best.us = INFINITY};
    first.problem.rows = plan.tiling.row_blocks * mc_block_tiles(kernel_config) * TILE_ROWS;
    rest.demand.problem.rows -= first.problem.rows;
    const double first_us = cost_of(&first, &plan);
    const double limit_us = search->best.us / (search->best.launch_count == 1 ? 1 + least_gain : 1);
    if (first_us * demand->problem.rows / first.problem.rows + launch_us > limit_us)
        return;
    run_search(&rest, try_one_launch);
    if (first_us + rest.best.us >= limit_us)
        return;
    rest.best.plans->tiling.rows = demand->problem.rows;
    rest.best.plans->tiling.first_band = first.problem.rows / BAND_ROWS;
    search->best = (struct mc_launch_set){first_us + rest.best.us, 2, {plan, *rest.best.plans}};
}

mircuda_status mc_best_launches(const struct mc_plan_query *demand, struct mc_launch_set *best)
{
    struct search search = {*demand, .best.us = INFINITY};
    run_search(&search, try_one_launch);
    if (!search.best.launch_count)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "no kernel for this layer fits the GPU");
    if (demand->problem.kind == MC_DENSE)
        run_search(&search, try_two_launches);
    *best = search.best;
    return MIRCUDA_OK;
}
