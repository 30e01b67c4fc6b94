// The mma.sync kernel: decode on every GPU, and all batch sizes where there is no wgmma.
// A warp owns TILES tiles of rows, and K is split over the block's K_SLICES slices. If it is split
// over blocks too, along the grid's y, split_k_sum.cu ends the product.
#include "gemm/mma_sync/block_reduce.cuh"
#include "gemm/mma_sync/mainloop.cuh"
#include "gemm/mma_sync/partial_sums.cuh"

// A warp that finishes at most one accumulator sets its epilogue up before the mainloop. Blocks of
// 16 warps have the registers for that only with one token.
constexpr bool EARLY_EPILOGUE =
    !Config::is_split_k && TOKEN_FRAGMENTS == 1 && TILES <= K_SLICES && (WARPS < 16 || TOKENS == 1);

extern "C" __global__ void gemm_mma(gemm_args args)
{
    const gemm_tiling &tiling = args.tiling;
    const Warp warp;
    const WorkTile work =
        TOKENS < MMA_TOKENS ? WorkTile{(int)blockIdx.x, 0, args.tokens} : tile_at(args, blockIdx.x);
    if (Config::grouped && !work.token_end)
        return wait_for_previous_kernel();
    const int split = Config::is_split_k ? blockIdx.y : 0;
    const KRange range(tiling, split * K_SLICES + warp.k_slice);
    const int tile = (work.row_block * ROW_WARPS + warp.row_warp) * TILES;

    // Weights do not depend on the previous kernel, so the ring fills while that still runs.
    // A warp past the last row must still reach its slice's barriers, so it repeats the first rows
    // and stores nothing.
    WarpWeightRing weights(tiling, warp, TOKENS < MMA_TOKENS ? EVICT_FIRST : weight_policy(tiling));
    weights.start(
        args.records + work.expert_offset +
            record_offset(tile * TILE_ROWS < tiling.rows ? tile : 0, range.begin, args.k_tiles),
        range.count);

    const int first_token = work.first_token;
    const int tokens = TOKENS == 1 ? 1 : min(work.token_end - first_token, TOKENS);
    const gemm_output output = of_expert(args.output, work.expert_offset);
    const auto epilogue_of = [&](int accum) {
        return Epilogue(output, tile + accum / TOKEN_FRAGMENTS,
                        first_token + accum % TOKEN_FRAGMENTS * MMA_TOKENS,
                        accum < BlockReduce::ACCUMS ? first_token + tokens : 0, warp.lane);
    };
    const auto partials_of = [&](int accum) {
        return PartialSums(args, tile + accum / TOKEN_FRAGMENTS,
                           first_token + accum % TOKEN_FRAGMENTS * MMA_TOKENS, warp.lane);
    };
    Epilogue early = epilogue_of(warp.k_slice);
    if constexpr (EARLY_EPILOGUE)
        early.materialize_addresses();
    SliceInputRing input(args, warp, range, first_token, tokens);
    if (args.prefetch.chunks && warp.index == WARPS - 1 && elect_one())
        prefetch_later_weights(args.prefetch);
    prefetch_norm_weight<WARPS>(args.input);

    wait_for_previous_kernel();
    input.start();
    let_next_kernel_start();
    [[maybe_unused]] const auto extras = early.fetch(0);
    MmaMainloop mainloop;
    mainloop.set_rows(output, tile, warp.lane);
    mainloop.multiply(weights, input, range.count, warp.lane);

    if constexpr (K_SLICES == 1 && Config::is_split_k) {
        UNROLL
        for (int i = 0; i < BlockReduce::ACCUMS; i++)
            partials_of(i).store(split, mainloop.totals[i / TOKEN_FRAGMENTS][i % TOKEN_FRAGMENTS]);
        return;
    } else if constexpr (K_SLICES == 1) {
        UNROLL
        for (int i = 0; i < TILES; i++)
            epilogue_of(i * TOKEN_FRAGMENTS).finish(mainloop.totals[i]);
        return;
    }
    const bool live = warp.lane % 4 * 2 < tokens;
    const BlockReduce reduce(mainloop.totals, tiling, warp, live, split);
    NO_UNROLL
    for (int accum = warp.k_slice; live && accum < BlockReduce::ACCUMS; accum += K_SLICES) {
        AccumFragment sums[1] = {};
        reduce.add(sums[0], accum);
        if constexpr (EARLY_EPILOGUE)
            return early.finish_fragment(sums[0], extras, 0);
        if constexpr (Config::is_split_k)
            partials_of(accum).store(split, sums[0]);
        else
            epilogue_of(accum).finish(sums);
    }
}
