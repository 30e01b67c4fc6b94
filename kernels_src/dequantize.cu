// Rows of packed weights as floats. Four lanes decode one row of one record.
#include "converter.cuh"
#include "dequantize_args.h"

using Weights = Converter<TYPE_BF16>;

DEVICE float2 weight_pair(const Weights &weights, int fragment, int pair, int half)
{
    float2 sum = {};
    UNROLL
    for (int term = Weights::TERMS - 1; term >= 0; term--) {
        u32 operand[4];
        weights.convert<false>(operand, fragment, term);
        const float2 part = widen<TYPE_BF16>(half ? operand[2 * pair + 1] : operand[2 * pair]);
        sum = {sum.x + part.x, sum.y + part.y};
    }
    const float2 scales = weights.scale(fragment * 16 / GROUP);
    const float2 offsets = weights.offset(fragment * 16 / GROUP);
    const float scale = half ? scales.y : scales.x;
    const float offset = (half ? offsets.y : offsets.x) * Weights::FACTOR;
    return {fmaf(sum.x * Weights::FACTOR, scale, offset),
            fmaf(sum.y * Weights::FACTOR, scale, offset)};
}

extern "C" __global__ void __launch_bounds__(DEQUANTIZE_THREADS) dequantize(dequantize_args args)
{
    wait_for_previous_kernel();
    let_next_kernel_start();
    const i64 piece = ((i64)blockIdx.x * DEQUANTIZE_THREADS + threadIdx.x) / 4;
    const i64 slot = piece / args.steps;
    const int step = (int)(piece % args.steps), t = threadIdx.x % 4;
    if (slot >= args.count)
        return;
    const i64 id = !args.ids       ? slot
                   : args.wide_ids ? ((const i64 *)args.ids)[slot]
                                   : ((const int *)args.ids)[slot];
    const bool outside = id < 0 || id >= args.all_rows;
    if (outside ? args.first_row != 0 : id < args.first_row || id >= args.first_row + args.rows)
        return;
    int row = outside ? 0 : (int)id - args.first_row;
    if (args.interleaved)
        row = row < args.rows / 2 ? 2 * row : 2 * row - args.rows + 1;

    Weights weights;
    weights.load(args.records + record_offset(row / TILE_ROWS, step, args.steps),
                 row % TILE_ROWS / 2 * 4 + t);
    const float row_scale = args.row_scales ? args.row_scales[row] : 1;
    UNROLL
    for (int i = 0; i < 4 * FRAGMENTS; i++) {
        const int fragment = i / 4, pair = i % 4 / 2;
        const float2 values = weight_pair(weights, fragment, pair, row % 2);
        const int packed = step * RECORD_COLUMNS + 16 * fragment + 8 * pair + 2 * t + i % 2;
        const int column = args.columns ? args.columns[packed] : packed - args.lead;
        if (column >= 0 && column < args.inputs)
            store_number<SPEC_OUTPUT_TYPE>(args.output, slot * args.stride + column,
                                           outside ? 0 : (i % 2 ? values.y : values.x) * row_scale);
    }
}
