// What one sequence of the batch holds, and where its cache lies.
#pragma once

#include "attention/args.h"
#include "common/numbers.cuh"

constexpr int TYPE = Config::input_type, HEAD_SIZE = Config::head_size;
constexpr int ROWS =
    Config::tokens; // of a row group; row r is head r % QUERY_HEADS of token r / it
constexpr int QUERY_HEADS = Config::query_heads; // for each key head
constexpr int WARPS = Config::k_slices, THREADS = 32 * WARPS;

struct Sequence {
    int index, first_token, end_token;
    int new_tokens; // 0 if it is empty
    int history;    // the positions before those
    int first_seen; // the first of them that is within any new token's window

    DEVICE Sequence(const attention_args &args, int index) : index(index)
    {
        const int length = args.lengths[index];
        first_token = args.token_starts ? args.token_starts[index] : index * args.new_tokens;
        end_token =
            args.token_starts ? args.token_starts[index + 1] : first_token + args.new_tokens;
        const bool has_rows =
            first_token >= 0 && first_token <= end_token && end_token <= args.tokens;
        const int count = has_rows ? end_token - first_token : 0;
        const bool valid =
            count <= args.new_tokens && length >= count && length <= args.cache.capacity;
        new_tokens = valid ? count : 0;
        history = new_tokens ? length - count : 0;
        first_seen = max(history + 1 - args.window, 0);
    }

    // The new tokens open tile 0, and the history follows them.
    DEVICE int kv_tiles() const
    {
        return (new_tokens + history - first_seen + KV_TILE - 1) / KV_TILE;
    }
};

// Some query rows of a sequence that share a key head.
struct RowGroup {
    int kv_head, first_row, rows;

    DEVICE RowGroup(const attention_args &args, int index, int new_tokens)
        : kv_head((u32)index / args.row_groups),
          first_row((index - kv_head * args.row_groups) * ROWS),
          rows(min(max(new_tokens * QUERY_HEADS - first_row, 0), ROWS))
    {
    }
    DEVICE int token(int row) const { return (u32)(first_row + row) / QUERY_HEADS; }
    DEVICE int head(int row) const
    {
        return kv_head * QUERY_HEADS + (u32)(first_row + row) % QUERY_HEADS;
    }
};

// Finds a position's head in the caches. Nothing waits for the page table until offset() is asked.
class CacheSlot {
    u32 page = ~0u, within = 0;

  public:
    static constexpr u32 ABSENT = ~0u;

    CacheSlot() = default;

    DEVICE CacheSlot(const attention_cache &cache, int sequence, int kv_head, u32 position,
                     bool wanted)
    {
        const u32 entry = cache.table ? position / cache.page_size : 0;
        within = (position - entry * cache.page_size) * cache.position_stride +
                 kv_head * cache.head_stride;
        page = wanted ? sequence : page;
        load_if<4>(wanted && cache.table, cache.table + sequence * cache.table_stride + entry,
                   &page);
    }

    // In units of 16 bytes.
    DEVICE u32 offset(const attention_cache &cache) const
    {
        return page < (u32)cache.pages ? page * cache.page_stride + within : ABSENT;
    }
};

// With all threads of one block for each sequence, after the wait. The first and the last also see
// to the padding beside them.
DEVICE void zero_unused_rows(const attention_args &args, const Sequence &sequence)
{
    const auto zero = [&](int first, int end) {
        NO_UNROLL
        for (int token = max(first, 0); token < min(end, args.tokens); token++) {
            NO_UNROLL
            for (int piece = threadIdx.x; piece < args.kv_heads * QUERY_HEADS * HEAD_SIZE / 8;
                 piece += THREADS)
                ((uint4 *)(args.output + token * args.output_stride))[piece] = {};
        }
    };
    if (sequence.index == 0)
        zero(0, sequence.first_token);
    if (!sequence.new_tokens)
        zero(sequence.first_token, sequence.end_token);
    if (sequence.index == args.sequences - 1)
        zero(sequence.end_token, args.tokens);
}
