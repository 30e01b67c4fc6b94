// The mma.sync kernel: decode on every GPU, and all batch sizes where there is no wgmma.
// A warp owns TILES tiles and every k_warps-th step of its block's share of K.
#include "mma_loaders.cuh"
#include "mma_multiplier.cuh"

constexpr int TILES = SPEC_TILES, OCTETS = SPEC_TOKENS / OCTET;
constexpr bool FUSED = SPEC_FUSED;

struct RecordSource {
    const u8 *first;
    int rounds;

    DEVICE const u8 *operator[](u32 round) const
    {
        return first + (u64)round * (Warp::k_warps * BAND_STEP_BYTES);
    }
};

// Adds the K warps' sums in order, and hands each unit to emit(unit, sums) in one warp.
template <class Emit>
DEVICE void add_across_warps(const Unit (&totals)[TILES][OCTETS], const gemm_tiling &tiling,
                             const Warp &warp, int tokens, Emit emit)
{
    constexpr int UNITS = TILES * OCTETS;
    // Each warp's ring is drained by now, so it holds that warp's sums.
    u8 *mine = shared_memory + warp.index * tiling.warp_bytes + warp.lane * 16;
    const bool live = warp.lane % 4 * 2 < tokens;
    UNROLL
    for (int unit = 0; unit < UNITS; unit++) {
        const Unit &sums = totals[unit / OCTETS][unit % OCTETS];
        if (live)
            *(float4 *)(mine + unit * UNIT_BYTES) = {sums[0], sums[1], sums[2], sums[3]};
    }
    __syncthreads();
    const u8 *first = mine - warp.along_k * tiling.warp_bytes;
    NO_UNROLL
    for (int unit = warp.along_k; unit < UNITS; unit += warp.k_warps) {
        Unit sum[1];
        sum[0][0] = sum[0][1] = sum[0][2] = sum[0][3] = 0;
        if (live)
            add_copies<Warp::k_warps>(sum[0], first + unit * UNIT_BYTES, tiling.warp_bytes,
                                      Warp::k_warps);
        emit(unit, sum);
        if (UNITS <= Warp::k_warps)
            break;
    }
}

extern "C" __global__ void gemm_mma(gemm_args args)
{
    const gemm_tiling &tiling = args.tiling;
    const Warp warp;
    const BlockPlace place(tiling, cluster_index());
    const ClusterSum<OCTETS> cluster = {tiling, cluster_rank(), warp.row_warps * TILES * OCTETS};
    const StepRange range(tiling, cluster.rank);
    const int block_tile = place.row_block * warp.row_warps * TILES;
    const int tile = block_tile + warp.along_rows * TILES;
    const int first_token = place.token_block * OCTETS * OCTET;
    const int tokens = min(args.tokens - first_token, OCTETS * OCTET);
    const Epilogue epilogue = {args.output, args.tokens};

    // Weights do not depend on the previous kernel, so the ring fills while that still runs.
    const int my_steps = range.end - range.begin - warp.along_k;
    const bool spare = (tiling.experiment & 2) && place.row_block >= tiling.row_blocks;
    const RecordSource source = {args.records +
                                     record_offset(spare ? warp.along_rows * TILES : tile,
                                                   range.begin + warp.along_k, args.steps),

                                 tile * TILE_ROWS < args.output.rows || spare
                                     ? (int)((u32)(my_steps + warp.k_warps - 1) / warp.k_warps)
                                     : 0};

    WeightRing<TILES> ring(tiling, warp);
    ring.fill(source);
    if (SPLIT && warp.thread == 0)
        cluster.init(), publish_barriers();
    if (SPLIT)
        cluster.open_inbox();
    if (warp.along_k == 0 && warp.lane < TILES)
        epilogue.prefetch_row((tile + warp.lane) * TILE_ROWS);

    InputRing<FUSED, OCTETS == 1> input(
        args, warp, range,
        (const u8 *)args.input.data + first_token * args.input.stride * (FUSED ? INPUT_BYTES : 2),
        tokens);
    // Rows past the last token repeat it in the narrow tiles, whose ring has no room for them.
    const int my_column = warp.along_k * RECORD_COLUMNS * 2 + warp.lane / 8 * 16;
    const auto row_of = [&](int octet) {
        const int token = octet * OCTET + warp.lane % 8;
        return (OCTETS <= 2 ? min(token, tokens - 1) : token) * input.row_bytes + my_column;
    };
    MmaMultiplier<TILES, OCTETS, SPEC_SCALE_SUMS> multiplier;
    int round = 0;

    wait_for_previous_kernel();
    input.for_each_chunk(
        [&] {
            if (!(tiling.experiment & 4))
                let_next_kernel_start();
            if (SPLIT)
                cluster.wait_for_inboxes();
        },
        [&](u32 address) {
            NO_UNROLL
            for (const int end = min(round + tiling.chunk_rounds, source.rounds); round < end;
                 round++) {
                multiplier.load(ring.wait(), warp.lane);
                multiplier.multiply([&](int octet) { return address + row_of(octet); },
                                    input.term_bytes);
                ring.refill(source, round);
                address += warp.k_warps * RECORD_COLUMNS * 2;
            }
        });
    if (tiling.experiment & 4)
        let_next_kernel_start();

    if (OCTETS > 2 && warp.k_warps == 1 && !SPLIT) {
        UNROLL
        for (int i = 0; i < TILES; i++)
            epilogue.finish(multiplier.totals[i], tile + i, first_token, warp.lane);
        return;
    }
    add_across_warps(multiplier.totals, tiling, warp, tokens, [&](int unit, Unit(&sum)[1]) {
        if (SPLIT)
            cluster.send(warp.along_rows * TILES * OCTETS + unit, sum[0], warp.lane);
        else
            epilogue.finish(sum, tile + unit / OCTETS, first_token + unit % OCTETS * OCTET,
                            warp.lane);
    });
    if (SPLIT)
        cluster.finish(epilogue, block_tile, first_token, warp.index, warp.count, warp.lane);
}
