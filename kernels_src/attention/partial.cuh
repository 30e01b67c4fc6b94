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

// Adds part(0) to part(count - 1), of which BATCH are loaded together.
template <int BATCH, class Part>
DEVICE partial merge(int count, Part part)
{
    partial all = {{}, NO_SCORE, 0};
    NO_UNROLL
    for (int first = 0; first < count; first += BATCH) {
        partial parts[BATCH];
        float top = all.top;
        UNROLL
        for (int i = 0; i < BATCH; i++) {
            parts[i] = part(min(first + i, count - 1)); // a branch would serialize the loads
            top = fmaxf(top, parts[i].top);
        }
        const float shrink = power_of_two(all.top - top);
        all = {{all.sums[0] * shrink, all.sums[1] * shrink, all.sums[2] * shrink,
                all.sums[3] * shrink},
               top,
               all.total * shrink};
        UNROLL
        for (int i = 0; i < BATCH; i++) {
            const float factor = first + i < count ? power_of_two(parts[i].top - top) : 0;
            UNROLL
            for (int column = 0; column < 4; column++)
                all.sums[column] = fmaf(parts[i].sums[column], factor, all.sums[column]);
            all.total = fmaf(parts[i].total, factor, all.total);
        }
    }
    return all;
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
