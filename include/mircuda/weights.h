// Packed weights: one private layout on the GPU, for every format and batch size.
#ifndef MIRCUDA_WEIGHTS_H
#define MIRCUDA_WEIGHTS_H

#include "device.h"
#include "matrix.h"

typedef struct mircuda_weights mircuda_weights;

// What packed weights look like, without their values. An operation prepared for a layout runs any
// weights with an equal one.
typedef struct mircuda_layout mircuda_layout;

enum { MIRCUDA_MAX_JOINED = 4 };

struct mircuda_weights_params {
    uint32_t struct_size;

    // One matrix, or several that share an input, such as q, k and v. Their outputs follow each
    // other in this order. Neighbours of one format and column order run as one launch.
    const struct mircuda_matrix *matrices[MIRCUDA_MAX_JOINED];

    // The two matrices are a gate and an up projection of equal size, for a gated activation.
    bool gated;

    // The columns to pack, for a shard; they may cut a group. A count of 0 means all from
    // `first_input` on. Only the shard that starts at 0 adds the bias and the residual, so the
    // outputs of all shards add up to the whole layer's.
    int64_t first_input, input_count;

    // GPU memory to pack into, aligned to 256 bytes and borrowed until the weights are destroyed.
    // NULL allocates.
    void *memory;
    size_t memory_bytes;

    void *stream; // packing follows the work on it, which may produce the tensors
};
#define mircuda_weights_params(...) MIRCUDA_PARAMS(mircuda_weights_params, __VA_ARGS__)

// Checks `params` and works out the layout. `device` may be NULL or described, unless a
// `group_index` is in device memory.
MIRCUDA_API mircuda_status mircuda_layout_create(mircuda_device *device,
                                                 const struct mircuda_weights_params *params,
                                                 mircuda_layout **layout);
MIRCUDA_API void mircuda_layout_destroy(mircuda_layout *layout);
MIRCUDA_API bool mircuda_layout_equal(const mircuda_layout *a, const mircuda_layout *b);
MIRCUDA_API size_t mircuda_layout_bytes(const mircuda_layout *layout); // of GPU memory
MIRCUDA_API int64_t mircuda_layout_inputs(const mircuda_layout *layout);
MIRCUDA_API int64_t mircuda_layout_outputs(const mircuda_layout *layout); // a gated pair's: once

// Compiles the kernel that packs, ahead of its first use or for a described device.
MIRCUDA_API mircuda_status mircuda_layout_warm(mircuda_device *device,
                                               const mircuda_layout *layout);

// Packs on the GPU and waits for it, so the tensors can be freed on return.
MIRCUDA_API mircuda_status mircuda_weights_create(mircuda_device *device,
                                                  const struct mircuda_weights_params *params,
                                                  mircuda_weights **weights);

// Replaces the values in place, so captured graphs stay valid. `params` must give an equal layout,
// and its `memory` is ignored. No call that uses the weights may be in flight. If it fails after
// packing began, operations refuse the weights until they are packed again.
MIRCUDA_API mircuda_status mircuda_weights_repack(mircuda_weights *weights,
                                                  const struct mircuda_weights_params *params);

// No call that uses the weights may be in flight.
MIRCUDA_API void mircuda_weights_destroy(mircuda_weights *weights);

// Borrowed from the weights.
MIRCUDA_API const mircuda_layout *mircuda_weights_layout(const mircuda_weights *weights);

#endif
