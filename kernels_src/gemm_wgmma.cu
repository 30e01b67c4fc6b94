// The batched kernel for Hopper. WARPGROUPS warpgroups multiply TILES bands each, and one more
// loads. A block walks over several places of the output, or a cluster shares the K of one.
#include "wgmma_multiplier.cuh"

constexpr int WARPS = WARPGROUPS * 4, BLOCK_TILES = BLOCK_BANDS * BAND_TILES;

template <class Visit>
DEVICE void for_each_place(const gemm_tiling &tiling, Visit visit)
{
    const u32 places = tiling.row_blocks * tiling.token_blocks;
    NO_UNROLL
    for (u32 index = cluster_index(); index < places; index += gridDim.x) {
        visit(BlockPlace(tiling, index));
        if (SPLIT)
            break;
    }
}

extern "C" __global__ void __launch_bounds__((WARPGROUPS + 1) * WARPGROUP_THREADS, SPEC_BLOCKS)
    gemm_wgmma(const __grid_constant__ wgmma_args all)
{
    const gemm_args &args = all.gemm;
    const gemm_tiling &tiling = args.tiling;
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    const ClusterSum<OCTETS> cluster = {tiling, cluster_rank(), BLOCK_TILES * OCTETS};
    const StepRange range(tiling, cluster.rank);
    WeightRing weight_ring(0, tiling.weight_stages, cluster.filled()[1]);
    InputRing input_ring(tiling.input_at, tiling.input_stages,
                         cluster.filled()[1 + 2 * tiling.weight_stages]);
    if (warp == 0)
        weight_ring.init(lane);
    else if (warp == 1)
        input_ring.init(lane);
    else if (SPLIT && warp == 2 && lane == 0)
        cluster.init();
    publish_barriers();
    __syncthreads();
    // An inbox that lies over the rings opens only when they are drained.
    const bool opens_late = tiling.inbox_at == 0 && warp < WARPS;
    if (SPLIT && !opens_late)
        cluster.open_inbox();

    if (warp >= WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(+LOADER_REGISTERS));
        if (warp == WARPS && elect_one()) {
            for_each_place(tiling, [&](BlockPlace place) {
                load_weights(weight_ring, args, place.row_block * BLOCK_BANDS, range);
            });
        } else if (warp == WARPS + 1 && elect_one()) {
            prefetch_tensor_map(all.input_map);
            wait_for_previous_kernel();
            if (!(tiling.experiment & 4))
                let_next_kernel_start();
            for_each_place(tiling, [&](BlockPlace place) {
                load_input(input_ring, all, place.token_block * TOKENS, range);
            });
            if (tiling.experiment & 4)
                let_next_kernel_start();
        }
        __syncwarp();
        if (SPLIT)
            cluster.wait_for_inboxes();
        return;
    }

    asm volatile(
        "setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(wgmma_registers(WARPGROUPS, SPEC_BLOCKS)));
    const Epilogue epilogue = {args.output, args.tokens};
    const int my_tile = warp / 4 * TILES * BAND_TILES + warp % 4;
    wait_for_previous_kernel();
    for_each_place(tiling, [&](BlockPlace place) {
        const int block_tile = place.row_block * BLOCK_TILES,
                  first_token = place.token_block * TOKENS;
        if (lane < TILES)
            epilogue.prefetch_row((block_tile + my_tile + lane * BAND_TILES) * TILE_ROWS);
        WgmmaMultiplier multiplier(lane);
        NO_UNROLL
        for (int step = range.begin; step < range.end; step++)
            multiplier.multiply_step(weight_ring, input_ring, my_tile);
        multiplier.drain(input_ring);

        if (!SPLIT) {
            UNROLL
            for (int i = 0; i < TILES; i++)
                epilogue.finish(multiplier.totals[i], block_tile + my_tile + i * BAND_TILES,
                                first_token, lane);
            return;
        }
        if (opens_late)
            cluster.open_inbox();
        cluster.wait_for_inboxes();
        UNROLL
        for (int i = 0; i < TILES * OCTETS; i++)
            cluster.send((my_tile + i / OCTETS * BAND_TILES) * OCTETS + i % OCTETS,
                         multiplier.totals[i / OCTETS][i % OCTETS], lane);
        cluster.finish(epilogue, block_tile, first_token, warp, WARPS, lane);
    });
}
