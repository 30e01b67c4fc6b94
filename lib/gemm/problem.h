// From a part of packed weights to a matrix product: what dense layers and experts share.
#ifndef MC_GEMM_PROBLEM_H
#define MC_GEMM_PROBLEM_H

#include "gemm/plan.h"
#include "mircuda/linear.h"
#include "weights/weights.h"

mircuda_status mc_check_activation(const mircuda_layout *layout, mircuda_activation activation,
                                   float limit);
mircuda_status mc_check_fp8_input(mircuda_fp8_input fp8_input);
mircuda_status mc_check_norm_epsilon(float epsilon);
mircuda_status mc_require_norm_weight_aligned(const void *weight);

// A gate that cannot share its up's records goes to scratch first, in f32.
static inline bool mc_stores_gate(const mircuda_layout *layout)
{
    return layout->gated && layout->part_count == 2;
}

// Completes what the operation asks for in `wanted`, whose fp8_input is as the caller gave it.
// A gated pair without an activation keeps gate and up apart.
struct mc_problem mc_problem_of_part(const mircuda_device *device, const mircuda_layout *layout,
                                     int part, struct mc_problem wanted);

// All that the weights and the input decide.
struct gemm_args mc_args_of_part(const mircuda_weights *weights, int part, const void *input,
                                 int64_t stride);

#endif
