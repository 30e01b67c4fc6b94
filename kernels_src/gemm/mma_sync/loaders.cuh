// How operands reach mma.sync. The ROW_WARPS warps of a K slice each stream their own weights, and
// share the activations.
#pragma once

#include "gemm/input.cuh"
#include "gemm/scheduler.cuh"
#include "record/record.cuh"

constexpr int TOKEN_FRAGMENTS = (TOKENS + MMA_TOKENS - 1) / MMA_TOKENS;

// The three bf16 terms of a few f32 tokens share one fragment, as terms 0, 1, 2 and 2 again, with
// the last one halved. A token's columns are added up at the end.
constexpr bool FOLDS_TERMS = Config::fused && INPUT_TERMS == 3;
constexpr int FOLD_TOKENS = TOKENS > 2 ? 4 : 2;
constexpr int PASSES = FOLDS_TERMS ? FOLD_TOKENS / 2 : INPUT_TERMS; // mma.sync per fragment

struct Warp {
    int lane = threadIdx.x % 32, index = (u32)uniform(threadIdx.x / 32) % WARPS;
    int k_slice = (u32)index / ROW_WARPS, row_warp = (u32)index % ROW_WARPS;

    template <int FIRST = 0>
    DEVICE void sync_k_slice() const
    {
        if constexpr (ROW_WARPS == 1)
            __syncwarp();
        else if (FIRST + 1 == K_SLICES ||
                 k_slice == FIRST) // a barrier named by a register reserves all
            asm volatile("bar.sync %0, %1;" ::"n"(1 + FIRST), "n"(ROW_WARPS * 32) : "memory");
        else if constexpr (FIRST + 1 < K_SLICES)
            sync_k_slice<FIRST + 1>();
    }
};

// A warp's own pipeline of weights. A stage is one K tile of TILES neighbouring tiles.
class WarpWeightRing {
    static constexpr int STAGE_BYTES = TILES * RECORD_BYTES;
    const int stages, lane;
    const u64 policy;
    const Barrier filled;
    RingCursor cursor;
    const u8 *upcoming = nullptr;
    int unrequested = 0;
    bool is_used = false;

    // By one lane where there are bulk copies, and else by all.
    DEVICE void load(int stage, const u8 *from) const
    {
        const u32 to = shared_address(memory) + stage * STAGE_BYTES;
        if constexpr (IS_HOPPER_OR_LATER) {
            filled[stage].arrive_expecting(STAGE_BYTES);
            copy_bulk(to, from, STAGE_BYTES, filled[stage], policy);
        } else {
            UNROLL
            for (int at = 0; at < STAGE_BYTES; at += 32 * 16)
                if (at + 32 * 16 <= STAGE_BYTES || at + lane * 16 < STAGE_BYTES)
                    copy_16<THROUGH_L2>(to + at + lane * 16, from + at + lane * 16);
            filled[stage].arrive_after_copies();
        }
    }

  public:
    u8 *const memory;

    DEVICE WarpWeightRing(const gemm_tiling &tiling, const Warp &warp, u64 policy)
        : stages(tiling.weight_stages), lane(warp.lane), policy(policy),
          filled(Barrier{shared_address(shared_memory) + tiling.barriers_at}[warp.index * stages]),
          memory(shared_memory + warp.index * tiling.warp_bytes)
    {
        if (elect_one()) {
            NO_UNROLL
            for (int stage = 0; stage < stages; stage++)
                filled[stage].init(IS_HOPPER_OR_LATER ? 1 : 32);
            publish_barriers();
        }
        __syncwarp();
    }

    // The ring must be empty.
    DEVICE void start(const u8 *records, int k_tiles)
    {
        const int ahead = min(stages, k_tiles);
        if (is_used)
            fence_before_refill();
        is_used = true;
        if (!IS_HOPPER_OR_LATER || elect_one()) {
            RingCursor to = cursor;
            NO_UNROLL
            for (int k_tile = 0; k_tile < ahead; k_tile++, to.advance(stages))
                load(to.stage, records + k_tile * BAND_RECORDS_BYTES);
        }
        upcoming = records + ahead * BAND_RECORDS_BYTES;
        unrequested = k_tiles - ahead;
    }

    DEVICE const u8 *wait() const
    {
        filled[cursor.stage].wait(cursor.parity);
        return memory + cursor.stage * STAGE_BYTES;
    }

    // Once the whole warp has read the stage.
    DEVICE void release()
    {
        if (unrequested-- > 0 && (!IS_HOPPER_OR_LATER || elect_one())) {
            fence_before_refill();
            load(cursor.stage, upcoming);
        }
        upcoming += BAND_RECORDS_BYTES;
        cursor.advance(stages);
    }
};

// A K slice's activations, as [stage][term][token][column]. A stage is one K tile.
class InputStages {
  protected:
    static constexpr int STAGES = Config::input_stages, TERM_BYTES = TOKENS * INPUT_ROW_BYTES;
    static constexpr int STAGE_BYTES = INPUT_TERMS * TERM_BYTES;
    const gemm_input &input;
    const Warp &warp;
    const int tokens, at;

    DEVICE InputStages(const gemm_args &args, const Warp &warp, int tokens)
        : input(args.input), warp(warp), tokens(tokens),
          at(args.tiling.input_at + warp.k_slice * STAGES * STAGE_BYTES)
    {
    }

