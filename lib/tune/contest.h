// Finding a plan that beats the cost model's choice, for one product at one token count.
#ifndef MC_TUNE_CONTEST_H
#define MC_TUNE_CONTEST_H

#include "tune/candidates.h"
#include "tune/workload.h"

struct mc_contest {
    struct mc_tuning_point point;
    int call_tokens;                    // the point has the count that these are planned for
    struct mc_gemm planned, contenders; // the first has one range
    struct mc_token_range prepared;

    const struct mc_token_range *winner; // among the contenders, or NULL
    double planned_us, winner_us;
    int wrong;
};

// Set the point first. Free the contest even after a failure.
mircuda_status mc_contest_load(struct mc_contest *contest);
void mc_contest_free(struct mc_contest *contest);

// Leaves the winner installed, or else the planner's choice, until mc_contest_restore().
mircuda_status mc_contest_run(struct mc_contest *contest, const struct mc_workload *work);

// A range may serve several counts, and a plan only the one that it was made for.
void mc_contest_restore(const struct mc_contest *contest);

#endif
