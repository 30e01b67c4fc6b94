// The batched kernel for Hopper. WARPGROUPS warpgroups multiply, and one more loads.
// A block walks over several places of the output, unless it shares the K of one.
#include "gemm/wgmma/cluster_reduce.cuh"
#include "gemm/wgmma/staged_store.cuh"

#if SPEC_SWAPPED
#include "gemm/wgmma/swapped_mainloop.cuh"
using Multiplier = SwappedMultiplier;
#else
#include "gemm/wgmma/mainloop.cuh"
using Multiplier = WgmmaMultiplier;
#endif

constexpr int WARPS = WARPGROUPS * 4, TEAM_WARPS = WARPS / TEAMS;

// Returns false for a block that shares K and has no place.
template <class Visit>
DEVICE bool for_each_place(const gemm_args &args, Place place, Visit visit)
{
    if constexpr (SHARES_K) {
        if (SPEC_GROUPED && !place.token_end)
            return false;
        visit(place);
        return true;
    }
    NO_UNROLL
    for (u32 index = blockIdx.x; place.token_end;) {
        // A sorted place comes from memory, so the next one is asked for early.
        if constexpr (!SPEC_GROUPED)
            visit(place);
        const Place next = place_of<SPEC_GROUPED, TOKENS>(args, index += gridDim.x);
        if constexpr (SPEC_GROUPED)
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
    ClusterSum cluster(tiling);
    const StepRange range(tiling, cluster.rank);
    const Barrier barriers = {shared_address(shared_memory) + tiling.barriers_at};
    WeightRing weight_ring(0, tiling.weight_stages, barriers[2], team);
    InputRing input_ring(tiling.input_at, tiling.input_stages,
                         barriers[2 + 2 * tiling.weight_stages], team);
    Outbox outbox(tiling, barriers);
    const Place first = place_of<SPEC_GROUPED, TOKENS>(args, SPLIT ? cluster_index() : blockIdx.x);
    if (elect_one()) {
        weight_ring.init(warp);
        input_ring.init(warp);
        if (SPLIT && warp == WARPS + 3)
            cluster.init();
        if (OUTBOX && warp == WARPS + 3)
            outbox.init();
        publish_barriers();
    }
    __syncthreads();
    // The cluster's barrier says that all inboxes are open.
    if (SPLIT && !cluster.opens_late())
        cluster_arrive();

    if (warp >= WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(+LOADER_REGISTERS));
        if (warp == WARPS && elect_one()) {
            for_each_place(args, first,
                           [&](Place place) { load_weights(weight_ring, args, place, range); });
        } else if (warp == WARPS + 1 && elect_one()) {
            if (!SPEC_GROUPED && (u32)args.tokens % TOKENS)
                prefetch_tensor_map(all.input_maps[SHORT_TILE]);
            if (SPEC_GROUPED || args.tokens >= TOKENS)
                prefetch_tensor_map(all.input_maps[WHOLE_TILE]);
            prefetch_later_weights(args.prefetch);
            wait_for_previous_kernel();
            let_next_kernel_start();
            for_each_place(args, first, [&](Place place) {
                load_input(input_ring, all, place.first_token, range);
            });
        } else if (OUTBOX && warp >= WARPS + 2) {
            for_each_place(args, first, [&](Place place) {
                outbox.carry(args.output, place, threadIdx.x % Outbox::CARRIERS);
            });
        }
        __syncwarp();
        if (SPLIT)
            cluster.wait_for_inboxes();
        return;
    }

    asm volatile(
        "setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(wgmma_registers(WARPGROUPS, SPEC_BLOCKS)));
    const int my_steps = (u32)(range.count - team + TEAMS - 1) / TEAMS;
    cluster.find_owner(team, member, lane);
    wait_for_previous_kernel();
    const bool worked = for_each_place(args, first, [&](Place place) {
        Multiplier multiplier(weight_ring, input_ring, member, lane);
        const int tile = first_band_of(tiling, place) * BAND_TILES + multiplier.first_tile();
        gemm_output output = of_expert(args.output, place.expert_offset);
        if (lane < WARP_TILES)
            Epilogue::prefetch_tile(output, tile + lane * Multiplier::TILE_DISTANCE);
        multiplier.multiply(my_steps, place.token_end - place.first_token);
        if constexpr (SHARES_K)
            if (!cluster.add(multiplier.totals))
                return;
        if constexpr (OUTBOX)
            outbox.open(output, place);
        UNROLL
        for (int i = 0; i < WARP_TILES; i++)
            Epilogue(output, tile + i * Multiplier::TILE_DISTANCE,
                     place.first_token + multiplier.first_token(), place.token_end,
                     multiplier.lane())
                .finish(multiplier.totals[i]);
        if constexpr (OUTBOX)
            outbox.close();
    });
    if (!worked)
        cluster.wait_for_inboxes();
}
