// How operands reach the mma.sync kernel: each warp streams its own weights, and the block shares
// the activations.
#pragma once

#include "input.cuh"
#include "record.cuh"
#include "schedule.cuh"

// The warps of a block form a grid: threadIdx.y shares K, and threadIdx.z the rows.
struct Warp {
    static constexpr int k_warps = SPEC_K_WARPS;
    int lane = threadIdx.x % 32,
        along_k = k_warps > 1 ? (u32)uniform(threadIdx.y) % MAX_MMA_WARPS : 0;
    int along_rows = (u32)uniform(threadIdx.z) % MAX_MMA_WARPS, row_warps = blockDim.z;
    int index = along_rows * k_warps + along_k, count = k_warps * row_warps;
    int thread = index * 32 + lane, threads = count * 32;
};

// A warp's private ring. A stage is one step of TILES neighbouring tiles.
template <int TILES>
class WeightRing
{
    static constexpr int STAGE_BYTES = TILES * RECORD_BYTES;
    const int stages, lane;
    const u64 policy;
    const Barrier filled;
    RingCursor cursor;

    // By one lane where there are bulk copies, and else by all.
    DEVICE void load(int stage, const u8 *from) const
    {
        const u32 to = shared_address(memory) + stage * STAGE_BYTES;
        if constexpr (HAS_CLUSTERS) {
            filled[stage].arrive_expecting(STAGE_BYTES);
            copy_bulk(to, from, STAGE_BYTES, filled[stage], policy);
        } else {
            UNROLL
            for (int at = 0; at < STAGE_BYTES; at += 32 * 16)
                if (at + 32 * 16 <= STAGE_BYTES || at + lane * 16 < STAGE_BYTES)
                    copy_16<false>(to + at + lane * 16, from + at + lane * 16);
            filled[stage].arrive_after_copies();
        }
    }

  public:
    u8 *const memory;

    DEVICE WeightRing(const gemm_tiling &tiling, const Warp &warp)
        : stages(tiling.weight_stages), lane(warp.lane), policy(weight_policy(tiling)),
          filled(
              Barrier{shared_address(shared_memory) + tiling.barriers_at}[1 + warp.index * stages]),
          memory(shared_memory + warp.index * tiling.warp_bytes)
    {
    }

    // A Source has a number of `rounds`, and the address of each one's records.
    template <class Source>
    DEVICE void fill(const Source &source) const
    {
        const int ahead = min(stages, source.rounds);
        if constexpr (!HAS_CLUSTERS) {
            if (lane < ahead)
                filled[lane].init(32);
            __syncwarp();
        }
        if (!HAS_CLUSTERS || elect_one()) {
            NO_UNROLL
            for (int stage = 0; stage < ahead; stage++) {
                if constexpr (HAS_CLUSTERS)
                    filled[stage].init(1), publish_barriers();
                load(stage, source[stage]);
            }
        }
        __syncwarp();
    }

    DEVICE const u8 *wait() const
    {
        filled[cursor.stage].wait(cursor.parity);
        return memory + cursor.stage * STAGE_BYTES;
    }

    // Once every lane has read the stage of `round`.
    template <class Source>
    DEVICE void refill(const Source &source, int round)
    {
        __syncwarp();
        if (round + stages < source.rounds && (!HAS_CLUSTERS || elect_one()))
            load(cursor.stage, source[round + stages]);
        cursor.advance(stages);
    }
};

// The block's activations, a chunk of steps at a time, as [stage][term][token][column]. Ordinary
// ones are copied ahead through a ring; FUSED ones are transformed into a single stage.
template <bool FUSED, bool THROUGH_L1>
class InputRing
{
    const gemm_tiling &tiling;
    const gemm_input &input;
    const Warp &warp;
    const StepRange range;
    const u8 *const first_token;
    const int tokens, term_columns;
    int stage = 0;

    // Sixteen threads copy one step of one token. These are where this thread starts, and its hops.
    const int copiers = warp.threads / 16, copier = warp.thread / 16;
    const int token_hop = 1 << tiling.copier_bits, my_token = copier & (token_hop - 1);
    const int column_hop = (copiers >> tiling.copier_bits) * RECORD_COLUMNS;
    const int my_column = (copier >> tiling.copier_bits) * RECORD_COLUMNS + warp.lane % 16 * 8;
    u32 my_place;
    const u8 *my_source;

