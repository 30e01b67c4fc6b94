// Running any plan that the planner considers instead of the one that it chose.
#ifndef MC_TUNE_CANDIDATES_H
#define MC_TUNE_CANDIDATES_H

#include "moe/layer.h"

// Plans that the cost model puts within this factor of the best have a chance of being the fastest.
#define MC_LIKELY_MARGIN 1.35

// It sees each candidate before that is compiled, and may change it or leave it out.
typedef bool mc_plan_filter(void *user, const struct mc_plan_query *query, struct mc_plan *plan);

// One product at one token count.
struct mc_tuning_point {
    mircuda_device *device;
    const struct mc_gemm *gemm;
    int tokens;

    mc_plan_filter *admit; // optional
};

enum { MC_MAX_TUNING_POINTS = MC_PROJECTIONS + MIRCUDA_MAX_JOINED };

// The points of a call. Either operation may be NULL. Returns their number.
int mc_list_tuning_points(const mircuda_linear *linear, const mircuda_moe *moe, int tokens,
                          struct mc_tuning_point points[MC_MAX_TUNING_POINTS]);

// The range whose plan such a call runs. Writing to it installs another.
struct mc_token_range *mc_range_at_point(const struct mc_tuning_point *point);

// Gives `all` a range to install for each plan that is predicted to take at most `margin` times as
// long as the best, with its kernels loaded. Free it even after a failure.
mircuda_status mc_load_candidates(const struct mc_tuning_point *point, double margin, void *user,
                                  struct mc_gemm *all);

typedef mircuda_status mc_candidate_visitor(void *user, const struct mc_plan_query *query,
                                            const struct mc_plan *installed);

// Installs and visits each of those, then puts the chosen one back. Nothing else may use the
// operation meanwhile.
mircuda_status mc_for_each_candidate(const struct mc_tuning_point *point, double margin,
                                     mc_candidate_visitor *visit, void *user);

struct mc_plan_name {
    char text[48];
};
struct mc_plan_name mc_plan_name(const struct mc_plan *plan);

#endif
