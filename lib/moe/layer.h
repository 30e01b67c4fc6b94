#ifndef MC_MOE_LAYER_H
#define MC_MOE_LAYER_H

#include "mircuda/moe.h"
#include "moe/expert_gemms.h"
#include "ops/linear.h"

enum mc_dense_part { MC_ROUTER, MC_SHARED_UP, MC_SHARED_DOWN, MC_DENSE_PARTS };

struct mircuda_moe {
    struct mircuda_moe_params params; // its pointers are of no use after preparing
    struct mircuda_routing routing;
    struct mc_expert_gemms gemms;
    mircuda_linear *linears[MC_DENSE_PARTS]; // NULL where the layer lacks one
    bool shares_kernels;                     // the direct path takes the shared expert along
};

#endif