    DEVICE void copy(int chunk, int to_stage) const
    {
        const int begin = (range.begin + chunk * chunk_steps) * RECORD_COLUMNS - input.lead;
        const int end =
            min(begin + chunk_steps * RECORD_COLUMNS, range.end * RECORD_COLUMNS - input.lead);
        u32 place = my_place + to_stage * stage_bytes;
        NO_UNROLL
        for (int column = begin + my_column; column < end; column += column_hop) {
            const bool present = (u32)column < (u32)input.width;
            const u8 *from = my_source + (present ? 2 * (u32)column : 0);
            u32 to = place;
            NO_UNROLL
            for (int token = my_token; token < tokens; token += token_hop) {
                UNROLL
                for (int term = 0; term < INPUT_TERMS; term++)
                    copy_16<THROUGH_L1>(to + term * term_bytes, from + term * term_columns * 2,
                                        present);
                from += token_hop * input.stride * 2;
                to += token_hop * row_bytes;
            }
            place += column_hop * 2;
        }
        commit_copies();
    }

  public:
    const int chunk_steps = tiling.chunk_rounds * warp.k_warps;
    const int row_bytes = chunk_steps * RECORD_COLUMNS * 2 + INPUT_ROW_PADDING;
    const int term_bytes = tiling.input_rows * row_bytes, stage_bytes = INPUT_TERMS * term_bytes;

    DEVICE InputRing(const gemm_args &args, const Warp &warp, StepRange range,
                     const void *first_token, int tokens)
        : tiling(args.tiling), input(args.input), warp(warp), range(range),
          first_token((const u8 *)first_token), tokens(tokens),
          term_columns(args.steps * RECORD_COLUMNS)
    {
        my_place =
            shared_address(shared_memory) + tiling.input_at + my_token * row_bytes + my_column * 2;
        my_source = this->first_token + my_token * input.stride * 2;
        if constexpr (!FUSED)
            settle(my_place), settle(my_source);
    }

    // Calls use(address, rounds) for each chunk, once it is in shared memory. `meanwhile` runs
    // while the first one travels.
    template <class Meanwhile, class Use>
    DEVICE void for_each_chunk(Meanwhile meanwhile, Use use)
    {
        const u32 ring = shared_address(shared_memory) + tiling.input_at;
        if constexpr (FUSED) {
            __shared__ float room[MAX_MMA_WARPS * MAX_FUSED_TOKENS];
            meanwhile();
            const Transformer<MAX_FUSED_TOKENS> transformer(input, first_token,
                                                            input.stride * INPUT_BYTES, tokens,
                                                            warp.thread, warp.threads, room);
            for (int step = range.begin; step < range.end; step += chunk_steps) {
                const int columns = min(chunk_steps, range.end - step) * RECORD_COLUMNS;
                if (step != range.begin)
                    __syncthreads();
                for (int column = warp.thread * 8; column < columns; column += warp.threads * 8)
                    transformer.transform(step * RECORD_COLUMNS + column,
                                          [&](int token, const u32(&terms)[INPUT_TERMS][4], float) {
                                              store_terms(shared_memory + tiling.input_at +
                                                              token * row_bytes + column * 2,
                                                          term_bytes, terms);
                                          });
                __syncthreads();
                use(ring);
            }
        } else {
            const int stages = tiling.input_stages;
            copy(0, 0);
            NO_UNROLL
            for (int chunk = 1; chunk < stages; chunk++)
                copy(chunk, chunk);
            meanwhile();
            for (int chunk = 0; range.begin + chunk * chunk_steps < range.end; chunk++) {
                wait_for_copies(stages - (chunk ? 2 : 1));
                __syncthreads();
                // Every warp has now left the chunk before, so its stage is free.
                if (chunk)
                    copy(chunk - 1 + stages, (stage ? stage : stages) - 1);
                use(ring + stage * stage_bytes);
                stage = stage + 1 == stages ? 0 : stage + 1;
            }
        }
    }
};
