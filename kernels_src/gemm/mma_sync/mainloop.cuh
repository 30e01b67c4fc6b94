// The mma.sync mainloop: one warp accumulates TILES tiles of rows by TOKEN_FRAGMENTS fragments.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/mma_sync/loaders.cuh"

// With scale_sums, exact codes are multiplied and each group's sums are scaled afterwards.
class MmaMainloop {
    using Operands = u32[TILES][Weights::TERMS][4];

    using Inputs = u32[PASSES][4];
    Weights weights[TILES];

    // For each fragment of tokens: the tiles' sums over the current group, then the input's own
    // sum.
    using Partials = SumFragment[TILES + 1];

    // Back-to-back mma.sync on one accumulator stall for the tensor cores' latency. A warp that has
    // only one therefore sends odd fragments of K to a second.
    SumFragment odd = {};
    SumFragment sums[TILES][TOKEN_FRAGMENTS] = {}; // the totals, unless groups are scaled

    DEVICE SumFragment &sums_of(int fragment, int tile, int token_fragment, Partials &partials)
    {
        return Config::alternates && fragment % 2 ? odd
               : Config::scale_sums               ? partials[tile]
                                                  : sums[tile][token_fragment];
    }

    DEVICE void join_odd(SumFragment &even)
    {
        UNROLL
        for (int i = 0; i < (Config::alternates ? 4 : 0); i++)
            even[i] += odd[i], odd[i] = 0;
    }

    DEVICE void multiply_fragment(int fragment, int token_fragment, const Operands &operands,
                                  const Inputs &inputs, Partials &partials)
    {
        constexpr u32 ONE = pair_constant<OPERAND_TYPE>(1);
        const int half = fragment % 2 * 2, group = fragment * FRAGMENT_COLUMNS / SUM_GROUP;
        UNROLL
        for (int term = PASSES - 1; term >= 0; term--) {
            UNROLL
            for (int i = 0; i < TILES * Weights::TERMS; i++)
                mma<OPERAND_TYPE>(sums_of(fragment, i % TILES, token_fragment, partials),
                                  operands[i % TILES][i / TILES], inputs[term][half],
                                  inputs[term][half + 1]);
            if constexpr (SUMS_GET_OFFSETS)
                mma<OPERAND_TYPE>(partials[TILES], {ONE, ONE, ONE, ONE}, inputs[term][half],
                                  inputs[term][half + 1]);
        }
        if (!Config::scale_sums || (fragment + 1) * FRAGMENT_COLUMNS % SUM_GROUP)
            return;
        join_odd(partials[0]);
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            add_group(totals[tile][token_fragment], partials[tile], weights[tile].scale(group),
                      weights[tile].offset(group), {partials[TILES][0], partials[TILES][1]});
        UNROLL
        for (int i = 0; i < 4 * (TILES + 1); i++)
            partials[i / 4][i % 4] = 0;
    }

    DEVICE void multiply_k_tile(WarpWeightRing &weight_ring, SliceInputRing &input, int lane)
    {
        const u8 *records = weight_ring.wait();
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            weights[tile].load(records + tile * RECORD_BYTES, lane);
        // The records are in registers, so their refill need not wait for the input or the MMAs.
        __syncwarp();
        weight_ring.release();
        Partials partials[TOKEN_FRAGMENTS] = {};
        const int stage = input.wait();
        UNROLL
        for (int first = 0; first < RECORD_COLUMNS / FRAGMENT_COLUMNS; first += 2) {
            Operands operands[2];
            UNROLL
            for (int i = 0; i < 2 * TILES * Weights::TERMS; i++) {
                const int second = i % 2, tile = i / 2 % TILES, term = i / 2 / TILES;
                weights[tile].convert<!Config::scale_sums>(operands[second][tile][term],
                                                           first + second, term);
            }
            UNROLL
            for (int token_fragment = 0; token_fragment < TOKEN_FRAGMENTS; token_fragment++) {
                Inputs inputs;
                UNROLL
                for (int term = 0; term < PASSES; term++)
                    load_matrices(inputs[term],
                                  input.matrix_row(token_fragment, term) + stage + first * 32);
                multiply_fragment(first, token_fragment, operands[0], inputs,
                                  partials[token_fragment]);
                multiply_fragment(first + 1, token_fragment, operands[1], inputs,
                                  partials[token_fragment]);
            }
        }
        __syncwarp();
        input.release();
    }

  public:
    AccumFragment totals[TILES][TOKEN_FRAGMENTS] = {};

    DEVICE void set_rows(const gemm_output &output, int first_tile, int lane)
    {
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            load_peaks(weights[tile], output, first_tile + tile, lane);
    }

    DEVICE void multiply(WarpWeightRing &weight_ring, SliceInputRing &input, int k_tiles, int lane)
    {
        NO_UNROLL
        for (int k_tile = 0; k_tile < k_tiles; k_tile++)
            multiply_k_tile(weight_ring, input, lane);
        if constexpr (!Config::scale_sums) {
            join_odd(sums[0][0]);
            take_totals(totals, sums);
        }
        UNROLL
        for (int i = 0; i < (FOLDS_TERMS ? 4 * TILES : 0); i++) {
            float &total = totals[i / 4][0][i % 4];
            UNROLL
            for (int distance = FOLD_TOKENS / 2; distance < 4; distance *= 2)
                total += __shfl_xor_sync(~0u, total, distance);
        }
    }
};
