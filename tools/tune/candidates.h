// Running any plan that the planner considers instead of the one that it chose.
#ifndef TUNE_CANDIDATES_H
#define TUNE_CANDIDATES_H

#include "moe/layer.h"

// One product at one token count.
struct tuning_point {
    mircuda_device *device;
    const struct mc_gemm *gemm;
    int tokens;

    // Optional. It sees each candidate before that is compiled, and may change it or leave it out.
    bool (*admit)(void *user, const struct mc_plan_query *query, struct mc_plan *plan);
};

enum { MAX_TUNING_POINTS = MC_PROJECTIONS + MIRCUDA_MAX_JOINED };

// The points of a call. Either operation may be NULL. Returns their number.
int list_tuning_points(const mircuda_linear *linear, const mircuda_moe *moe, int tokens,
                       struct tuning_point points[MAX_TUNING_POINTS]);

// The range whose plan such a call runs. Writing to it installs another.
struct mc_token_range *range_at_point(const struct tuning_point *point);

typedef mircuda_status candidate_visitor(void *user, const struct mc_plan_query *query,
                                         const struct mc_plan *installed);

// Installs and visits each plan that is predicted to take at most `margin` times as long as the
// best, then puts the chosen one back. Nothing else may use the operation meanwhile.
mircuda_status for_each_candidate(const struct tuning_point *point, double margin,
                                  candidate_visitor *visit, void *user);

#endif
