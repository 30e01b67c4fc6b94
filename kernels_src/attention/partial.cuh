// Joining the softmaxes over parts of the positions, always in the same order. An item is four
// columns of a query row, and belongs to one thread.
#pragma once

#include "attention/sequence.cuh"

constexpr int ROW_ITEMS = HEAD_SIZE / 4;
constexpr float LOG2_E = 1.44269504f;
constexpr float NO_SCORE = -1e30f; // the top of no positions; finite, so that differences are too

DEVICE float power_of_two(float exponent)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}

// Joins part(first), part(first + lanes) and so on below `count`, which are at most EACH, and then
// what each of `lanes` neighbouring lanes has. That is a power of two, and the whole warp takes
// part.
template <int EACH, class Part>
DEVICE partial merge(int count, int lanes, Part part)
{
    const int first = threadIdx.x & (lanes - 1);
    partial parts[EACH], all = {{}, NO_SCORE, 0};
    UNROLL
    for (int i = 0; i < EACH; i++) {
        parts[i] = part(min(first + i * lanes, count - 1)); // a branch would serialize the loads
        all.top = fmaxf(all.top, parts[i].top);
    }
    NO_UNROLL
    for (int distance = 1; distance < lanes; distance *= 2)
        all.top = fmaxf(all.top, __shfl_xor_sync(~0u, all.top, distance));
    UNROLL
    for (int i = 0; i < EACH; i++) {
        const float factor = first + i * lanes < count ? power_of_two(parts[i].top - all.top) : 0;
        UNROLL
        for (int column = 0; column < 4; column++)
            all.sums[column] = fmaf(parts[i].sums[column], factor, all.sums[column]);
        all.total = fmaf(parts[i].total, factor, all.total);
    }
    NO_UNROLL
    for (int distance = 1; distance < lanes; distance *= 2) {
        UNROLL
        for (int column = 0; column < 4; column++)
            all.sums[column] += __shfl_xor_sync(~0u, all.sums[column], distance);
        all.total += __shfl_xor_sync(~0u, all.total, distance);
    }
    return all;
}

// With all THREADS_IN_BLOCK threads. Joins the `count` parts, up to 32 * EACH, of each of `items`.
template <int EACH, int THREADS_IN_BLOCK, class Part, class Store>
DEVICE void merge_items(int items, int count, Part part, Store store)
{
    const int shift = 32 - __clz((count - 1) / EACH), lanes = 1 << shift;
    NO_UNROLL
    for (int first = threadIdx.x / 32 * 32; first < items * lanes; first += THREADS_IN_BLOCK) {
        const int item = (first + threadIdx.x % 32) >> shift;
        const partial all =
            merge<EACH>(count, lanes, [&](int index) { return part(min(item, items - 1), index); });
        if (item < items && (threadIdx.x & (lanes - 1)) == 0)
            store(item, all);
    }
}

// Divides the softmax over all positions by its total, and stores it.
DEVICE void store_item(const attention_args &args, int first_token, const RowGroup &group, u32 item,
                       const partial &all)
{
    const int row = item / ROW_ITEMS, head = group.head(row);
    float total = all.total;
    if constexpr (Config::sink_type != TYPE_NONE)
        total += power_of_two(load_number<Config::sink_type>(args.sinks, head) * LOG2_E - all.top);
    const float share = __fdividef(1, total);
    u16 *to =
        args.output + (first_token + group.token(row)) * args.output_stride + head * HEAD_SIZE;
    ((uint2 *)to)[item % ROW_ITEMS] = {narrow<TYPE>(all.sums[0] * share, all.sums[1] * share),
                                       narrow<TYPE>(all.sums[2] * share, all.sums[3] * share)};
}
