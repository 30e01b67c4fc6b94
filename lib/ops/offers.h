// The good ways to run a product on a number of tokens.
#ifndef MC_OFFERS_H
#define MC_OFFERS_H

#include "ops/gemm.h"
#include "ops/planner.h"

struct mc_offer {
    double us;
    int launch_count;
    struct mc_plan plans[MC_MOST_LAUNCHES];
};

struct mc_offers {
    // The caller sets these.
    const struct mc_hardware *hardware;
    const struct mc_plan *like; // if set, only plans that add in its order count
    struct mc_problem problem;
    int tokens;

    // The cheapest first. Each kernel has one on its own, and may lead one in two launches.
    int count;
    struct mc_offer *all;
};

// Free `all` even after a failure.
mircuda_status mc_collect_offers(struct mc_offers *offers);

bool mc_same_kernel(const struct mc_plan *a, const struct mc_plan *b);

#endif
