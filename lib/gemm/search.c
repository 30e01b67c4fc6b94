// The ways to launch each kernel on the menu.
#include "gemm/search.h"

#include "runtime/numbers.h"

struct survey {
    const struct mc_hardware *hardware;
    const struct mc_problem *problem;
    int tokens;
    mc_plan_visitor *visit;
    void *context;
};

static void visit_mma(const struct survey *survey, struct mc_variant variant)
{
    const int most = mc_blocks_in_registers(survey->problem, &variant);
    for (int residents = 1; residents <= MAX(most, 2); residents++)
        for (int stages = 2; stages <= 4; stages++) {
            struct mc_plan plan;
            const struct mc_choice choice = {variant, 1, residents, stages};
            if (mc_fit_plan(survey->hardware, survey->problem, survey->tokens, &choice, &plan) &&
                (stages == 2 || plan.tiling.weight_stages == stages))
                survey->visit(survey->context, &plan);
        }
}

// Shared memory goes to the input ring first, then to an inbox of its own, and what is left to the
// weights. A ring of weights much deeper than this only delays the kernel before.
static bool fit_wgmma(const struct survey *survey, struct mc_variant variant, int split,
                      int residents, struct mc_plan *plan)
{
    static const struct {
        int input_stages, weight_turns;
        bool late_inbox;
    } ladder[] = {{12, 4},      {8, 4},       {6, 4},       {4, 3},      {3, 3},
                  {6, 3, true}, {4, 3, true}, {3, 2, true}, {2, 2, true}};
    const int teams = variant.teams, deepest_input = variant.tokens > 32 ? 6 : MAX(8, 4 * teams);
    const int stage_bytes = mc_block_tiles(&variant) * record_bytes(survey->problem->format);
    const int weight_stages =
        variant.tokens > 32 ? 32 : MIN(32, MAX(MAX(8, 4 * teams), (34 << 10) / stage_bytes));
    const int turns = (int)ceil_div(survey->problem->steps, split * teams);
    for (size_t i = 0; i < COUNT_OF(ladder); i++) {
        const struct mc_choice choice = {variant,
                                         split,
                                         residents,
                                         weight_stages,
                                         ladder[i].input_stages,
                                         ladder[i].late_inbox && split * teams > 1};
        if (choice.input_stages <= deepest_input &&
            mc_fit_plan(survey->hardware, survey->problem, survey->tokens, &choice, plan) &&
            plan->tiling.weight_stages >= MIN(ladder[i].weight_turns, turns) * teams)
            return true;
    }
    return false;
}

static void visit_wgmma(const struct survey *survey, struct mc_variant variant)
{
    const struct mc_problem *problem = survey->problem;
    const double places = (double)ceil_div(problem->rows, mc_block_tiles(&variant) * TILE_ROWS) *
                          mc_token_tiles(problem, &variant, survey->tokens);
    if (variant.outbox && places <= survey->hardware->multiprocessors) // there is no next place
        return;
    for (int split = 1 + variant.splits; split <= (variant.splits ? MAX_SPLIT : 1); split++) {
        // Sharing K pays only where blocks are too few. Batch invariance has no choice, and needs
        // an order that the widest tiles have too.
        const bool crowded =
            split * variant.teams > 1 &&
            places > survey->hardware->clusters[split] * variant.blocks * (split > 2 ? 1 : 2);
        if (problem->invariant ? split > 2 || variant.teams > 1 : crowded)
            continue;
        struct mc_plan plan;
        if (fit_wgmma(survey, variant, split, variant.blocks, &plan))
            survey->visit(survey->context, &plan);
        // Blocks that have a multiprocessor each can have deeper rings, and cannot pile up.
        if (variant.blocks > 1 && places <= survey->hardware->clusters[split] &&
            fit_wgmma(survey, variant, split, 1, &plan))
            survey->visit(survey->context, &plan);
    }
}

void mc_for_each_plan(const struct mc_hardware *hardware, const struct mc_problem *problem,
                      int tokens, mc_plan_visitor *visit, void *context)
{
    const struct survey survey = {hardware, problem, tokens, visit, context};
    struct mc_variant variants[MC_MAX_VARIANTS];
    const int count = mc_list_variants(problem, tokens, variants);
    for (int i = 0; i < count; i++)
        (variants[i].wgmma ? visit_wgmma : visit_mma)(&survey, variants[i]);
}
