// One matrix product, prepared for every token count up to a limit.
#ifndef MC_GEMM_H
#define MC_GEMM_H

#include "gemm/spec.h"

// A last wave of blocks that is mostly empty wastes time. Its rows then get a launch of their own.
enum { MC_MOST_LAUNCHES = 2 };

struct mc_token_range {
    int max_tokens;
    struct mc_problem problem; // without FP8 input where there are too few tokens for it
    int launch_count;
    struct mc_plan plans[MC_MOST_LAUNCHES];
    struct mc_gemm_kernel kernels[MC_MOST_LAUNCHES];
    struct input_pass_kernel input_pass;
};

struct mc_gemm {
    struct mc_problem problem;
    int min_tokens; // 0 means 1
    int range_count;
    struct mc_token_range *ranges;
};

// Set `problem` and `min_tokens` first, and free the product even after a failure.
mircuda_status mc_gemm_prepare(struct mc_gemm *gemm, mircuda_device *device, int max_tokens);
void mc_gemm_free(struct mc_gemm *gemm);

// The last step of preparing: the kernels of all ranges, in parallel.
mircuda_status mc_gemm_load(struct mc_gemm *gemm, mircuda_device *device);

const struct mc_token_range *mc_gemm_range(const struct mc_gemm *gemm, int tokens);

// The problem that calls of this many tokens solve.
struct mc_problem mc_problem_at(const struct mc_gemm *gemm, int64_t tokens);

// The rest is for dense and sorted products.

// The rows that the sort may give to the pairs of `tokens` tokens, and the most tiles, plus one.
int64_t mc_sorted_rows(int experts, int slots, int64_t tokens);
int64_t mc_tile_room(int experts, int slots, int64_t tokens, int tile_tokens);

// What the input pass may write. It depends on the architecture, but not on the card.
size_t mc_gemm_scratch_bytes(const struct mc_gemm *gemm, int64_t tokens);

struct mc_gemm_call {
    struct gemm_args args; // all but `tokens` and `tiling`
    struct pair_source pairs;
    int tokens;
    void *scratch, *stream;
};

mircuda_status mc_gemm_launch(const struct mc_token_range *range, const mircuda_device *device,
                              const struct mc_gemm_call *call);

static inline mircuda_status mc_gemm_run(const struct mc_gemm *gemm, const mircuda_device *device,
                                         const struct mc_gemm_call *call)
{
    return mc_gemm_launch(mc_gemm_range(gemm, call->tokens), device, call);
}

#endif
