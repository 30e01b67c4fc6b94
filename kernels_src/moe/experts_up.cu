// The first product of a few tokens' experts, without a sort: every slot reads its own weights.
// The grid is (block of rows, slot, token), and further slots hold the shared expert's rows.
#include "gemm/mma_sync/block_reduce.cuh"
#include "gemm/mma_sync/mainloop.cuh"
#include "moe/routing.cuh"

struct Slot {
    int id;
    float weight;
};

// With all threads. Each block selects for itself, and only as far as its own slot. One warp does
// it, as all would only queue for the same lines of L2.
DEVICE Slot find_slot(const route &route, Selection &selection, int token, int slot,
                      const Warp &warp)
{
    if constexpr (!SELECTS) {
        const int pair = token * SLOTS + slot;
        return {route.ids[pair],
                Config::weighs_input ? load_number<WEIGHT_TYPE>(route.weights, pair) : 1};
    } else {
        __shared__ Slot found;
        const bool records_route = slot == SLOTS - 1 && blockIdx.x == 0;
        if (warp.index == 0) {
            selection.choose(Config::weighs_input ? SLOTS : slot + 1);
            if (Config::weighs_input || records_route)
                selection.weigh();
            if (warp.lane == slot)
                found = {selection.id(0), selection.weights[0]};
            if (records_route)
                selection.store(token);
        }
        __syncthreads();
        return found;
    }
}

extern "C" __global__ void experts_up(const __grid_constant__ experts_up_args all)
{
    const Warp warp;
    const int slot = blockIdx.y, token = blockIdx.z;
    const bool shared = slot >= SLOTS;
    gemm_args args = all.products[shared];
    const int row_block = (shared ? (slot - SLOTS) * gridDim.x : 0) + blockIdx.x;
    const int tile = row_block * TILES;
    KRange range(args.tiling, warp.k_slice);
    const u8 *records = args.records + record_offset(tile * TILE_ROWS < args.output.rows ? tile : 0,
                                                     range.begin, args.k_tiles);
    WarpWeightRing weights(args.tiling, warp, weight_policy(args.tiling));
    if (row_block >= args.tiling.row_blocks)
        range.count = 0;
    if (shared)
        weights.start(records, range.count);
    Selection selection(all.route, warp.lane);
    const u8 *first_score = selection.first_score(token);
    if (SELECTS && warp.lane < EXPERTS) // it has the address worked out before the wait
        prefetch_to_l2(first_score);
    if (SELECTS && all.route.padding != nullptr && threadIdx.x == 0)
        prefetch_to_l2(all.route.padding + token);
    prefetch_norm_weight<WARPS>(args.input);

    const auto start_expert = [&] {
        const Slot mine = find_slot(all.route, selection, token, slot, warp);
        const int expert = uniform(in_bank(all.route, mine.id));
        if (expert < 0) // its sums stay zero, and so does every activation of them
            range.count = 0, args.output.row_scales = args.output.biases = nullptr;
        const i64 offset = max(expert, 0) * args.expert_bytes;
        weights.start(records + offset, range.count);
        args.input = of_expert(args.input, offset), args.output = of_expert(args.output, offset);
        return expert < 0 ? 0 : mine.weight;
    };
    const auto wait_and_load_scores = [&] {
        wait_for_previous_kernel();
        if (SELECTS && warp.index == 0)
            selection.load(first_score), selection.load_padding(token);
        let_next_kernel_start();
    };
    // Once all blocks ask for weights, any other load takes microseconds. So the input comes first,
    // unless each expert has its own order of columns.
    float input_weight = 1;
    if constexpr (Config::gather) {
        wait_and_load_scores();
        input_weight = shared ? 1 : start_expert();
    }
    SliceInputRing input(args, warp, range, token, 1);
    if constexpr (!Config::gather)
        wait_and_load_scores();
    input.start();
    if constexpr (!Config::gather)
        input_weight = shared ? 1 : start_expert();

    const int row = shared ? token : token * SLOTS + slot;
    const Epilogue epilogue(args.output, tile + warp.k_slice, row,
                            warp.k_slice < TILES ? row + 1 : 0, warp.lane);
    const auto extras = epilogue.fetch(0);
    MmaMainloop mainloop;
    mainloop.multiply(weights, input, range.count, warp.lane);

    static_assert(TILES <= K_SLICES && ROW_WARPS == 1);
    const bool live = warp.lane % 4 == 0;
    const BlockReduce reduce(mainloop.totals, args.tiling, warp, live);
    if (!live || warp.k_slice >= TILES)
        return;
    AccumFragment sums = {};
    reduce.add(sums, warp.k_slice);
    if constexpr (Config::weighs_input)
        sums[0] *= input_weight, sums[2] *= input_weight;
    epilogue.finish_fragment(sums, extras, 0);
}
