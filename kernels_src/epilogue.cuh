// From sums to outputs: row scale, bias, gated activation, residual, rounding and the store.
//
// Sums come in units of a tile by an octet of tokens, as the tensor cores leave them: lane 4q + t
// has rows 2q and 2q + 1 of tokens 2t and 2t + 1, in the order [row][token].
#pragma once

#include "converter.cuh"
#include "gemm_args.h"

constexpr int OUTPUT_TYPE = SPEC_OUTPUT_TYPE, GATING = SPEC_GATING, ACTIVATION = SPEC_ACTIVATION;
constexpr int OUTPUT_BYTES = type_bits(OUTPUT_TYPE) / 8;
constexpr bool RESIDUAL = SPEC_RESIDUAL,
               PAIRED_ROWS = GATING == GATING_PAIRED || GATING == GATING_APART;

constexpr bool OUTBOX = SPEC_OUTBOX; // outputs go to shared memory first

using Weights = Converter<SPEC_OPERAND_TYPE>;
using Unit = float[4];

// A group's exact sums join the totals. `factors` are the two tokens': their scales for FP8 input,
// and else their sums over the group.
DEVICE void add_group(Unit &total, const Unit &partial, float2 scale, float2 offset, float2 factors)
{
    UNROLL
    for (int i = 0; i < 4; i++) {
        const float factor = i % 2 ? factors.y : factors.x;
        const float sum = SPEC_OPERAND_TYPE == TYPE_E4M3 ? partial[i] * factor : partial[i];
        total[i] = fmaf(sum, i / 2 ? scale.y : scale.x, total[i]);
        if constexpr (OFFSET_TYPE != TYPE_NONE)
            total[i] = fmaf(factor, i / 2 ? offset.y : offset.x, total[i]);
    }
}

DEVICE void store_to_shared(u8 *to, const Unit &sums)
{
    *(float4 *)to = {sums[0], sums[1], sums[2], sums[3]};
}

DEVICE void add_from_shared(Unit &sums, const u8 *from)
{
    const float4 part = *(const float4 *)from;
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
}

// The separate expert operations round between their steps.
DEVICE float inner(float value)
{
    return SPEC_ROUNDS_INNER ? rounded<OUTPUT_TYPE>(value) : value;
}

// Intrinsics, so that no variant of a kernel contracts the last product with what follows.
// Comparisons in place of fminf() and fmaxf(), which would swallow NaN.
DEVICE float activate(float gate, float up, float limit)
{
    gate = inner(gate), up = inner(up);
    if constexpr (ACTIVATION == ACTIVATION_RELU_SQUARED)
        return gate < 0 ? 0 : __fmul_rn(gate, gate);
    if constexpr (ACTIVATION == ACTIVATION_CLAMPED_SWIGLU) {
        gate = gate > limit ? limit : gate;
        up = (up > limit ? limit : up < -limit ? -limit : up) + 1;
    }
    // The tanh form of GELU is also gate * sigmoid(something).
    constexpr float GELU = 2 * 0.7978845608f;
    const float slope = ACTIVATION == ACTIVATION_GELU_TANH
                            ? fmaf(gate * gate, GELU * 0.044715f, GELU)
                        : ACTIVATION == ACTIVATION_SILU ? 1
                                                        : 1.702f;
    return __fmul_rn(__fdividef(gate, 1 + __expf(-gate * slope)), up);
}

// An expert's arrays lie `offset` bytes after the first expert's.
DEVICE gemm_output of_expert(gemm_output output, i64 offset)
{
    output.row_scales = shifted(output.row_scales, offset);
    output.biases = shifted(output.biases, offset);
    return output;
}

// One lane's outputs in one tile. Making it reads only packed weights, so may precede the wait.
class Epilogue {
    static constexpr int LANE_TOKENS = SPEC_TOKENS == 1 ? 1 : 2; // of an octet
    const gemm_output &output;
    const int row, first_token;
    int tokens; // from this lane's first on; none if its rows do not exist
    const u8 *first_output;
    float2 scale = {Weights::FACTOR, Weights::FACTOR}, bias = {};

    static DEVICE int column_of(int row) { return PAIRED_ROWS ? row / 2 : row; }
    DEVICE bool has_second() const { return !PAIRED_ROWS && row + 1 < output.rows; }

    template <int TYPE, bool IN_PAIRS>
    DEVICE float2 load(const void *array, i64 stride, int token) const
    {
        const i64 at = (first_token + token) * stride + column_of(row);
        if constexpr (IN_PAIRS)
            return load_two<TYPE>(array, at);
        else
            return {load_number<TYPE>(array, at),
                    has_second() ? load_number<TYPE>(array, at + 1) : 0};
    }

