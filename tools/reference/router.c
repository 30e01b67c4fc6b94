// Normalizing and selecting, by the steps in mircuda/router.h.
#include "reference/router.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

struct reference_value *reference_values(const void *array, mircuda_dtype dtype, int64_t count)
{
    struct reference_value *values = allocate(count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i].exact = element_load(array, dtype, i);
    return values;
}

struct reference_value *reference_normalize(const struct mircuda_normalize_params *options,
                                            const struct mircuda_normalize_call *call)
{
    const mircuda_dtype dtype = options->dtype;
    const int64_t width = options->width;
    struct reference_value *values = reference_values(call->input, dtype, call->tokens * width);
    for (struct reference_value *x = values; x < values + call->tokens * width; x += width) {
        double squares = 0;
        for (int64_t i = 0; i < width; i++)
            squares += x[i].exact * x[i].exact;
        const double rms = sqrt(squares / width + options->epsilon);
        for (int64_t i = 0; i < width; i++) {
            const double scale = element_load(call->scale, dtype, i) * options->multiplier;
            const double y = x[i].exact / rms * element_round(dtype, scale);
            const double summing = (width + 8) * 0x1p-23 * fabs(y);
            x[i] =
                (struct reference_value){y, summing + element_rounding(dtype, fabs(y) + summing)};
        }
    }
    return values;
}

// A share that comes from a power of e. Its f32 exponent loses bits with its size, and a share
// that is no normal f32 number may become 0.
static struct reference_value share_of(double share, double exponent, double exponent_error)
{
    const double evaluating = 0x1p-22 * (16 + fmin(fabs(exponent), 128));
    return (struct reference_value){share, share * expm1(exponent_error + evaluating) +
                                               (share ? FLT_MIN : 0)};
}

struct reference_value reference_sigmoid(struct reference_value score)
{
    return share_of(1 / (1 + exp(-score.exact)), score.exact, score.allowed);
}

// Its logarithm has a slope of at most a half.
static struct reference_value sqrt_softplus(struct reference_value score)
{
    const double x = score.exact, softplus = x > 40 ? x : log1p(exp(x));
    return share_of(fmin(sqrt(softplus), 0x1p63), fmin(x, 0) / 2, score.allowed / 2);
}

struct softmax {
    double top, sum, error; // the largest error among the scores
};

static double below_top(const struct softmax *softmax, double score)
{
    return score == softmax->top && score > -INFINITY ? 0 : fmax(score - softmax->top, -INFINITY);
}

static struct softmax softmax_over(const struct reference_value *scores, int count)
{
    struct softmax softmax = {-INFINITY};
    for (int i = 0; i < count; i++) {
        softmax.top = fmax(softmax.top, scores[i].exact);
        softmax.error = fmax(softmax.error, scores[i].allowed);
    }
    for (int i = 0; i < count; i++)
        softmax.sum += exp(below_top(&softmax, scores[i].exact));
    return softmax;
}

static struct reference_value share(const struct mircuda_routing *routing,
                                    const struct softmax *softmax, struct reference_value score)
{
    if (routing->scoring == MIRCUDA_SCORING_SIGMOID)
        return reference_sigmoid(score);
    if (routing->scoring == MIRCUDA_SCORING_SQRT_SOFTPLUS)
        return sqrt_softplus(score);
    const double exponent = below_top(softmax, score.exact);
    return share_of(softmax->sum ? exp(exponent) / softmax->sum : 0, exponent,
                    score.allowed + softmax->error);
}

// One token. Without groups, all experts form one.
struct contest {
    const struct mircuda_routing *routing;
    int groups, top_groups, group_size;
    struct softmax softmax;
    struct reference_value scores[MIRCUDA_MAX_EXPERTS], ranks[MIRCUDA_MAX_EXPERTS];
    struct reference_value group_ranks[MIRCUDA_MAX_EXPERT_GROUPS];
};

static void rank_experts(struct contest *contest, const struct reference_value *scores,
                         const void *choice_bias)
{
    const struct mircuda_routing *routing = contest->routing;
    const double scale = routing->score_scale ? routing->score_scale : 1;
    for (int e = 0; e < routing->experts; e++) {
        const double score = fmax(scores[e].exact * scale, -INFINITY);
        const double error = scores[e].allowed * scale + (scale != 1) * 0x1p-24 * fabs(score);
        contest->scores[e] = (struct reference_value){score, isfinite(score) ? error : 0};
    }
    contest->softmax = softmax_over(contest->scores, routing->experts);
    for (int e = 0; e < routing->experts; e++) {
        // Scores rank as their shares do, and go on doing so where those are all 0 or 1.
        struct reference_value *rank = &contest->ranks[e];
        *rank = contest->scores[e];
        if (choice_bias || (routing->groups_by_best_two && contest->top_groups < contest->groups))
            *rank = share(routing, &contest->softmax, *rank);
        if (choice_bias) {
            rank->exact += element_load(choice_bias, routing->choice_bias_dtype, e);
            rank->allowed += isfinite(rank->exact) ? 0x1p-23 * fabs(rank->exact) : 0;
        }
    }
}

static void rank_groups(struct contest *contest)
{
    const bool two = contest->routing->groups_by_best_two && contest->group_size > 1;
    for (int group = 0; group < contest->groups; group++) {
        double best = -INFINITY, second = -INFINITY, error = 0;
        for (int i = 0; i < contest->group_size; i++) {
            const struct reference_value rank = contest->ranks[group * contest->group_size + i];
            second = fmax(second, fmin(best, rank.exact));
            best = fmax(best, rank.exact);
            error = fmax(error, rank.allowed);
        }
        contest->group_ranks[group] = two ? (struct reference_value){best + second, 3 * error}
                                          : (struct reference_value){best, error};
    }
}

