// Writes activations into scratch as the matrix kernels want them. The grid's x is the token, and
// its y shares the columns.
#include "input.cuh"
#include "record_format.h"

constexpr int SUM_GROUP = SPEC_SUM_GROUP; // columns per token factor; 0 for none

// Gathering from global memory would fetch a whole sector for each number.
DEVICE const void *cache_token(const u8 *token, int width)
{
    const int bytes = width * INPUT_BYTES;
    const int whole = (u64)token % 16 ? 0 : bytes / 16 * 16;
    for (int at = threadIdx.x * 16; at < whole; at += STAGE_INPUT_THREADS * 16)
        copy_16<false>(shared_address(shared_memory + at), token + at);
    commit_copies();
    for (int at = whole + threadIdx.x * 2; at < bytes; at += STAGE_INPUT_THREADS * 2)
        *(u16 *)(shared_memory + at) = *(const u16 *)(token + at);
    wait_for_copies<0>();
    __syncthreads();
    return shared_memory;
}

extern "C" __global__ void __launch_bounds__(STAGE_INPUT_THREADS) stage_input(stage_input_args args)
{

    const gemm_input &input = args.input;
    const i64 token = blockIdx.x, columns = (i64)args.steps * RECORD_COLUMNS;
    const int start = (blockIdx.y * STAGE_INPUT_THREADS + threadIdx.x) * 8;
    if (GATHER && input.columns && start < columns)
        prefetch(input.columns + start);
    wait_for_previous_kernel();
    let_next_kernel_start();

    const void *row = (const u8 *)input.data + token * input.stride * INPUT_BYTES;
    if (GATHER && args.cached)
        row = cache_token((const u8 *)row, input.width);
    Transformer<1> transformer(input, row, 1);
    transformer.measure<STAGE_INPUT_THREADS / 32>();
    u8 *staged = (u8 *)args.staged + token * INPUT_TERMS * columns * 2;
    for (int first = start; first < columns; first += gridDim.y * STAGE_INPUT_THREADS * 8)
        transformer.transform(first, [&](int, const Terms &terms, float sum) {
            store_terms(staged + first * 2, columns * 2, terms);
            if constexpr (SUM_GROUP > 0) {
                const u32 record_lanes = 0xffffu << (threadIdx.x & 16);
                UNROLL
                for (int distance = 1; distance < SUM_GROUP / 8; distance *= 2)
                    sum += __shfl_xor_sync(record_lanes, sum, distance);
                if (first % SUM_GROUP == 0)
                    args.token_factors[first / SUM_GROUP * args.factor_stride + token] = sum;
            }
        });
}
