// A model of a plan's time, from which the search takes the least.
#ifndef MC_GEMM_COST_H
#define MC_GEMM_COST_H

#include "gemm/family.h"

// The predicted microseconds of a call. `table` has a row for each class.
double mc_plan_cost(const struct mc_rates *table, const struct mc_plan_query *query,
                    const struct mc_plan *plan);

#endif
