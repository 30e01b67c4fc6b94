// One row of packed weights as floats. Four neighbouring lanes share the row's part of a record.
#pragma once

#include "record/converter.cuh"

// Calls use(column, weight, size) for this lane's weights of one K tile. `size` bounds what a sum
// handles for that weight: |code * scale| + |offset|. `part` has the fields of dequantize_args.
template <class Part, class Use>
DEVICE void decode_k_tile(const Part &part, int row, int k_tile, Use use)
{
    using Weights = Converter<TYPE_BF16>;
    const int t = threadIdx.x % 4, half = row % 2;
    Weights weights;
    weights.load<false>(part.records + record_offset(row / TILE_ROWS, k_tile, part.k_tiles),
                        row % TILE_ROWS / 2 * 4 + t);
    const float row_scale = part.row_scales ? part.row_scales[row] : 1;
    UNROLL
    for (int i = 0; i < 4 * FRAGMENTS; i++) {
        const int fragment = i / 4, pair = i % 4 / 2;
        float code = 0;
        UNROLL
        for (int term = Weights::TERMS - 1; term >= 0; term--) {
            u32 operand[4];
            weights.convert<false>(operand, fragment, term);
            const float2 two = widen<TYPE_BF16>(half ? operand[2 * pair + 1] : operand[2 * pair]);
            code += (i % 2 ? two.y : two.x) * Weights::FACTOR;
        }
        const float2 scales = weights.scale(fragment * 16 / GROUP);
        const float2 offsets = weights.offset(fragment * 16 / GROUP);
        const float scale = half ? scales.y : scales.x;
        const float offset = (half ? offsets.y : offsets.x) * Weights::FACTOR;
        const int packed = k_tile * RECORD_COLUMNS + 16 * fragment + 8 * pair + 2 * t + i % 2;
        const int column = part.columns ? part.columns[packed] : packed - part.lead;
        if (column >= 0 && column < part.inputs)
            use(column, fmaf(code, scale, offset) * row_scale,
                (fabsf(code * scale) + fabsf(offset)) * fabsf(row_scale));
    }
}
