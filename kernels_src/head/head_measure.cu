// Each row's error norm: what its two logits can differ by, for an input of norm 1.
#include "head/head.cuh"
#include "record/row_decoder.cuh"

extern "C" __global__ void __launch_bounds__(HEAD_MEASURE_THREADS, 1)
    head_measure(head_measure_args args)
{
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int wanted = (blockIdx.x * HEAD_MEASURE_THREADS + threadIdx.x) / 4;
    const int row = min(wanted, args.rows - 1);
    const u16 *original = (const u16 *)args.original + (i64)row * args.inputs;
    double errors = 0, sizes = 0;
    for (int k_tile = 0; k_tile < args.k_tiles; k_tile++)
        decode_k_tile(args, row, k_tile, [&](int column, double weight, double size) {
            const double error = load_number<INPUT_TYPE>(original, column) - weight;
            errors += error * error;
            sizes += size * size;
        });
    // Neither sum has a term larger than its input times the size and the error together.
    const double error = norm_across<4>(errors), size = norm_across<4>(sizes);
    if (wanted == row && threadIdx.x % 4 == 0)
        args.error_norms[row] = rounded_up(error + args.rounding * (size + error));
}
