// Writes activations into scratch as the matrix kernels want them. The grid's x is the token, or
// for sorted experts a run of pairs, and its y shares the columns.
#include "input.cuh"
#include "record_format.h"

constexpr int FACTOR_GROUP = SPEC_FACTOR_GROUP; // columns per token factor; 0 for none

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

// Joins the values of the lanes that hold COLUMNS neighbouring columns.
template <int COLUMNS, class Join>
DEVICE float across_columns(float value, Join join)
{
    UNROLL
    for (int distance = 1; distance < COLUMNS / 8; distance *= 2)
        value = join(value, __shfl_xor_sync(0xffffu << (threadIdx.x & 16), value, distance));
    return value;
}

DEVICE float group_sum(const Eight &values)
{
    float sum = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        sum += values.pairs[i].x + values.pairs[i].y;
    return across_columns<FACTOR_GROUP>(sum, [](float a, float b) { return a + b; });
}

// Rounds a step to E4M3, and returns its scale. Every 16 columns are stored in the order that a
// record has them, 0, 8, 1, 9 and so on, so that its words are operands as they are.
DEVICE float store_fp8(u8 *to, const Eight &values, bool power_of_two)
{
    float largest = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        largest = fmaxf(largest, fmaxf(fabsf(values.pairs[i].x), fabsf(values.pairs[i].y)));
    largest = across_columns<RECORD_COLUMNS>(largest, [](float a, float b) { return fmaxf(a, b); });
    float scale = fmaxf(largest / 448, 0x1p-126f);
    if (power_of_two)
        scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
    [[maybe_unused]] const float inverse = __frcp_rn(scale);
    u32 words[2] = {};
    UNROLL
    for (int i = 0; i < 4; i++) {
        u16 codes = 0;
        if constexpr (FP8_INPUT)
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
                : "=h"(codes)
                : "f"(values.pairs[i].y * inverse), "f"(values.pairs[i].x * inverse));
        words[i / 2] |= (u32)codes << i % 2 * 16;
    }
    const bool odd = threadIdx.x % 2;
    const u32 other = __shfl_xor_sync(0xffffu << (threadIdx.x & 16), odd ? words[0] : words[1], 1);
    const u32 low = odd ? other : words[0], high = odd ? words[1] : other;
    *(uint2 *)to = {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
    return scale;
}

// `source` is a token or, for sorted experts, a pair. Where there is a norm, all pairs of a block
// have one token, so only the first finds `norm_factor`, which is negative until then.
DEVICE void stage(const stage_input_args &args, i64 source, i64 to, int start, float &norm_factor)
{
    gemm_input input = args.input;
    const pair_source &pairs = args.pairs;
    const i64 columns = (i64)args.steps * RECORD_COLUMNS;
    i64 from = source;
    float multiplier = 1;
    if constexpr (SPEC_GROUPED) {
        from = pairs.per_source ? (u32)source / pairs.per_source : to;
        if (GATHER)
            input = of_expert(input, (pairs.ids[source] - pairs.first_expert) * pairs.expert_bytes);
        multiplier = pairs.weights ? pairs.weights[source] : 1;
    }
    const void *row = (const u8 *)input.data + from * input.stride * INPUT_BYTES;
    if (GATHER && args.cached)
        row = cache_token((const u8 *)row, input.width);
    Transformer<1> transformer(input, row, 1);
    transformer.norm_factors[0] = norm_factor;
    if (norm_factor < 0)
        transformer.measure<STAGE_INPUT_THREADS / 32>();
    norm_factor = transformer.norm_factors[0];
    constexpr int BYTES = type_bits(OPERAND_TYPE) / 8;
    u8 *staged = (u8 *)args.staged + to * INPUT_TERMS * columns * BYTES;
    for (int first = start; first < columns; first += gridDim.y * STAGE_INPUT_THREADS * 8)
        transformer.transform(first, multiplier, [&](int, const Eight &values) {
            float factor;
            if constexpr (FP8_INPUT) {
                factor = store_fp8(staged + first, values, args.power_of_two_scales);
            } else {
                store_terms(staged + first * BYTES, columns * BYTES, values);
                factor = group_sum(values);
            }
            if constexpr (FACTOR_GROUP > 0)
                if (first % FACTOR_GROUP == 0)
                    args.token_factors[first / FACTOR_GROUP * args.factor_stride + to] = factor;
        });
}

extern "C" __global__ void __launch_bounds__(STAGE_INPUT_THREADS) stage_input(stage_input_args args)
{
    const int start = (blockIdx.y * STAGE_INPUT_THREADS + threadIdx.x) * 8;
    if (GATHER && args.input.columns && start < args.steps * RECORD_COLUMNS)
        prefetch(args.input.columns + start);
    prefetch_norm_weight<STAGE_INPUT_THREADS / 32>(args.input);
    wait_for_previous_kernel();
    let_next_kernel_start();
    float norm_factor = -1;
    if constexpr (!SPEC_GROUPED)
        return stage(args, blockIdx.x, blockIdx.x, start, norm_factor);

    const int lane = threadIdx.x % 32, first = blockIdx.x * args.block_pairs;
    const int my_row = lane < args.block_pairs ? args.pairs.rows[first + lane] : -1;
    NO_UNROLL
    for (int i = 0; i < args.block_pairs; i++) {
        const int row = __shfl_sync(~0u, my_row, i);
        if (row >= 0)
            stage(args, first + i, row, start, norm_factor);
        if (GATHER && args.cached)
            __syncthreads();
    }
}
