#ifndef MC_KERNEL_H
#define MC_KERNEL_H

#include "jit/disk_cache.h"
#include "runtime/device.h"

struct mircuda_kernel {
    mircuda_device *device;
    void *module, *function; // NULL on a described device
    struct mc_key key;
    bool ready; // false while a thread builds it
    mircuda_kernel *next;
};

// How many clusters of this launch's shape the device can hold at once.
mircuda_status mc_resident_clusters(const mircuda_kernel *kernel,
                                    const struct mircuda_launch *launch, int *clusters);

// Lets the kernel have clusters of more than the 8 blocks that every GPU with clusters allows.
mircuda_status mc_allow_large_clusters(const mircuda_kernel *kernel);

#endif
