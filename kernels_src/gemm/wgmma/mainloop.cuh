// The wgmma mainloop: one warpgroup accumulates TILES bands by TOKENS tokens. The converted weights
// are the operand in registers.
#pragma once

#include "gemm/wgmma/instruction.cuh"
#include "gemm/wgmma/loaders.cuh"

// Fragments go to the tensor cores in batches. The next batch is converted while they work.
class WgmmaMainloop {
    using Sums = SumFragment[TOKEN_FRAGMENTS];
    static constexpr int DEPTH = FRAGMENT_COLUMNS;
    static constexpr int BATCH = Config::batch, STAGE_FRAGMENTS = STAGE_COLUMNS / DEPTH;
    static constexpr int BATCHES = RECORD_COLUMNS / DEPTH / BATCH * TILES;
    static_assert(!Config::scale_sums || BATCH * DEPTH <= SUM_GROUP);
    // Words that are operands as they are must be loaded batch by batch. Loaded at the start of a K
    // tile, they would overwrite those of the wgmmas in flight, and ptxas does not notice.
    static constexpr bool LOADS_LATE =
        PLAIN || (OPERAND_TYPE == TYPE_E4M3 && CODE_TYPE == TYPE_E4M3 && !Weights::STRETCHES);
    using Operands = u32[BATCH][Weights::TERMS][4];

    TmaWeightRing &weight_ring;
    TmaInputRing &input_ring;
    const int warp, own_lane;
    Weights weights[TILES];
    Operands operands[2];
    Sums partials[TILES] = {}; // of one group, or without scale_sums of all K
    // For the group in `partials`.
    float2 scales[TILES] = {}, offsets[TILES] = {};
    const float2 *factors = nullptr;
    int weight_stage = 0, input_stage = 0;
    int held_stage = -1; // of the input, which a wgmma under way may still read

    DEVICE void convert(Operands &to, const Weights &weights, int first) const
    {
        UNROLL
        for (int i = 0; i < BATCH * Weights::TERMS; i++) {
            u32(&operand)[4] = to[i % BATCH][i / BATCH];
            weights.convert<!Config::scale_sums>(operand, first + i % BATCH, i / BATCH);
            // A conversion that sank below the fence would make ptxas serialize every wgmma.
            materialize(operand);
        }
    }

    template <int WIDTH>
    DEVICE void issue(Sums &sums, const Operands &from, u64 stage, int first, bool accumulate)
    {
        wgmma_begin();
        UNROLL
        for (int i = 0; i < BATCH * Weights::TERMS * INPUT_TERMS; i++) {
            const int term = i % INPUT_TERMS, operand = i / INPUT_TERMS;
            const int column = (first + operand % BATCH) % STAGE_FRAGMENTS * DEPTH;
            const int at = (term * STAGE_BOXES + column / BOX_COLUMNS) * BOX_BYTES +
                           column % BOX_COLUMNS * OPERAND_BYTES;
            wgmma((SumFragment(&)[WIDTH])sums, from[operand % BATCH][operand / BATCH],
                  stage + at / 16, accumulate || i);
        }
        wgmma_commit();
    }

    template <int WIDTH>
    DEVICE void finish_wgmmas()
    {
        wgmma_wait<0>();
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            fence_accumulators((SumFragment(&)[WIDTH])partials[tile]);
    }

    // They must have finished.
    template <int WIDTH>
    DEVICE void add_partials()
    {
        UNROLL
        for (int i = 0; i < TILES * WIDTH; i++)
            add_group(totals[i / WIDTH][i % WIDTH], partials[i / WIDTH][i % WIDTH],
                      scales[i / WIDTH], offsets[i / WIDTH],
                      HAS_FACTORS ? factors[i % WIDTH * MMA_TOKENS / 2] : float2{});
    }

    DEVICE void release_input() const
    {
        if (held_stage >= 0)
            input_ring.release(held_stage);
    }

    DEVICE void prepare(int batch)
    {
        const int first = batch / TILES * BATCH, tile = batch % TILES;
        if (batch == 0)
            weight_stage = weight_ring.wait();
        const u8 *records = weight_ring.memory(weight_stage) + first_tile() * RECORD_BYTES;
        UNROLL
        for (int i = 0; i < TILES; i++)
            if (LOADS_LATE || batch == 0) // only the words that are used
                weights[i].load(records + i * BAND_RECORDS_BYTES, own_lane);
        convert(operands[batch % 2], weights[tile], first);
        if (tile == 0 && first % STAGE_FRAGMENTS == 0)
            input_stage = input_ring.wait();
    }

