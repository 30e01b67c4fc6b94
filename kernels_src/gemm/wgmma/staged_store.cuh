// An epilogue through shared memory. The consumer warps leave a work tile's outputs there and start
// the next one, while two store warps copy them to global memory in whole cache lines.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/wgmma/loaders.cuh"

class StagedStore {
    static constexpr int BAND_COLUMNS = BAND_ROWS / (PAIRED_ROWS ? 2 : 1),
                         COLUMNS = BLOCK_BANDS * BAND_COLUMNS;
    static constexpr int ROW_BYTES = staged_row_bytes(COLUMNS, OUTPUT_BYTES);
    static constexpr int PIECES = COLUMNS * OUTPUT_BYTES / 16; // of a token
    const gemm_tiling &tiling;
    u8 *const memory;
    const Barrier filled, emptied;
    int parity = 0;

  public:
    static constexpr int STORE_THREADS = 64; // threads

    DEVICE StagedStore(const gemm_tiling &tiling, Barrier first)
        : tiling(tiling), memory(shared_memory + tiling.reduce_at), filled(first), emptied(first[1])
    {
    }

    DEVICE void init() const
    {
        filled.init(WARPGROUPS * WARPGROUP_THREADS), emptied.init(STORE_THREADS);
    }

    // Points the output here, once the previous work tile has been stored.
    DEVICE void open(gemm_output &output, WorkTile work) const
    {
        output.stride = ROW_BYTES / OUTPUT_BYTES;
        output.data = memory - (work.first_token * output.stride +
                                first_band_of(tiling, work) * BAND_COLUMNS) *
                                   OUTPUT_BYTES;
        emptied.wait(parity ^ 1);
    }

    DEVICE void close() { filled.arrive(), parity ^= 1; }

    // In the store warps. A thread copies the same 16 bytes of every few tokens.
    DEVICE void drain(const gemm_output &output, WorkTile work, u32 thread)
    {
        constexpr int TOGETHER = STORE_THREADS / PIECES, PIECE_COLUMNS = 16 / OUTPUT_BYTES;
        const int piece = thread % PIECES, token = thread / PIECES;
        const int column = first_band_of(tiling, work) * BAND_COLUMNS + piece * PIECE_COLUMNS;
        const int bytes =
            min(output.rows / (PAIRED_ROWS ? 2 : 1) - column, PIECE_COLUMNS) * OUTPUT_BYTES;
        const int tokens = token < TOGETHER ? min(work.token_end - work.first_token, TOKENS) : 0;
        const i64 stride = output.stride * OUTPUT_BYTES;
        u8 *to = (u8 *)output.data + (work.first_token + token) * stride + column * OUTPUT_BYTES;
        u32 from = token * ROW_BYTES + piece * 16;
        const u32 end = tokens * ROW_BYTES;
        const bool whole = bytes == 16 && ((u64)to | stride) % 16 == 0;
        filled.wait(parity);
#pragma unroll 2
        for (; whole && from < end; from += TOGETHER * ROW_BYTES, to += TOGETHER * stride)
            *(uint4 *)to = *(const uint4 *)(memory + from);
        NO_UNROLL
        for (; from < end; from += TOGETHER * ROW_BYTES, to += TOGETHER * stride) {
            NO_UNROLL
            for (int at = 0; at < bytes; at += 2)
                *(u16 *)(to + at) = *(const u16 *)(memory + from + at);
        }
        emptied.arrive();
        parity ^= 1;
    }
};
