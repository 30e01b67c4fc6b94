#include "ops/ranges.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ops/planner.h"
#include "runtime/error.h"
#include "runtime/numbers.h"

// Past this count, more tokens only add waves of the same blocks.
enum { LAST_PLANNED = 16384 };

// Each kernel takes time to compile, so a product does without those that gain least.
enum { MOST_KERNELS = 22 };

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

static bool same_variant(const struct mc_plan *a, const struct mc_plan *b)
{
    return !memcmp(&a->choice.variant, &b->choice.variant, sizeof a->choice.variant);
}

static bool same_kernel(const struct mc_token_range *a, const struct mc_token_range *b)
{
    return a->problem.fp8_input == b->problem.fp8_input && same_variant(&a->plan, &b->plan);
}

const struct mc_token_range *mc_first_with_kernel(const struct mc_token_range *first,
                                                  const struct mc_token_range *range)
{
    while (!same_kernel(first, range))
        first++;
    return first;
}

// Neighbours with one plan become one range.
static void add_range(struct mc_gemm *gemm, const struct mc_token_range *range)
{
    struct mc_token_range *last = &gemm->ranges[MAX(gemm->range_count - 1, 0)];
    if (gemm->range_count && same_kernel(last, range) &&
        last->plan.shared_bytes == range->plan.shared_bytes &&
        !memcmp(&last->plan.tiling, &range->plan.tiling, sizeof range->plan.tiling))
        last->max_tokens = range->max_tokens;
    else
        gemm->ranges[gemm->range_count++] = *range;
}

// The plans for one range of token counts: the cheapest with each kernel.
struct offers {
    const struct mc_hardware *hardware;
    const struct mc_plan *like; // if set, only plans that add in its order count
    struct mc_problem problem;
    int tokens;
    double weight; // the range's width on a logarithmic scale

    int count;
    struct offer {
        struct mc_plan plan;
        double us;
    } all[MC_MAX_VARIANTS];
};

// Two sums add up the same in either order, so it does not matter which block owns them.
static bool adds_alike(const struct mc_choice *a, const struct mc_choice *b)
{
    return a->split == b->split && a->variant.teams == b->variant.teams;
}

static void consider(void *context, const struct mc_plan *plan)
{
    struct offers *offers = context;
    if (offers->like && !adds_alike(&plan->choice, &offers->like->choice))
        return;
    const struct offer offer = {*plan, mc_plan_cost(mc_fitted_rates, offers->hardware,
                                                    &offers->problem, offers->tokens, plan)};
    struct offer *last = &offers->all[MAX(offers->count - 1, 0)];
    if (!offers->count || !same_variant(&last->plan, plan))
        offers->all[offers->count++] = offer;
    else if (offer.us < last->us)
        *last = offer;
}

static int by_time(const void *a, const void *b)
{
    const struct offer *first = a, *second = b;
    return (first->us > second->us) - (first->us < second->us);
}

// Leaves them with the cheapest first.
static mircuda_status collect(struct offers *offers)
{
    mc_for_each_plan(offers->hardware, &offers->problem, offers->tokens, consider, offers);
    qsort(offers->all, offers->count, sizeof *offers->all, by_time);
    return offers->count ? MIRCUDA_OK
                         : FAIL(MIRCUDA_ERROR_UNSUPPORTED, "no kernel for this layer fits the GPU");
}

// The kernels that some range would choose.
struct kernels {
    int count;
    const struct mc_plan *of[MC_MAX_RANGES];
};

static int find_kernel(const struct kernels *kernels, const struct mc_plan *plan)
{
    for (int i = 0; i < kernels->count; i++)
        if (same_variant(kernels->of[i], plan))
            return i;
    return -1;
}

// The cheapest offer from `first` on whose kernel is among these, or NULL.
static const struct offer *cheapest(const struct offers *offers, const struct offer *first,
                                    const struct kernels *kernels)
{
    for (; first < offers->all + offers->count; first++)
        if (find_kernel(kernels, &first->plan) >= 0)
            return first;
    return NULL;
}

// Losses are squared, so that no range loses much. False if every kernel is needed.
static bool drop_a_kernel(struct kernels *kernels, const struct offers *ranges, int count)
{
    double harms[MC_MAX_RANGES] = {0};
    for (const struct offers *range = ranges; range < ranges + count; range++) {
        const struct offer *best = cheapest(range, range->all, kernels),
                           *next = cheapest(range, best + 1, kernels);
        const double loss = best->us / range->all->us - 1,
                     loss_then = next ? next->us / range->all->us - 1 : INFINITY;
        harms[find_kernel(kernels, &best->plan)] +=
            range->weight * (loss_then * loss_then - loss * loss);
    }
    int least = 0;
    for (int i = 1; i < kernels->count; i++)
        least = harms[i] < harms[least] ? i : least;
    if (harms[least] == INFINITY)
        return false;
    kernels->of[least] = kernels->of[--kernels->count];
    return true;
}

static void choose_plans(struct mc_gemm *gemm, const struct offers *ranges, int count,
                         int max_tokens)
{
    struct kernels kernels = {0};
    for (int i = 0; i < count; i++)
        if (find_kernel(&kernels, &ranges[i].all->plan) < 0)
            kernels.of[kernels.count++] = &ranges[i].all->plan;
    while (kernels.count > MOST_KERNELS && drop_a_kernel(&kernels, ranges, count))
        continue;
    for (const struct offers *range = ranges; range < ranges + count; range++)
        add_range(gemm, &(struct mc_token_range){
                            range->tokens < LAST_PLANNED ? range->tokens : max_tokens,
                            range->problem, cheapest(range, range->all, &kernels)->plan});
}

mircuda_status mc_plan_ranges(struct mc_gemm *gemm, const struct mc_hardware *hardware,
                              int max_tokens)
{
    int count = 0, planned[MC_MAX_RANGES];
    for (int tokens = planned_for(gemm->min_tokens); tokens <= planned_for(max_tokens);
         tokens = next_planned(tokens))
        planned[count++] = tokens;
    // The last sets the order of the sums, under batch invariance.
    struct offers *ranges = calloc(count + 1, sizeof *ranges), *pinned = ranges + count;
    if (!ranges)
        return OUT_OF_MEMORY;
    mircuda_status status = MIRCUDA_OK;
    if (gemm->problem.invariant) {
        *pinned = (struct offers){hardware, NULL, gemm->problem, MC_INVARIANT_TOKENS};
        status = collect(pinned);
    }
    for (int i = 0; i < count && !status; i++) {
        ranges[i] = (struct offers){hardware, pinned->count ? &pinned->all->plan : NULL,
                                    mc_problem_at(gemm, planned[i]), planned[i],
                                    log((double)next_planned(planned[i]) / planned[i])};
        status = collect(&ranges[i]);
    }
    if (!status)
        choose_plans(gemm, ranges, count, max_tokens);
    free(ranges);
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
                0, problem, {{variants[i]}, .staged = mc_needs_input_pass(&problem, &variants[i])}};
            gemm->range_count += mc_first_with_kernel(gemm->ranges, range) == range;
        }
        if (tokens >= planned_for(max_tokens))
            return;
    }
}
