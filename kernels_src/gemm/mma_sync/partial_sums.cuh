// Split-K over blocks, without clusters: their accumulator fragments meet in scratch, as
// [split][fragment of tokens][tile of rows][lane].
#pragma once

#include "gemm/epilogue.cuh"

// One lane's place there.
class PartialSums {
    float4 *first;
    i64 split_stride;

  public:
    bool exist;

    DEVICE PartialSums(const gemm_args &args, int tile, int first_token, int lane)
    {
        const int tiles = (u32)(args.tiling.rows + TILE_ROWS - 1) / TILE_ROWS;
        const int fragments = (u32)(args.tokens + MMA_TOKENS - 1) / MMA_TOKENS;
        first = (float4 *)args.partial_sums + ((u32)first_token / MMA_TOKENS * tiles + tile) * 32 +
                lane;
        split_stride = fragments * tiles * 32;
        exist = tile < tiles && first_token + lane % 4 * 2 < args.tokens;
    }

    DEVICE float4 *of(int split) const { return first + split * split_stride; }

    DEVICE void store(int split, const AccumFragment &sums) const
    {
        if (exist)
            *of(split) = {sums[0], sums[1], sums[2], sums[3]};
    }
};
