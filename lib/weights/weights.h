#ifndef MC_WEIGHTS_H
#define MC_WEIGHTS_H

#include "mircuda/bank.h"
#include "runtime/device.h"
#include "weights/layout.h"

struct mircuda_weights {
    mircuda_device *device;
    struct mircuda_layout layout;
    unsigned char *memory;
    bool owns_memory;
    bool adds_residual; // false for every column shard but the first
    bool incomplete;    // a packing began to overwrite the values, and failed
};

struct mircuda_bank {
    struct mircuda_weights weights; // of its first expert; the others follow
    int first_expert, experts, unfilled;
    int64_t first_input;
    bool filled[];
};

// Sets `memory` to the caller's, or allocates it. Undone by mc_weights_release().
mircuda_status mc_weights_init(mircuda_weights *weights, mircuda_device *device,
                               const mircuda_layout *layout, int copies, void *memory,
                               size_t memory_bytes, void *stream);
void mc_weights_release(mircuda_weights *weights);

// Packs into existing memory, which must have the packing's layout.
mircuda_status mc_weights_fill(mircuda_weights *weights, const struct mc_packing *packing);

// The address of one of a part's optional arrays, or NULL.
static inline void *mc_weights_array(const mircuda_weights *weights, int64_t at)
{
    return at ? weights->memory + at : NULL;
}

// Whether an operation prepared on `device` for `layout` can run these weights.
mircuda_status mc_require_weights(const mircuda_weights *weights, const mircuda_device *device,
                                  const mircuda_layout *layout);

// The same for a bank of `experts` experts, all filled.
mircuda_status mc_require_bank(const mircuda_bank *bank, const mircuda_device *device,
                               const mircuda_layout *layout, int experts);

#endif
