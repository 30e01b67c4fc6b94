#include "ops/planner.h"

#include "runtime/numbers.h"

double mc_plan_cost(const struct mc_hardware *hardware, const struct mc_problem *problem,
                    int tokens, const struct mc_plan *plan)
{
    return (double)ceil_div(tokens, plan->choice.variant.tokens) + plan->choice.variant.wgmma * 0.1;
}
