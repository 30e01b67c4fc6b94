// A model of a plan's time, from which the search takes the least.
#ifndef MC_GEMM_COST_H
#define MC_GEMM_COST_H

#include "gemm/family.h"

// Fills in the rates that `fitted` leaves to each class's parent.
void mc_inherit_rates(const struct mc_rates *fitted, struct mc_rates table[MC_COST_CLASSES]);

// The same for mc_fitted_rates.
const struct mc_rates *mc_cost_table(void);

// The predicted microseconds of a call.
double mc_plan_cost(const struct mc_rates *table, const struct mc_plan_query *query,
                    const struct mc_plan *plan);

#endif
