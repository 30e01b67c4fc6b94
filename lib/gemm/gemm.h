// Preparing and running one matrix product on a part of packed weights.
#ifndef MC_GEMM_H
#define MC_GEMM_H

#include "gemm/search.h"
#include "weights/weights.h"

// A gate that cannot share its up's records goes to scratch first, in f32.
static inline bool mc_stores_gate(const mircuda_layout *layout)
{
    return layout->gated && layout->part_count == 2;
}

// Completes what the operation asks for in `wanted`, with `activations` as its caller gave it.
// A gated pair without an activation keeps gate and up apart.
struct mc_problem mc_problem_of_part(const mircuda_device *device, const mircuda_layout *layout,
                                     int part, struct mc_problem wanted,
                                     mircuda_activations activations);

// Set `problem` and `min_tokens` first, and free the product even after a failure.
mircuda_status mc_gemm_prepare(struct mc_gemm *gemm, mircuda_device *device, int max_tokens);
void mc_gemm_free(struct mc_gemm *gemm);

// The last step of preparing: the kernels of all ranges, in parallel.
mircuda_status mc_gemm_load(struct mc_gemm *gemm, mircuda_device *device);

const struct mc_token_range *mc_gemm_range(const struct mc_gemm *gemm, int tokens);

// All that the weights and the input decide.
struct gemm_args mc_args_of_part(const mircuda_weights *weights, int part, const void *input,
                                 int64_t stride);

// The rest is for dense and grouped products.

// For split-K and the input pass. It depends on the architecture, but not on the card.
size_t mc_gemm_scratch_bytes(const struct mc_gemm *gemm, int64_t tokens);

struct mc_gemm_call {
    struct gemm_args args; // all but `tokens` and `tiling`
    struct pair_source pairs;
    int tokens;
    void *scratch, *stream;
};

mircuda_status mc_gemm_run(const struct mc_gemm *gemm, const mircuda_device *device,
                           const struct mc_gemm_call *call);

#endif
