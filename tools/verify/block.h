// From a block in host memory, or a shard of it, to packed weights and a prepared layer.
#ifndef VERIFY_BLOCK_H
#define VERIFY_BLOCK_H

#include "reference/moe.h"
#include "verify/trial.h"

// Reads and checks every expert. Free `block->experts`, after a failure too.
mircuda_status block_read(const mircuda_checkpoint *checkpoint, const char *name,
                          struct reference_block *block);

enum block_part {
    BLOCK_UP,
    BLOCK_DOWN,
    BLOCK_SHARED_UP,
    BLOCK_SHARED_DOWN,
    BLOCK_ROUTER,
    BLOCK_PARTS
};

// The parameters of a layer, and the layouts that they point to. It needs no GPU.
struct block_plan {
    struct mircuda_moe_params params;
    mircuda_layout *layouts[BLOCK_PARTS]; // NULL for what the layer lacks
};

// Of `options` it takes start, dtype, max_tokens, residual and fp8_input. The plan points to the
// block's routing. Destroy it after a failure too.
mircuda_status block_plan_create(struct block_plan *plan, const struct reference_block *block,
                                 const struct mircuda_moe_params *options);
void block_plan_destroy(struct block_plan *plan);

// All that a call needs of the block, on the GPU.
struct packed_block {
    struct mircuda_moe_call call; // with only those fields, and the stream
    mircuda_bank *banks[BLOCK_DOWN + 1];
    mircuda_weights *dense[BLOCK_PARTS];
    mircuda_buffer *choice_bias, *expert_scale, *norm_weight, *router_norm_weight;
};

// The routed experts' tensors may be in GPU memory. Destroy it after a failure too.
mircuda_status block_pack(struct packed_block *packed, mircuda_device *device, void *stream,
                          const struct reference_block *block, const struct block_plan *plan);
void block_destroy(struct packed_block *packed);

// Packs one of the banks' experts again.
mircuda_status block_fill(const struct packed_block *packed, const struct reference_block *block,
                          int32_t expert);

#endif
