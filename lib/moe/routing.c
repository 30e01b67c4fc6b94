#include "moe/routing.h"

#include <math.h>

#include "runtime/numbers.h"

_Static_assert((int)MAX_EXPERTS == MIRCUDA_MAX_EXPERTS, "the sort has room for every expert");
_Static_assert((int)SCORING_SOFTMAX == MIRCUDA_SCORING_SOFTMAX &&
                   (int)SCORING_SIGMOID == MIRCUDA_SCORING_SIGMOID &&
                   (int)SCORING_SQRT_SOFTPLUS == MIRCUDA_SCORING_SQRT_SOFTPLUS,
               "kernels take these public values as they are");

static mircuda_status check_groups(struct mircuda_routing *routing)
{
    if (!routing->groups)
        return MIRCUDA_OK;
    REQUIRE(routing->groups >= 1 && routing->groups <= MIRCUDA_MAX_EXPERT_GROUPS &&
                routing->experts % routing->groups == 0,
            "groups: expected a divisor of the %d experts, at most %d, got %d", routing->experts,
            MIRCUDA_MAX_EXPERT_GROUPS, routing->groups);
    const int least = (int)ceil_div(routing->top_k, routing->experts / routing->groups);
    REQUIRE(routing->top_groups >= least && routing->top_groups <= routing->groups,
            "top_groups: expected %d to %d, to hold top_k experts, got %d", least, routing->groups,
            routing->top_groups);
    if (routing->top_groups == routing->groups)
        routing->groups = 0;
    return MIRCUDA_OK;
}

mircuda_status mc_read_routing(struct mircuda_routing *routing, const struct mircuda_routing *given)
{
    TRY(mc_read_params(routing, sizeof *routing, given, "routing"));
    TRY(CHECK_RESERVED(*routing, "routing"));
    REQUIRE(routing->experts >= 1 && routing->experts <= MIRCUDA_MAX_EXPERTS,
            "experts: expected 1 to %d, got %d", MIRCUDA_MAX_EXPERTS, routing->experts);
    REQUIRE(routing->top_k >= 1 && routing->top_k <= routing->experts,
            "top_k: expected 1 to %d, got %d", routing->experts, routing->top_k);
    REQUIRE(routing->scoring >= MIRCUDA_SCORING_SOFTMAX &&
                routing->scoring <= MIRCUDA_SCORING_SQRT_SOFTPLUS,
            "scoring: expected SOFTMAX, SIGMOID or SQRT_SOFTPLUS, got %d", routing->scoring);
    REQUIRE(isfinite(routing->score_scale) && routing->score_scale >= 0,
            "score_scale: expected a finite positive number, got %g", routing->score_scale);
    REQUIRE(isfinite(routing->weight_scale), "weight_scale: expected a finite number, got %g",
            routing->weight_scale);
    routing->score_scale = routing->score_scale == 0 ? 1 : routing->score_scale;
    routing->weight_scale = routing->weight_scale == 0 ? 1 : routing->weight_scale;
    if (routing->choice_bias_dtype)
        TRY(mc_require_float_type("choice_bias_dtype", routing->choice_bias_dtype));
    if (routing->expert_scale_dtype)
        TRY(mc_require_float_type("expert_scale_dtype", routing->expert_scale_dtype));
    return check_groups(routing);
}

struct mc_selection mc_selection_of(const struct mircuda_routing *routing, int weight_type)
{
    return (struct mc_selection){
        .slots = routing->top_k,
        .weight_type = weight_type,
        .experts = routing->experts,
        .groups = routing->groups,
        .top_groups = routing->groups ? routing->top_groups : 0,
        .choice_bias_type = routing->choice_bias_dtype,
        .expert_scale_type = routing->expert_scale_dtype,
        .scoring = routing->scoring,
        .renormalize = routing->renormalize,
        .best_two = routing->groups && routing->groups_by_best_two,
    };
}

mircuda_status mc_route_of(const struct mircuda_routing *routing, const void *choice_bias,
                           const void *expert_scale, struct route *route)
{
    struct mc_rows bias = {
        "choice_bias",    choice_bias, 1,
        routing->experts, 0,           type_bits(routing->choice_bias_dtype) / 8};
    struct mc_rows scale = {"expert_scale",
                            expert_scale,
                            1,
                            routing->experts,
                            0,
                            type_bits(routing->expert_scale_dtype) / 8};
    TRY(mc_check_optional(&bias, routing->choice_bias_dtype));
    TRY(mc_check_optional(&scale, routing->expert_scale_dtype));
    *route = (struct route){.choice_bias = choice_bias,
                            .expert_scale = expert_scale,
                            .score_scale = routing->score_scale,
                            .weight_scale = routing->weight_scale};
    return MIRCUDA_OK;
}

mircuda_status mc_route_load(mircuda_device *device, const struct mc_selection *selection,
                             bool sorts, struct route_tokens_kernel *kernel)
{
    struct mc_config config = {.sorts = sorts};
    mc_configure_selection(&config, selection);
    return route_tokens_load(device, MC_SPEC("moe/route.cu", config), kernel);
}

mircuda_status mc_route_launch(struct route_tokens_kernel kernel, bool selects, bool sorts,
                               const struct route_args *args, void *stream)
{
    const int warps = route_warps(selects, sorts);
    return route_tokens_launch(
        kernel,
        mircuda_launch(.grid = {sorts ? 1 : ceil_div(args->route.tokens, warps)},
                       .block = {32 * warps}, .stream = stream, .chained = true),
        *args);
}

mircuda_status mc_combine_load(mircuda_device *device, int slots, int weight_type, int type,
                               struct combine_kernel *kernel)
{
    const struct mc_config config = {
        .output_type = type, .slots = slots, .weight_type = weight_type};
    return combine_load(device, MC_SPEC("moe/combine.cu", config), kernel);
}

mircuda_status mc_combine_launch(struct combine_kernel kernel, int64_t tokens,
                                 struct combine_args args, void *stream)
{
    const struct layer_output *to = &args.to;
    args.aligned = is_aligned(to->output, 16) && is_aligned(to->residual, 16) &&
                   is_aligned(to->shared, 16) &&
                   (to->output_stride | to->residual_stride | to->shared_stride) % 8 == 0;
    return combine_launch(kernel,
                          mircuda_launch(.grid = {tokens, ceil_div(to->width, 8 * COMBINE_THREADS)},
                                         .block = {COMBINE_THREADS}, .stream = stream,
                                         .chained = true),
                          args);
}
