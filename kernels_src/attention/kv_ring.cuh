// How keys and values reach the tensor cores. Each warp has a ring of its own, which cp.async
// fills.
#pragma once

#include "attention/sequence.cuh"

constexpr int ROW_BYTES = head_row_bytes(HEAD_SIZE), KV_STAGES = Config::input_stages;
constexpr int WARP_BYTES = attention_warp_bytes(HEAD_SIZE, ROWS, KV_STAGES);
constexpr int VALUES_AT = KV_TILE * ROW_BYTES, KV_STAGE_BYTES = 2 * VALUES_AT;

// A head is copied and transformed in pieces of 8 columns, by this many neighbouring lanes.
constexpr int PIECES = HEAD_SIZE / 8, PADDED_PIECES = ROW_BYTES / 16 - 1;
constexpr int HEAD_LANES = PIECES > 16 ? 32 : PIECES > 8 ? 16 : 8;

// A key's padding holds its position, or this if it is absent and so zero.
constexpr int POSITION_AT = ROW_BYTES - 16, NO_POSITION = 0x7fffffff;

class KvRing {
    const attention_cache &cache;
    const Sequence &sequence;
    const int kv_head, end_tile, lane = threadIdx.x % 32;
    int tile; // the next to be requested
    CacheSlot upcoming = find();

    // Lanes l and l + 16 look after row l.
    DEVICE int position() const
    {
        const int row = tile * KV_TILE + lane % KV_TILE;
        return row + (row < sequence.new_tokens ? sequence.history
                                                : sequence.first_seen - sequence.new_tokens);
    }

    DEVICE CacheSlot find() const
    {
        return {cache, sequence.index, kv_head, (u32)position(),
                tile < end_tile && position() < sequence.history};
    }

    DEVICE void copy_tile(u8 *stage) const
    {
        const u32 offset = upcoming.offset(cache);
        const int new_rows = tile ? 0 : sequence.new_tokens; // which new_tokens.cuh writes
        const bool exists = offset != CacheSlot::ABSENT || lane < new_rows;
        if (lane < KV_TILE)
            *(int *)(stage + lane * ROW_BYTES + POSITION_AT) = exists ? position() : NO_POSITION;
        const int piece = lane % HEAD_LANES;
        UNROLL
        for (int first = 0; first < KV_TILE; first += 32 / HEAD_LANES) {
            const int row = first + lane / HEAD_LANES;
            const u32 head = __shfl_sync(~0u, offset, row);
            const bool present = head != CacheSlot::ABSENT && piece < PIECES;
            const u64 from = (u64)(present ? head + piece : 0) * 16;
            const u32 to = shared_address(stage) + row * ROW_BYTES + piece * 16;
            if (row >= new_rows && piece < PADDED_PIECES) {
                copy_16<READ_ONCE>(to, cache.keys + from, present);
                copy_16<READ_ONCE>(to + VALUES_AT, cache.values + from, present);
            }
        }
    }

  public:
    u8 *const memory;

    // Requests the first of the tiles `first_tile`, that plus WARPS and so on.
    DEVICE KvRing(const attention_cache &cache, const Sequence &sequence, int kv_head,
                  int first_tile, int end_tile, u8 *memory)
        : cache(cache), sequence(sequence), kv_head(kv_head), end_tile(end_tile), tile(first_tile),
          memory(memory)
    {
        NO_UNROLL
        for (int stage = 0; stage < KV_STAGES; stage++)
            refill(stage);
        // One more tile can wait in L2.
        const u32 offset = upcoming.offset(cache);
        UNROLL
        for (int at = 0; at < 2 * HEAD_SIZE && KV_STAGES == 1; at += 128)
            if (offset != CacheSlot::ABSENT)
                prefetch_to_l2((lane < KV_TILE ? cache.keys : cache.values) + (u64)offset * 16 +
                               at);
    }

    // Once the whole warp has read the stage.
    DEVICE void refill(int stage)
    {
        if (tile < end_tile)
            copy_tile(memory + stage * KV_STAGE_BYTES);
        commit_copies();
        tile += WARPS;
        upcoming = find();
    }

    // For the oldest request.
    DEVICE const u8 *wait(int stage) const
    {
        wait_for_copies<KV_STAGES - 1>();
        __syncwarp();
        return memory + stage * KV_STAGE_BYTES;
    }
};
