// Selects experts, a warp for each token; or, in a single block, sorts the pairs by expert; or
// both.
#include "routing.cuh"

constexpr bool SORTS = SPEC_SORTS;
constexpr int WARPS = route_warps(SELECTS, SORTS), THREADS = 32 * WARPS;

// The sum of the lanes before this one.
DEVICE int sum_before(int value, int lane)
{
    int sum = value;
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
        const int other = __shfl_up_sync(~0u, sum, distance);
        sum += lane >= distance ? other : 0;
    }
    return sum - value;
}

// One warp cuts each expert's rows into tiles. All tables agree on where those rows start.
DEVICE void list_tiles(const tile_table &table, int experts, const int *counts, int *starts,
                       int lane)
{
    const auto padded = [](int count) {
        return (count + EXPERT_ROW_ALIGNMENT - 1) & -EXPERT_ROW_ALIGNMENT;
    };
    const int each = (experts + 31) / 32, first = lane * each, end = min(first + each, experts);
    int rows = 0, tiles = 0;
    for (int expert = first; expert < end; expert++) {
        rows += padded(counts[expert]);
        for (int done = 0; done < counts[expert]; done += table.tile_tokens)
            tiles++;
    }
    int row = sum_before(rows, lane), tile = sum_before(tiles, lane);
    for (int expert = first; expert < end; expert++) {
        if (starts)
            starts[expert] = row;
        for (int done = 0; done < counts[expert]; done += table.tile_tokens)
            table.tiles[tile++] = {expert, row + done,
                                   row + min(done + table.tile_tokens, counts[expert])};
        row += padded(counts[expert]);
    }
    for (tile = __shfl_sync(~0u, tile, 31) + lane; tile < table.room; tile += 32)
        table.tiles[tile] = {};
}

// Atomics decide the order of an expert's rows, on which no result depends.
DEVICE void sort(const route_args &args, int *counts, int *starts, int warp, int lane)
{
    constexpr int BATCH = SELECTS ? 4 : 16; // pairs that a thread holds
    const int pairs = args.route.tokens * SLOTS;
    int experts[BATCH], places[BATCH];
    const auto read_experts = [&](int first) {
        UNROLL
        for (int i = 0; i < BATCH; i++)
            experts[i] = first + i * THREADS < pairs
                             ? in_bank(args.route, args.route.ids[first + i * THREADS])
                             : -1;
    };
    // The last batch stays in registers, and the others wait in `pair_rows`.
    int first = threadIdx.x;
    for (;; first += BATCH * THREADS) {
        read_experts(first);
        UNROLL
        for (int i = 0; i < BATCH; i++)
            places[i] = experts[i] < 0 ? 0 : atomicAdd(&counts[experts[i]], 1);
        if (first + BATCH * THREADS >= pairs)
            break;
        UNROLL
        for (int i = 0; i < BATCH; i++)
            args.pair_rows[first + i * THREADS] = places[i];
    }
    __syncthreads();
    if (warp < args.table_count)
        list_tiles(args.tables[warp], args.route.experts, counts, warp ? nullptr : starts, lane);
    __syncthreads();
    for (;;) {
        UNROLL
        for (int i = 0; i < BATCH; i++)
            if (first + i * THREADS < pairs)
                args.pair_rows[first + i * THREADS] =
                    experts[i] < 0 ? -1 : starts[experts[i]] + places[i];
        if ((first -= BATCH * THREADS) < 0)
            return;
        read_experts(first);
        UNROLL
        for (int i = 0; i < BATCH; i++)
            places[i] = args.pair_rows[first + i * THREADS];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    route_tokens(const __grid_constant__ route_args args)
{
    __shared__ int counts[SORTS ? MAX_EXPERTS : 1], starts[SORTS ? MAX_EXPERTS : 1];
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    for (int expert = threadIdx.x; SORTS && expert < args.route.experts; expert += THREADS)
        counts[expert] = 0;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if constexpr (SELECTS) {
        for (i64 token = (i64)blockIdx.x * WARPS + warp; token < args.route.tokens;
             token += WARPS) {
            Selection selection(args.route, token, SLOTS, lane);
            selection.weigh();
            selection.store(token);
            if (!SORTS)
                break;
        }
    }
    if constexpr (SORTS) {
        __syncthreads();
        sort(args, counts, starts, warp, lane);
    }
}
