// The batched kernel for Hopper. WARPGROUPS warpgroups multiply TILES bands each, and one more
// loads. A block walks over several places of the output, unless it shares the K of one.
#include "cluster_sum.cuh"

constexpr int WARPS = WARPGROUPS * 4, TEAM_WARPS = WARPS / TEAMS;

// Returns false for a block that shares K and has no place.
template <class Visit>
DEVICE bool for_each_place(const gemm_args &args, Visit visit)
{
    u32 index = SPLIT ? cluster_index() : blockIdx.x;
    if constexpr (SHARES_K) {
        const Place only = place_of<SPEC_GROUPED, TOKENS>(args, index);
        if (SPEC_GROUPED && !only.token_end)
            return false;
        visit(only);
        return true;
    }
    NO_UNROLL
    for (Place place = place_of<SPEC_GROUPED, TOKENS>(args, index); place.token_end;) {
        // Asked for early, as a sorted place comes from memory.
        const Place next = place_of<SPEC_GROUPED, TOKENS>(args, index += gridDim.x);
        visit(place);
        place = next;
    }
    return true;
}

extern "C" __global__ void __launch_bounds__((WARPGROUPS + 1) * WARPGROUP_THREADS, SPEC_BLOCKS)
    gemm_wgmma(const __grid_constant__ wgmma_args all)
{
    const gemm_args &args = all.gemm;
    const gemm_tiling &tiling = args.tiling;
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    const int team = TEAMS > 1 ? (u32)warp / TEAM_WARPS % TEAMS : 0,
              member = (u32)warp % TEAM_WARPS;
    const ClusterSum cluster(tiling, team, member, lane);
    const StepRange range(tiling, cluster.rank);
    const Barrier barriers = {shared_address(shared_memory) + tiling.barriers_at};
    WeightRing weight_ring(0, tiling.weight_stages, barriers[1], team);
    InputRing input_ring(tiling.input_at, tiling.input_stages,
                         barriers[1 + 2 * tiling.weight_stages], team);
    if (warp == 0)
        weight_ring.init(lane);
    else if (warp == 1)
        input_ring.init(lane);
    else if (SPLIT && warp == 2 && lane == 0)
        cluster.init();
    publish_barriers();
    __syncthreads();
    // The cluster's barrier says that all inboxes are open.
    if (SPLIT && (warp >= WARPS || !cluster.opens_late()))
        cluster_arrive();

    if (warp >= WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(+LOADER_REGISTERS));
        if (warp == WARPS && elect_one()) {
            for_each_place(args,
                           [&](Place place) { load_weights(weight_ring, args, place, range); });
        } else if (warp == WARPS + 1 && elect_one()) {
            prefetch_tensor_map(all.input_maps[SPEC_GROUPED ? WHOLE_TILE : LAST_TILE]);
            if (!SPEC_GROUPED && tiling.token_blocks > 1)
                prefetch_tensor_map(all.input_maps[WHOLE_TILE]);
            wait_for_previous_kernel();
            let_next_kernel_start();
            for_each_place(
                args, [&](Place place) { load_input(input_ring, all, place.first_token, range); });
        }
        __syncwarp();
        if (SPLIT)
            cluster_wait();
        return;
    }

    asm volatile(
        "setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(wgmma_registers(WARPGROUPS, SPEC_BLOCKS)));
    const int my_tile = member / 4 * TILES * BAND_TILES + member % 4;
    const int my_steps = (u32)(range.count - team + TEAMS - 1) / TEAMS;
    wait_for_previous_kernel();
    const bool worked = for_each_place(args, [&](Place place) {
        const int tile = place.row_block * BLOCK_BANDS * BAND_TILES + my_tile;
        const gemm_output output = of_expert(args.output, place.expert_offset);
        if (lane < TILES)
            Epilogue::prefetch_tile(output, tile + lane * BAND_TILES);
        WgmmaMultiplier multiplier(weight_ring, input_ring, my_tile, lane);
        multiplier.multiply(my_steps, place.token_end - place.first_token);
        if constexpr (SHARES_K)
            if (!cluster.add(multiplier.totals))
                return;
        UNROLL
        for (int i = 0; i < TILES; i++)
            Epilogue(output, tile + i * BAND_TILES, place.first_token, place.token_end, lane)
                .finish(multiplier.totals[i]);
    });
    if (!worked)
        cluster.wait_for_inboxes();
}
