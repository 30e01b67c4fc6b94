// What the direct and the grouped path of the experts' GEMMs share.
#ifndef MC_MOE_PATHS_H
#define MC_MOE_PATHS_H

#include "moe/expert_gemms.h"

// Rows are sorted ones or, on the direct path, pairs.
struct mc_expert_buffers {
    int *pair_rows;
    struct token_tile *tiles[MC_PROJECTIONS];
    void *gates;     // f32, where gate and up run separately
    void *hidden[2]; // up's results; the second only where gate and up stay apart
    void *results;   // down's
    void *staged;
};

// Where up's results go.
struct mc_hidden {
    void *data[2];
    int64_t stride;
};

struct gemm_args mc_up_args(const struct mc_expert_gemms *gemms, const struct mc_expert_call *call,
                            const mircuda_weights *weights, enum mc_projection projection,
                            struct mc_hidden hidden, void *gates);
struct gemm_args mc_down_args(const struct mc_expert_call *call, const void *hidden);

// Each launches one path, and checks nothing of the caller's.
mircuda_status mc_run_direct(const struct mc_expert_gemms *gemms, const struct mc_expert_call *call,
                             const struct mc_expert_buffers *buffers);
mircuda_status mc_run_grouped(const struct mc_expert_gemms *gemms,
                              const struct mc_expert_call *call,
                              const struct mc_expert_buffers *buffers);

// For a kernel that would read, before its wait, what the kernel just before it writes. See the
// rule in ptx.cuh. No arguments can bring this about, only a change to the planner.
#define MC_UNSAFE_ORDER(kernel)                                                                    \
    FAIL(MIRCUDA_ERROR_UNSUPPORTED, "internal error: " kernel " is launched too early")

#endif
