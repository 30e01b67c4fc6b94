// RMS norm on its own, a block for each token.
#include "gemm/input.cuh"

extern "C" __global__ void __launch_bounds__(INPUT_PASS_THREADS) normalize(normalize_args args)
{
    const gemm_input &input = args.input;
    const i64 first = blockIdx.x * input.stride;
    prefetch_norm_weight<INPUT_PASS_THREADS / 32>(input);
    wait_for_previous_kernel();
    let_next_kernel_start();
    InputTransform<1> transform(input, (const u8 *)input.data + first * INPUT_BYTES, 1);
    transform.measure<INPUT_PASS_THREADS / 32>();
    for (int column = threadIdx.x * 8; column < input.width; column += INPUT_PASS_THREADS * 8)
        transform.transform(column, args.multiplier, [&](int, const Eight &values) {
            store_eight<INPUT_TYPE>(args.output, first + column, values,
                                    Config::gather ? input.width - column : WHOLE_AND_ALIGNED);
        });
}
