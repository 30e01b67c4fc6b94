#include "gemm/search.h"

#include <math.h>
#include <string.h>

#include "gemm/cost.h"
#include "runtime/numbers.h"

// A second launch takes at least this long besides its work, and must gain more than the model
// errs.
static const double launch_us = 2, least_gain = 0.04;

// Past this count, more tokens only add waves of the same blocks.
enum { LAST_PLANNED = 16384 };

struct search {
    struct mc_plan_query query;
    const struct mc_plan *like;
    bool last_rows; // of a product whose first rows have another launch
    double best_us;
    struct mc_launch_set best;
    uint64_t winner; // the fingerprint that take_winner() looks for
};

// Two sums add up the same in either order, so it does not matter which block owns them.
bool mc_adds_alike(const struct mc_plan *a, const struct mc_plan *b)
{
    return a->config.split_k == b->config.split_k &&
           a->config.kernel.k_slices == b->config.kernel.k_slices;
}

static bool is_eligible(const struct search *search, const struct mc_plan *plan)
{
    const struct mc_launch_config *config = &plan->config;
    if (search->last_rows && !mc_families[config->kernel.family]->starts_at_any_band)
        return false;
    return !search->like || mc_adds_alike(plan, search->like);
}

static void try_one_launch(void *context, const struct mc_plan *plan)
{
    struct search *search = context;
    const double us =
        is_eligible(search, plan) ? mc_plan_cost(mc_cost_table(), &search->query, plan) : INFINITY;
    if (us < search->best_us) {
        search->best_us = us;
        search->best = (struct mc_launch_set){1, {*plan}};
    }
}

// Tries `whole` on the rows that fill whole waves, and the best plan on the rest.
static void try_two_launches(void *context, const struct mc_plan *whole)
{
    struct search *search = context;
    const struct mc_plan_query *query = &search->query;
    const struct mc_kernel_config *kernel = &whole->config.kernel;
    const int64_t token_blocks = ceil_div(query->tokens, kernel->tokens);
    const int64_t wave = (int64_t)query->hardware->multiprocessors * whole->config.blocks_per_sm;
    const int64_t waves = whole->tiling.row_blocks * token_blocks / wave;
    struct mc_plan plan = *whole;
    plan.tiling.row_blocks = (int)(waves * wave / token_blocks);
    struct search rest = {*query, search->like, .last_rows = true, .best_us = INFINITY};
    if (!is_eligible(&rest, whole) || kernel->is_split_k || waves < 1 + kernel->staged_store ||
        !plan.tiling.row_blocks || plan.tiling.row_blocks == whole->tiling.row_blocks)
        return;
    struct mc_plan_query first = *query;
    first.problem.rows = plan.tiling.row_blocks * mc_block_tiles(kernel) * TILE_ROWS;
    rest.query.problem.rows -= first.problem.rows;
    const double first_us = mc_plan_cost(mc_cost_table(), &first, &plan);
    const double limit_us = search->best_us / (search->best.count == 1 ? 1 + least_gain : 1);
    if (first_us * query->problem.rows / first.problem.rows + launch_us > limit_us)
        return;
    mc_for_each_plan(&rest.query, try_one_launch, &rest);
    if (first_us + rest.best_us >= limit_us)
        return;
    rest.best.plans->tiling.rows = query->problem.rows;
    rest.best.plans->tiling.first_band = first.problem.rows / BAND_ROWS;
    search->best_us = first_us + rest.best_us;
    search->best = (struct mc_launch_set){2, {plan, *rest.best.plans}};
}

mircuda_status mc_best_launches(const struct mc_plan_query *query, const struct mc_plan *like,
                                struct mc_launch_set *best)
{
    struct search search = {*query, like, .best_us = INFINITY};
    mc_for_each_plan(query, try_one_launch, &search);
    if (!search.best.count)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "no kernel for this layer fits the GPU");
    if (query->problem.kind == MC_DENSE)
        mc_for_each_plan(query, try_two_launches, &search);
    *best = search.best;
    return MIRCUDA_OK;
}

static void take_winner(void *context, const struct mc_plan *plan)
{
    struct search *search = context;
    if (is_eligible(search, plan) && mc_plan_fingerprint(plan) == search->winner)
        search->best = (struct mc_launch_set){1, {*plan}};
}

// Every count at which a plan's cost can jump ends a range, as far as the jump matters.
static int next_planned(int tokens)
{
    if (tokens < MMA_TOKENS)
        return 2 * tokens;
    return tokens + (tokens < 32     ? MMA_TOKENS
                     : tokens < 640  ? 16
                     : tokens < 2048 ? 32
                     : tokens < 4096 ? 128
                                     : 512);
}

