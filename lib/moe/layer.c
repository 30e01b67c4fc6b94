// Preparing a whole MoE layer.
#include "moe/layer.h"

#include <stdlib.h>

#include "runtime/parallel.h"

static mircuda_status check_expert(const struct mircuda_moe_params *params, const char *prefix,
                                   const mircuda_layout *up, const mircuda_layout *down)
{
    REQUIRE(up && down, "%s%s: expected a layout, got NULL", prefix, up ? "down" : "up");
    const int hidden = params->up->inputs;
    REQUIRE(params->activation, "activation: expected one, got none");
    TRY(mc_check_activation(up, params->activation, params->activation_limit));
    REQUIRE(up->gated || up->part_count == 1, "%sup: expected a gated pair or one matrix", prefix);
    REQUIRE(!down->gated && down->part_count == 1, "%sdown: expected one matrix", prefix);
    REQUIRE(up->inputs == hidden, "%sup: expected %d inputs, got %d", prefix, hidden, up->inputs);
    REQUIRE(down->inputs == mircuda_layout_outputs(up) && down->rows == hidden,
            "%sdown: expected %" PRId64 " inputs and %d outputs, got %d and %d", prefix,
            mircuda_layout_outputs(up), hidden, down->inputs, down->rows);
    return MIRCUDA_OK;
}

static mircuda_status check_router(const struct mircuda_moe_params *params, int experts)
{
    const mircuda_layout *router = params->router;
    if (params->start != MIRCUDA_MOE_FROM_INPUT) {
        REQUIRE(!router && !params->router_norm,
                "router: expected none, as the layer does not start from its input");
        return MIRCUDA_OK;
    }
    REQUIRE_GIVEN(router);
    const int rows = experts + params->shared_gate;
    REQUIRE(!router->gated && !router->column_shard && router->inputs == params->up->inputs &&
                router->rows == rows,
            "router: expected %d whole inputs and %d outputs, got %d and %d", params->up->inputs,
            rows, router->inputs, router->rows);
    return MIRCUDA_OK;
}

static mircuda_status check_params(struct mircuda_moe_params *params,
                                   struct mircuda_routing *routing)
{
    REQUIRE(params->start >= 0 && params->start <= MIRCUDA_MOE_FROM_IDS,
            "start: expected a MIRCUDA_MOE_FROM value, got %d", params->start);
    TRY(mc_read_routing(routing, params->routing));
    if (params->start == MIRCUDA_MOE_FROM_IDS)
        routing->choice_bias_dtype = routing->expert_scale_dtype = MIRCUDA_DTYPE_NONE;
    TRY(mc_require_half_type("dtype", params->dtype));
    REQUIRE(params->bank_experts >= 0 && params->bank_experts <= routing->experts,
            "bank_experts: expected 0 to %d, got %d", routing->experts, params->bank_experts);
    params->bank_experts = params->bank_experts ? params->bank_experts : routing->experts;
    TRY(mc_check_max_tokens(&params->max_tokens, routing->top_k));
    TRY(mc_check_activations(params->activations));
    TRY(mc_check_norm(params->rms_norm, params->norm_adds_one, params->norm_epsilon));
    TRY(check_expert(params, "", params->up, params->down));
    if (params->shared_up || params->shared_down)
        TRY(check_expert(params, "shared_", params->shared_up, params->shared_down));
    REQUIRE(!params->shared_gate || params->shared_up, "shared_gate: there is no shared expert");
    return check_router(params, routing->experts);
}

// The last job is the routed experts.
static mircuda_status prepare_job(void *context, int index)
{
    mircuda_moe *moe = context;
    const struct mircuda_moe_params *params = &moe->params;
    if (index == MC_DENSE_PARTS)
        return mc_expert_gemms_prepare(&moe->gemms);
    struct mircuda_linear_params dense =
        *mircuda_linear_params(.layout = index == MC_ROUTER      ? params->router
                                         : index == MC_SHARED_UP ? params->shared_up
                                                                 : params->shared_down,
                               .input_dtype = params->dtype, .max_tokens = params->max_tokens,
                               .rms_norm = params->rms_norm && index != MC_SHARED_DOWN,
                               .norm_epsilon = params->norm_epsilon,
                               .batch_invariant = params->batch_invariant,
                               .activations = params->activations);
    dense.norm_adds_one = params->norm_adds_one && dense.rms_norm;
    if (index == MC_ROUTER) {
        dense.norm_adds_one &= !params->router_norm;
        dense.output_dtype = MIRCUDA_F32;
        dense.rms_norm |= params->router_norm;
        dense.activations = MIRCUDA_ACTIVATIONS_16_BITS;
    } else if (index == MC_SHARED_UP) {
        dense.activation = params->activation;
        dense.activation_limit = params->activation_limit;
    }
    return dense.layout ? mircuda_linear_create(moe->gemms.device, &dense, &moe->linears[index])
                        : MIRCUDA_OK;
}

mircuda_status mircuda_moe_create(mircuda_device *device, const struct mircuda_moe_params *params,
                                  mircuda_moe **moe)
{
    REQUIRE_GIVEN(moe);
    *moe = NULL;
    REQUIRE_GIVEN(device);
    struct mircuda_moe_params options;
    struct mircuda_routing routing;
    TRY(READ_PARAMS(options, params));
    TRY(check_params(&options, &routing));
    mircuda_moe *made = malloc(sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    *made = (mircuda_moe){options, routing};
    made->gemms = (struct mc_expert_gemms){
        .device = mc_device_retain(device),
        .up = *options.up,
        .down = *options.down,
        .selection = mc_selection_of(&routing, TYPE_F32),
        .experts = options.bank_experts,
        .all_experts = routing.experts,
        .dtype = options.dtype,
        .activation = options.activation,
        .activations = options.activations,
        .max_tokens = (int)options.max_tokens,
        .activation_limit = options.activation_limit,
        .norm = options.rms_norm,
        .norm_adds_one = options.norm_adds_one,
        .norm_epsilon = options.norm_epsilon,
        .weighs_input = options.weight_on_input,
        .invariant = options.batch_invariant,
    };
    if (options.start == MIRCUDA_MOE_FROM_IDS)
        made->gemms.selection.experts = 0;
    const mircuda_status status = mc_parallel_for(MC_DENSE_PARTS + 1, prepare_job, made);
    if (status) {
        mircuda_moe_destroy(made);
        return status;
    }
    made->shares_kernels =
        options.shared_up &&
        mc_expert_gemms_can_share(&made->gemms, options.shared_up, options.shared_down);
    *moe = made;
    return MIRCUDA_OK;
}

void mircuda_moe_destroy(mircuda_moe *moe)
{
    if (!moe)
        return;
    for (int i = 0; i < MC_DENSE_PARTS; i++)
        mircuda_linear_destroy(moe->linears[i]);
    mc_expert_gemms_free(&moe->gemms);
    mircuda_device_close(moe->gemms.device);
    free(moe);
}