// Whether a comes before b: exactly, whatever their errors, or for some of them.
enum certainty { POSSIBLY = -1, EXACTLY = 0, SURELY = 1 };

static bool precedes(const struct reference_value *ranks, int a, int b, enum certainty certainty)
{
    if (ranks[a].exact == ranks[b].exact)
        return a < b;
    return ranks[a].exact - ranks[b].exact > (int)certainty * (ranks[a].allowed + ranks[b].allowed);
}

static bool is_excluded(const struct contest *contest, int group, enum certainty certainty)
{
    int ahead = 0;
    for (int other = 0; other < contest->groups; other++)
        ahead += precedes(contest->group_ranks, other, group, certainty);
    return ahead >= contest->top_groups;
}

static void choose(const struct contest *contest, int32_t *ids)
{
    bool out[MIRCUDA_MAX_EXPERTS] = {0};
    for (int group = 0; group < contest->groups; group++)
        memset(out + group * contest->group_size, is_excluded(contest, group, EXACTLY),
               contest->group_size);
    for (int slot = 0; slot < contest->routing->top_k; slot++) {
        int best = -1;
        for (int e = 0; e < contest->routing->experts; e++)
            if (!out[e] && (best < 0 || precedes(contest->ranks, e, best, EXACTLY)))
                best = e;
        ids[slot] = best;
        out[best < 0 ? 0 : best] = true;
    }
}

static bool admits(const struct contest *contest, const int32_t *ids)
{
    const int experts = contest->routing->experts, top_k = contest->routing->top_k;
    bool competes[MIRCUDA_MAX_EXPERT_GROUPS] = {0}, taken[MIRCUDA_MAX_EXPERTS] = {0};
    for (int slot = 0; slot < top_k; slot++) {
        if (ids[slot] < 0 || ids[slot] >= experts)
            return false;
        competes[ids[slot] / contest->group_size] = true;
    }
    int competing = 0;
    for (int group = 0; group < contest->groups; group++) {
        if (competes[group] && is_excluded(contest, group, SURELY))
            return false;
        competes[group] |= !is_excluded(contest, group, POSSIBLY);
        competing += competes[group];
    }
    for (int slot = 0; slot < top_k; slot++) {
        if (taken[ids[slot]])
            return false;
        taken[ids[slot]] = true;
        for (int e = 0; e < experts; e++)
            if (!taken[e] && competes[e / contest->group_size] &&
                precedes(contest->ranks, e, ids[slot], SURELY))
                return false;
    }
    return competing <= contest->top_groups;
}

static void weigh(const struct contest *contest, const struct mircuda_select_params *options,
                  const void *expert_scale, const int32_t *ids, struct reference_value *weights)
{
    const struct mircuda_routing *routing = contest->routing;
    const int top_k = routing->top_k;
    for (int slot = 0; slot < top_k; slot++) {
        struct reference_value score = contest->scores[ids[slot]];
        if (options->round_scores && score.allowed)
            score.allowed += 2 * element_rounding(MIRCUDA_BF16, score.exact);
        if (options->round_scores)
            score.exact = element_round(MIRCUDA_BF16, score.exact);
        weights[slot] = score;
    }
    // A renormalized softmax is one over the slots alone.
    const struct softmax softmax =
        routing->renormalize ? softmax_over(weights, top_k) : contest->softmax;
    const double guard = 1e-20;
    struct reference_value sum = {guard};
    for (int slot = 0; slot < top_k; slot++) {
        weights[slot] = share(routing, &softmax, weights[slot]);
        sum.exact += weights[slot].exact;
        sum.allowed += weights[slot].allowed;
    }
    for (int slot = 0; slot < top_k; slot++) {
        struct reference_value *weight = &weights[slot];
        if (routing->renormalize && routing->scoring != MIRCUDA_SCORING_SOFTMAX) {
            weight->exact /= sum.exact;
            weight->allowed = (weight->allowed + weight->exact * sum.allowed) /
                              fmax(sum.exact - sum.allowed, guard);
        }
        double scale = routing->weight_scale ? routing->weight_scale : 1;
        if (expert_scale)
            scale *= element_load(expert_scale, routing->expert_scale_dtype, ids[slot]);
        weight->exact *= scale;
        weight->allowed *= fabs(scale);
        weight->allowed +=
            element_rounding(options->weight_dtype, fabs(weight->exact) + weight->allowed);
    }
}

struct reference_route reference_select(const struct mircuda_select_params *options,
                                        const struct mircuda_select_call *call,
                                        const struct reference_value *scores, int64_t stride)
{
    const struct mircuda_routing *routing = options->routing;
    const int top_k = routing->top_k, groups = routing->groups ? routing->groups : 1;
    const struct reference_route route = {allocate(call->tokens * top_k, sizeof *route.ids),
                                          allocate(call->tokens * top_k, sizeof *route.weights)};
    struct contest contest = {routing, groups, routing->groups ? routing->top_groups : 1,
                              routing->experts / groups};
    for (int64_t token = 0; token < call->tokens; token++) {
        rank_experts(&contest, scores + token * stride, call->choice_bias);
        rank_groups(&contest);
        int32_t *ids = route.ids + token * top_k;
        if (call->ids && admits(&contest, call->ids + token * top_k))
            memcpy(ids, call->ids + token * top_k, top_k * sizeof *ids);
        else
            choose(&contest, ids);
        weigh(&contest, options, call->expert_scale, ids, route.weights + token * top_k);
    }
    return route;
}

void reference_route_free(struct reference_route *route)
{
    free(route->ids);
    free(route->weights);
}
