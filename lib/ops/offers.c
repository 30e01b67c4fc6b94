#include "ops/offers.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/numbers.h"

// A second launch takes at least this long besides its work, and must gain more than the model
// errs.
static const double launch_us = 2, least_gain = 0.04;

bool mc_same_kernel(const struct mc_plan *a, const struct mc_plan *b)
{
    return !memcmp(&a->choice.variant, &b->choice.variant, sizeof a->choice.variant);
}

// Two sums add up the same in either order, so it does not matter which block owns them.
static bool keeps_order(const struct mc_offers *offers, const struct mc_plan *plan)
{
    const struct mc_plan *like = offers->like;
    return !like || (plan->choice.split == like->choice.split &&
                     plan->choice.variant.teams == like->choice.variant.teams);
}

static double cost_of(const struct mc_offers *offers, const struct mc_plan *plan)
{
    return mc_plan_cost(mc_fitted_rates, offers->hardware, &offers->problem, offers->tokens, plan);
}

static void keep_cheapest_of_kernel(void *context, const struct mc_plan *plan)
{
    struct mc_offers *offers = context;
    if (!keeps_order(offers, plan))
        return;
    const struct mc_offer offer = {cost_of(offers, plan), 1, {*plan}};
    struct mc_offer *last = &offers->all[MAX(offers->count - 1, 0)];
    if (!offers->count || !mc_same_kernel(last->plans, plan))
        offers->all[offers->count++] = offer;
    else if (offer.us < last->us)
        *last = offer;
}

// Only the wgmma kernel can start at a later row.
static void keep_cheapest_rest(void *context, const struct mc_plan *plan)
{
    struct mc_offers *rest = context;
    if (!plan->choice.variant.wgmma || !keeps_order(rest, plan))
        return;
    const double us = cost_of(rest, plan);
    if (!rest->count++ || us < rest->all->us)
        *rest->all = (struct mc_offer){us, 1, {*plan}};
}

// Offers `plan` for the rows that fill whole waves and another for the rest, if that beats
// `limit_us`.
static void offer_two_launches(struct mc_offers *offers, struct mc_plan plan, double limit_us)
{
    const struct mc_variant *variant = &plan.choice.variant;
    const int64_t token_blocks = ceil_div(offers->tokens, variant->tokens);
    const int64_t wave = (int64_t)offers->hardware->multiprocessors * plan.choice.residents;
    const int64_t waves = plan.tiling.row_blocks * token_blocks / wave;
    const int row_blocks = (int)(waves * wave / token_blocks);
    if (!variant->wgmma || variant->splits || waves < 1 + variant->outbox || !row_blocks ||
        row_blocks == plan.tiling.row_blocks)
        return;
    struct mc_offer second;
    struct mc_offers first = *offers, rest = {offers->hardware, offers->like, offers->problem,
                                              offers->tokens, .all = &second};
    plan.tiling.row_blocks = row_blocks;
    first.problem.rows = row_blocks * mc_block_tiles(variant) * TILE_ROWS;
    rest.problem.rows -= first.problem.rows;
    const double first_us = cost_of(&first, &plan);
    if (first_us * offers->problem.rows / first.problem.rows + launch_us > limit_us)
        return;
    mc_for_each_plan(rest.hardware, &rest.problem, rest.tokens, keep_cheapest_rest, &rest);
    if (!rest.count || first_us + second.us > limit_us)
        return;
    second.plans->tiling.rows = offers->problem.rows;
    second.plans->tiling.first_band = first.problem.rows / BAND_ROWS;
    offers->all[offers->count++] =
        (struct mc_offer){first_us + second.us, 2, {plan, *second.plans}};
}

static int by_time(const void *a, const void *b)
{
    const struct mc_offer *first = a, *second = b;
    return (first->us > second->us) - (first->us < second->us);
}

mircuda_status mc_collect_offers(struct mc_offers *offers)
{
    if (!(offers->all = malloc(sizeof *offers->all * MC_MOST_LAUNCHES * MC_MAX_VARIANTS)))
        return OUT_OF_MEMORY;
    mc_for_each_plan(offers->hardware, &offers->problem, offers->tokens, keep_cheapest_of_kernel,
                     offers);
    if (!offers->count)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "no kernel for this layer fits the GPU");
    qsort(offers->all, offers->count, sizeof *offers->all, by_time);
    for (int i = 0, alone = offers->count; i < alone && offers->problem.kind == MC_DENSE; i++)
        offer_two_launches(offers, *offers->all[i].plans, offers->all->us / (1 + least_gain));
    qsort(offers->all, offers->count, sizeof *offers->all, by_time);
    return MIRCUDA_OK;
}
