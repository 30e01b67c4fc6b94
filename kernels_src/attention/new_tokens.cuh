// The new tokens' heads: RMS norm, rotation, and the append to the cache. HEAD_LANES neighbouring
// lanes share a head, with eight columns each.
#pragma once

#include "attention/kv_ring.cuh"

// What turns one head into a query or a key. None of it comes from the projection.
class HeadTransform {
    static constexpr int ROTARY = Config::rotary_size, ANGLE_TYPE = Config::angle_type;
    static constexpr bool PAIRS = Config::rotary_pairs;
    static constexpr int ANGLE_WORDS = (PAIRS ? 4 : 8) * type_bits(ANGLE_TYPE) / 32;
    const int piece = threadIdx.x % HEAD_LANES;
    u32 weights[4] = {}, cosines[ANGLE_WORDS + 1] = {}, sines[ANGLE_WORDS + 1] = {};
    bool has_angles = true;

    DEVICE void normalize(float (&x)[8], float epsilon) const
    {
        float squares = 0;
        UNROLL
        for (int i = 0; i < 8; i++)
            squares = fmaf(x[i], x[i], squares);
        UNROLL
        for (int distance = 1; distance < HEAD_LANES; distance *= 2)
            squares += __shfl_xor_sync(~0u, squares, distance);
        const float factor = rsqrtf(squares / HEAD_SIZE + epsilon);
        UNROLL
        for (int i = 0; i < 8; i++)
            x[i] *= factor * (number_of<TYPE>(weights, i) + Config::norm_adds_one);
    }

    DEVICE void rotate(float (&x)[8]) const
    {
        const bool leads = piece < ROTARY / 16; // has the first half's columns
        const int partner = leads ? piece + ROTARY / 16 : piece - ROTARY / 16;
        float others[8];
        UNROLL
        for (int i = 0; i < 8; i++)
            others[i] = PAIRS ? x[i ^ 1] : __shfl_sync(~0u, x[i], partner, HEAD_LANES);
        UNROLL
        for (int i = 0; i < 8; i++) {
            const float cosine = has_angles ? number_of<ANGLE_TYPE>(cosines, PAIRS ? i / 2 : i)
                                            : __uint_as_float(0x7fffffff);
            const float sine = number_of<ANGLE_TYPE>(sines, PAIRS ? i / 2 : i);
            const bool subtracts = PAIRS ? i % 2 == 0 : leads;
            x[i] = piece < ROTARY / 8 ? fmaf(x[i], cosine, others[i] * (subtracts ? -sine : sine))
                                      : x[i];
        }
    }

  public:
    DEVICE HeadTransform(const attention_args &args, const Sequence &sequence, int token,
                         const void *norm_weight, bool wanted)
    {
        if (Config::norm && wanted)
            load_words<4>(weights, (const uint4 *)norm_weight + piece);
        if (!wanted || piece >= ROTARY / 8)
            return;
        const int id = sequence.first_token + token;
        const i64 row = !args.angle_ids       ? sequence.history + token
                        : args.wide_angle_ids ? ((const i64 *)args.angle_ids)[id]
                                              : ((const int *)args.angle_ids)[id];
        has_angles = row >= 0 && row < args.angle_rows;
        const int first =
            PAIRS ? 4 * piece : 8 * (piece < ROTARY / 16 ? piece : piece - ROTARY / 16);
        const u8 *from = (const u8 *)args.angles +
                         ((has_angles ? row : 0) * ROTARY + first) * (type_bits(ANGLE_TYPE) / 8);
        load_words<ANGLE_WORDS>(cosines, from);
        load_words<ANGLE_WORDS>(sines, from + ROTARY / 2 * type_bits(ANGLE_TYPE) / 8);
    }

    // With the whole warp.
    DEVICE uint4 apply(const u32 (&words)[4], float epsilon) const
    {
        float x[8];
        UNROLL
        for (int i = 0; i < 8; i++)
            x[i] = number_of<TYPE>(words, i);
        if constexpr (Config::norm)
            normalize(x, epsilon);
        if constexpr (ROTARY > 0)
            rotate(x);
        return {narrow<TYPE>(x[0], x[1]), narrow<TYPE>(x[2], x[3]), narrow<TYPE>(x[4], x[5]),
                narrow<TYPE>(x[6], x[7])};
    }
};

// With all threads. Writes the group's queries to shared memory, and zeros for the rows that it
// lacks. `new_tile` is the stage for the new keys and values, in the one block that has their tile.
// The wait lies in the middle, so that only loading q, k and v comes after it.
DEVICE void load_new_tokens(const attention_args &args, const Sequence &sequence,
                            const RowGroup &group, u8 *queries, u8 *new_tile)
{
    const int piece = threadIdx.x % HEAD_LANES, new_keys = new_tile ? sequence.new_tokens : 0;
    NO_UNROLL
    for (int first = 0; first < max(ROWS, new_keys); first += THREADS / HEAD_LANES) {
        const int row = first + threadIdx.x / HEAD_LANES;
        const bool has_query = row < group.rows && piece < PIECES,
                   has_key = row < new_keys && piece < PIECES;
        const HeadTransform to_query(args, sequence, group.token(row), args.query_norm_weight,
                                     has_query);
        const HeadTransform to_key(args, sequence, row, args.key_norm_weight, has_key);
        const CacheSlot slot(args.cache, sequence.index, group.kv_head, sequence.history + row,
                             has_key && group.first_row == 0);
        const i64 query_token = sequence.first_token + group.token(row),
                  token = sequence.first_token + row;
        const int kv_column = group.kv_head * HEAD_SIZE + 8 * piece;
        const u8 *q_from = (const u8 *)(args.query + query_token * args.query_stride +
                                        group.head(row) * HEAD_SIZE + 8 * piece);
        const u8 *k_from = (const u8 *)(args.key + token * args.key_stride + kv_column);
        const u8 *v_from = (const u8 *)(args.value + token * args.value_stride + kv_column);
        materialize(q_from), materialize(k_from), materialize(v_from);

        wait_for_previous_kernel();
        u32 q[4] = {}, k[4] = {}, v[4] = {};
        load_if<16>(has_query, q_from, q), load_if<16>(has_key, k_from, k),
            load_if<16>(has_key, v_from, v);
        let_next_kernel_start();
        const uint4 query = to_query.apply(q, args.norm_epsilon),
                    key = to_key.apply(k, args.norm_epsilon);
        const uint4 value = {v[0], v[1], v[2], v[3]};
        const int at = row * ROW_BYTES + 16 * piece;
        if (row < ROWS && piece < PADDED_PIECES)
            *(uint4 *)(queries + at) = has_query ? query : uint4{};
        if (row < new_keys && piece < PADDED_PIECES)
            *(uint4 *)(new_tile + at) = has_key ? key : uint4{},
                                  *(uint4 *)(new_tile + VALUES_AT + at) = value;
        if (const u32 offset = slot.offset(args.cache); offset != CacheSlot::ABSENT)
            ((uint4 *)args.cache.keys)[offset + piece] = key,
                                                ((uint4 *)args.cache.values)[offset + piece] =
                                                    value;
    }
}
