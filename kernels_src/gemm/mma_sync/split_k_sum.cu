// Ends a product whose K was split over blocks: adds their partial sums in a fixed order, and
// applies the epilogue. A warp has one accumulator fragment.
#include "gemm/mma_sync/partial_sums.cuh"

extern "C" __global__ void __launch_bounds__(32 * SPLIT_K_SUM_WARPS) split_k_sum(gemm_args args)
{
    const int lane = threadIdx.x % 32, tile = blockIdx.x * SPLIT_K_SUM_WARPS + threadIdx.x / 32;
    const int first_token = blockIdx.y * MMA_TOKENS;
    const Epilogue epilogue(args.output, tile, first_token, args.tokens, lane);
    wait_for_previous_kernel();
    let_next_kernel_start();
    const auto extras = epilogue.fetch(0);
    u32 parts[MAX_SPLIT_K][4] = {};
    const PartialSums partials(args, tile, first_token, lane);
    UNROLL
    for (int split = 0; split < MAX_SPLIT_K; split++)
        load_if<16>(partials.exist && split < args.tiling.split_k, partials.of(split),
                    parts[split]);
    AccumFragment sums = {};
    UNROLL
    for (int i = 0; i < 4 * MAX_SPLIT_K; i++)
        sums[i % 4] += __uint_as_float(parts[i / 4][i % 4]);
    epilogue.finish_fragment(sums, extras, 0);
}
