// The matrix kernels and the input pass, and the constants that all of them share.
#ifndef MC_GEMM_SPEC_H
#define MC_GEMM_SPEC_H

#include "gemm/plan.h"
#include "jit/spec.h"
#include "moe/args.h"

MIRCUDA_EXPORT_STRUCT(gemm_mma, gemm_args, NULL)
MIRCUDA_EXPORT_STRUCT(split_k_sum, gemm_args, NULL)
MIRCUDA_EXPORT_STRUCT(gemm_wgmma, wgmma_args, NULL)
MIRCUDA_EXPORT_STRUCT(experts_up, experts_up_args, NULL)
MIRCUDA_EXPORT_STRUCT(experts_down, experts_down_args, NULL)
MIRCUDA_EXPORT_STRUCT(input_pass, input_pass_args, NULL)

union mc_gemm_kernel {
    struct {
        struct gemm_mma_kernel mma;
        struct split_k_sum_kernel split_k_sum;
    };
    struct gemm_wgmma_kernel wgmma;
    struct experts_up_kernel up;
    struct experts_down_kernel down;
};

// All but what the family derives.
struct mc_config mc_config_of_kernel(const struct mc_problem *problem,
                                     const struct mc_kernel_config *kernel);
void mc_configure_selection(struct mc_config *config, const struct mc_selection *selection);

int mc_input_pass_warps(const struct mc_problem *problem);
mircuda_status mc_input_pass_load(mircuda_device *device, const struct mc_problem *problem,
                                  int factor_group, struct input_pass_kernel *kernel);

#endif
