#ifndef MC_POOL_H
#define MC_POOL_H

#include "runtime/device.h"

// Stream-ordered allocation, or a plain one where the device has no pools.
mircuda_status mc_allocate(mircuda_device *device, size_t bytes, void *stream, void **address);
void mc_free(mircuda_device *device, void *address, void *stream);

// Between any two kinds of memory. No copy is left in flight, after a failure either.
mircuda_status mc_copy_and_wait(mircuda_device *device, void *to, const void *from, size_t bytes,
                                void *stream);

#endif
