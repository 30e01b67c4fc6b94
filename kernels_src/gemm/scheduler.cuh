// Which block multiplies what, and the rings through which its operands come.
#pragma once

#include "common/ptx.cuh"
#include "gemm/args.h"

// A block has K_SLICES slices of ROW_WARPS warps that multiply. Each warp has TILES tiles of rows.
constexpr int TOKENS = Config::tokens, TILES = Config::tiles;
constexpr int ROW_WARPS = Config::row_warps, K_SLICES = Config::k_slices,
              WARPS = ROW_WARPS * K_SLICES;

// A stage of a ring, and the parity of its barrier's phase in this round.
struct RingCursor {
    int stage = 0, parity = 0;

    DEVICE void advance(int stages, int distance = 1)
    {
        if ((stage += distance) >= stages)
            stage -= stages, parity ^= 1;
    }
};

// The K tiles of one slice of split-K: a warp's, or a block's in a cluster.
struct KRange {
    int begin, count;

    DEVICE KRange(const gemm_tiling &tiling, int slice)
        : begin(slice * tiling.slice_k_tiles + min(slice, tiling.longer_slices)),
          count(tiling.slice_k_tiles + (slice < tiling.longer_slices))
    {
    }
};

// The rows and tokens that a block multiplies. One without tokens ends the work.
struct WorkTile {
    int row_block, first_token, token_end;
    i64 expert_offset;
};

// A grouped GEMM reads the sort's tiles before its wait, so it is never launched right after it.
DEVICE WorkTile tile_at(const gemm_args &args, u32 index)
{
    const gemm_tiling &tiling = args.tiling;
    if (index >= (u32)(tiling.row_blocks * tiling.token_blocks))
        return {};
    if constexpr (Config::grouped) {
        const token_tile *tile = args.tiles + index / tiling.row_blocks;
        int fields[4];
        asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(fields[0]), "=r"(fields[1]), "=r"(fields[2]), "=r"(fields[3])
                     : "l"(tile));
        return {(int)(index % tiling.row_blocks), fields[1], fields[2],
                fields[0] * args.expert_bytes};
    }
    if (tiling.token_blocks == 1)
        return {(int)index, 0, args.tokens};
    // Blocks that run together cover a panel of rows for a few tokens, and so share both in L2.
    constexpr int PANEL = 16;
    const u32 first = index / (PANEL * tiling.token_blocks) * PANEL;
    const u32 within = index - first * tiling.token_blocks;
    const u32 width = min(PANEL, tiling.row_blocks - (int)first);
    return {(int)(first + within % width), (int)(within / width * TOKENS), args.tokens};
}

// Weights that only one block reads should not push activations out of L2.
DEVICE u64 weight_policy(const gemm_tiling &tiling)
{
    return tiling.streams ? EVICT_FIRST : KEEP_IN_L2;
}

// By one thread of each block, after it has asked for its own first weights.
DEVICE void prefetch_later_weights(const gemm_prefetch &later)
{
    NO_UNROLL
    for (int chunk = blockIdx.x; chunk < later.chunks; chunk += gridDim.x)
        prefetch_bulk(later.data + (i64)chunk * later.stride, PREFETCH_CHUNK_BYTES);
}
