#ifndef MC_GEMM_HARDWARE_H
#define MC_GEMM_HARDWARE_H

#include "gemm/plan.h"
#include "mircuda/device.h"

// What the cost model needs to know of a device. A described one has no multiprocessors.
mircuda_status mc_hardware_of(mircuda_device *device, struct mc_hardware *hardware);

#endif
