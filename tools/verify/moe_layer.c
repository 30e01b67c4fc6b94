// From a case to packed banks and a prepared layer.
#include <stdlib.h>

#include "verify/moe.h"

enum { PROJECTIONS = 3 };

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

mircuda_moe_start block_start(const struct mircuda_block *block)
{
    return block->token_experts.data ? MIRCUDA_MOE_FROM_IDS : MIRCUDA_MOE_FROM_INPUT;
}

mircuda_status block_fill(const struct packed_block *packed, const struct reference_block *block,
                          int32_t expert)
{
    return mircuda_moe_layer_fill(packed->layer, expert, &block->experts[expert],
                                  packed->call.stream);
}

static mircuda_status pack(const struct moe_trial *trial, bool pack_only,
                           struct packed_block *packed)
{
    const struct reference_block *block = &trial->source;
    const struct reference_shard *shard = &block->shard;
    *packed = (struct packed_block){.call.struct_size = sizeof packed->call};
    RETURN_IF_FAILED(mircuda_moe_layer_create(
        trial->device, &block->common, block->experts,
        mircuda_moe_layer_params(
                .options = &trial->plan.params,
                .norm_weight = block->norm_weight.data ? &block->norm_weight : NULL,
                .first_expert = shard->experts.first, .expert_count = shard->experts.count,
                .first_width = shard->width.first, .width_count = shard->width.count,
                .first_shared_width = shard->shared_width.first,
                .shared_width_count = shard->shared_width.count, .stream = trial->stream,
                .pack_only = pack_only),
        &packed->layer));
    RETURN_IF_FAILED(mircuda_moe_layer_get_call(packed->layer, &packed->call));
    packed->call.stream = trial->stream;
    packed->banks[BLOCK_UP] = packed->call.up;
    packed->banks[BLOCK_DOWN] = packed->call.down;
    return MIRCUDA_OK;
}

mircuda_status moe_pack_copy(const struct moe_trial *trial, struct packed_block *copy)
{
    return pack(trial, true, copy);
}

static mircuda_status upload_experts(struct moe_trial *trial)
{
    const int32_t count = trial->block.common.routing.experts;
    const int32_t distinct = random_block_distinct(&trial->block);
    trial->upload_count = PROJECTIONS * distinct;
    trial->uploads = allocate(trial->upload_count, sizeof *trial->uploads);
    trial->source.experts = allocate(count, sizeof *trial->source.experts);
    for (int32_t e = 0; e < count; e++) {
        const struct mircuda_expert *expert = &trial->block.experts[e];
        const struct mircuda_matrix *matrices[PROJECTIONS] = {&expert->gate, &expert->up,
                                                              &expert->down};
        struct device_matrix *uploads = trial->uploads + PROJECTIONS * (e % distinct);
        for (int i = 0; e < distinct && i < PROJECTIONS; i++)
            RETURN_IF_FAILED(
                trial_upload_matrix(&uploads[i], trial->device, trial->stream, matrices[i]));
        trial->source.experts[e] =
            (struct mircuda_expert){uploads[0].matrix, uploads[1].matrix, uploads[2].matrix};
    }
    return MIRCUDA_OK;
}

mircuda_status moe_open(struct moe_trial *trial, mircuda_device *device, void *stream,
                        const struct moe_case *layer)
{
    *trial = (struct moe_trial){device, stream,
                                layer->block ? *layer->block : random_block(&layer->recipe),
                                .generated = !layer->block, .own_stream = !stream};
    trial->block.shard = layer->shard;
    trial->source = trial->block;
    if (!stream)
        RETURN_IF_FAILED(mircuda_stream_create(device, &trial->stream));
    if (layer->from_device)
        RETURN_IF_FAILED(upload_experts(trial));
    trial->plan.params = layer->options;
    trial->plan.params.struct_size = sizeof layer->options;
    RETURN_IF_FAILED(pack(trial, layer->banks_only, &trial->packed));
    trial->moe = mircuda_moe_layer_operation(trial->packed.layer);
    for (enum block_part part = 0; part < BLOCK_BANKS; part++)
        trial->plan.layouts[part] = mircuda_bank_layout(trial->packed.banks[part]);
    return mircuda_moe_layer_get_params(trial->packed.layer, &trial->plan.params);
}

void moe_close(struct moe_trial *trial)
{
    if (trial->stream)
        mircuda_stream_synchronize(trial->device, trial->stream);
    mircuda_moe_layer_destroy(trial->packed.layer);
    for (int i = 0; i < trial->upload_count; i++)
        trial_release_matrix(&trial->uploads[i]);
    if (trial->uploads)
        free(trial->source.experts);
    free(trial->uploads);
    if (trial->generated)
        random_block_free(&trial->block);
    if (trial->own_stream)
        mircuda_stream_destroy(trial->device, trial->stream);
    *trial = (struct moe_trial){0};
}
