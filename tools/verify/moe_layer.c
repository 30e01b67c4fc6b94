// From a case to packed banks and a prepared layer.
#include <stdlib.h>

#include "verify/moe.h"

enum { PROJECTIONS = 3 };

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
    RETURN_IF_FAILED(block_plan_create(&trial->plan, &trial->block, &layer->options));
    if (!layer->banks_only)
        RETURN_IF_FAILED(mircuda_moe_create(device, &trial->plan.params, &trial->moe));
    if (layer->from_device)
        RETURN_IF_FAILED(upload_experts(trial));
    return block_pack(&trial->packed, device, trial->stream, &trial->source, &trial->plan);
}

void moe_close(struct moe_trial *trial)
{
    if (trial->stream)
        mircuda_stream_synchronize(trial->device, trial->stream);
    mircuda_moe_destroy(trial->moe);
    block_destroy(&trial->packed);
    block_plan_destroy(&trial->plan);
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
