// Which block multiplies what, and the rings through which its operands come.
#pragma once

#include "gemm_args.h"
#include "ptx.cuh"

constexpr bool SPLIT = SPEC_SPLIT; // the blocks of a cluster share K

// A place in a ring of stages, and the parity of the barrier phase that belongs to this lap.
struct RingCursor {
    int stage = 0, parity = 0;

    DEVICE void advance(int stages)
    {
        if (++stage == stages)
            stage = 0, parity ^= 1;
    }
};

// The steps along K that fall to one block of a cluster.
struct StepRange {
    int begin, end;

    DEVICE StepRange(const gemm_tiling &tiling, int rank)
        : begin(SPLIT ? rank * tiling.rank_steps + min(rank, tiling.longer_ranks) : 0),
          end(begin + tiling.rank_steps + (SPLIT && rank < tiling.longer_ranks))
    {
    }
};

struct BlockPlace {
    int row_block, token_block;

    // Blocks that run together cover a panel of rows for a few tokens, and so share both in L2.
    DEVICE BlockPlace(const gemm_tiling &tiling, u32 index) : row_block(index), token_block(0)
    {
        constexpr int PANEL = 16;
        if (tiling.token_blocks == 1)
            return;
        const u32 first = index / (PANEL * tiling.token_blocks) * PANEL;
        const u32 within = index - first * tiling.token_blocks;
        const u32 width = min(PANEL, tiling.row_blocks - (int)first);
        row_block = first + within % width;
        token_block = within / width;
    }
};

// Clusters lie along the grid's x. Without them every block is its own.
DEVICE int cluster_rank()
{
    int rank = 0;
    if constexpr (SPLIT)
        asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

DEVICE u32 cluster_index()
{
    u32 index = blockIdx.x;
    if constexpr (SPLIT)
        asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

// Weights that only one block reads should not push activations out of L2.
DEVICE u64 weight_policy(const gemm_tiling &tiling)
{
    return tiling.token_blocks == 1 && !(tiling.experiment & 1) ? EVICT_FIRST : KEEP_IN_L2;
}
