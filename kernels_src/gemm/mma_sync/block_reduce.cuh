// Split-K within a block: adds the K slices' accumulators in a fixed order. The warps of slice s
// finish accumulators s, s + K_SLICES and so on, numbered by tile and then by tokens.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/mma_sync/loaders.cuh"

class BlockReduce {
    u8 *const first_slice;
    const int slice_bytes;

  public:
    static constexpr int ACCUMS = TILES * TOKEN_FRAGMENTS;

    // With all threads of the block. Each warp's ring is drained, and holds its sums from now on.
    DEVICE BlockReduce(const AccumFragment (&totals)[TILES][TOKEN_FRAGMENTS],
                       const gemm_tiling &tiling, const Warp &warp, bool live, int split = 0)
        : first_slice(shared_memory + warp.row_warp * tiling.warp_bytes + warp.lane * 16),
          slice_bytes(ROW_WARPS * tiling.warp_bytes)
    {
        // racecheck misses the barrier below unless all slices have passed equally many named
        // barriers.
        [[maybe_unused]] const int longer_slices = tiling.longer_slices - split * K_SLICES;
        if (ROW_WARPS > 1 && longer_slices > 0 && warp.k_slice >= longer_slices)
            warp.sync_k_slice();
        UNROLL
        for (int accum = 0; accum < ACCUMS; accum++)
            if (live)
                store_to_shared(first_slice + warp.k_slice * slice_bytes + accum * ACCUM_BYTES,
                                totals[accum / TOKEN_FRAGMENTS][accum % TOKEN_FRAGMENTS]);
        __syncthreads();
    }

    DEVICE void add(AccumFragment &sums, int accum) const
    {
        UNROLL
        for (int k_slice = 0; k_slice < K_SLICES; k_slice++)
            add_from_shared(sums, first_slice + k_slice * slice_bytes + accum * ACCUM_BYTES);
    }
};
