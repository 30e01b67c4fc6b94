// Compiling and launching the matrix kernels and the input pass.
#ifndef MC_GEMM_KERNELS_H
#define MC_GEMM_KERNELS_H

#include "mircuda/jit.h"
#include "ops/plan.h"

MIRCUDA_EXPORT_STRUCT(gemm_mma, gemm_args, NULL)
MIRCUDA_EXPORT_STRUCT(gemm_wgmma, wgmma_args, NULL)
MIRCUDA_EXPORT_STRUCT(stage_input, stage_input_args, NULL)

// One of the two is set.
struct mc_gemm_kernel {
    struct gemm_mma_kernel mma;
    struct gemm_wgmma_kernel wgmma;
};

mircuda_status mc_gemm_kernel_load(mircuda_device *device, const struct mc_problem *problem,
                                   const struct mc_variant *variant, struct mc_gemm_kernel *kernel);
mircuda_status mc_input_pass_load(mircuda_device *device, const struct mc_problem *problem,
                                  struct stage_input_kernel *kernel);

struct mc_gemm_call {
    const unsigned char *records;
    int tokens;
    struct gemm_input input;
    struct gemm_output output;
    void *scratch, *stream;
};

// What the input pass writes, or 0 for a problem that never needs it.
size_t mc_staged_bytes(const struct mc_problem *problem, int features, int64_t tokens);

mircuda_status mc_gemm_launch(const mircuda_device *device, const struct mc_problem *problem,
                              const struct mc_plan *plan, struct mc_gemm_kernel kernel,
                              struct stage_input_kernel input_pass,
                              const struct mc_gemm_call *call);

#endif
