// One warp's sums for TILES tiles by OCTETS octets of tokens, on mma.sync.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/mma_sync/loaders.cuh"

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
class MmaMultiplier {
    static constexpr bool SCALE_SUMS = SPEC_SCALE_SUMS;
    using Operands = u32[TILES][Weights::TERMS][4];

    using Inputs = u32[PASSES][4];
    Weights weights[TILES];

    // Per octet: the tiles' sums over the current group, and then the input's own sum.
    using Partials = Unit[TILES + 1];

    // Each mma.sync waits for the last on the same sums, so a lone unit keeps odd fragments apart.
    static constexpr bool ALTERNATES = SPEC_ALTERNATES;
    Unit odd = {};

    DEVICE Unit &sums_of(int fragment, int tile, int octet, Partials &partials)
    {
        return ALTERNATES && fragment % 2 ? odd : SCALE_SUMS ? partials[tile] : totals[tile][octet];
    }

    DEVICE void join_odd(Unit &even)
    {
        UNROLL
        for (int i = 0; i < (ALTERNATES ? 4 : 0); i++)
            even[i] += odd[i], odd[i] = 0;
    }

    DEVICE void multiply_fragment(int fragment, int octet, const Operands &operands,
                                  const Inputs &inputs, Partials &partials)
    {
        constexpr u32 ONE = pair_constant<OPERAND_TYPE>(1);
        const int half = fragment % 2 * 2, group = fragment * 16 / GROUP;
        UNROLL
        for (int term = PASSES - 1; term >= 0; term--) {
            UNROLL
            for (int i = 0; i < TILES * Weights::TERMS; i++)
                mma(sums_of(fragment, i % TILES, octet, partials), operands[i % TILES][i / TILES],
                    inputs[term][half], inputs[term][half + 1]);
            if constexpr (SCALE_SUMS && OFFSET_TYPE != TYPE_NONE)
                mma(partials[TILES], {ONE, ONE, ONE, ONE}, inputs[term][half],
                    inputs[term][half + 1]);
        }
        if (!SCALE_SUMS || (fragment + 1) * 16 % GROUP)
            return;
        join_odd(partials[0]);
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            add_group(totals[tile][octet], partials[tile], weights[tile].scale(group),
                      weights[tile].offset(group), {partials[TILES][0], partials[TILES][1]});
        UNROLL
        for (int i = 0; i < 4 * (TILES + 1); i++)
            partials[i / 4][i % 4] = 0;
    }

    DEVICE void multiply_step(WeightRing &weight_ring, InputRing &input, int lane)
    {
        const u8 *records = weight_ring.wait();
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            weights[tile].load(records + tile * RECORD_BYTES, lane);
        Partials partials[OCTETS] = {};
        const int stage = input.wait();
        UNROLL
        for (int first = 0; first < FRAGMENTS; first += 2) {
            Operands operands[2];
            UNROLL
            for (int i = 0; i < 2 * TILES * Weights::TERMS; i++) {
                const int second = i % 2, tile = i / 2 % TILES, term = i / 2 / TILES;
                weights[tile].convert<!SCALE_SUMS>(operands[second][tile][term], first + second,
                                                   term);
            }
            UNROLL
            for (int octet = 0; octet < OCTETS; octet++) {
                Inputs inputs;
                UNROLL
                for (int term = 0; term < PASSES; term++)
                    load_matrices(inputs[term], input.matrix_row(octet, term) + stage + first * 32);
                multiply_fragment(first, octet, operands[0], inputs, partials[octet]);
                multiply_fragment(first + 1, octet, operands[1], inputs, partials[octet]);
            }
        }
        __syncwarp();
        weight_ring.release();
        input.release();
    }

  public:
    Unit totals[TILES][OCTETS] = {};

    DEVICE void multiply(WeightRing &weight_ring, InputRing &input, int steps, int lane)
    {
        NO_UNROLL
        for (int step = 0; step < steps; step++)
            multiply_step(weight_ring, input, lane);
        if constexpr (!SCALE_SUMS)
            join_odd(totals[0][0]);
        UNROLL
        for (int i = 0; i < (FOLDS_TERMS ? 4 * TILES : 0); i++) {
            float &total = totals[i / 4][0][i % 4];
            UNROLL
            for (int distance = FOLD_TOKENS / 2; distance < 4; distance *= 2)
                total += __shfl_xor_sync(~0u, total, distance);
        }
    }
};

// Adds the teams' sums in order. The warps of team t get units t, t + TEAMS and so on, counted
// through their tiles, octets first.
class TeamSum {
    u8 *const first_team;
    const int team_bytes;

  public:
    static constexpr int UNITS = TILES * OCTETS;

    // With all threads of the block. Each warp's ring is drained, and holds its sums from now on.
    DEVICE TeamSum(const Unit (&totals)[TILES][OCTETS], const gemm_tiling &tiling, const Warp &warp,
                   bool live)
        : first_team(shared_memory + warp.member * tiling.warp_bytes + warp.lane * 16),
          team_bytes(ROW_WARPS * tiling.warp_bytes)
    {
        // racecheck misses the barrier below unless all teams have passed equally many of their
        // own.
        if (ROW_WARPS > 1 && tiling.longer_shares && warp.team >= tiling.longer_shares)
            warp.sync_team();
        UNROLL
        for (int unit = 0; unit < UNITS; unit++)
            if (live)
                store_to_shared(first_team + warp.team * team_bytes + unit * UNIT_BYTES,
                                totals[unit / OCTETS][unit % OCTETS]);
        __syncthreads();
    }

    DEVICE void add(Unit &sums, int unit) const
    {
        UNROLL
        for (int team = 0; team < TEAMS; team++)
            add_from_shared(sums, first_team + team * team_bytes + unit * UNIT_BYTES);
    }
};
