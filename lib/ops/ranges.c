#include "ops/ranges.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ops/offers.h"
#include "runtime/error.h"
#include "runtime/numbers.h"

// Past this count, more tokens only add waves of the same blocks.
enum { LAST_PLANNED = 16384 };

// Each kernel takes time to compile. So beyond a few, a product does without those that gain least,
// for as long as no call is predicted to lose much by it.
enum { FEW_KERNELS = 20 };
static const double greatest_loss = 0.08;

// Every count at which a plan's cost can jump ends a range, as far as the jump matters.
static int next_planned(int tokens)
{
    return tokens < OCTET ? 2 * tokens
                          : tokens + (tokens < 32     ? OCTET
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
                      const struct mc_offer *offer)
{
    struct mc_token_range *range = &gemm->ranges[gemm->range_count];
    *range = (struct mc_token_range){max_tokens, *problem, offer->launch_count};
    memcpy(range->plans, offer->plans, sizeof range->plans);
    if (gemm->range_count && launch_alike(range - 1, range))
        range[-1].max_tokens = max_tokens;
    else
        gemm->range_count++;
}

// The kernels that may be used, as a plan for each.
struct kernels {
    int count;
    struct mc_plan plans[MC_MAX_RANGES];
};

// The cheapest offer that needs only these kernels, and not the optional `without`; or NULL.
static const struct mc_offer *cheapest(const struct mc_offers *offers,
                                       const struct kernels *kernels, const struct mc_plan *without)
{
    for (const struct mc_offer *offer = offers->all; offer < offers->all + offers->count; offer++) {
        bool allowed = !without || !has_kernel(offer->plans, offer->launch_count, without);
        for (int i = 0; allowed && i < offer->launch_count; i++)
            allowed = has_kernel(kernels->plans, kernels->count, &offer->plans[i]);
        if (allowed)
            return offer;
    }
    return NULL;
}

// A range counts by its width on a logarithmic scale, and more where it ends at a power of two, as
// engines round their batches to those.
static double harm_of(const struct mc_offers *offers, const struct mc_offer *taken)
{
    const int tokens = offers->tokens;
    const double weight =
        log((double)next_planned(tokens) / tokens) + (tokens & (tokens - 1) ? 0 : 1);
    const double loss = taken ? taken->us / offers->all->us - 1 : INFINITY;
    return loss > greatest_loss ? INFINITY : weight * loss * loss;
}

// False if every kernel is needed.
static bool drop_a_kernel(struct kernels *kernels, const struct mc_offers *ranges, int count)
{
    double harms[COUNT_OF(kernels->plans)] = {0};
    for (const struct mc_offers *range = ranges; range < ranges + count; range++) {
        const struct mc_offer *best = cheapest(range, kernels, NULL);
        for (int i = 0; i < kernels->count; i++)
            if (has_kernel(best->plans, best->launch_count, &kernels->plans[i]))
                harms[i] += harm_of(range, cheapest(range, kernels, &kernels->plans[i])) -
                            harm_of(range, best);
    }
    int least = 0;
    for (int i = 1; i < kernels->count; i++)
        least = harms[i] < harms[least] ? i : least;
    if (harms[least] == INFINITY)
        return false;
    kernels->plans[least] = kernels->plans[--kernels->count];
    return true;
}

static void choose_plans(struct mc_gemm *gemm, const struct mc_offers *ranges, int count,
                         int max_tokens)
{
    struct kernels kernels = {0};
    for (const struct mc_offers *range = ranges; range < ranges + count; range++)
        for (int i = 0; i < range->all->launch_count; i++)
            if (!has_kernel(kernels.plans, kernels.count, &range->all->plans[i]))
                kernels.plans[kernels.count++] = range->all->plans[i];
    while (kernels.count > FEW_KERNELS && drop_a_kernel(&kernels, ranges, count))
        continue;
    for (const struct mc_offers *range = ranges; range < ranges + count; range++)
        add_range(gemm, &range->problem, range->tokens < LAST_PLANNED ? range->tokens : max_tokens,
                  cheapest(range, &kernels, NULL));
}

mircuda_status mc_plan_ranges(struct mc_gemm *gemm, const struct mc_hardware *hardware,
                              int max_tokens)
{
    // Under batch invariance, this one's best plan sets the order of the sums.
    struct mc_offers pinned = {hardware, NULL, gemm->problem, MC_INVARIANT_TOKENS};
    mircuda_status status = gemm->problem.invariant ? mc_collect_offers(&pinned) : MIRCUDA_OK;
    struct mc_offers ranges[MC_MAX_RANGES];
    int count = 0;
    for (int tokens = planned_for(gemm->min_tokens); !status && tokens <= planned_for(max_tokens);
         tokens = next_planned(tokens)) {
        ranges[count] = (struct mc_offers){hardware, pinned.all ? pinned.all->plans : NULL,
                                           mc_problem_at(gemm, tokens), tokens};
        status = mc_collect_offers(&ranges[count++]);
    }
    if (!status)
        choose_plans(gemm, ranges, count, max_tokens);
    while (count--)
        free(ranges[count].all);
    free(pinned.all);
    return status;
}

void mc_list_menu(struct mc_gemm *gemm, int max_tokens)
{
    for (int tokens = planned_for(gemm->min_tokens);; tokens = next_planned(tokens)) {
        const struct mc_problem problem = mc_problem_at(gemm, tokens);
        struct mc_variant variants[MC_MAX_VARIANTS];
        const int count = mc_list_variants(&problem, tokens, variants);
        for (int i = 0; i < count; i++) {
            struct mc_token_range *range = &gemm->ranges[gemm->range_count];
            *range = (struct mc_token_range){
                0,
                problem,
                1,
                {{{variants[i]}, .staged = mc_needs_input_pass(&problem, &variants[i])}}};
            gemm->range_count += !mc_kernel_used_before(gemm->ranges, range, 0);
        }
        if (tokens >= planned_for(max_tokens))
            return;
    }
}
