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

static void visit_mma(const struct survey *survey, struct mc_kernel_config kernel_config)
{
    const int most = mc_blocks_in_registers(survey->problem, &kernel_config);
    for (int blocks_per_sm = 1; blocks_per_sm <= MAX(most, 2); blocks_per_sm++)
        for (int stages = 2; stages <= 4; stages++) {
            struct mc_plan plan;
            const struct mc_launch_config config = {kernel_config, 1, blocks_per_sm, stages};
            if (mc_fit_plan(survey->hardware, survey->problem, survey->tokens, &config, &plan) &&
                (stages == 2 || plan.tiling.weight_stages == stages))
                survey->visit(survey->context, &plan);
        }
}

// Shared memory goes to the input ring first, then to an inbox of its own, and what is left to the
// weights. A ring of weights much deeper than this only delays the kernel before.
static bool fit_wgmma(const struct survey *survey, struct mc_kernel_config kernel_config,
                      int split_k, int blocks_per_sm, struct mc_plan *plan)
{
    static const struct {
        int input_stages, weight_turns;
        bool reduce_over_rings;
    } ladder[] = {{12, 4},      {8, 4},       {6, 4},       {4, 3},      {3, 3},
                  {6, 3, true}, {4, 3, true}, {3, 2, true}, {2, 2, true}};
    const int k_slices = kernel_config.k_slices,
              deepest_input = kernel_config.tokens > 32 ? 6 : MAX(8, 4 * k_slices);
    const int stage_bytes = mc_block_tiles(&kernel_config) * record_bytes(survey->problem->format);
    const int weight_stages = kernel_config.tokens > 32
                                  ? 32
                                  : MIN(32, MAX(MAX(8, 4 * k_slices), (34 << 10) / stage_bytes));
    const int turns = (int)ceil_div(survey->problem->k_tiles, split_k * k_slices);
    for (size_t i = 0; i < COUNT_OF(ladder); i++) {
        const struct mc_launch_config config = {
            kernel_config,          split_k,
            blocks_per_sm,          weight_stages,
            ladder[i].input_stages, ladder[i].reduce_over_rings && split_k * k_slices > 1};
        if (config.input_stages <= deepest_input &&
            mc_fit_plan(survey->hardware, survey->problem, survey->tokens, &config, plan) &&
            plan->tiling.weight_stages >= MIN(ladder[i].weight_turns, turns) * k_slices)
            return true;
    }
    return false;
}

static void visit_wgmma(const struct survey *survey, struct mc_kernel_config kernel_config)
{
    const struct mc_problem *problem = survey->problem;
    const double places =
        (double)ceil_div(problem->rows, mc_block_tiles(&kernel_config) * TILE_ROWS) *
        mc_token_tiles(problem, &kernel_config, survey->tokens);
    if (kernel_config.staged_store &&
        places <= survey->hardware->multiprocessors) // there is no next place
        return;
    for (int split_k = 1 + kernel_config.is_split_k;
         split_k <= (kernel_config.is_split_k ? MAX_SPLIT_K : 1); split_k++) {
        // Sharing K pays only where blocks are too few. Batch invariance has no choice, and needs
        // an order that the widest tiles have too.
        const bool crowded = split_k * kernel_config.k_slices > 1 &&
                             places > survey->hardware->clusters[split_k] * kernel_config.blocks *
                                          (split_k > 2 ? 1 : 2);
        if (problem->invariant ? split_k > 2 || kernel_config.k_slices > 1 : crowded)
            continue;
        struct mc_plan plan;
        if (fit_wgmma(survey, kernel_config, split_k, kernel_config.blocks, &plan))
            survey->visit(survey->context, &plan);
        // Blocks that have a multiprocessor each can have deeper rings, and cannot pile up.
        if (kernel_config.blocks > 1 && places <= survey->hardware->clusters[split_k] &&
            fit_wgmma(survey, kernel_config, split_k, 1, &plan))
            survey->visit(survey->context, &plan);
    }
}

void mc_for_each_plan(const struct mc_hardware *hardware, const struct mc_problem *problem,
                      int tokens, mc_plan_visitor *visit, void *context)
{
    const struct survey survey = {hardware, problem, tokens, visit, context};
    struct mc_kernel_config configs[MC_MAX_KERNELS];
    const int count = mc_list_kernels(problem, tokens, configs);
    for (int i = 0; i < count; i++)
        (configs[i].wgmma ? visit_wgmma : visit_mma)(&survey, configs[i]);
}
