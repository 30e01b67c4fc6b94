// One matrix product, prepared for every token count up to a limit.
#ifndef MC_GEMM_H
#define MC_GEMM_H

#include "ops/gemm_kernels.h"

struct mc_gemm {
    struct mc_problem problem;
    struct stage_input_kernel input_pass;
    int range_count;
    struct mc_token_range {
        int max_tokens;
        struct mc_plan plan;
        struct mc_gemm_kernel kernel;
    } * ranges;
};

// Set `problem` first, and free the product even after a failure.
mircuda_status mc_gemm_prepare(struct mc_gemm *gemm, mircuda_device *device, int max_tokens);
void mc_gemm_free(struct mc_gemm *gemm);

mircuda_status mc_gemm_run(const struct mc_gemm *gemm, const mircuda_device *device,
                           const struct mc_gemm_call *call);

#endif