    // The first batch must have been prepared.
    template <int WIDTH>
    DEVICE void multiply_k_tile()
    {
        UNROLL
        for (int batch = 0; batch < BATCHES; batch++) {
            const int first = batch / TILES * BATCH, tile = batch % TILES;
            const bool new_group = Config::scale_sums && first * DEPTH % SUM_GROUP == 0;
            if (batch > 0)
                prepare(batch);
            // The group before is added as late as can be, so that its wgmmas hide the conversion.
            if (new_group && tile == 0) {
                if (first > 0)
                    finish_wgmmas<WIDTH>();
                // Before the first group the sums are zeros, but there are no factors to read.
                if (!HAS_FACTORS || first > 0 || held_stage >= 0)
                    add_partials<WIDTH>();
                UNROLL
                for (int i = 0; i < TILES; i++) {
                    scales[i] = weights[i].scale(first * DEPTH / SUM_GROUP);
                    offsets[i] = weights[i].offset(first * DEPTH / SUM_GROUP);
                }
            }
            issue<WIDTH>(partials[tile], operands[batch % 2],
                         box_descriptor(input_ring.memory(input_stage)), first, !new_group);
            wgmma_wait<1>();
            factors = (const float2 *)(input_ring.memory(input_stage) + FACTORS_AT) +
                      first % STAGE_FRAGMENTS * DEPTH / SUM_GROUP * TOKENS / 2 + own_lane % 4;
            if (batch == (LOADS_LATE ? BATCHES - 1 : 0))
                weight_ring.release(weight_stage);
            if (tile == 0 && first % STAGE_FRAGMENTS == 0) {
                release_input();
                held_stage = input_stage;
            }
        }
    }

    // No wgmma on partial sums may be in flight at the loop's back edge, where ptxas can copy their
    // registers without waiting. So each iteration prepares the next K tile's first batch, then
    // waits.
    template <int WIDTH>
    DEVICE void multiply_k_tiles(int k_tiles)
    {
        if (Config::scale_sums && k_tiles > 0)
            prepare(0);
        NO_UNROLL
        for (int k_tile = 0; k_tile < k_tiles; k_tile++) {
            if constexpr (!Config::scale_sums)
                prepare(0);
            multiply_k_tile<WIDTH>();
            if constexpr (Config::scale_sums) {
                if (k_tile + 1 < k_tiles)
                    prepare(0);
                finish_wgmmas<WIDTH>();
            }
        }
        if constexpr (!Config::scale_sums)
            finish_wgmmas<WIDTH>();
        else if (k_tiles > 0)
            add_partials<WIDTH>();
        release_input();
        if constexpr (!Config::scale_sums)
            take_totals(totals, partials);
    }

  public:
    AccumFragment totals[TILES][TOKEN_FRAGMENTS] = {};

    // Where the totals lie within the work tile, and the lane whose outputs they are.
    static constexpr int TILE_DISTANCE = BAND_TILES;
    DEVICE int first_tile() const { return (u32)warp / 4 * TILES * BAND_TILES + (u32)warp % 4; }
    DEVICE int first_token() const { return 0; }
    DEVICE int lane() const { return own_lane; }

    DEVICE WgmmaMainloop(TmaWeightRing &weight_ring, TmaInputRing &input_ring, int warp, int lane)
        : weight_ring(weight_ring), input_ring(input_ring), warp(warp), own_lane(lane)
    {
    }

    DEVICE void set_rows(const gemm_output &output, int first_tile)
    {
        UNROLL
        for (int tile = 0; tile < TILES; tile++)
            load_peaks(weights[tile], output, first_tile + tile * TILE_DISTANCE, own_lane);
    }

    // Multiplies at least the first `tokens` tokens.
    template <int INDEX = 0>
    DEVICE void multiply(int k_tiles, int tokens)
    {
        constexpr int WIDTH = wgmma_width(TOKENS, INDEX), NEXT = wgmma_width(TOKENS, INDEX + 1);
        if constexpr (INDEX + 1 < Config::widths)
            if (tokens <= NEXT * MMA_TOKENS)
                return multiply<INDEX + 1>(k_tiles, tokens);
        multiply_k_tiles<WIDTH>(k_tiles);
    }
};
