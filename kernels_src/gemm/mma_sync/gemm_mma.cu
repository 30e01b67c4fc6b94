// The mma.sync kernel: decode on every GPU, and all batch sizes where there is no wgmma.
// A warp owns TILES tiles, and the block's teams share K.
#include "gemm/mma_sync/mainloop.cuh"

constexpr bool GROUPED = SPEC_GROUPED;

// With one unit a warp at most, all of its epilogue but the arithmetic is done ahead of time.
// The largest blocks have the registers for that only with one token.
constexpr bool EARLY_EPILOGUE = OCTETS == 1 && TILES <= TEAMS && (WARPS < 16 || TOKENS == 1);

extern "C" __global__ void gemm_mma(gemm_args args)
{
    const gemm_tiling &tiling = args.tiling;
    const Warp warp;
    const Place place = TOKENS < OCTET ? Place{(int)blockIdx.x, 0, args.tokens}
                                       : place_of<GROUPED, TOKENS>(args, blockIdx.x);
    if (GROUPED && !place.token_end)
        return wait_for_previous_kernel();
    const StepRange range(tiling, warp.team);
    const int tile = (place.row_block * ROW_WARPS + warp.member) * TILES;

    // Weights do not depend on the previous kernel, so the ring fills while that still runs.
    // A warp past the last row keeps step with its team on the first rows, and stores nothing.
    WeightRing weights(tiling, warp, TOKENS < OCTET ? EVICT_FIRST : weight_policy(tiling));
    weights.start(
        args.records + place.expert_offset +
            record_offset(tile * TILE_ROWS < tiling.rows ? tile : 0, range.begin, args.steps),
        range.count);

    const int first_token = place.first_token;
    const int tokens = TOKENS == 1 ? 1 : min(place.token_end - first_token, TOKENS);
    const gemm_output output = of_expert(args.output, place.expert_offset);
    const auto epilogue_of = [&](int unit) {
        return Epilogue(output, tile + unit / OCTETS, first_token + unit % OCTETS * OCTET,
                        unit < TeamSum::UNITS ? first_token + tokens : 0, warp.lane);
    };
    Epilogue early = epilogue_of(warp.team);
    if constexpr (EARLY_EPILOGUE)
        early.settle_addresses();
    InputRing input(args, warp, range, first_token, tokens);
    if (args.prefetch.chunks && warp.index == WARPS - 1 && elect_one())
        prefetch_later_weights(args.prefetch);
    prefetch_norm_weight<WARPS>(args.input);

    wait_for_previous_kernel();
    input.start();
    let_next_kernel_start();
    const auto extras = early.fetch(0);
    MmaMultiplier multiplier;
    multiplier.multiply(weights, input, range.count, warp.lane);

    if constexpr (TEAMS == 1) {
        UNROLL
        for (int i = 0; i < TILES; i++)
            epilogue_of(i * OCTETS).finish(multiplier.totals[i]);
        return;
    }
    const bool live = warp.lane % 4 * 2 < tokens;
    const TeamSum team_sum(multiplier.totals, tiling, warp, live);
    NO_UNROLL
    for (int unit = warp.team; live && unit < TeamSum::UNITS; unit += TEAMS) {
        Unit sums[1] = {};
        team_sum.add(sums[0], unit);
        if constexpr (EARLY_EPILOGUE)
            return early.finish_octet(sums[0], extras, 0);
        epilogue_of(unit).finish(sums);
    }
}
