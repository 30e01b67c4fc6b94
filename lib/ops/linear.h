#ifndef MC_LINEAR_H
#define MC_LINEAR_H

#include "gemm/gemm.h"
#include "mircuda/linear.h"
#include "weights/weights.h"

struct mircuda_linear {
    mircuda_device *device;
    struct mircuda_linear_params params; // with the defaults filled in
    struct mircuda_layout layout;
    struct mc_gemm gemms[MIRCUDA_MAX_JOINED]; // by part
};

// Whether mircuda_linear_run() would accept the call.
mircuda_status mc_linear_check(const mircuda_linear *linear,
                               const struct mircuda_linear_call *call);

#endif
