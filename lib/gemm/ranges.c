#include "gemm/ranges.h"

#include <string.h>

#include "gemm/offers.h"
#include "runtime/error.h"
#include "runtime/numbers.h"

// Past this count, more tokens only add waves of the same blocks.
enum { LAST_PLANNED = 16384 };

// Every count at which a plan's cost can jump ends a range, as far as the jump matters.
static int next_planned(int tokens)
{
    return tokens < MMA_TOKENS ? 2 * tokens
                               : tokens + (tokens < 32     ? MMA_TOKENS
                                           : tokens < 640  ? 16
                                           : tokens < 2048 ? 32
                                           : tokens < 4096 ? 128
                                                           : 512);
}

static int planned_for(int tokens)
{
    int planned = 1;
    while (planned < MIN(tokens, LAST_PLANNED))
        planned = next_planned(planned);
    return planned;
}

static bool has_kernel(const struct mc_plan *plans, int count, const struct mc_plan *like)
{
    for (int i = 0; i < count; i++)
        if (mc_same_kernel(&plans[i], like))
            return true;
    return false;
}

bool mc_kernel_used_before(const struct mc_token_range *first, const struct mc_token_range *range,
                           int launch)
{
    for (; first < range; first++)
        if (first->problem.fp8_input == range->problem.fp8_input &&
            has_kernel(first->plans, first->launch_count, &range->plans[launch]))
            return true;
    return false;
}

static bool launch_alike(const struct mc_token_range *a, const struct mc_token_range *b)
{
    bool alike = a->problem.fp8_input == b->problem.fp8_input && a->launch_count == b->launch_count;
    for (const struct mc_plan *x = a->plans, *y = b->plans; alike && x < a->plans + a->launch_count;
         x++, y++)
        alike = mc_same_kernel(x, y) && x->shared_bytes == y->shared_bytes &&
                !memcmp(&x->tiling, &y->tiling, sizeof x->tiling);
    return alike;
}

// Neighbours with the same plans become one range.
static void add_range(struct mc_gemm *gemm, const struct mc_problem *problem, int max_tokens,
                      const struct mc_launch_set *offer)
{
    struct mc_token_range *range = &gemm->ranges[gemm->range_count];
    *range = (struct mc_token_range){max_tokens, *problem, offer->launch_count};
    memcpy(range->plans, offer->plans, sizeof range->plans);
    if (gemm->range_count && launch_alike(range - 1, range))
        range[-1].max_tokens = max_tokens;
    else
        gemm->range_count++;
}

mircuda_status mc_plan_ranges(struct mc_gemm *gemm, const struct mc_hardware *hardware,
                              int max_tokens)
{
    // Under batch invariance, this one's plan sets the order of the sums.
    struct mc_launch_set pinned, offer;
    const bool invariant = gemm->problem.invariant;
    if (invariant)
        TRY(mc_best_launches(
            &(struct mc_plan_query){hardware, NULL, gemm->problem, MC_INVARIANT_TOKENS}, &pinned));
    for (int tokens = planned_for(gemm->min_tokens); tokens <= planned_for(max_tokens);
         tokens = next_planned(tokens)) {
        const struct mc_plan_query demand = {hardware, invariant ? pinned.plans : NULL,
                                             mc_problem_at(gemm, tokens), tokens};
        TRY(mc_best_launches(&demand, &offer));
        add_range(gemm, &demand.problem, tokens < LAST_PLANNED ? tokens : max_tokens, &offer);
    }
    return MIRCUDA_OK;
}

void mc_list_all_kernels(struct mc_gemm *gemm, int max_tokens)
{
    for (int tokens = planned_for(gemm->min_tokens);; tokens = next_planned(tokens)) {
        const struct mc_problem problem = mc_problem_at(gemm, tokens);
        struct mc_kernel_config configs[MC_MAX_KERNELS];
        const int count = mc_list_kernels(&problem, tokens, configs);
        for (int i = 0; i < count; i++) {
            struct mc_token_range *range = &gemm->ranges[gemm->range_count];
            *range = (struct mc_token_range){
                0,
                problem,
                1,
                {{{configs[i]}, .has_input_pass = mc_needs_input_pass(&problem, &configs[i])}}};
            gemm->range_count += !mc_kernel_used_before(gemm->ranges, range, 0);
        }
        if (tokens >= planned_for(max_tokens))
            return;
    }
}
