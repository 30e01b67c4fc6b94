// Refinement's second step: every block merges the shortlists, and each warp computes one logit.
#include "common/top_k.cuh"
#include "head/exact_dot.cuh"
#include "head/fp8_args.h"

static_assert(REFINED_LOGITS <= MOST_TOP_KEYS);

extern "C" __global__ void __launch_bounds__(TOP_K_THREADS) fp8_refine(fp8_refine_args args)
{
    wait_for_previous_kernel();
    let_next_kernel_start();
    const i64 token = blockIdx.x;
    const int count = args.ranges * REFINED_LOGITS;
    const u64 *keys = args.shortlists + token * count;
    const u64 *top = find_top(REFINED_LOGITS, count, [&](int i) { return keys[i]; });
    const u64 key = top[blockIdx.y * TOP_K_WARPS + threadIdx.x / 32];
    if (!key)
        return;
    const float logit = exact_dot(args.exact, token, row_of(key));
    if (threadIdx.x % 32 == 0)
        store_number<INPUT_TYPE>(args.logits, token * args.exact.outputs + row_of(key), logit);
}
