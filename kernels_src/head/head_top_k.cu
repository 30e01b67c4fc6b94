// A block writes one token's result.
#include "head/head.cuh"

extern "C" __global__ void __launch_bounds__(TOP_K_THREADS) head_top_k(head_args args)
{
    const i64 token = blockIdx.x;
    const int thread = threadIdx.x;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const head_counts counts = args.counts[token];
    const u64 leader = args.leaders[token * HEAD_LEADERS + thread % HEAD_LEADERS];
    const u64 *survivors = args.survivors + token * args.exact.outputs;
    const u64 *top = find_top(args.top_k, HEAD_LEADERS + counts.survivors, [&](int i) {
        return i < HEAD_LEADERS ? leader : survivors[i - HEAD_LEADERS];
    });
    if (thread < args.top_k) {
        const u64 key = top[thread];
        args.ids[token * args.top_k + thread] = row_of(key) + args.vocabulary_offset;
        args.logits[token * args.top_k + thread] =
            key & IS_NAN ? __uint_as_float(0x7fffffff) : value_of(key);
    }
    if (thread == 0 && args.recomputed)
        args.recomputed[token] = counts.recomputed;
}
