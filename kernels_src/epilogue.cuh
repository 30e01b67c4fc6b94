// From sums to outputs: row scale, bias, gated activation, residual, rounding and the store.
//
// Sums come in units of a tile by an octet of tokens, as the tensor cores leave them: lane 4q + t
// has rows 2q and 2q + 1 of tokens 2t and 2t + 1, in the order [row][token].
#pragma once

#include "converter.cuh"
#include "gemm_args.h"

constexpr int OUTPUT_TYPE = SPEC_OUTPUT_TYPE, GATING = SPEC_GATING, ACTIVATION = SPEC_ACTIVATION;
constexpr bool RESIDUAL = SPEC_RESIDUAL;

using Weights = Converter<SPEC_OPERAND_TYPE>;
using Unit = float[4];

DEVICE float activate(float gate)
{
    // The tanh form of GELU is also gate * sigmoid(something).
    const float logit =
        ACTIVATION == ACTIVATION_SILU
            ? gate
            : gate * fmaf(gate * gate, 2 * 0.7978845608f * 0.044715f, 2 * 0.7978845608f);
    return __fdividef(gate, 1 + __expf(-logit));
}

// Finishes the outputs of the tokens before `token_end`.
struct Epilogue {
    const gemm_output &output;
    int token_end;

    // These rows' numbers belong to the packed weights, so may be fetched before the wait.
    DEVICE void prefetch_row(int row) const
    {
        if (output.row_scales && row < output.rows)
            prefetch(output.row_scales + row);
        if (output.biases && row < output.rows)
            prefetch(output.biases + row);
    }

    template <int OCTETS>
    DEVICE void finish(Unit (&sums)[OCTETS], int tile, int first_token, int lane) const
    {
        const int row = tile * TILE_ROWS + lane / 4 * 2;
        if (row >= output.rows)
            return;
        if (GATING == GATING_PAIRED || (output.in_pairs && row + 1 < output.rows))
            finish_rows<true>(sums, row, first_token + lane % 4 * 2);
        else
            finish_rows<false>(sums, row, first_token + lane % 4 * 2);
    }

  private:
    template <int TYPE, bool WHOLE>
    DEVICE float2 load(const void *array, i64 at, int row) const
    {
        if constexpr (GATING == GATING_PAIRED)
            return {load_number<TYPE>(array, at + row / 2), 0};
        else if constexpr (WHOLE)
            return load_two<TYPE>(array, at + row);
        else
            return {load_number<TYPE>(array, at + row),
                    row + 1 < output.rows ? load_number<TYPE>(array, at + row + 1) : 0};
    }

    template <bool WHOLE>
    DEVICE void store(i64 at, int row, float low, float high) const
    {
        if constexpr (GATING == GATING_PAIRED) {
            store_number<OUTPUT_TYPE>(output.data, at + row / 2, low);
        } else if constexpr (WHOLE) {
            store_two<OUTPUT_TYPE>(output.data, at + row, low, high);
        } else {
            store_number<OUTPUT_TYPE>(output.data, at + row, low);
            if (row + 1 < output.rows)
                store_number<OUTPUT_TYPE>(output.data, at + row + 1, high);
        }
    }

    // The output may be the residual, so no load can pass a store. Batches keep many in flight.
    template <bool WHOLE, int OCTETS>
    DEVICE void finish_rows(Unit (&sums)[OCTETS], int row, int first_token) const
    {
        constexpr int BATCH = 8;
        float2 scale =
            output.row_scales ? load_two<TYPE_F32>(output.row_scales, row) : float2{1, 1};
        scale = {scale.x * Weights::FACTOR, scale.y * Weights::FACTOR};
        const float2 bias = output.biases ? load_two<TYPE_F32>(output.biases, row) : float2{};
        const int tokens = token_end - first_token;
        const i64 at = first_token * output.stride, added_at = first_token * output.residual_stride;
        UNROLL
        for (int begin = 0; begin < 2 * OCTETS; begin += BATCH) {
            float2 added[BATCH] = {}, gates[BATCH] = {};
            UNROLL
            for (int i = 0; i < BATCH; i++) {
                const int token = (begin + i) / 2 * OCTET + i % 2;
                if (begin + i >= 2 * OCTETS || token >= tokens)
                    continue;
                if (RESIDUAL && output.residual)
                    added[i] = load<OUTPUT_TYPE, WHOLE>(
                        output.residual, added_at + token * output.residual_stride, row);
                if constexpr (GATING == GATING_STORED)
                    gates[i] = load<TYPE_F32, false>(output.gates,
                                                     (i64)(first_token + token) * output.rows, row);
            }
            UNROLL
            for (int i = 0; i < BATCH && begin + i < 2 * OCTETS; i++) {
                const Unit &unit = sums[(begin + i) / 2];
                float low = fmaf(unit[i % 2], scale.x, bias.x);
                float high = fmaf(unit[2 + i % 2], scale.y, bias.y);
                // Intrinsics, so that no variant of a kernel contracts these differently.
                if constexpr (GATING == GATING_PAIRED)
                    low = __fmul_rn(activate(low), high);
                if constexpr (GATING == GATING_STORED) {
                    low = __fmul_rn(activate(gates[i].x), low);
                    high = __fmul_rn(activate(gates[i].y), high);
                }
                if constexpr (RESIDUAL)
                    low += added[i].x, high += added[i].y;
                const int token = (begin + i) / 2 * OCTET + i % 2;
                if (token < tokens)
                    store<WHOLE>(at + token * output.stride, row, low, high);
            }
        }
    }
};
