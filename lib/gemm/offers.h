// The best way to run a product on a number of tokens.
#ifndef MC_GEMM_OFFERS_H
#define MC_GEMM_OFFERS_H

#include "gemm/gemm.h"
#include "gemm/search.h"

struct mc_plan_query {
    const struct mc_hardware *hardware;
    const struct mc_plan *like; // if set, only plans that add in its order count
    struct mc_problem problem;
    int tokens;
};

struct mc_launch_set {
    double us;
    int launch_count;
    struct mc_plan plans[MC_MOST_LAUNCHES];
};

mircuda_status mc_best_launches(const struct mc_plan_query *demand, struct mc_launch_set *best);

bool mc_same_kernel(const struct mc_plan *a, const struct mc_plan *b);

#endif
