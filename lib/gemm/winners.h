// The plans that tuning found faster than the cost model's choice, in one cache entry for each
// product. An entry holds only fingerprints, so it can do no more than pick one of the planner's
// own candidates.
#ifndef MC_GEMM_WINNERS_H
#define MC_GEMM_WINNERS_H

#include "gemm/plan.h"

enum { MC_MAX_WINNERS = 128 }; // more than there are planned counts to tune

struct mc_winner {
    int64_t tokens; // as mc_planned_tokens() gives them
    uint64_t fingerprint;
};

struct mc_winners {
    int count;
    struct mc_winner all[MC_MAX_WINNERS];
};

// Equal for plans that launch alike, and never 0.
uint64_t mc_plan_fingerprint(const struct mc_plan *plan);

// False, with no winners, for a described device, or if the entry is absent or unusable.
bool mc_winners_read(const mircuda_device *device, const struct mc_problem *problem,
                     struct mc_winners *winners);

// 0 if there is none.
uint64_t mc_winner_at(const struct mc_winners *winners, int tokens);

// Replaces that count's winner. A fingerprint of 0 leaves it to the cost model again.
mircuda_status mc_winner_write(const mircuda_device *device, const struct mc_problem *problem,
                               struct mc_winner winner);

#endif
