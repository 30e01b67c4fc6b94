// How operands reach the wgmma kernel: two rings, each filled by one thread of its own, so that
// weights can run far ahead of activations, and of the previous kernel's end.
#pragma once

#include "gemm/input.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/wgmma/shape.h"
#include "record/record.cuh"

constexpr int TOKENS = SPEC_TOKENS, TILES = SPEC_TILES, WARPGROUPS = SPEC_WARPGROUPS;
constexpr int TEAMS = SPEC_TEAMS; // of warpgroups, which take the steps along K in turn
constexpr int TEAM_WARPGROUPS = WARPGROUPS / TEAMS;
// The warpgroups of a team have the same tokens and TILES bands each, or if SWAPPED the same bands.
constexpr bool SWAPPED = SPEC_SWAPPED;
constexpr int BLOCK_BANDS = SWAPPED ? TILES : TEAM_WARPGROUPS * TILES;
constexpr int WARP_TILES = SWAPPED ? TILES * BAND_TILES : TILES;
constexpr int WARP_OCTETS = SWAPPED ? 2 : TOKENS / OCTET, WARP_UNITS = WARP_TILES * WARP_OCTETS;
constexpr bool SCALE_SUMS = SPEC_SCALE_SUMS;
constexpr bool HAS_FACTORS = FP8_INPUT || (SCALE_SUMS && OFFSET_TYPE != TYPE_NONE);

constexpr int OPERAND_BYTES = type_bits(OPERAND_TYPE) / 8,
              BOX_COLUMNS = BOX_ROW_BYTES / OPERAND_BYTES;
constexpr int STAGE_COLUMNS = wgmma_stage_columns(TOKENS, INPUT_TERMS *OPERAND_BYTES);
constexpr int STAGE_BOXES = STAGE_COLUMNS / BOX_COLUMNS, BOX_BYTES = TOKENS * BOX_ROW_BYTES;
constexpr int FACTORS_AT = INPUT_TERMS * STAGE_BOXES * BOX_BYTES;
constexpr int STAGE_FACTORS = HAS_FACTORS ? wgmma_stage_factors(STAGE_COLUMNS, GROUP) : 0;

static_assert(TEAMS == 1 || STAGE_COLUMNS == RECORD_COLUMNS);

// wgmma reads through the async proxy, so a ring that it alone reads needs no proxy fence.
template <int STAGE_BYTES, bool IS_LOADED_TO_REGISTERS>
class StageRing {
    const int at, stages;
    const Barrier filled, emptied;
    RingCursor cursor;

  public:
    // `stages` is a multiple of TEAMS, so that a stage always serves the same team.
    DEVICE StageRing(int at, int stages, Barrier first, int team)
        : at(at), stages(stages), filled(first), emptied(first[stages]), cursor{team}
    {
    }

    // By one lane of every warp. The lanes of a warp could only do it one after the other.
    DEVICE void init(int warp) const
    {
        NO_UNROLL
        for (int stage = warp; stage < stages; stage += (WARPGROUPS + 1) * 4)
            filled[stage].init(1), emptied[stage].init(TEAM_WARPGROUPS * WARPGROUP_THREADS);
    }

    // The loader's side: calls copy(address, barrier) once the next stage is free.
    template <class Copy>
    DEVICE void fill(int bytes, Copy copy)
    {
        emptied[cursor.stage].wait(cursor.parity ^ 1); // passes at once on the first lap
        if constexpr (IS_LOADED_TO_REGISTERS)
            fence_before_refill();
        filled[cursor.stage].arrive_expecting(bytes);
        copy(shared_address(shared_memory) + at + cursor.stage * STAGE_BYTES, filled[cursor.stage]);
        cursor.advance(stages);
    }

    // The multipliers' side. Each thread releases every stage that it has waited for.
    DEVICE int wait()
    {
        const int stage = cursor.stage;
        filled[stage].wait(cursor.parity);
        cursor.advance(stages, TEAMS);
        return stage;
    }
    DEVICE const u8 *memory(int stage) const { return shared_memory + at + stage * STAGE_BYTES; }
    DEVICE void release(int stage) const { emptied[stage].arrive(); }
};

using WeightRing = StageRing<BLOCK_BANDS * BAND_STEP_BYTES, true>;
using InputRing =
    StageRing<wgmma_stage_bytes(TOKENS, INPUT_TERMS *OPERAND_BYTES, HAS_FACTORS ? GROUP : 0),
              HAS_FACTORS>;

DEVICE int first_band_of(const gemm_tiling &tiling, Place place)
{
    return (SPEC_GROUPED ? 0 : tiling.first_band) + place.row_block * BLOCK_BANDS;
}

// Bands past the last row are not loaded. Their stale sums are never stored.
DEVICE void load_weights(WeightRing &ring, const gemm_args &args, Place place, StepRange range)
{
    const int first_band = first_band_of(args.tiling, place);
    const int bands = min(BLOCK_BANDS, (args.tiling.rows + BAND_ROWS - 1) / BAND_ROWS - first_band);
    const i64 band_bytes = (i64)args.steps * BAND_STEP_BYTES;
    const u8 *from = args.records + place.expert_offset +
                     record_offset(first_band * BAND_TILES, range.begin, args.steps);
    NO_UNROLL
    for (int step = 0; step < range.count; step++, from += BAND_STEP_BYTES)
        ring.fill(bands * BAND_STEP_BYTES, [&](u32 to, Barrier landed) {
            NO_UNROLL
            for (int band = 0; band < bands; band++)
                copy_bulk(to + band * BAND_STEP_BYTES, from + band * band_bytes, BAND_STEP_BYTES,
                          landed, weight_policy(args.tiling));
        });
}

// The tensor map supplies zeros outside the input's columns. The sums of rows that are not loaded
// are never stored.
DEVICE void load_input(InputRing &ring, const wgmma_args &args, int first_token, StepRange range)
{
    const int term_columns = args.gemm.steps * RECORD_COLUMNS,
              left = args.gemm.tokens - first_token;
    const bool is_short = !SPEC_GROUPED && left < TOKENS;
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
