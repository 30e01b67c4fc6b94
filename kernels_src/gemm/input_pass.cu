// Writes activations into scratch as the matrix kernels want them. The grid's x is the token, or
// for a grouped GEMM a run of pairs, and its y splits the columns.
#include "gemm/input.cuh"
#include "record/format.h"

// Gathering from global memory would fetch a whole sector for each number.
DEVICE const void *cache_token(const u8 *token, int width)
{
    const int bytes = width * INPUT_BYTES;
    const int whole = (u64)token % 16 ? 0 : bytes / 16 * 16;
    for (int at = threadIdx.x * 16; at < whole; at += INPUT_PASS_THREADS * 16)
        copy_16<THROUGH_L2>(shared_address(shared_memory + at), token + at);
    commit_copies();
    for (int at = whole + threadIdx.x * 2; at < bytes; at += INPUT_PASS_THREADS * 2)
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
    return across_columns<Config::factor_group>(sum, [](float a, float b) { return a + b; });
}

// Rounds a K tile to E4M3, and returns its scale. Every 16 columns are stored in the order that a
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

// Stores the eight columns from `first` on into one row.
DEVICE void store_row(const input_pass_args &args, i64 row, int first, const Eight &values)
{
    constexpr int BYTES = type_bits(OPERAND_TYPE) / 8;
    const i64 columns = (i64)args.k_tiles * RECORD_COLUMNS;
    u8 *to = (u8 *)args.operands + (row * INPUT_TERMS * columns + first) * BYTES;
    float factor;
    if constexpr (FP8_INPUT) {
        factor = store_fp8(to, values, args.power_of_two_scales);
    } else {
        store_terms(to, columns * BYTES, values);
        factor = group_sum(values);
    }
    if constexpr (Config::factor_group > 0)
        if (first % Config::factor_group == 0)
            args.token_factors[first / Config::factor_group * args.factor_stride + row] = factor;
}

extern "C" __global__ void __launch_bounds__(INPUT_PASS_THREADS) input_pass(input_pass_args args)
{
    const int start = (blockIdx.y * INPUT_PASS_THREADS + threadIdx.x) * 8,
              columns = args.k_tiles * RECORD_COLUMNS;
    if (Config::gather && args.input.columns && start < columns)
        prefetch(args.input.columns + start);
    prefetch_norm_weight<INPUT_PASS_THREADS / 32>(args.input);
    wait_for_previous_kernel();
    let_next_kernel_start();

    gemm_input input = args.input;
    const pair_source &pairs = args.pairs;
    const u32 pair = blockIdx.x * args.block_pairs;
    i64 from = blockIdx.x;
    float multiplier = 1;
    if constexpr (Config::grouped) {
        prefetch(pairs.rows + pair);
        if (args.block_pairs == 1 && pairs.rows[pair] < 0)
            return;
        from = pairs.per_source ? pair / pairs.per_source : pairs.rows[pair];
        if (Config::gather)
            input = of_expert(input, (pairs.ids[pair] - pairs.first_expert) * pairs.expert_bytes);
        multiplier = pairs.weights ? pairs.weights[pair] : 1;
    }
    const void *token = (const u8 *)input.data + from * input.stride * INPUT_BYTES;
    if (Config::gather && args.cached)
        token = cache_token((const u8 *)token, input.width);
    InputTransform<1> transform(input, token, 1);
    transform.measure<INPUT_PASS_THREADS / 32>();
    for (int first = start; first < columns; first += gridDim.y * INPUT_PASS_THREADS * 8)
        transform.transform(first, multiplier, [&](int, const Eight &values) {
            if constexpr (!Config::grouped)
                return store_row(args, from, first, values);
            NO_UNROLL
            for (int i = 0; i < args.block_pairs; i++)
                if (const int row = pairs.rows[pair + i]; row >= 0)
                    store_row(args, row, first, values);
        });
}
