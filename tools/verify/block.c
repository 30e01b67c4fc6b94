#include "verify/block.h"

#include <stdlib.h>

mircuda_status block_read(const mircuda_checkpoint *checkpoint, const char *name,
                          struct reference_block *block)
{
    *block = (struct reference_block){.common.struct_size = sizeof block->common};
    RETURN_IF_FAILED(mircuda_checkpoint_block(checkpoint, name, &block->common));
    block->experts = allocate(block->common.routing.experts, sizeof *block->experts);
    for (int32_t e = 0; e < block->common.routing.experts; e++)
        RETURN_IF_FAILED(mircuda_checkpoint_expert(checkpoint, name, e, &block->experts[e]));
    return MIRCUDA_OK;
}

// What one part is packed from. `cut` holds what that points to.
static struct mircuda_weights_params source_of(const struct reference_block *block,
                                               enum block_part part, int32_t expert,
                                               struct reference_sources *cut)
{
    if (part == BLOCK_ROUTER)
        return reference_router_source(block);
    if (part <= BLOCK_DOWN)
        reference_cut_expert(cut, &block->experts[expert], block->shard.width);
    else
        reference_cut_expert(cut, &block->common.shared, block->shard.shared_width);
    return part == BLOCK_UP || part == BLOCK_SHARED_UP ? cut->up : cut->down;
}

static mircuda_status find_layout(const struct reference_block *block, enum block_part part,
                                  mircuda_layout **merged)
{
    const int32_t count = part <= BLOCK_DOWN ? reference_bank_experts(block) : 1;
    for (int32_t i = 0; i < count; i++) {
        struct reference_sources cut;
        const struct mircuda_weights_params source =
            source_of(block, part, block->shard.experts.first + i, &cut);
        mircuda_layout *layout = NULL;
        mircuda_status status = mircuda_layout_create(NULL, &source, i ? &layout : merged);
        if (layout)
            status = mircuda_layout_merge(*merged, layout);
        mircuda_layout_destroy(layout);
        RETURN_IF_FAILED(status);
    }
    return MIRCUDA_OK;
}

mircuda_status block_plan_create(struct block_plan *plan, const struct reference_block *block,
                                 const struct mircuda_moe_params *options)
{
    const struct mircuda_block *common = &block->common;
    const bool routes = options->start == MIRCUDA_MOE_FROM_INPUT;
    *plan = (struct block_plan){*options};
    for (enum block_part part = 0; part < BLOCK_PARTS; part++)
        if (part <= BLOCK_DOWN || (part == BLOCK_ROUTER ? routes : common->shared.down.format))
            RETURN_IF_FAILED(find_layout(block, part, &plan->layouts[part]));
    struct mircuda_moe_params *params = &plan->params;
    params->struct_size = sizeof *params;
    params->routing = &common->routing;
    params->bank_experts = reference_bank_experts(block);
    params->router = plan->layouts[BLOCK_ROUTER];
    params->up = plan->layouts[BLOCK_UP];
    params->down = plan->layouts[BLOCK_DOWN];
    params->shared_up = plan->layouts[BLOCK_SHARED_UP];
    params->shared_down = plan->layouts[BLOCK_SHARED_DOWN];
    params->activation = common->activation;
    params->activation_limit = common->activation_limit;
    params->rms_norm = block->norm_weight.data;
    params->router_norm = routes && common->router_norm_weight.data;
    params->norm_epsilon = common->norm_epsilon;
    params->weight_on_input = common->weight_on_input;
    params->shared_gate = common->shared_gate.format;
    return MIRCUDA_OK;
}

void block_plan_destroy(struct block_plan *plan)
{
    for (enum block_part part = 0; part < BLOCK_PARTS; part++)
        mircuda_layout_destroy(plan->layouts[part]);
    *plan = (struct block_plan){0};
}

static mircuda_status upload_vector(mircuda_device *device, void *stream,
                                    const struct mircuda_tensor *vector, mircuda_dtype dtype,
                                    mircuda_buffer **buffer)
{
    if (!vector->data)
        return MIRCUDA_OK;
    void *converted = elements_convert(vector->data, vector->dtype, dtype, vector->shape[0]);
    const mircuda_status status =
        mircuda_buffer_create(device,
                              mircuda_buffer_params(.dtype = dtype, .count = vector->shape[0],
                                                    .stream = stream, .from = converted),
                              buffer);
    free(converted);
    return status;
}

