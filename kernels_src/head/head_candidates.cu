// A block queues those of its rows that could still be among the top k, and its warps compute them.
#include "head/head.cuh"

// What a row's exact key cannot exceed. The bias is the one term that the error norm leaves out,
// and it is no larger than the logit and the other terms together.
DEVICE u64 upper_key(int row, float logit, float error_norm, float input_norm, float rounding)
{
    const float upper = __fmaf_ru(input_norm, error_norm, __fmaf_ru(rounding, fabsf(logit), logit));
    // A NaN in the input makes every exact logit NaN. Any other leaves this one unknown.
    return logit_key(isnan(input_norm) ? -infinity() : fminf(upper, infinity()), row) | IS_NAN;
}

extern "C" __global__ void __launch_bounds__(TOP_K_THREADS, 2) head_candidates(head_args args)
{
    constexpr int EACH = HEAD_SCAN_ROWS / TOP_K_THREADS;
    __shared__ u16 queue[HEAD_SCAN_ROWS];
    __shared__ int queued;
    const i64 token = blockIdx.x;
    const int thread = threadIdx.x, outputs = args.exact.outputs;
    const u64 *leaders = args.leaders + token * HEAD_LEADERS;
    if (thread == 0)
        queued = 0;
    wait_for_previous_kernel();
    let_next_kernel_start();

    // These loads are under way while the threshold is found.
    const u64 leader = leaders[thread % HEAD_LEADERS];
    const float input_norm = args.input_norms[token];
    const auto row_at = [](int index) { return dealt_row(index, blockIdx.y, gridDim.y); };
    float logits[EACH], error_norms[EACH];
    UNROLL
    for (int i = 0; i < EACH; i++) {
        const u32 row = min(row_at(i * TOP_K_THREADS + thread), outputs - 1);
        logits[i] = args.first_pass[token * args.first_pass_stride + row];
        error_norms[i] = args.error_norms[row];
    }
    // With fewer than k leaders it is 0, which every row reaches.
    const u64 threshold =
        find_top(args.top_k, HEAD_LEADERS, [&](int) { return leader; })[args.top_k - 1];
    UNROLL
    for (int i = 0; i < EACH; i++) {
        const int index = i * TOP_K_THREADS + thread, row = row_at(index);
        if (row >= outputs)
            break;
        if (upper_key(row, logits[i], error_norms[i], input_norm, args.rounding) >= threshold &&
            row != row_of(leaders[row / HEAD_RUN_ROWS % HEAD_LEADERS]))
            queue[atomicAdd(&queued, 1)] = index;
    }
    __syncthreads();

    head_counts &counts = args.counts[token];
    if (thread == 0 && queued)
        atomicAdd(&counts.recomputed, queued);
    NO_UNROLL
    for (int i = thread / 32; i < queued; i += TOP_K_WARPS) {
        const u64 key = exact_key(args, token, row_at(queue[i]));
        if (thread % 32 == 0 && key > threshold)
            args.survivors[token * outputs + atomicAdd(&counts.survivors, 1)] = key;
    }
}