  public:
    // The address that this lane gives to load_matrices(), less the stage's. Rows past the last
    // token hold anything, or repeat others; their sums are never used.
    DEVICE u32 matrix_row(int token_fragment, int pass) const
    {
        const int token = token_fragment * MMA_TOKENS + warp.lane % 8;
        const int term = FOLDS_TERMS ? min((pass * MMA_TOKENS + token) / FOLD_TOKENS, 2) : pass;
        return shared_address(shared_memory) + at + term * TERM_BYTES +
               token % TOKENS * INPUT_ROW_BYTES + warp.lane / 8 * 16;
    }
};

// Input that needs no more than a copy runs ahead through a ring. Sixteen lanes copy one token,
// or eight if its operands are bytes.
class CopiedInput : public InputStages {
    static constexpr int LANES = OPERAND_BYTES == 1 ? 8 : 16, BYTES = LANES / 8;
    static constexpr int COPIERS = 32 / LANES * ROW_WARPS;
    // Warps that share a stage know it to be free only at the next K tile's barrier.
    static constexpr int AHEAD = ROW_WARPS == 1 ? STAGES : STAGES - 1;
    const int copier = 32 / LANES * warp.row_warp + warp.lane / LANES, term_columns;
    u32 address =
        shared_address(shared_memory) + at + copier * INPUT_ROW_BYTES + warp.lane % LANES * 16;
    const u8 *source;
    int column, unrequested, stage = 0;

    DEVICE void copy_next(int to_stage)
    {
        const bool present = (u32)column < (u32)input.width;
        const u8 *from = source + (present ? BYTES * (u32)column : 0);
        if (unrequested-- > 0) {
            UNROLL
            for (int token = 0; token < TOKENS;
                 token += COPIERS, from += COPIERS * input.stride * BYTES) {
                UNROLL
                for (int term = 0; term < INPUT_TERMS; term++)
                    if (token + copier < tokens)
                        copy_16<ROW_WARPS == 1 ? THROUGH_L1 : THROUGH_L2>(
                            address + to_stage * STAGE_BYTES + term * TERM_BYTES +
                                token * INPUT_ROW_BYTES,
                            from + term * term_columns * BYTES, present);
            }
        }
        column += RECORD_COLUMNS;
        commit_copies();
    }

  public:
    DEVICE CopiedInput(const gemm_args &args, const Warp &warp, KRange range, i64 first_token,
                       int tokens)
        : InputStages(args, warp, tokens), term_columns(args.k_tiles * RECORD_COLUMNS),
          source((const u8 *)input.data + (first_token + copier) * input.stride * BYTES),
          column(range.begin * RECORD_COLUMNS + warp.lane % LANES * (16 / BYTES) - input.lead),
          unrequested(range.count)
    {
        materialize(address);
        // Harmless before the wait, and it has the address worked out by then.
        if (copier < tokens && (u32)column < (u32)input.width)
            prefetch_to_l2(source + BYTES * (u32)column);
    }

    DEVICE void start()
    {
        UNROLL
        for (int i = 0; i < AHEAD; i++)
            copy_next(i);
    }

    // Returns the stage's offset.
    DEVICE int wait()
    {
        wait_for_copies<AHEAD - 1>();
        warp.sync_k_slice();
        if constexpr (ROW_WARPS > 1)
            copy_next((stage ? stage : STAGES) - 1);
        return stage * STAGE_BYTES;
    }

    // Once the whole warp has read the stage.
    DEVICE void release()
    {
        if constexpr (ROW_WARPS == 1)
            copy_next(stage);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
};

// Any other input is transformed by the warp that uses it, two K tiles at a time, while the next
// two are being loaded into registers.
class TransformedInput : public InputStages {
    using Transform = InputTransform<Config::fused ? TOKENS : 1>;
    Transform transform;
    int column, unrequested, stage = 0;
    Columns upcoming = find_columns();
    Transform::Fetched fetched;

    DEVICE Columns find_columns() const
    {
        return warp.lane / 16 < unrequested ? transform.columns(column) : Columns();
    }

    DEVICE void fetch()
    {
        fetched = transform.fetch(upcoming);
        column += 2 * RECORD_COLUMNS, unrequested -= 2;
        upcoming = find_columns();
    }

  public:
    // Reads only the map of columns, which is part of the packed weights.
    DEVICE TransformedInput(const gemm_args &args, const Warp &warp, KRange range, i64 first_token,
                            int tokens)
        : InputStages(args, warp, tokens),
          transform(input, (const u8 *)input.data + first_token * input.stride * INPUT_BYTES,
                    tokens),
          column(range.begin * RECORD_COLUMNS + warp.lane * 8), unrequested(range.count)
    {
        static_assert(!Config::fused || (STAGES == 2 && ROW_WARPS == 1));
    }

    // With all threads of the block, if there is a norm.
    DEVICE void start()
    {
        fetch();
        transform.measure<WARPS>();
    }

    DEVICE int wait()
    {
        if (stage == 0) {
            u8 *address = shared_memory + at + warp.lane / 16 * STAGE_BYTES + warp.lane % 16 * 16;
            transform.transform(fetched, 1, [&](int token, const Eight &values) {
                store_terms<FOLDS_TERMS>(address + token * INPUT_ROW_BYTES, TERM_BYTES, values);
            });
            fetch();
            __syncwarp();
        }
        return stage * STAGE_BYTES;
    }

    DEVICE void release() { stage ^= 1; }
};

using SliceInputRing = Either<Config::fused, TransformedInput, CopiedInput>;
