// The short vectors that go with packed weights, such as a norm's weight.
#ifndef MC_VECTOR_H
#define MC_VECTOR_H

#include "mircuda/matrix.h"
#include "runtime/device.h"

// Copies a vector that passed mc_check_vector() to GPU memory and waits. `dtype` is its own type,
// or BF16 or F16 to round it to.
mircuda_status mc_vector_pack(mircuda_device *device, const struct mircuda_tensor *vector,
                              mircuda_dtype dtype, void *to, void *stream);

#endif