mircuda_status block_fill(const struct packed_block *packed, const struct reference_block *block,
                          int32_t expert)
{
    for (enum block_part part = BLOCK_UP; part <= BLOCK_DOWN; part++) {
        struct reference_sources cut;
        struct mircuda_weights_params source = source_of(block, part, expert, &cut);
        source.stream = packed->call.stream;
        RETURN_IF_FAILED(mircuda_bank_fill(packed->banks[part], expert, &source));
    }
    return MIRCUDA_OK;
}

static mircuda_status pack_weights(struct packed_block *packed, mircuda_device *device,
                                   const struct reference_block *block,
                                   const struct block_plan *plan)
{
    void *stream = packed->call.stream;
    const int32_t first = block->shard.experts.first, count = plan->params.bank_experts;
    for (enum block_part part = BLOCK_UP; part <= BLOCK_DOWN; part++)
        RETURN_IF_FAILED(mircuda_bank_create(
            device,
            mircuda_bank_params(.layout = plan->layouts[part], .first_expert = first,
                                .experts = count, .stream = stream),
            &packed->banks[part]));
    for (int32_t expert = first; expert < first + count; expert++)
        RETURN_IF_FAILED(block_fill(packed, block, expert));
    for (enum block_part part = BLOCK_SHARED_UP; part < BLOCK_PARTS; part++) {
        if (!plan->layouts[part])
            continue;
        struct reference_sources cut;
        struct mircuda_weights_params source = source_of(block, part, 0, &cut);
        source.stream = stream;
        RETURN_IF_FAILED(mircuda_weights_create(device, &source, &packed->dense[part]));
    }
    return MIRCUDA_OK;
}

mircuda_status block_pack(struct packed_block *packed, mircuda_device *device, void *stream,
                          const struct reference_block *block, const struct block_plan *plan)
{
    *packed = (struct packed_block){.call.stream = stream};
    RETURN_IF_FAILED(pack_weights(packed, device, block, plan));
    const struct mircuda_block *common = &block->common;
    if (plan->params.start != MIRCUDA_MOE_FROM_IDS) {
        RETURN_IF_FAILED(upload_vector(device, stream, &common->choice_bias,
                                       common->choice_bias.dtype, &packed->choice_bias));
        RETURN_IF_FAILED(upload_vector(device, stream, &common->expert_scale,
                                       common->expert_scale.dtype, &packed->expert_scale));
    }
    if (plan->params.router_norm)
        RETURN_IF_FAILED(upload_vector(device, stream, &common->router_norm_weight,
                                       plan->params.dtype, &packed->router_norm_weight));
    RETURN_IF_FAILED(upload_vector(device, stream, &block->norm_weight, plan->params.dtype,
                                   &packed->norm_weight));
    packed->call =
        *mircuda_moe_call(.router = packed->dense[BLOCK_ROUTER], .up = packed->banks[BLOCK_UP],
                          .down = packed->banks[BLOCK_DOWN],
                          .shared_up = packed->dense[BLOCK_SHARED_UP],
                          .shared_down = packed->dense[BLOCK_SHARED_DOWN],
                          .choice_bias = mircuda_buffer_data(packed->choice_bias),
                          .expert_scale = mircuda_buffer_data(packed->expert_scale),
                          .norm_weight = mircuda_buffer_data(packed->norm_weight),
                          .router_norm_weight = mircuda_buffer_data(packed->router_norm_weight),
                          .stream = stream);
    return MIRCUDA_OK;
}

void block_destroy(struct packed_block *packed)
{
    mircuda_bank_destroy(packed->banks[BLOCK_UP]);
    mircuda_bank_destroy(packed->banks[BLOCK_DOWN]);
    for (enum block_part part = 0; part < BLOCK_PARTS; part++)
        mircuda_weights_destroy(packed->dense[part]);
    mircuda_buffer_release(packed->choice_bias);
    mircuda_buffer_release(packed->expert_scale);
    mircuda_buffer_release(packed->norm_weight);
    mircuda_buffer_release(packed->router_norm_weight);
    *packed = (struct packed_block){0};
}
