// The second product of a few tokens' experts and their weighted sum, without a sort. A block owns
// TILES tiles of one token. Each slot's K is cut into parts, which the warps take in turn.
#include "mma_multiplier.cuh"
#include "routing.cuh"

constexpr int BLOCK_ROWS = TILES * TILE_ROWS;

// The slot after the last is the shared expert's.
struct Slots {
    int experts[SLOTS + 1];
    float weights[SLOTS + 1];
};

// One warp. A kernel that SELECTS runs behind experts_up, which lets it start only after its own
// wait. The scores are complete by then, so it may select, and fetch weights, before waiting
// itself.
DEVICE void find_slots(Slots &slots, const experts_down_args &all, int token, int lane)
{
    const route &route = all.route;
    int id = 0;
    float weight = 1;
    if constexpr (SELECTS) {
        Selection selection(route, token, SLOTS, lane);
        selection.weigh();
        id = selection.ids[0], weight = selection.weights[0];
    } else if (lane < SLOTS) {
        id = route.ids[token * SLOTS + lane];
        weight = load_number<WEIGHT_TYPE>(route.weights, token * SLOTS + lane);
    }
    if (lane < SLOTS)
        slots.experts[lane] = in_bank(route, id), slots.weights[lane] = all.weighted ? weight : 1;
    slots.experts[SLOTS] = 0;
}

// A part of a slot.
struct Item {
    bool shared;
    int slot, part;

    DEVICE Item(const experts_down_args &all, int index)
        : shared(index >= SLOTS * all.parts[ROUTED]), slot(shared ? SLOTS : index % SLOTS),
          part(shared ? index - SLOTS * all.parts[ROUTED] : index / SLOTS)
    {
    }
};

DEVICE float add_parts(const float *first, int distance, int parts)
{
    float sum = 0;
    NO_UNROLL
    for (int part = 0; part < parts; part++)
        sum += first[part * distance];
    return sum;
}

extern "C" __global__ void experts_down(const __grid_constant__ experts_down_args all)
{
    __shared__ Slots slots;
    const Warp warp;
    const layer_output &to = all.to;
    const int token = blockIdx.y, tile = blockIdx.x * TILES;
    const int items = SLOTS * all.parts[ROUTED] + all.parts[SHARED];
    float *sums = (float *)(shared_memory + all.products[ROUTED].tiling.inbox_at); // [item][row]
    WeightRing weights(all.products[ROUTED].tiling, warp,
                       weight_policy(all.products[ROUTED].tiling));
    if constexpr (!SELECTS)
        wait_for_previous_kernel();
    if (warp.index == 0)
        find_slots(slots, all, token, warp.lane);
    __syncthreads();

    const auto start_weights = [&](const Item &item) {
        const gemm_args &args = all.products[item.shared];
        const int expert = uniform(slots.experts[item.slot]);
        StepRange range(args.tiling, item.part);
        range.count = expert < 0 ? 0 : range.count;
        weights.start(args.records + max(expert, 0) * args.expert_bytes +
                          record_offset(tile, range.begin, args.steps),
                      range.count);
        return range;
    };
    if (warp.index < items)
        start_weights(Item(all, warp.index));
    if constexpr (SELECTS)
        wait_for_previous_kernel();
    let_next_kernel_start();

    const int row = tile * TILE_ROWS + threadIdx.x;
    const bool finishes = threadIdx.x < BLOCK_ROWS && row < to.width;
    const float shared_weight = shared_expert_weight(to, token);
    const float shared = finishes && to.shared
                             ? load_number<OUTPUT_TYPE>(to.shared, token * to.shared_stride + row)
                             : 0;
    const float residual =
        finishes && to.residual
            ? load_number<OUTPUT_TYPE>(to.residual, token * to.residual_stride + row)
            : 0;

    NO_UNROLL
    for (int index = warp.index; index < items; index += WARPS) {
        const Item item(all, index);
        const int expert = uniform(slots.experts[item.slot]);
        if (index >= WARPS)
            start_weights(item);
        if (expert < 0)
            continue;
        gemm_args args = all.products[item.shared];
        args.input = of_expert(args.input, expert * args.expert_bytes);
        args.output = of_expert(args.output, expert * args.expert_bytes);
        args.output.biases = item.part ? nullptr : args.output.biases;
        const StepRange range(args.tiling, item.part);
        InputRing input(args, warp, range, item.shared ? token : token * SLOTS + item.slot, 1);
        input.start();
        if (warp.lane < TILES)
            Epilogue::prefetch_tile(args.output, tile + warp.lane);
        MmaMultiplier multiplier;
        multiplier.multiply(weights, input, range.count, warp.lane);
        UNROLL
        for (int i = 0; i < TILES; i++) {
            const float2 values =
                Epilogue(args.output, tile + i, 0, 1, warp.lane).values(multiplier.totals[i][0], 0);
            if (warp.lane % 4 == 0)
                *(float2 *)&sums[index * BLOCK_ROWS + i * TILE_ROWS + warp.lane / 2] = values;
        }
    }
    __syncthreads();
    if (!finishes)
        return;

    float total = 0;
    const float *mine = sums + threadIdx.x;
    float products[SLOTS] = {};
    NO_UNROLL
    for (int part = 0; part < all.parts[ROUTED]; part++, mine += SLOTS * BLOCK_ROWS) {
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++)
            products[slot] += slots.experts[slot] < 0 ? 0 : mine[slot * BLOCK_ROWS];
    }
    UNROLL
    for (int slot = 0; slot < SLOTS; slot++)
        if (slots.experts[slot] >= 0)
            total = fmaf(slots.weights[slot], rounded<OUTPUT_TYPE>(products[slot]), total);
    if (to.shared || all.parts[SHARED])
        total = fmaf(shared_weight, shared + add_parts(mine, BLOCK_ROWS, all.parts[SHARED]), total);
    store_number<OUTPUT_TYPE>(to.output, token * to.output_stride + row, total + residual);
}
