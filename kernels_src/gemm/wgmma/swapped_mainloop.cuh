// The wgmma mainloop for many FP8 tokens: one warpgroup accumulates 64 of them by all rows.
//
// The tokens are the operand in registers, and the records are read where they lie. A thread then
// has two tokens and many rows, and as a band's rows share their scale, it needs few scales.
#pragma once

#include "gemm/wgmma/instruction.cuh"
#include "gemm/wgmma/loaders.cuh"

class SwappedMainloop {
    static constexpr int DEPTH = 32, K_FRAGMENTS = RECORD_COLUMNS / DEPTH;

    TmaWeightRing &weight_ring;
    TmaInputRing &input_ring;
    const int warp, own_lane;
    u32 operands[K_FRAGMENTS][4];
    float factors[2];
    int weight_stage = 0, input_stage = 0;

    DEVICE void wait_for_operands()
    {
        weight_stage = weight_ring.wait();
        input_stage = input_ring.wait();
    }

    DEVICE void load_tokens()
    {
        const u8 *box = input_ring.memory(input_stage);
        const u32 row = shared_address(box) + (first_token() + own_lane % 16) * BOX_ROW_BYTES;
        UNROLL
        for (int i = 0; i < K_FRAGMENTS; i++)
            load_matrices(operands[i], row + ((2 * i + own_lane / 16) ^ own_lane % 8) * 16);
        UNROLL
        for (int token_fragment = 0; token_fragment < 2; token_fragment++)
            factors[token_fragment] =
                ((const float *)(box + FACTORS_AT))[first_token() + token_fragment * MMA_TOKENS +
                                                    own_lane / 4];
    }

    // The even or the odd rows of every tile.
    template <int HALF>
    DEVICE void multiply_half(int stage, bool more)
    {
        const u8 *records = weight_ring.memory(stage);
        const u64 first = operand_descriptor(records, word_offset(0, 2), RECORD_BYTES);
        AccumFragment partials[WARP_TILES];
        wgmma_begin();
        UNROLL
        for (int i = 0; i < K_FRAGMENTS; i++)
            wgmma(partials, operands[i], first + word_offset(0, 4 * i + HALF) / 16, i);
        wgmma_commit();
        // The scales and the next K tile's barriers are dealt with while the tensor cores work.
        float scales[TILES][2];
        UNROLL
        for (int i = 0; i < 2 * TILES; i++) {
            float &scale = scales[i / 2][i % 2] = factors[i % 2];
            if constexpr (SCALE_TYPE != TYPE_NONE)
                scale *=
                    load_number<SCALE_TYPE>(records + i / 2 * BAND_RECORDS_BYTES + SCALES_AT, HALF);
            materialize((u32 &)scale);
        }
        if (HALF == 1 && more)
            wait_for_operands();
        wgmma_wait<0>();
        fence_accumulators(partials);
        HALF == 0 ? input_ring.release(input_stage) : weight_ring.release(stage);
        if (HALF == 1 && more)
            load_tokens();
        UNROLL
        for (int i = 0; i < 4 * WARP_TILES; i++) {
            const int tile = i / 4, token_fragment = i % 4 / 2;
            float &total = totals[tile][token_fragment][2 * HALF + i % 2];
            total = fmaf(partials[tile][i % 4], scales[tile / BAND_TILES][token_fragment], total);
            materialize((u32 &)total);
        }
    }

    // A lane has two pairs of rows for one token of a fragment, and the epilogue wants one pair for
    // two tokens.
    DEVICE void trade_with_neighbour()
    {
        const bool odd = own_lane & 4;
        UNROLL
        for (int i = 0; i < 4 * WARP_TILES; i++) {
            float *two = &totals[i / 4][i % 4 / 2][i % 2 * 2];
            const float received = __shfl_xor_sync(~0u, odd ? two[0] : two[1], 4);
            two[0] = odd ? received : two[0], two[1] = odd ? two[1] : received;
        }
    }

  public:
    AccumFragment totals[WARP_TILES][TOKEN_FRAGMENTS] = {};

    // Where the totals lie within the work tile, and the lane whose outputs they are.
    static constexpr int TILE_DISTANCE = 1;
    DEVICE int first_tile() const { return 0; }
    DEVICE int first_token() const { return warp * TOKEN_FRAGMENTS * MMA_TOKENS; }
    DEVICE int lane() const { return own_lane % 4 * 8 + (own_lane & 4) + own_lane / 8; }

    DEVICE SwappedMainloop(TmaWeightRing &weight_ring, TmaInputRing &input_ring, int warp, int lane)
        : weight_ring(weight_ring), input_ring(input_ring), warp(warp), own_lane(lane)
    {
    }

    DEVICE void set_rows(const gemm_output & /*output*/, int /*first_tile*/) {}

    DEVICE void multiply(int k_tiles, int /*tokens*/)
    {
        wait_for_operands();
        load_tokens();
        NO_UNROLL
        for (int k_tile = 0; k_tile < k_tiles; k_tile++) {
            const int stage = weight_stage;
            multiply_half<0>(stage, true);
            multiply_half<1>(stage, k_tile + 1 < k_tiles);
        }
        trade_with_neighbour();
    }
};
