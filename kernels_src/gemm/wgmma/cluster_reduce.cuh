// Split-K reduction over a block's K slices and a cluster's blocks, in a fixed order.
//
// Of the warps with the same rows, one is the owner, in slice 0 of some block. The others write
// their accumulators to its reduce buffer and exit, so no block waits for more than its own buffer.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/wgmma/loaders.cuh"

constexpr bool REDUCES = Config::is_split_k || K_SLICES > 1;

DEVICE void sync_consumers()
{
    asm volatile("bar.sync 1, %0;" ::"n"(WARPGROUPS * WARPGROUP_THREADS) : "memory");
}

class ClusterReduce {
    static constexpr int WARP_BYTES = WARP_ACCUMS * ACCUM_BYTES;
    const gemm_tiling &tiling;
    const int split_k = Config::is_split_k ? tiling.split_k : 1, senders = split_k * K_SLICES - 1;
    const Barrier filled = {shared_address(shared_memory) + tiling.barriers_at};
    int owner = 0, buffer = 0, slot = 0;

  public:
    const int rank = Config::is_split_k ? cluster_rank() : 0;

    DEVICE explicit ClusterReduce(const gemm_tiling &tiling) : tiling(tiling) {}

    // In every consumer thread, before it adds.
    DEVICE void find_owner(int k_slice, int row_warp, int lane)
    {
        owner = (u32)row_warp % split_k;
        buffer = tiling.reduce_at + (u32)row_warp / split_k * senders * WARP_BYTES + lane * 16;
        const int sender = rank * K_SLICES + k_slice;
        slot = sender == owner * K_SLICES ? -1 : sender - (sender > owner * K_SLICES);
    }

    // By one thread, before the block publishes its barriers.
    DEVICE void init() const
    {
        const int owned = (u32)(ROW_WARPS - rank + split_k - 1) / split_k;
        filled.init(1);
        filled.arrive_expecting(owned * senders * WARP_BYTES);
    }

    // A buffer that reuses the rings' memory is ready only when they are drained.
    DEVICE bool opens_late() const { return tiling.reduce_at == 0; }

    // Once in every consumer thread, also where there is nothing to add; with a cluster, in all
    // threads. racecheck hangs unless they all do it last.
    DEVICE void wait_for_buffers() const
    {
        if (opens_late())
            Config::is_split_k ? cluster_arrive() : sync_consumers();
        if constexpr (Config::is_split_k)
            cluster_wait();
    }

    // Returns true, with the whole sums, in the owner.
    DEVICE bool add(AccumFragment (&totals)[WARP_TILES][TOKEN_FRAGMENTS]) const
    {
        wait_for_buffers();
        UNROLL
        for (int i = 0; i < WARP_ACCUMS; i++) {
            if (slot < 0)
                break;
            u8 *to = shared_memory + buffer + slot * WARP_BYTES + i * ACCUM_BYTES;
            if constexpr (Config::is_split_k)
                store_to_block(owner, shared_address(to), filled,
                               totals[i / TOKEN_FRAGMENTS][i % TOKEN_FRAGMENTS]);
            else
                store_to_shared(to, totals[i / TOKEN_FRAGMENTS][i % TOKEN_FRAGMENTS]);
        }
        if constexpr (!Config::is_split_k)
            sync_consumers();
        if (slot >= 0)
            return false;
        if constexpr (Config::is_split_k)
            filled.wait(0);
        _Pragma("unroll (WARP_ACCUMS <= 2 ? 4 : 1)") for (int sender = 0; sender < senders;
                                                          sender++)
        {
            UNROLL
            for (int i = 0; i < WARP_ACCUMS; i++)
                add_from_shared(totals[i / TOKEN_FRAGMENTS][i % TOKEN_FRAGMENTS],
                                shared_memory + buffer + sender * WARP_BYTES + i * ACCUM_BYTES);
        }
        return true;
    }
};
