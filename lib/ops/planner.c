#include "ops/planner.h"

#include <math.h>

#include "runtime/numbers.h"

enum { SUMS = 1, WEIGHTS = 2 }; // where an entry of the menu may apply the scales

static const struct mc_variant menu[] = {
    {0, 1, 1, 1, 8, 1, 0, 3},  {0, 8, 1, 1, 4, 1, 0, 2},         {0, 32, 1, 4, 1, 1, 0, 2},
    {0, 16, 1, 2, 1, 1, 0, 2}, {1, 32, 1, 1, 1, 1, .blocks = 1}, {1, 64, 1, 2, 1, 1, .blocks = 1},
};

int mc_list_variants(const struct mc_problem *problem, int features, int max_tokens,
                     struct mc_variant variants[MC_MAX_VARIANTS])
{
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(menu); i++) {
        struct mc_variant v = menu[i];
        if ((problem->kind >= MC_DIRECT_UP) != (v.tokens == 1) ||
            (v.wgmma ? features != 90 : problem->fp8_input))
            continue;
        if (v.tokens == 1 && mc_transforms_input(problem))
            v.fused = 1, v.input_stages = 2;
        if (mc_variant_registers(problem, &v))
            variants[count++] = v;
    }
    return count;
}

void mc_for_each_plan(const struct mc_hardware *hardware, const struct mc_problem *problem,
                      int tokens, mc_plan_visitor *visit, void *context)
{
    struct mc_variant variants[MC_MAX_VARIANTS];
    const int count = mc_list_variants(problem, hardware->features, tokens, variants);
    struct mc_plan plan;
    for (int i = 0; i < count; i++)
        if (mc_fit_plan(hardware, problem, tokens, &(struct mc_choice){variants[i], 1, 1, 4, 4},
                        &plan))
            visit(context, &plan);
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
           a->variant.teams == b->variant.teams;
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
