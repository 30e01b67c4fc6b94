// One warpgroup's sums for TILES bands by TOKENS tokens, with converted weights in registers.
#pragma once

#include "epilogue.cuh"
#include "wgmma_loaders.cuh"

// An operand list has no loops, so the host writes this function for each width that is used:
//     void wgmma(Unit (&sums)[octets], const u32 (&weights)[4], u64 input, bool accumulate)
WGMMA_FUNCTIONS

template <int PENDING>
DEVICE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums across a wait.
template <int WIDTH>
DEVICE void pin(Unit (&sums)[WIDTH])
{
    UNROLL
    for (int i = 0; i < 4 * WIDTH; i++)
        asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// Of a box with the 128-byte swizzle, in which eight tokens take 1024 bytes.
DEVICE u64 box_descriptor(const void *box)
{
    return 1ull << 62 | 64ull << 32 | 1 << 16 | (shared_address(box) & 0x3ffff) >> 4;
}

// Left alone, warpgroups that scale their sums fall into step, and all leave the tensor cores idle
// at once. Taking turns, one scales while another multiplies.
class Turns {
    static constexpr bool TAKEN = SPEC_TURNS;
    static constexpr int FIRST_BARRIER = 2;
    static_assert(!TAKEN || (SCALE_SUMS && TEAMS == 1));
    const int mine = TAKEN ? uniform(threadIdx.x / WARPGROUP_THREADS) : 0;

  public:
    DEVICE void wait() const
    {
        if constexpr (TAKEN)
            asm volatile("bar.sync %0, 256;" ::"r"(FIRST_BARRIER + mine) : "memory");
    }
    DEVICE void pass() const
    {
        const int next = mine + 1 == WARPGROUPS ? 0 : mine + 1;
        if constexpr (TAKEN)
            asm volatile("bar.arrive %0, 256;" ::"r"(FIRST_BARRIER + next) : "memory");
    }
    DEVICE void begin() const
    {
        if (mine == WARPGROUPS - 1)
            pass();
    }
    DEVICE void end() const
    {
        if (mine == 0)
            wait();
    }
};

// Fragments go to the tensor cores in batches. The next batch is converted while they work.
class WgmmaMultiplier {
    using Sums = Unit[OCTETS];
    static constexpr int DEPTH = 32 / OPERAND_BYTES; // the columns of a fragment
    static constexpr int BATCH = SPEC_BATCH, STAGE_FRAGMENTS = STAGE_COLUMNS / DEPTH;
    static constexpr int BATCHES = RECORD_COLUMNS / DEPTH / BATCH * TILES;
    static_assert(!SCALE_SUMS || BATCH * DEPTH <= GROUP);
    // Words that are operands as they are must be loaded batch by batch. Loaded at the start of a
    // step, they would overwrite those of the wgmmas still under way, and ptxas does not notice.
    static constexpr bool LOADS_LATE = PLAIN || FP8_INPUT;
    using Operands = u32[BATCH][Weights::TERMS][4];

    const int lane;
    const Turns turns;
    Operands operands[2];
    Sums partials[SCALE_SUMS ? TILES : 1] = {};
    // For the group in `partials`.
    float2 scales[TILES] = {}, offsets[TILES] = {};
    const float2 *factors = nullptr;
    int held_stage = -1; // of the input, which a wgmma under way may still read

    DEVICE void convert(Operands &to, const Weights &weights, int first) const
    {
        UNROLL
        for (int i = 0; i < BATCH * Weights::TERMS; i++) {
            u32(&operand)[4] = to[i % BATCH][i / BATCH];
            weights.convert<!SCALE_SUMS>(operand, first + i % BATCH, i / BATCH);
            // A conversion that sank below the fence would make ptxas serialize every wgmma.
            settle(operand);
        }
    }

    template <int WIDTH>
    DEVICE void issue(Sums &sums, const Operands &from, u64 stage, int first, bool accumulate)
    {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL
        for (int i = 0; i < BATCH * Weights::TERMS * INPUT_TERMS; i++) {
            const int term = i % INPUT_TERMS, operand = i / INPUT_TERMS;
            const int column = (first + operand % BATCH) % STAGE_FRAGMENTS * DEPTH;
            const int at = (term * STAGE_BOXES + column / BOX_COLUMNS) * BOX_BYTES +
                           column % BOX_COLUMNS * OPERAND_BYTES;
            wgmma((Unit(&)[WIDTH])sums, from[operand % BATCH][operand / BATCH], stage + at / 16,
                  accumulate || i);
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    // Needs the tile's wgmmas to have finished.
    template <int WIDTH>
    DEVICE void add_partials(int tile)
    {
        pin((Unit(&)[WIDTH])partials[tile]);
        UNROLL
        for (int octet = 0; octet < WIDTH; octet++)
            add_group(totals[tile][octet], partials[tile][octet], scales[tile], offsets[tile],
                      HAS_FACTORS ? factors[octet * OCTET / 2] : float2{});
    }

    // `record` is this warp's first within a stage of weights.
    template <int WIDTH>
    DEVICE void multiply_step(WeightRing &weight_ring, InputRing &input_ring, int record)
    {
        Weights weights[TILES];
        const int weight_stage = weight_ring.wait();
        const u8 *records = weight_ring.memory(weight_stage) + record * RECORD_BYTES;
        int stage = 0;
        UNROLL
        for (int batch = 0; batch < BATCHES; batch++) {
            const int first = batch / TILES * BATCH, tile = batch % TILES;
            const bool new_stage = tile == 0 && first % STAGE_FRAGMENTS == 0;
            const bool new_group = SCALE_SUMS && first * DEPTH % GROUP == 0;
            UNROLL
            for (int i = 0; i < TILES; i++)
                if (LOADS_LATE || batch == 0) // only the words that are used
                    weights[i].load(records + i * BAND_STEP_BYTES, lane);
            convert(operands[batch % 2], weights[tile], first);
            if (new_stage)
                stage = input_ring.wait();
            // The group before is added as late as can be, so that its wgmmas hide the conversion.
            if (new_group && tile == 0) {
                wgmma_wait<0>();
                UNROLL
                for (int i = 0; i < TILES; i++) {
                    if (!HAS_FACTORS || first || held_stage >= 0)
                        add_partials<WIDTH>(i);
                    scales[i] = weights[i].scale(first * DEPTH / GROUP);
                    offsets[i] = weights[i].offset(first * DEPTH / GROUP);
                }
            }
            if (new_group && tile == 0)
                turns.wait();
            issue<WIDTH>(SCALE_SUMS ? partials[tile] : totals[tile], operands[batch % 2],
                         box_descriptor(input_ring.memory(stage)), first, !new_group);
            if ((first + BATCH) * DEPTH % GROUP == 0 && tile == TILES - 1)
                turns.pass();
            wgmma_wait<1>();
            factors = (const float2 *)(input_ring.memory(stage) + FACTORS_AT) +
                      first % STAGE_FRAGMENTS * DEPTH / GROUP * TOKENS / 2 + lane % 4;
            const bool weights_read = batch == (LOADS_LATE ? BATCHES - 1 : 0);
            if (HAS_FACTORS || weights_read)
                __syncwarp();
            if (weights_read)
                weight_ring.release(weight_stage, lane);
            if (new_stage) {
                input_ring.release(held_stage, lane);
                held_stage = stage;
            }
        }
    }

    template <int WIDTH>
    DEVICE void drain(InputRing &input_ring)
    {
        wgmma_wait<0>();
        UNROLL
        for (int tile = 0; tile < TILES; tile++) {
            if constexpr (!SCALE_SUMS)
                pin((Unit(&)[WIDTH])totals[tile]);
            else if (!HAS_FACTORS || held_stage >= 0)
                add_partials<WIDTH>(tile);
        }
        __syncwarp();
        input_ring.release(held_stage, lane);
    }

  public:
    Sums totals[TILES] = {};

    DEVICE WgmmaMultiplier(int lane, Turns turns) : lane(lane), turns(turns) {}

    // Multiplies at least the first `tokens` tokens.
    template <int INDEX = 0>
    DEVICE void multiply(WeightRing &weight_ring, InputRing &input_ring, int record, int steps,
                         int tokens)
    {
        constexpr int WIDTH = wgmma_width(TOKENS, INDEX), NEXT = wgmma_width(TOKENS, INDEX + 1);
        if constexpr (SPEC_GROUPED && INDEX + 1 < WGMMA_WIDTHS && NEXT < WIDTH)
            if (tokens <= NEXT * OCTET)
                return multiply<INDEX + 1>(weight_ring, input_ring, record, steps, tokens);
        NO_UNROLL
        for (int step = 0; step < steps; step++)
            multiply_step<WIDTH>(weight_ring, input_ring, record);
        drain<WIDTH>(input_ring);
    }
};
