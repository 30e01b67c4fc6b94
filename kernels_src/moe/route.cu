// Selects experts with a warp for each token, sorts the pairs by expert in one block, or both.
#include "moe/routing.cuh"

constexpr int WARPS = route_warps(SELECTS, Config::sorts), THREADS = 32 * WARPS;

// What an expert takes, or those before it: rows, and tiles of each table.
struct Extent {
    int of[1 + MAX_TILE_TABLES];
};

// With all threads, of which only `busy` warps have anything to add. Finds what the threads before
// this one take, counting on from `total`, and adds what all take to that.
DEVICE Extent add_up(const Extent &mine, Extent &total, int busy, int warp, int lane)
{
    __shared__ int of_warps[1 + MAX_TILE_TABLES][32];
    Extent before = total;
    UNROLL
    for (int i = 0; i <= MAX_TILE_TABLES && warp < busy; i++) {
        const int within = sum_before(mine.of[i], lane);
        before.of[i] += within;
        if (lane == 31)
            of_warps[i][warp] = within + mine.of[i];
    }
    __syncthreads();
    UNROLL
    for (int i = 0; i <= MAX_TILE_TABLES && warp < busy; i++) {
        const int theirs = lane < busy ? of_warps[i][lane] : 0;
        before.of[i] += __reduce_add_sync(~0u, lane < warp ? theirs : 0);
        total.of[i] += __reduce_add_sync(~0u, theirs);
    }
    return before;
}

// With all threads. Each cuts an expert's rows into tiles, and turns its count into its first row.
DEVICE void list_tiles(const route_args &args, int *counts, int warp, int lane)
{
    Extent total = {};
    __syncthreads();
    NO_UNROLL
    for (int first = 0; first < args.route.experts; first += THREADS) {
        const int expert = first + threadIdx.x,
                  count = expert < args.route.experts ? counts[expert] : 0;
        Extent mine = {(count + EXPERT_ROW_ALIGNMENT - 1) & -EXPERT_ROW_ALIGNMENT};
        UNROLL
        for (int i = 0; i < MAX_TILE_TABLES && i < args.table_count; i++) {
            NO_UNROLL
            for (int done = 0; done < count; done += args.tables[i].tile_tokens)
                mine.of[1 + i]++;
        }
        const Extent before =
            add_up(mine, total, min((args.route.experts - first + 31) / 32, WARPS), warp, lane);
        const int row = counts[expert] = before.of[0];
        UNROLL
        for (int i = 0; i < MAX_TILE_TABLES && count; i++) {
            const tile_table &table = args.tables[i];
            NO_UNROLL
            for (int tile = 0, done = 0; tile < mine.of[1 + i]; tile++, done += table.tile_tokens)
                table.tiles[before.of[1 + i] + tile] = {expert, row + done,
                                                        row + min(done + table.tile_tokens, count)};
        }
        __syncthreads();
    }
    // The first warp alone is sure to know the totals.
    UNROLL
    for (int i = 0; i < MAX_TILE_TABLES && warp == 0; i++) {
        NO_UNROLL
        for (int tile = total.of[1 + i] + lane; tile < args.tables[i].room; tile += 32)
            args.tables[i].tiles[tile] = {};
    }
}

// These call visit(pair, exists, id). A warp that has chosen has one token, if there is one.
template <class Visit>
DEVICE void for_each_chosen(const route &route, const Selection &chosen, int warp, int lane,
                            Visit visit)
{
    UNROLL
    for (int i = 0; i < LANE_SLOTS; i++)
        visit(warp * SLOTS + 32 * i + lane, warp < route.tokens && 32 * i + lane < SLOTS,
              chosen.id(i));
}

template <class Visit>
DEVICE void for_each_given(const route &route, int warp, int lane, Visit visit)
{
    constexpr int BATCH = 8; // loads in flight
    const int pairs = route.tokens * SLOTS;
    NO_UNROLL
    for (int first = warp * 32 * BATCH + lane; first < pairs; first += THREADS * BATCH) {
        int ids[BATCH];
        UNROLL
        for (int i = 0; i < BATCH; i++)
            ids[i] = route.ids[min(first + 32 * i, pairs - 1)];
        UNROLL
        for (int i = 0; i < BATCH; i++)
            visit(first + 32 * i, first + 32 * i < pairs, ids[i]);
    }
}

// Counts the pairs of each expert, and then hands out their rows. Skipped pairs share a counter.
// Atomics decide the order of an expert's rows, on which no result depends.
DEVICE void sort(const route_args &args, const Selection &chosen, int *counts, int warp, int lane)
{
    const route &route = args.route;
    const auto counter = [&](bool exists, int id) {
        return min(exists ? (u32)in_bank(route, id) : ~0u, (u32)MAX_EXPERTS);
    };
    const auto count = [&](int, bool exists, int id) {
        atomicAdd(&counts[counter(exists, id)], 1);
    };
    const auto assign_row = [&](int pair, bool exists, int id) {
        const int row = atomicAdd(&counts[counter(exists, id)], 1);
        store_if<4>(exists, args.pair_rows + pair, counter(exists, id) == MAX_EXPERTS ? -1 : row);
    };
    SELECTS ? for_each_chosen(route, chosen, warp, lane, count)
            : for_each_given(route, warp, lane, count);
    list_tiles(args, counts, warp, lane);
    SELECTS ? for_each_chosen(route, chosen, warp, lane, assign_row)
            : for_each_given(route, warp, lane, assign_row);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    route_tokens(const __grid_constant__ route_args args)
{
    __shared__ int counts[Config::sorts ? MAX_EXPERTS + 1 : 1];
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    if constexpr (Config::sorts) {
        for (int expert = threadIdx.x; expert <= MAX_EXPERTS; expert += THREADS)
            counts[expert] = 0;
        __syncthreads();
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    const i64 token = (i64)blockIdx.x * WARPS + warp;
    Selection selection(args.route, lane);
    if (SELECTS && token < args.route.tokens) {
        selection.choose_and_weigh(token);
        selection.store(token);
    }
    if constexpr (Config::sorts)
        sort(args, selection, counts, warp, lane);
}
