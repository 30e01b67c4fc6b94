// One warp's sums for TILES tiles by OCTETS octets of tokens, on mma.sync.
#pragma once

#include "input.cuh"
#include "reduction.cuh"

DEVICE void mma(Unit &sums, const u32 (&weights)[4], u32 input_low, u32 input_high)
{
#define MMA(type)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(input_low),      \
          "r"(input_high))
    if constexpr (OPERAND_TYPE == TYPE_BF16)
        MMA("bf16");
    else
        MMA("f16");
}

// With SCALE_SUMS, exact codes are multiplied and each group's sums are scaled afterwards.
template <int TILES, int OCTETS, bool SCALE_SUMS>
class MmaMultiplier
{
    using Operands = u32[TILES][Weights::TERMS][4];
    using Inputs = u32[INPUT_TERMS][4];
    Weights weights[TILES];

    // Per octet: the tiles' sums over the current group, and then the input's own sum.
    using Partials = Unit[TILES + 1];

    DEVICE void multiply_fragment(int fragment, int octet, const Operands &operands,
                                  const Inputs &inputs, Partials &partials)
    {
        constexpr u32 ONE = pair_constant<OPERAND_TYPE>(1);
        const int half = fragment % 2 * 2, group = fragment * 16 / GROUP;
        UNROLL
        for (int term = INPUT_TERMS - 1; term >= 0; term--) {
            UNROLL
            for (int i = 0; i < TILES * Weights::TERMS; i++)
                mma(SCALE_SUMS ? partials[i % TILES] : totals[i % TILES][octet],
                    operands[i % TILES][i / TILES], inputs[term][half], inputs[term][half + 1]);
            if constexpr (SCALE_SUMS && OFFSET_TYPE != TYPE_NONE)
                mma(partials[TILES], {ONE, ONE, ONE, ONE}, inputs[term][half],
                    inputs[term][half + 1]);
        }
        if (!SCALE_SUMS || (fragment + 1) * 16 % GROUP)
            return;
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            add_group(totals[tile][octet], partials[tile], weights[tile].scale(group),
                      weights[tile].offset(group), {partials[TILES][0], partials[TILES][1]});
        UNROLL
        for (int i = 0; i < 4 * (TILES + 1); i++)
            partials[i / 4][i % 4] = 0;
    }

  public:
    Unit totals[TILES][OCTETS] = {};

    DEVICE void load(const u8 *records, int lane)
    {
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            weights[tile].load(records + tile * RECORD_BYTES, lane);
    }

    // input_of(octet) is this lane's address for load_matrices() at the step's first column.
    template <class InputOf>
    DEVICE void multiply(InputOf input_of, int term_bytes)
    {
        Partials partials[OCTETS] = {};
        UNROLL
        for (int fragment = 0; fragment < FRAGMENTS; fragment += 2) {
            Operands operands[2];
            UNROLL
            for (int i = 0; i < 2 * TILES * Weights::TERMS; i++) {
                const int second = i % 2, tile = i / 2 % TILES, term = i / 2 / TILES;
                weights[tile].template convert<!SCALE_SUMS>(operands[second][tile][term],
                                                            fragment + second, term);
            }
            UNROLL
            for (int octet = 0; octet < OCTETS; octet++) {
                Inputs inputs;
                UNROLL
                for (int term = 0; term < INPUT_TERMS; term++)
                    load_matrices(inputs[term],
                                  input_of(octet) + term * term_bytes + fragment * 32);
                multiply_fragment(fragment, octet, operands[0], inputs, partials[octet]);
                multiply_fragment(fragment + 1, octet, operands[1], inputs, partials[octet]);
            }
        }
    }
};
