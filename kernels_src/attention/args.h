// The arguments of the attention kernels, and the sizes of their shared memory.
//
// A query row is one head of one new token. A block works on the rows that share a key head, or on
// Config::tokens of them at a time if there are more; that is a row group of the sequence.
#ifndef MC_ATTENTION_ARGS_H
#define MC_ATTENTION_ARGS_H

#include "common/types.h"

enum {
    KV_TILE = 16, // the positions that a warp takes at a time
    MAX_SEQUENCES = 256,
    MAX_PIECES = 128, // into which stream-K cuts one row group's positions
    MERGE_THREADS = 256,
};

// Softmax over part of the positions, for four columns of a row: not yet divided by its total.
struct __attribute__((aligned(16))) partial {
    float sums[4];
    float top, total; // the largest score, in base 2, and the sum of 2^(score - top)
};

// What a stream-K block leaves to the merge: the sequence that it took over from the stretch
// before.
struct __attribute__((aligned(16))) split_group {
    int first_stretch, pieces; // 0 if there is none
    int first_token, new_tokens;
};

struct attention_cache {
    unsigned char *keys, *values;
    unsigned page_stride, position_stride, head_stride; // in units of 16 bytes
    int pages, page_size;
    const int *table;
    long long table_stride;
    int capacity; // of a sequence
};

struct attention_args {
    const int *lengths, *token_starts;
    int sequences, tokens, new_tokens; // the last of each sequence, or with `token_starts` at most
    int row_groups;                    // of each key head
    int kv_heads, window;
    int split; // the blocks of a cluster, or the stretches of stream-K
    int follows_projection;
    struct attention_cache cache;

    const unsigned short *query, *key, *value;
    unsigned short *output;
    long long query_stride, key_stride, value_stride, output_stride;
    const void *angles, *angle_ids, *query_norm_weight, *key_norm_weight, *sinks;
    int angle_rows, wide_angle_ids;
    float scale, soft_cap, norm_epsilon;

    // Stream-K alone, by block. The first partials are of a sequence that an earlier stretch began.
    struct split_group *split_groups;
    struct partial *partials; // [block][2][row][head_size / 4]
};

// Of a head in shared memory: padded to whole MMAs, and by 16 bytes against bank conflicts.
SHARED_FUNCTION int head_row_bytes(int head_size)
{
    return (head_size + 15) / 16 * 32 + 16;
}

// A warp's ring of keys and values, which later holds its sums.
SHARED_FUNCTION int attention_warp_bytes(int head_size, int rows, int stages)
{
    const int ring = stages * 2 * KV_TILE * head_row_bytes(head_size);
    const int sums = rows * (2 * head_row_bytes(head_size) - 16);
    return ring > sums ? ring : sums;
}

#endif
