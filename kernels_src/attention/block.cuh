// One block's attention for a row group over a range of tiles. Its warps take the tiles in turn.
#pragma once

#include "attention/mainloop.cuh"
#include "attention/new_tokens.cuh"

// Shared memory holds the warps' rings, then the queries, then what the kernel itself needs.
constexpr int QUERIES_AT = WARPS * WARP_BYTES, BLOCK_BYTES = QUERIES_AT + ROWS * ROW_BYTES;

// With all threads. It waits for the previous kernel, and leaves each warp's partial softmax in
// shared memory.
DEVICE void attend(const attention_args &args, const Sequence &sequence, const RowGroup &group,
                   int first_tile, int end_tile)
{
    const int warp = uniform(threadIdx.x / 32);
    KvRing ring(args.cache, sequence, group.kv_head, first_tile + warp, end_tile,
                shared_memory + warp * WARP_BYTES);
    SoftmaxMainloop mainloop(args, sequence, group);
    load_new_tokens(args, sequence, group, shared_memory + QUERIES_AT,
                    first_tile == 0 ? shared_memory : nullptr);
    __syncthreads();
    int stage = 0;
    NO_UNROLL
    for (int tile = first_tile + warp; tile < end_tile; tile += WARPS) {
        mainloop.add_tile(ring.wait(stage), shared_memory + QUERIES_AT);
        if (tile + WARPS >= end_tile)
            break;
        ring.refill(stage);
        stage = stage + 1 == KV_STAGES ? 0 : stage + 1;
    }
    mainloop.store(ring.memory, group.rows);
    __syncthreads();
}

DEVICE partial merge_warps(int item)
{
    return merge<WARPS>(WARPS, 1, [&](int warp) {
        return SoftmaxMainloop::stored(shared_memory + warp * WARP_BYTES, item);
    });
}
