// The batched kernel for Hopper, with WARPGROUPS consumer warpgroups and one producer warpgroup.
// Blocks are persistent and walk over several work tiles, unless they split the K of one.
// The file that includes this one defines Mainloop.
#pragma once

#include "gemm/wgmma/cluster_reduce.cuh"
#include "gemm/wgmma/staged_store.cuh"

// Returns false for a split-K block that has no work tile.
template <class Visit>
DEVICE bool for_each_work_tile(const gemm_args &args, WorkTile work, Visit visit)
{
    if constexpr (REDUCES) {
        if (Config::grouped && !work.token_end)
            return false;
        visit(work);
        return true;
    }
    NO_UNROLL
    for (u32 index = blockIdx.x; work.token_end;) {
        // A grouped GEMM reads its work tiles from memory, so it asks for the next one early.
        if constexpr (!Config::grouped)
            visit(work);
        const WorkTile next = tile_at(args, index += gridDim.x);
        if constexpr (Config::grouped)
            visit(work);
        work = next;
    }
    return true;
}

extern "C" __global__ void __launch_bounds__((WARPGROUPS + 1) * WARPGROUP_THREADS, Config::blocks)
    gemm_wgmma(const __grid_constant__ wgmma_args all)
{
    const gemm_args &args = all.gemm;
    const gemm_tiling &tiling = args.tiling;
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    const int k_slice = K_SLICES > 1 ? (u32)warp / ROW_WARPS % K_SLICES : 0,
              row_warp = (u32)warp % ROW_WARPS;
    ClusterReduce cluster(tiling);
    const KRange range(tiling, cluster.rank);
    const Barrier barriers = {shared_address(shared_memory) + tiling.barriers_at};
    TmaWeightRing weight_ring(0, tiling.weight_stages, barriers[2], k_slice);
    TmaInputRing input_ring(tiling.input_at, tiling.input_stages,
                            barriers[2 + 2 * tiling.weight_stages], k_slice);
    StagedStore staged_store(tiling, barriers);
    const WorkTile first = tile_at(args, Config::is_split_k ? cluster_index() : blockIdx.x);
    if (elect_one()) {
        weight_ring.init(warp);
        input_ring.init(warp);
        if (Config::is_split_k && warp == WARPS + 3)
            cluster.init();
        if (Config::staged_store && warp == WARPS + 3)
            staged_store.init();
        publish_barriers();
    }
    __syncthreads();
    // The cluster's barrier says that all reduce buffers are ready.
    if (Config::is_split_k && !cluster.opens_late())
        cluster_arrive();

    if (warp >= WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(+PRODUCER_REGISTERS));
        if (warp == WARPS && elect_one()) {
            for_each_work_tile(
                args, first, [&](WorkTile work) { load_weights(weight_ring, args, work, range); });
        } else if (warp == WARPS + 1 && elect_one()) {
            if (!Config::grouped && (u32)args.tokens % TOKENS)
                prefetch_tensor_map(all.input_maps[SHORT_TILE]);
            if (Config::grouped || args.tokens >= TOKENS)
                prefetch_tensor_map(all.input_maps[WHOLE_TILE]);
            prefetch_later_weights(args.prefetch);
            wait_for_previous_kernel();
            let_next_kernel_start();
            for_each_work_tile(args, first, [&](WorkTile work) {
                load_input(input_ring, all, work.first_token, range);
            });
        } else if (Config::staged_store && warp >= WARPS + 2) {
            for_each_work_tile(args, first, [&](WorkTile work) {
                staged_store.drain(args.output, work, threadIdx.x % StagedStore::STORE_THREADS);
            });
        }
        __syncwarp();
        if (Config::is_split_k)
            cluster.wait_for_buffers();
        return;
    }

    asm volatile(
        "setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(wgmma_registers(WARPGROUPS, Config::blocks)));
    const int my_k_tiles = (u32)(range.count - k_slice + K_SLICES - 1) / K_SLICES;
    cluster.find_owner(k_slice, row_warp, lane);
    wait_for_previous_kernel();
    const bool worked = for_each_work_tile(args, first, [&](WorkTile work) {
        Mainloop mainloop(weight_ring, input_ring, row_warp, lane);
        const int tile = first_band_of(tiling, work) * BAND_TILES + mainloop.first_tile();
        gemm_output output = of_expert(args.output, work.expert_offset);
        if (lane < WARP_TILES)
            Epilogue::prefetch_tile(output, tile + lane * Mainloop::TILE_DISTANCE);
        mainloop.set_rows(output, tile);
        mainloop.multiply(my_k_tiles, work.token_end - work.first_token);
        if constexpr (REDUCES)
            if (!cluster.add(mainloop.totals))
                return;
        if constexpr (Config::staged_store)
            staged_store.open(output, work);
        UNROLL
        for (int i = 0; i < WARP_TILES; i++)
            Epilogue(output, tile + i * Mainloop::TILE_DISTANCE,
                     work.first_token + mainloop.first_token(), work.token_end, mainloop.lane())
                .finish(mainloop.totals[i]);
        if constexpr (Config::staged_store)
            staged_store.close();
    });
    if (!worked)
        cluster.wait_for_buffers();
}
