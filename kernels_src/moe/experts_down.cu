// The second product of a few tokens' experts and their weighted sum, without a sort. A block owns
// TILES tiles of one token. Each slot's K is cut into parts, which the warps take in turn.
#include "gemm/mma_sync/mainloop.cuh"
#include "moe/routing.cuh"

constexpr int BLOCK_ROWS = TILES * TILE_ROWS;

// The slot after the last is the shared expert's.
struct Slots {
    int experts[SLOTS + 1];
    float weights[SLOTS + 1];
};

// By one warp. A kernel that SELECTS follows experts_up, so by the rule in ptx.cuh the scores are
// complete: it may select, and fetch weights, before its wait.
DEVICE void find_slots(Slots &slots, const experts_down_args &all, bool selects, int token,
                       int lane)
{
    const route &route = all.route;
    int id = 0;
    float weight = 1;
    if (selects) {
        Selection selection(route, lane);
        selection.choose_and_weigh(token);
        id = selection.id(0), weight = selection.weights[0];
    } else if (lane < SLOTS) {
        id = route.ids[token * SLOTS + lane];
        weight = load_number<WEIGHT_TYPE>(route.weights, token * SLOTS + lane);
    }
    const int expert = in_bank(route, id);
    if (lane < SLOTS)
        slots.experts[lane] = expert, slots.weights[lane] = expert < 0     ? 0
                                                            : all.weighted ? weight
                                                                           : 1;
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

// What joins one output of the routed experts. A thread loads it early, and uses it at the end.
class Addends {
    SharedWeight weight;
    Pending<OUTPUT_TYPE> shared, residual;

  public:
    DEVICE void load(const layer_output &to, int token, int row, bool wanted)
    {
        weight.load(to, token);
        shared.load(wanted && to.shared, to.shared, token * to.shared_stride + row);
        residual.load(wanted && to.residual, to.residual, token * to.residual_stride + row);
    }

    // `sums` points at the row's sum of the first item.
    DEVICE float add_up(const experts_down_args &all, const Slots &slots, const float *sums) const
    {
        float total = 0, products[SLOTS];
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++, sums += BLOCK_ROWS)
            products[slot] = *sums;
        NO_UNROLL
        for (int part = 1; part < all.parts[ROUTED]; part++) {
            UNROLL
            for (int slot = 0; slot < SLOTS; slot++, sums += BLOCK_ROWS)
                products[slot] += *sums;
        }
        UNROLL
        for (int slot = 0; slot < SLOTS; slot++)
            total = fmaf(slots.weights[slot], rounded<OUTPUT_TYPE>(products[slot]), total);
        if (all.to.shared || all.parts[SHARED])
            total = fmaf(weight.value(all.to),
                         shared.value() + add_parts(sums, BLOCK_ROWS, all.parts[SHARED]), total);
        return total + residual.value();
    }
};

extern "C" __global__ void experts_down(const __grid_constant__ experts_down_args all)
{
    __shared__ Slots slots;
    const Warp warp;
    const int token = blockIdx.y, tile = blockIdx.x * TILES, row = tile * TILE_ROWS + threadIdx.x;
    const bool finishes = threadIdx.x < BLOCK_ROWS && row < all.to.width;
    const int items = SLOTS * all.parts[ROUTED] + all.parts[SHARED];
    float *sums = (float *)(shared_memory + all.products[ROUTED].tiling.reduce_at); // [item][row]
    WarpWeightRing weights(all.products[ROUTED].tiling, warp,
                           weight_policy(all.products[ROUTED].tiling));
    // Later blocks start when the route has been recorded, and reading it is quicker.
    const bool selects = SELECTS && blockIdx.y * gridDim.x + blockIdx.x < all.first_wave;
    if (!selects)
        wait_for_previous_kernel();
    if (warp.index == 0)
        find_slots(slots, all, selects, token, warp.lane);
    __syncthreads();

    // The wait lies within the first iteration, so that little but loading the input follows it. A
    // warp without an item runs that iteration too. Its sums, like a skipped slot's, are zero.
    Addends addends;
    int index = warp.index;
    NO_UNROLL
    do {
        const Item item(all, min(index, items - 1));
        const int expert = index < items ? uniform(slots.experts[item.slot]) : -1;
        gemm_args args = all.products[item.shared];
        const i64 offset = max(expert, 0) * args.expert_bytes;
        KRange range(args.tiling, item.part);
        range.count = expert < 0 ? 0 : range.count;
        weights.start(args.records + offset + record_offset(tile, range.begin, args.k_tiles),
                      range.count);
        args.input = of_expert(args.input, offset), args.output = of_expert(args.output, offset);
        args.output.biases = item.part ? nullptr : args.output.biases;
        const auto epilogue_of = [&](int i) {
            return Epilogue(args.output, tile + i, 0, expert >= 0, warp.lane);
        };
        const Epilogue first = epilogue_of(0);
        if (TILES > 1 && warp.lane < TILES)
            Epilogue::prefetch_tile(args.output, tile + warp.lane);
        SliceInputRing input(args, warp, range, item.shared ? token : token * SLOTS + item.slot, 1);

        wait_for_previous_kernel();
        input.start();
        let_next_kernel_start();
        if (index < (BLOCK_ROWS + 31) / 32)
            addends.load(all.to, token, row, finishes);
        MmaMainloop mainloop;
        mainloop.multiply(weights, input, range.count, warp.lane);
        UNROLL
        for (int i = 0; i < TILES; i++) {
            const float2 values = (i ? epilogue_of(i) : first).values(mainloop.totals[i][0], 0);
            if (warp.lane % 4 == 0 && index < items)
                *(float2 *)&sums[index * BLOCK_ROWS + i * TILE_ROWS + warp.lane / 2] = values;
        }
    } while ((index += WARPS) < items);

    __syncthreads();
    if (finishes)
        store_number<OUTPUT_TYPE>(all.to.output, token * all.to.output_stride + row,
                                  addends.add_up(all, slots, sums + threadIdx.x));
}