int mc_planned_tokens(int tokens)
{
    int planned = 1;
    while (planned < MIN(tokens, LAST_PLANNED))
        planned = next_planned(planned);
    return planned;
}

static bool same_kernel(const struct mc_token_range *a, int a_launch,
                        const struct mc_token_range *b, int b_launch)
{
    return a->problem.quantization.type == b->problem.quantization.type &&
           !memcmp(&a->launches.plans[a_launch].config.kernel,
                   &b->launches.plans[b_launch].config.kernel, sizeof(struct mc_kernel_config));
}

bool mc_kernel_used_before(const struct mc_token_range *first, const struct mc_token_range *range,
                           int launch)
{
    for (; first < range; first++)
        for (int i = 0; i < first->launches.count; i++)
            if (same_kernel(first, i, range, launch))
                return true;
    return false;
}

static bool launch_alike(const struct mc_token_range *a, const struct mc_token_range *b)
{
    bool alike = a->launches.count == b->launches.count;
    for (int i = 0; alike && i < a->launches.count; i++) {
        const struct mc_plan *x = &a->launches.plans[i], *y = &b->launches.plans[i];
        alike = same_kernel(a, i, b, i) && x->shared_bytes == y->shared_bytes &&
                !memcmp(&x->tiling, &y->tiling, sizeof x->tiling);
    }
    return alike;
}

// Writes the range past the last one, where the caller may then count it.
static mircuda_status propose(struct mc_gemm *gemm, struct mc_token_range range)
{
    if (gemm->range_count == MC_MAX_RANGES)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "this layer needs more than %d plans",
                    MC_MAX_RANGES);
    gemm->ranges[gemm->range_count] = range;
    return MIRCUDA_OK;
}

static mircuda_status add_all_kernels(struct mc_gemm *gemm, const struct mc_plan_query *query)
{
    struct mc_kernel_list list;
    mc_list_kernels(&query->problem, query->tokens, &list);
    for (int i = 0; i < list.count; i++) {
        const struct mc_plan plan = {.config.kernel = list.configs[i],
                                     .has_input_pass =
                                         mc_needs_input_pass(&query->problem, &list.configs[i])};
        TRY(propose(gemm,
                    (struct mc_token_range){.problem = query->problem, .launches = {1, {plan}}}));
        gemm->range_count +=
            !mc_kernel_used_before(gemm->ranges, gemm->ranges + gemm->range_count, 0);
    }
    return MIRCUDA_OK;
}

// Neighbours with the same plans become one range.
static mircuda_status add_best(struct mc_gemm *gemm, const struct mc_plan_query *query,
                               const struct mc_plan *like, uint64_t winner, int max_tokens)
{
    struct search search = {*query, like, .winner = winner};
    if (winner)
        mc_for_each_plan(query, take_winner, &search);
    struct mc_token_range range = {max_tokens, query->problem, search.best};
    if (!range.launches.count)
        TRY(mc_best_launches(query, like, &range.launches));
    gemm->range_count -=
        gemm->range_count && launch_alike(&gemm->ranges[gemm->range_count - 1], &range);
    TRY(propose(gemm, range));
    gemm->range_count++;
    return MIRCUDA_OK;
}

mircuda_status mc_plan_ranges(struct mc_gemm *gemm, const struct mc_hardware *hardware,
                              const struct mc_winners *winners, int max_tokens)
{
    // Under batch invariance, one count's plan sets the order of the sums for all.
    struct mc_launch_set pinned;
    const bool invariant = gemm->problem.invariant && hardware->multiprocessors;
    if (invariant)
        TRY(mc_best_launches(&(struct mc_plan_query){hardware, gemm->problem, MC_INVARIANT_TOKENS},
                             NULL, &pinned));
    for (int tokens = mc_planned_tokens(gemm->min_tokens); tokens <= mc_planned_tokens(max_tokens);
         tokens = next_planned(tokens)) {
        const struct mc_plan_query query = {hardware, mc_problem_at(&gemm->problem, tokens),
                                            tokens};
        TRY(hardware->multiprocessors ? add_best(gemm, &query, invariant ? pinned.plans : NULL,
                                                 mc_winner_at(winners, tokens),
                                                 tokens < LAST_PLANNED ? tokens : max_tokens)
                                      : add_all_kernels(gemm, &query));
    }
    return MIRCUDA_OK;
}
