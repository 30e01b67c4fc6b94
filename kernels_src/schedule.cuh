// Which block multiplies what, and the rings through which its operands come.
#pragma once

#include "gemm_args.h"
#include "ptx.cuh"

// A place in a ring of stages, and the parity of the barrier phase that belongs to this lap.
struct RingCursor {
    int stage = 0, parity = 0;

    DEVICE void advance(int stages, int distance = 1)
    {
        if ((stage += distance) >= stages)
            stage -= stages, parity ^= 1;
    }
};

// The steps along K that fall to one of those who share it: a warp, or a block of a cluster.
struct StepRange {
    int begin, count;

    DEVICE StepRange(const gemm_tiling &tiling, int share)
        : begin(share * tiling.share_steps + min(share, tiling.longer_shares)),
          count(tiling.share_steps + (share < tiling.longer_shares))
    {
    }
};

struct BlockPlace {
    int row_block, token_block;
};

// Blocks that run together cover a panel of rows for a few tokens, and so share both in L2.
DEVICE BlockPlace place_of(const gemm_tiling &tiling, u32 index)
{
    constexpr int PANEL = 16;
    if (tiling.token_blocks == 1)
        return {(int)index, 0};
    const u32 first = index / (PANEL * tiling.token_blocks) * PANEL;
    const u32 within = index - first * tiling.token_blocks;
    const u32 width = min(PANEL, tiling.row_blocks - (int)first);
    return {(int)(first + within % width), (int)(within / width)};
}

// Weights that only one block reads should not push activations out of L2.
DEVICE u64 weight_policy(const gemm_tiling &tiling)
{
    return tiling.token_blocks == 1 ? EVICT_FIRST : KEEP_IN_L2;
}
