#ifndef MC_WEIGHTS_H
#define MC_WEIGHTS_H

#include "runtime/device.h"
#include "weights/layout.h"

struct mircuda_weights {
    mircuda_device *device;
    struct mircuda_layout layout;
    unsigned char *memory;
    bool owns_memory;
    bool adds_residual; // false for every column shard but the first
};

// The address of one of a part's optional arrays, or NULL.
static inline void *mc_weights_array(const mircuda_weights *weights, int64_t at)
{
    return at ? weights->memory + at : NULL;
}

// Whether an operation prepared on `device` for `layout` can run these weights.
mircuda_status mc_require_weights(const mircuda_weights *weights, const mircuda_device *device,
                                  const mircuda_layout *layout);

#endif
