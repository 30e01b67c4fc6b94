// Attention for decoding. For each sequence's new tokens, one call applies the optional RMS norm
// and rotation to q and k, appends k and v to the caller's cache, and computes causal grouped-query
// attention over the whole sequence. docs/attention.md has the mathematics.
//
// Lengths and the page table are read on the GPU, so one captured graph serves every length.
#ifndef MIRCUDA_ATTENTION_H
#define MIRCUDA_ATTENTION_H

#include "device.h"

enum {
    MIRCUDA_ATTENTION_MAX_SEQUENCES = 256,
    MIRCUDA_ATTENTION_MAX_NEW_TOKENS = 16, // of one sequence in one call
    MIRCUDA_ATTENTION_MAX_POSITIONS = 1 << 20,
};

typedef struct mircuda_attention mircuda_attention;

struct mircuda_attention_params {
    uint32_t struct_size;
    mircuda_dtype dtype;    // required: BF16 or F16, of everything but the angles and the sinks
    int32_t heads;          // required: 1 to 256
    int32_t kv_heads;       // a divisor of `heads`; 0 means `heads`
    int32_t head_size;      // required: a multiple of 8, from 64 to 256
    int32_t max_new_tokens; // of a sequence; 0 means 1
    float scale;            // of the scores; 0 means 1 / sqrt(head_size)

    // Each head of q and k first becomes x / sqrt(mean(x^2) + norm_epsilon) * weight.
    bool qk_norm;
    bool norm_adds_one; // 1 + weight instead, as in Gemma
    float norm_epsilon;

    // Then its first `rotary_size` columns, a multiple of 16, are rotated; 0 rotates none. Angle i
    // turns columns i and i + rotary_size / 2, or with `rotary_pairs` 2i and 2i + 1.
    int32_t rotary_size;
    bool rotary_pairs;
    mircuda_dtype angles_dtype; // `dtype`, or F32 (the default)

    int32_t window; // a token sees itself and the window - 1 before it; 0 means all
    float soft_cap; // a score s becomes soft_cap * tanh(s / soft_cap); 0 leaves it
    // BF16, F16 or F32 where calls pass sinks: for each head one more score, which has no value.
    mircuda_dtype sinks_dtype;

    // A promise that the kernel launched just before a call writes nothing that the call reads but
    // query, key and value, and if it is chained, waits before it triggers. A mircuda linear layer
    // does both. A chained call then fetches the cache while that kernel still runs, which is most
    // of its speed at short contexts.
    bool follows_projection;
};
#define mircuda_attention_params(...) MIRCUDA_PARAMS(mircuda_attention_params, __VA_ARGS__)

// All pointers are device pointers. Strides count elements. Query, key, value, output, the caches,
// the angles and the norms' weights are aligned to 16 bytes, and so are their strides.
struct mircuda_attention_call {
    uint32_t struct_size;
    int32_t sequences; // up to MIRCUDA_ATTENTION_MAX_SEQUENCES
    int64_t tokens;    // of all sequences; 0 succeeds and launches nothing

    // [tokens][heads][head_size], and [tokens][kv_heads][head_size] twice. They are only read, and
    // may be column ranges of one array. A stride leads from token to token; 0 means dense rows.
    const void *query, *key, *value;
    int64_t query_stride, key_stride, value_stride;
    void *output; // as `query`; overlaps nothing
    int64_t output_stride;

    // [sequences]: the positions of each, its new tokens included. A sequence with fewer than it
    // has new tokens, or with more than its pages hold, is empty: it gives zeros and appends
    // nothing.
    const int32_t *lengths;

    // Optional, [sequences + 1] and ascending: sequence s has the rows from token_starts[s] up to
    // token_starts[s + 1], and is empty if those are more than max_new_tokens. Rows outside all
    // sequences are padding, and get zeros. NULL gives each sequence tokens / sequences rows.
    const int32_t *token_starts;

    // In either cache, head h of a sequence's position p starts at element
    //     page * page_stride + p % page_size * position_stride + h * head_stride
    // where page = page_table[sequence * table_stride + p / page_size]. Without a table, sequence s
    // has the one page s. Positions on a page outside 0 to pages - 1 are neither read nor written.
    void *key_cache, *value_cache; // each spans less than 64 GiB
    int64_t page_stride, position_stride, head_stride;
    int32_t pages, page_size;
    const int32_t *page_table;
    int32_t table_pages;  // for each sequence, of at most MIRCUDA_ATTENTION_MAX_POSITIONS in all
    int64_t table_stride; // 0 means table_pages

    // [angle_rows][rotary_size]: a position's cosines, then its sines. A token takes the row of its
    // position in the sequence, or else the one that `angle_ids`, [tokens] of I32 or I64, gives it.
    // A row that does not exist is NaN.
    const void *angles;
    int64_t angle_rows;
    const void *angle_ids;
    mircuda_dtype angle_id_dtype;

    const void *query_norm_weight, *key_norm_weight; // [head_size]
    const void *sinks;                               // [heads]

    void *scratch; // as in mircuda_linear_call
    size_t scratch_bytes;
    void *stream;
};
#define mircuda_attention_call(...) MIRCUDA_PARAMS(mircuda_attention_call, __VA_ARGS__)

MIRCUDA_API mircuda_status mircuda_attention_create(mircuda_device *device,
                                                    const struct mircuda_attention_params *params,
                                                    mircuda_attention **attention);
MIRCUDA_API void mircuda_attention_destroy(mircuda_attention *attention);

// Enough for any call, and the same on every card.
MIRCUDA_API size_t mircuda_attention_scratch_bytes(const mircuda_attention *attention);

// As safe under threads and capture as mircuda_linear_run(). Equal calls give equal bits.
MIRCUDA_API mircuda_status mircuda_attention_run(const mircuda_attention *attention,
                                                 const struct mircuda_attention_call *call);

#endif
