// One warp's online softmax over tiles of positions, on mma.sync.
//
// There are few query rows, so they are the MMA's narrow side: scores are K times transposed Q, and
// sums are transposed V times the weights. Lane 4q + t has rows 2t and 2t + 1 of each fragment, for
// positions q and q + 8 among the scores, and for columns q and q + 8 among the sums.
#pragma once

#include "attention/kv_ring.cuh"
#include "attention/partial.cuh"

class SoftmaxMainloop {
    static constexpr int FRAGMENTS = ROWS / 8, COLUMN_TILES = PADDED_PIECES / 2;
    // With few fragments, odd and even columns add up apart, to halve the chain of dependent MMAs.
    static constexpr int CHAINS = FRAGMENTS < 4 ? 2 : 1;
    // A row of sums in shared memory, which ends with its top and its total.
    static constexpr int SUM_ROW_FLOATS = ROW_BYTES / 2 - 4, TOP_AT = SUM_ROW_FLOATS - 4;
    const attention_args &args;
    const int lane = threadIdx.x % 32;
    float sums[FRAGMENTS][COLUMN_TILES][4] = {};
    float tops[FRAGMENTS][2], totals[FRAGMENTS][2] = {};
    int positions[FRAGMENTS][2]; // of the rows' tokens

    // In base 2.
    DEVICE float score_of(float product) const
    {
        if constexpr (!Config::soft_cap)
            return product * (args.scale * LOG2_E);
        return tanhf(product * (args.scale / args.soft_cap)) * (args.soft_cap * LOG2_E);
    }

    // Turns a fragment's scores into weights, as the operand for the sums.
    DEVICE void weigh(int fragment, float (&scores)[4], const int (&key_positions)[2],
                      u32 (&weights)[2])
    {
        UNROLL
        for (int row = 0; row < 2; row++) {
            float top = tops[fragment][row];
            UNROLL
            for (int i = 0; i < 2; i++) {
                // A later or absent position wraps round to a great age.
                const u32 age = positions[fragment][row] - key_positions[i];
                float &score = scores[2 * i + row];
                score = age < (u32)args.window ? score_of(score) : -__uint_as_float(0x7f800000);
                top = fmaxf(top, score);
            }
            UNROLL
            for (int distance = 4; distance < 32; distance *= 2)
                top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
            const float shrink = power_of_two(tops[fragment][row] - top);
            scores[row] = power_of_two(scores[row] - top),
            scores[2 + row] = power_of_two(scores[2 + row] - top);
            tops[fragment][row] = top;
            totals[fragment][row] =
                fmaf(totals[fragment][row], shrink, scores[row] + scores[2 + row]);
            UNROLL
            for (int i = 0; i < 2 * COLUMN_TILES; i++)
                sums[fragment][i / 2][i % 2 * 2 + row] *= shrink;
        }
        weights[0] = transpose_matrix(narrow<TYPE>(scores[0], scores[1]));
        weights[1] = transpose_matrix(narrow<TYPE>(scores[2], scores[3]));
    }

  public:
    DEVICE SoftmaxMainloop(const attention_args &args, const Sequence &sequence,
                           const RowGroup &group)
        : args(args)
    {
        UNROLL
        for (int i = 0; i < 2 * FRAGMENTS; i++) {
            tops[i / 2][i % 2] = NO_SCORE;
            positions[i / 2][i % 2] =
                sequence.history + group.token(i / 2 * 8 + lane % 4 * 2 + i % 2);
        }
    }

    DEVICE void add_tile(const u8 *stage, const u8 *queries)
    {
        const int key_positions[2] = {
            *(const int *)(stage + lane / 4 * ROW_BYTES + POSITION_AT),
            *(const int *)(stage + (lane / 4 + 8) * ROW_BYTES + POSITION_AT)};
        const u32 keys = shared_address(stage) + lane % 16 * ROW_BYTES + lane / 16 * 16;
        const u32 rows = shared_address(queries) + lane % 8 * ROW_BYTES + lane / 8 % 2 * 16;
        float scores[FRAGMENTS][CHAINS][4] = {};
        UNROLL
        for (int i = 0; i < COLUMN_TILES; i++) {
            u32 key[4], query[2];
            load_matrices(key, keys + 32 * i);
            UNROLL
            for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
                load_matrices(query, rows + fragment * 8 * ROW_BYTES + 32 * i);
                mma<TYPE>(scores[fragment][i % CHAINS], key, query[0], query[1]);
            }
        }
        u32 weights[FRAGMENTS][2];
        UNROLL
        for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
            UNROLL
            for (int i = 4; i < 4 * CHAINS; i++)
                scores[fragment][0][i % 4] += scores[fragment][i / 4][i % 4];
            weigh(fragment, scores[fragment][0], key_positions, weights[fragment]);
        }
        const u32 values = shared_address(stage) + VALUES_AT +
                           (lane % 8 + lane / 16 * 8) * ROW_BYTES + lane / 8 % 2 * 16;
        UNROLL
        for (int i = 0; i < COLUMN_TILES; i++) {
            u32 value[4];
            load_transposed_matrices(value, values + 32 * i);
            UNROLL
            for (int fragment = 0; fragment < FRAGMENTS; fragment++)
                mma<TYPE>(sums[fragment][i], value, weights[fragment][0], weights[fragment][1]);
        }
        __syncwarp();
    }

    // Writes the first `rows` rows over the warp's drained ring.
    DEVICE void store(u8 *memory, int rows)
    {
        UNROLL
        for (int i = 0; i < 2 * FRAGMENTS; i++) {
            const int fragment = i / 2, row = fragment * 8 + lane % 4 * 2 + i % 2;
            float total = totals[fragment][i % 2], *to = (float *)memory + row * SUM_ROW_FLOATS;
            UNROLL
            for (int distance = 4; distance < 32; distance *= 2)
                total += __shfl_xor_sync(~0u, total, distance);
            if (row >= rows)
                continue;
            UNROLL
            for (int j = 0; j < 2 * COLUMN_TILES; j++)
                to[8 * j + lane / 4] = sums[fragment][j / 2][j % 2 * 2 + i % 2];
            if (lane < 4)
                *(float2 *)(to + TOP_AT) = {tops[fragment][i % 2], total};
        }
    }

    static DEVICE partial stored(const u8 *memory, u32 item)
    {
        const float *row = (const float *)memory + item / ROW_ITEMS * SUM_ROW_FLOATS;
        const float4 four = ((const float4 *)row)[item % ROW_ITEMS];
        const float2 rest = *(const float2 *)(row + TOP_AT);
        return {{four.x, four.y, four.z, four.w}, rest.x, rest.y};
    }
};
