// How operands reach the wgmma kernel: two rings, each filled by one thread of its own, so that
// weights can run far ahead of activations, and of the previous kernel's end.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/input.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/wgmma/shape.h"
#include "record/record.cuh"

constexpr int WARPGROUPS = WARPS / 4, ROW_WARPGROUPS = ROW_WARPS / 4;
// A K slice's warpgroups have the same tokens and TILES bands each, or if swapped the same bands.
constexpr int BLOCK_BANDS = Config::swapped ? TILES : ROW_WARPGROUPS * TILES;
constexpr int WARP_TILES = Config::swapped ? TILES * BAND_TILES : TILES;
constexpr int TOKEN_FRAGMENTS = Config::swapped ? 2 : TOKENS / MMA_TOKENS,
              WARP_ACCUMS = WARP_TILES * TOKEN_FRAGMENTS;
constexpr bool HAS_FACTORS = SCALES_K_TILES || SUMS_GET_OFFSETS;

constexpr int BOX_COLUMNS = BOX_ROW_BYTES / OPERAND_BYTES;
constexpr int STAGE_COLUMNS = wgmma_stage_columns(TOKENS, INPUT_TERMS *OPERAND_BYTES);
constexpr int STAGE_BOXES = STAGE_COLUMNS / BOX_COLUMNS, BOX_BYTES = TOKENS * BOX_ROW_BYTES;
constexpr int FACTORS_AT = INPUT_TERMS * STAGE_BOXES * BOX_BYTES;
constexpr int STAGE_FACTORS = HAS_FACTORS ? wgmma_stage_factors(STAGE_COLUMNS, GROUP) : 0;

static_assert(K_SLICES == 1 || STAGE_COLUMNS == RECORD_COLUMNS);

// wgmma reads through the async proxy, so a ring that it alone reads needs no proxy fence.
template <int STAGE_BYTES, bool IS_LOADED_TO_REGISTERS>
class StageRing {
    const int at, stages;
    const Barrier filled, emptied;
    RingCursor cursor;

  public:
    // `stages` is a multiple of K_SLICES, so that a stage always serves the same slice.
    DEVICE StageRing(int at, int stages, Barrier first, int k_slice)
        : at(at), stages(stages), filled(first), emptied(first[stages]), cursor{k_slice}
    {
    }

    // By one lane of every warp, as mbarrier.init is serialized within a warp.
    DEVICE void init(int warp) const
    {
        NO_UNROLL
        for (int stage = warp; stage < stages; stage += (WARPGROUPS + 1) * 4)
            filled[stage].init(1), emptied[stage].init(ROW_WARPGROUPS * WARPGROUP_THREADS);
    }

    // The producer's side: calls copy(address, barrier) once the next stage is free.
    template <class Copy>
    DEVICE void fill(int bytes, Copy copy)
    {
        emptied[cursor.stage].wait(cursor.parity ^ 1); // the first round passes at once
        if constexpr (IS_LOADED_TO_REGISTERS)
            fence_before_refill();
        filled[cursor.stage].arrive_expecting(bytes);
        copy(shared_address(shared_memory) + at + cursor.stage * STAGE_BYTES, filled[cursor.stage]);
        cursor.advance(stages);
    }

    // The consumers' side. Each thread releases every stage that it has waited for.
    DEVICE int wait()
    {
        const int stage = cursor.stage;
        filled[stage].wait(cursor.parity);
        cursor.advance(stages, K_SLICES);
        return stage;
    }
    DEVICE const u8 *memory(int stage) const { return shared_memory + at + stage * STAGE_BYTES; }
    DEVICE void release(int stage) const { emptied[stage].arrive(); }
};

using TmaWeightRing = StageRing<BLOCK_BANDS * BAND_RECORDS_BYTES, true>;
using TmaInputRing =
    StageRing<wgmma_stage_bytes(TOKENS, INPUT_TERMS *OPERAND_BYTES, HAS_FACTORS ? GROUP : 0),
              HAS_FACTORS>;

DEVICE int first_band_of(const gemm_tiling &tiling, WorkTile work)
{
    return (Config::grouped ? 0 : tiling.first_band) + work.row_block * BLOCK_BANDS;
}

// Bands past the last row are not loaded. Their stale sums are never stored.
DEVICE void load_weights(TmaWeightRing &ring, const gemm_args &args, WorkTile work, KRange range)
{
    const int first_band = first_band_of(args.tiling, work);
    const int bands = min(BLOCK_BANDS, (args.tiling.rows + BAND_ROWS - 1) / BAND_ROWS - first_band);
    const i64 band_bytes = (i64)args.k_tiles * BAND_RECORDS_BYTES;
    const u8 *from = args.records + work.expert_offset +
                     record_offset(first_band * BAND_TILES, range.begin, args.k_tiles);
    NO_UNROLL
    for (int k_tile = 0; k_tile < range.count; k_tile++, from += BAND_RECORDS_BYTES)
        ring.fill(bands * BAND_RECORDS_BYTES, [&](u32 to, Barrier landed) {
            NO_UNROLL
            for (int band = 0; band < bands; band++)
                copy_bulk(to + band * BAND_RECORDS_BYTES, from + band * band_bytes,
                          BAND_RECORDS_BYTES, landed, weight_policy(args.tiling));
        });
}

// The tensor map supplies zeros outside the input's columns. The sums of rows that are not loaded
// are never stored.
DEVICE void load_input(TmaInputRing &ring, const wgmma_args &args, int first_token, KRange range)
{
    const int term_columns = args.gemm.k_tiles * RECORD_COLUMNS,
              left = args.gemm.tokens - first_token;
    const bool is_short = !Config::grouped && left < TOKENS;
    const int box_bytes = (is_short ? left : TOKENS) * BOX_ROW_BYTES;
    NO_UNROLL
    for (int column = range.begin * RECORD_COLUMNS;
         column < (range.begin + range.count) * RECORD_COLUMNS; column += STAGE_COLUMNS)
        ring.fill(INPUT_TERMS * STAGE_BOXES * box_bytes + STAGE_FACTORS * TOKENS * 4,
                  [&](u32 to, Barrier landed) {
                      UNROLL
                      for (int box = 0; box < INPUT_TERMS * STAGE_BOXES; box++)
                          copy_box(to + box * BOX_BYTES,
                                   args.input_maps[is_short ? SHORT_TILE : WHOLE_TILE],
                                   box / STAGE_BOXES * term_columns + column +
                                       box % STAGE_BOXES * BOX_COLUMNS - args.gemm.input.lead,
                                   first_token, landed);
                      NO_UNROLL
                      for (int i = 0; i < STAGE_FACTORS; i++)
                          copy_bulk(to + FACTORS_AT + i * TOKENS * 4,
                                    args.token_factors + (column / GROUP + i) * args.factor_stride +
                                        first_token,
                                    TOKENS * 4, landed, KEEP_IN_L2);
                  });
}
