#include "ops/planner.h"

#include "runtime/numbers.h"

double mc_plan_cost(const struct mc_hardware *hardware, const struct mc_problem *problem,
                    int tokens, const struct mc_plan *plan)
{
    const struct mc_choice *choice = &plan->choice;
    const struct mc_variant *variant = &choice->variant;
    const int64_t places = plan->tiling.row_blocks * ceil_div(tokens, variant->tokens);
    const int64_t waves = ceil_div(places, hardware->clusters[choice->split]);
    const int64_t steps = ceil_div(problem->steps, choice->split);
    const int warps =
        variant->warpgroups ? 4 * variant->warpgroups : choice->row_warps * choice->k_warps;
    const int64_t rounds = variant->warpgroups ? steps : ceil_div(steps, choice->k_warps);
    const double fragment = 14 + variant->tokens * (variant->warpgroups ? 0.5 : 0.8);
    const double round = 150 + (double)ceil_div(warps, 4) * variant->tiles * 8 * fragment;
    return (double)waves * ((double)rounds * round / 1700 + (variant->warpgroups ? 1.5 : 0.7) +
                            0.3 * (choice->split > 1)) +
           (plan->staged ? 1.3 : 0) - 0.01 * choice->residents - 0.01 * plan->tiling.input_stages;
}
