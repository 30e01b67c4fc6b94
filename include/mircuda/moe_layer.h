// From a mixture-of-experts block, or a shard of it, to a layer that is packed and prepared:
//     mircuda_checkpoint_moe_layer(checkpoint, "model.layers.0.mlp", device, params, &layer);
//     mircuda_moe_layer_get_call(layer, &call); // then set its tokens, input, output and scratch
//     mircuda_moe_run(mircuda_moe_layer_operation(layer), &call);
#ifndef MIRCUDA_MOE_LAYER_H
#define MIRCUDA_MOE_LAYER_H

#include "moe.h"

// The three matrices of an expert. An absent one has the format 0: the gate, in an ungated expert.
struct mircuda_expert {
    struct mircuda_matrix gate, up, down;
    uint64_t reserved[64];
};

// A block, all but its routed experts. The fields mean what they do in moe.h.
struct mircuda_block {
    uint32_t struct_size;
    struct mircuda_routing routing;
    mircuda_activation activation;
    float activation_limit, norm_epsilon;
    bool weight_on_input;

    struct mircuda_matrix router;
    struct mircuda_tensor choice_bias, expert_scale, router_norm_weight; // each may be absent

    struct mircuda_expert shared;      // may be absent
    struct mircuda_matrix shared_gate; // one row; may be absent

    int64_t width; // of a routed expert, for choosing a shard; a layer goes by the matrices

    // I32 or I64 [vocabulary, top_k]; only in DeepSeek-V4's hashed layers, which start from ids. A
    // token's ids are its row, and their weights follow from the router by steps 1 and 4 to 6.
    struct mircuda_tensor token_experts;
};

typedef struct mircuda_moe_layer mircuda_moe_layer;

struct mircuda_moe_layer_params {
    uint32_t struct_size;

    // Of the operation: its dtype, and optionally start, max_tokens, residual, activations and the
    // input's norm. The block decides the rest, and norm_epsilon where that is 0.
    const struct mircuda_moe_params *options;

    // Optional, [hidden] in BF16, F16 or F32: sets rms_norm, and is packed with the layer.
    const struct mircuda_tensor *norm_weight;

    // A shard, as in moe.h: a range of the experts, of each routed expert's width, and of the
    // shared expert's. A count of 0 means all from the first on.
    int64_t first_expert, expert_count;
    int64_t first_width, width_count;
    int64_t first_shared_width, shared_width_count;

    // As in mircuda_weights_params. The size is mircuda_moe_layer_bytes().
    void *memory;
    size_t memory_bytes;
    void *stream;

    bool pack_only; // for a block that shares the operation of another with equal layouts
};
#define mircuda_moe_layer_params(...) MIRCUDA_PARAMS(mircuda_moe_layer_params, __VA_ARGS__)

// `experts` has the whole layer's, of which only the shard's are read. Nothing given is kept.
// On a GPU this prepares, packs and waits. On a described device it compiles all that both need.
// Without a device it only checks the tensors and works out the layouts, and needs no `options`.
MIRCUDA_API mircuda_status mircuda_moe_layer_create(mircuda_device *device,
                                                    const struct mircuda_block *block,
                                                    const struct mircuda_expert *experts,
                                                    const struct mircuda_moe_layer_params *params,
                                                    mircuda_moe_layer **layer);

// Packs a routed expert again, as mircuda_bank_fill() does. Like destroying, it needs all calls
// that use the layer to have finished. The functions below these two are safe from any thread.
MIRCUDA_API mircuda_status mircuda_moe_layer_fill(mircuda_moe_layer *layer, int32_t id,
                                                  const struct mircuda_expert *expert,
                                                  void *stream);
MIRCUDA_API void mircuda_moe_layer_destroy(mircuda_moe_layer *layer);

MIRCUDA_API size_t mircuda_moe_layer_bytes(const mircuda_moe_layer *layer); // of GPU memory

// Borrowed from the layer. NULL without a device, and with pack_only.
MIRCUDA_API const mircuda_moe *mircuda_moe_layer_operation(const mircuda_moe_layer *layer);

// These overwrite a struct whose struct_size is set, with pointers that are borrowed from the
// layer: what its operation is prepared from, and a call that has only the packed weights and
// vectors.
MIRCUDA_API mircuda_status mircuda_moe_layer_get_params(const mircuda_moe_layer *layer,
                                                        struct mircuda_moe_params *params);
MIRCUDA_API mircuda_status mircuda_moe_layer_get_call(const mircuda_moe_layer *layer,
                                                      struct mircuda_moe_call *call);

#endif
