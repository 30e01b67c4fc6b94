#include "ops/planner.h"

#include <math.h>

#include "runtime/numbers.h"

enum { SUMS = 1, WEIGHTS = 2 }; // where an entry of the menu may apply the scales

static const struct entry {
    int warpgroups, tokens, tiles, blocks, batch, scales;
} menu[] = {
    {0, 8, 1, 0, 0, SUMS},
    {0, 8, 2, 0, 0, SUMS},
    {0, 16, 2, 0, 0, SUMS},
    {0, 32, 2, 0, 0, SUMS},
    {0, 64, 2, 0, 0, WEIGHTS},
    {0, 32, 1, 0, 0, SUMS},
    {2, 32, 1, 2, 2, SUMS | WEIGHTS},
    {1, 32, 1, 2, 2, SUMS | WEIGHTS},
    {2, 64, 1, 1, 4, SUMS | WEIGHTS},
    {2, 128, 1, 1, 4, SUMS | WEIGHTS},
    {2, 128, 2, 1, 4, WEIGHTS},
};

int mc_list_variants(const struct mc_problem *problem, int features, int max_tokens,
                     struct mc_variant variants[MC_MAX_VARIANTS])
{
    const bool must_scale_sums = mc_must_scale_sums(problem), hopper = features == 90;
    const bool has_scales = problem->format.scale_type != TYPE_NONE;
    int count = 0;
    for (const struct entry *entry = menu; entry < menu + COUNT_OF(menu); entry++) {
        const bool offered = entry->warpgroups
                                 ? hopper && (max_tokens > OCTET || problem->invariant)
                                 : !hopper || (entry->tokens <= 32 && !problem->invariant);
        if (!offered ||
            (entry->tokens > 32 && entry->tokens >= 2 * max_tokens && !problem->invariant))
            continue;
        struct mc_variant variant = {entry->warpgroups, entry->tokens, entry->tiles, entry->blocks};
        variant.scale_sums =
            must_scale_sums || (entry->scales == SUMS && has_scales && !problem->invariant);
        variant.batch =
            variant.scale_sums ? MIN(entry->batch, problem->format.group / 16) : entry->batch;
        for (; variant.fused <=
               (entry->tokens == OCTET && mc_transforms_input(problem) && !problem->invariant);
             variant.fused++)
            if (mc_variant_registers(problem, &variant))
                variants[count++] = variant;
    }
    return count;
}

void mc_for_each_plan(const struct mc_hardware *hardware, const struct mc_problem *problem,
                      int tokens, mc_plan_visitor *visit, void *context)
{
    struct mc_variant variants[MC_MAX_VARIANTS];
    const int count = mc_list_variants(problem, hardware->features, tokens, variants);
    for (int i = 0; i < count; i++)
        for (int split = 1; split <= 4 && hardware->clusters[split]; split *= 2)
            for (int residents = 1; residents <= 2; residents++)
                for (int shape = 0; shape < (variants[i].warpgroups ? 4 : 16); shape++) {
                    struct mc_choice choice = {variants[i],
                                               1 << shape % 4,
                                               1 << shape / 4,
                                               split,
                                               residents,
                                               8,
                                               variants[i].warpgroups ? 2 + shape : 2,
                                               16 << 10,
                                               split > 2};
                    struct mc_plan plan;
                    if (mc_fit_plan(hardware, problem, tokens, &choice, &plan))
                        visit(context, &plan);
                }
}

struct search {
    const struct mc_hardware *hardware;
    const struct mc_problem *problem;
    int tokens;
    const struct mc_plan *like;
    struct mc_plan *best;
    double least;
};

static bool adds_alike(const struct mc_choice *a, const struct mc_choice *b)
{
    return a->split == b->split && a->variant.scale_sums == b->variant.scale_sums &&
           (a->variant.warpgroups || a->k_warps == b->k_warps);
}

static void consider(void *context, const struct mc_plan *plan)
{
    struct search *search = context;
    if (search->like && !adds_alike(&plan->choice, &search->like->choice))
        return;
    const double cost = mc_plan_cost(search->hardware, search->problem, search->tokens, plan);
    if (cost < search->least) {
        search->least = cost;
        *search->best = *plan;
    }
}

bool mc_choose_plan(const struct mc_hardware *hardware, const struct mc_problem *problem,
                    int tokens, const struct mc_plan *like, struct mc_plan *plan)
{
    struct search search = {hardware, problem, tokens, like, plan, INFINITY};
    mc_for_each_plan(hardware, problem, tokens, consider, &search);
    return search.least < INFINITY;
}
