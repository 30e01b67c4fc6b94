// Rows of packed weights as floats. Four lanes decode one row of one record.
#include "record/dequantize_args.h"
#include "record/row_decoder.cuh"

extern "C" __global__ void __launch_bounds__(DEQUANTIZE_THREADS) dequantize(dequantize_args args)
{
    wait_for_previous_kernel();
    let_next_kernel_start();
    const i64 piece = ((i64)blockIdx.x * DEQUANTIZE_THREADS + threadIdx.x) / 4;
    const i64 slot = piece / args.k_tiles;
    const int k_tile = (int)(piece % args.k_tiles);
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

    decode_k_tile(args, row, k_tile, [&](int column, float weight, float) {
        store_number<Config::output_type>(args.output, slot * args.stride + column,
                                          outside ? 0 : weight);
    });
}
