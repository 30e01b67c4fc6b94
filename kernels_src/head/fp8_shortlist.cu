// Refinement's first step: a block lists the largest finite logits in its range of rows.
#include "common/top_k.cuh"
#include "head/exact_dot.cuh"
#include "head/fp8_args.h"

extern "C" __global__ void __launch_bounds__(TOP_K_THREADS) fp8_shortlist(fp8_refine_args args)
{
    wait_for_previous_kernel();
    let_next_kernel_start();
    const i64 token = blockIdx.x;
    const u16 *logits = (const u16 *)args.logits + token * args.exact.outputs;
    const int first = blockIdx.y * args.range_rows;
    const int rows = min(args.range_rows, args.exact.outputs - first);
    const u64 *top = find_top(REFINED_LOGITS, rows, [&](int i) {
        const float logit = load_number<INPUT_TYPE>(logits, first + i);
        return isfinite(logit) ? rank_key(logit, first + i) : 0;
    });
    u64 *shortlist = args.shortlists + (token * args.ranges + blockIdx.y) * REFINED_LOGITS;
    if (threadIdx.x < REFINED_LOGITS)
        shortlist[threadIdx.x] = top[threadIdx.x];
}
