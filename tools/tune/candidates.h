// Putting any plan that the planner considers in the place of the one that it chose.
#ifndef TUNE_CANDIDATES_H
#define TUNE_CANDIDATES_H

#include "moe/layer.h"

// One product at one token count.
struct contest {
    mircuda_device *device;
    const struct mc_gemm *gemm;
    int tokens;

    // Optional. It sees each rival before that is compiled, and may change it or leave it out.
    bool (*admit)(void *user, const struct mc_hardware *hardware, const struct mc_problem *problem,
                  struct mc_plan *plan);
};

// The contests that a call decides. Either operation may be NULL. Returns their number.
int list_contests(const mircuda_linear *linear, const mircuda_moe *moe, int tokens,
                  struct contest contests[MC_STAGES + MIRCUDA_MAX_JOINED]);

// The range whose plan such a call runs. Writing to it installs another.
struct mc_token_range *contest_place(const struct contest *contest);

typedef mircuda_status rival_visitor(void *user, const struct mc_hardware *hardware,
                                     const struct mc_token_range *installed);

// Installs and visits each plan that is predicted to take at most `margin` times as long as the
// best, then puts the chosen one back. Nothing else may use the operation meanwhile.
mircuda_status for_each_rival(const struct contest *contest, double margin, rival_visitor *visit,
                              void *user);

#endif