    template <bool IN_PAIRS>
    DEVICE void store(int token, float low, float high) const
    {
        void *to = (void *)(first_output + token * output.stride * OUTPUT_BYTES);
        __builtin_assume(OUTBOX ? __isShared(to) : __isGlobal(to));
        if constexpr (OUTBOX ? !PAIRED_ROWS : IN_PAIRS) {
            store_two<OUTPUT_TYPE>(to, 0, low, high);
        } else {
            store_number<OUTPUT_TYPE>(to, 0, low);
            if (has_second())
                store_number<OUTPUT_TYPE>(to, 1, high);
            if constexpr (GATING == GATING_APART)
                store_number<OUTPUT_TYPE>(output.other,
                                          (first_token + token) * output.stride + row / 2, high);
        }
    }

    // The output may be the residual, so no load can pass a store. Batches keep many in flight.
    template <bool IN_PAIRS, int OCTETS>
    DEVICE void finish_all(const Unit (&sums)[OCTETS]) const
    {
        constexpr int BATCH = 4;
        UNROLL
        for (int first = 0; first < OCTETS; first += BATCH) {
            Extras extras[BATCH];
            UNROLL
            for (int i = 0; i < BATCH && first + i < OCTETS; i++)
                extras[i] = fetch<IN_PAIRS>(first + i);
            UNROLL
            for (int i = 0; i < BATCH && first + i < OCTETS; i++)
                finish_octet<IN_PAIRS>(sums[first + i], extras[i], first + i);
        }
    }

  public:
    // What an octet needs from earlier kernels, for the lane's two tokens.
    struct Extras {
        float2 added[2], gates[2];
    };

    DEVICE Epilogue(const gemm_output &output, int tile, int octet_token, int token_end, int lane)
        : output(output), row(tile * TILE_ROWS + lane / 4 * 2),
          first_token(octet_token + lane % 4 * 2),
          tokens(row < output.rows ? token_end - first_token : 0),
          first_output((const u8 *)output.data +
                       (first_token * output.stride + column_of(row)) * OUTPUT_BYTES)
    {
        if (output.row_scales && tokens > 0) {
            const float2 stored = load_two<TYPE_F32>(output.row_scales, row);
            scale = {scale.x * stored.x, scale.y * stored.y};
        }
        if (output.biases && tokens > 0)
            bias = load_two<TYPE_F32>(output.biases, row);
    }

    DEVICE void settle_addresses() { settle(first_output), settle((u32 &)tokens); }

    // For a kernel that cannot spare the registers to make its epilogue early.
    static DEVICE void prefetch_tile(const gemm_output &output, int tile)
    {
        if (output.row_scales && tile * TILE_ROWS < output.rows)
            prefetch(output.row_scales + tile * TILE_ROWS);
        if (output.biases && tile * TILE_ROWS < output.rows)
            prefetch(output.biases + tile * TILE_ROWS);
    }

    template <bool IN_PAIRS = false>
    DEVICE Extras fetch(int octet) const
    {
        Extras extras = {};
        UNROLL
        for (int i = 0; i < LANE_TOKENS; i++) {
            const int token = octet * OCTET + i;
            if (RESIDUAL && output.residual && token < tokens)
                extras.added[i] =
                    load<OUTPUT_TYPE, IN_PAIRS>(output.residual, output.residual_stride, token);
            if (GATING == GATING_STORED && token < tokens)
                extras.gates[i] = load<TYPE_F32, false>(output.other, output.rows, token);
        }
        return extras;
    }

    // The two rows' products for the lane's first or second token.
    DEVICE float2 values(const Unit &sums, int token) const
    {
        return {fmaf(sums[token], scale.x, bias.x), fmaf(sums[2 + token], scale.y, bias.y)};
    }

    template <bool IN_PAIRS = false>
    DEVICE void finish_octet(const Unit &sums, const Extras &extras, int octet) const
    {
        UNROLL
        for (int i = 0; i < LANE_TOKENS; i++) {
            auto [low, high] = values(sums, i);
            const float limit = output.activation_limit;
            if constexpr (GATING == GATING_PAIRED)
                low = activate(low, high, limit);
            else if constexpr (GATING == GATING_STORED)
                low = activate(extras.gates[i].x, low, limit),
                high = activate(extras.gates[i].y, high, limit);
            else if constexpr (ACTIVATION != ACTIVATION_NONE)
                low = activate(low, 0, limit), high = activate(high, 0, limit);
            if constexpr (RESIDUAL)
                low += extras.added[i].x, high += extras.added[i].y;
            if (OUTBOX || octet * OCTET + i < tokens) // an outbox has room for all
                store<IN_PAIRS>(octet * OCTET + i, low, high);
        }
    }

    template <int OCTETS>
    DEVICE void finish(const Unit (&sums)[OCTETS]) const
    {
        if (!OUTBOX && output.in_pairs && has_second())
            finish_all<true>(sums);
        else
            finish_all<false>(sums);
    }
};
