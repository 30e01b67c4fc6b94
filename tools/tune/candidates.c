#include "tune/candidates.h"

#include <math.h>
#include <stdlib.h>

#include "gemm/hardware.h"
#include "gemm/search.h"
#include "runtime/error.h"

enum { MOST_RIVALS = 1024 };

struct rivals {
    struct mc_hardware hardware;
    struct mc_token_range chosen;
    const struct contest *contest;
    void *user;
    double most_us;
    struct mc_gemm all;
};

int list_contests(const mircuda_linear *linear, const mircuda_moe *moe, int tokens,
                  struct contest contests[MC_STAGES + MIRCUDA_MAX_JOINED])
{
    int count = 0;
    for (int part = 0; linear && part < linear->layout.part_count; part++)
        contests[count++] = (struct contest){linear->device, &linear->gemms[part], tokens};
    for (enum mc_stage stage = 0; moe && stage < MC_STAGES; stage++) {
        const struct mc_mixture *mixture = &moe->mixture;
        const struct mc_gemm *path =
            tokens <= mixture->direct_tokens ? mixture->direct : mixture->sorted;
        if (mc_has_stage(mixture, stage))
            contests[count++] = (struct contest){mixture->device, &path[stage], tokens};
    }
    return count;
}

struct mc_token_range *contest_place(const struct contest *contest)
{
    return (struct mc_token_range *)mc_gemm_range(contest->gemm, contest->tokens);
}

static double predict(const struct rivals *rivals, const struct mc_plan *plan)
{
    return mc_plan_cost(mc_fitted_rates, &rivals->hardware, &rivals->chosen.problem,
                        rivals->contest->tokens, plan);
}

static void find_least(void *context, const struct mc_plan *plan)
{
    struct rivals *rivals = context;
    rivals->most_us = fmin(rivals->most_us, predict(rivals, plan));
}

static void collect(void *context, const struct mc_plan *plan)
{
    struct rivals *rivals = context;
    if (predict(rivals, plan) > rivals->most_us || rivals->all.range_count == MOST_RIVALS)
        return;
    struct mc_token_range range = {rivals->chosen.max_tokens, rivals->chosen.problem, 1, {*plan}};
    if (!rivals->contest->admit ||
        rivals->contest->admit(rivals->user, &rivals->hardware, &range.problem, range.plans))
        rivals->all.ranges[rivals->all.range_count++] = range;
}

mircuda_status for_each_rival(const struct contest *contest, double margin, rival_visitor *visit,
                              void *user)
{
    struct mc_token_range *place = contest_place(contest);
    struct rivals rivals = {
        .chosen = *place, .contest = contest, .user = user, .most_us = INFINITY};
    TRY(mc_hardware_of(contest->device, &rivals.hardware));
    mc_for_each_plan(&rivals.hardware, &place->problem, contest->tokens, find_least, &rivals);
    rivals.most_us *= margin;
    if (!(rivals.all.ranges = calloc(MOST_RIVALS, sizeof *rivals.all.ranges)))
        return OUT_OF_MEMORY;
    mc_for_each_plan(&rivals.hardware, &place->problem, contest->tokens, collect, &rivals);
    mircuda_status status = mc_gemm_load(&rivals.all, contest->device);
    for (int i = 0; i < rivals.all.range_count && !status; i++) {
        *place = rivals.all.ranges[i];
        status = visit(user, &rivals.hardware, place);
    }
    *place = rivals.chosen;
    mc_gemm_free(&rivals.all);
    return status;
}
