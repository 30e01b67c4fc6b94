// Writes activations into scratch as the matrix kernels want them. The grid's x is the token, or
// for a grouped GEMM a run of pairs, and its y splits the columns unless a token has one scale.
#include "gemm/input.cuh"
#include "record/format.h"

constexpr int WARPS = Config::row_warps, THREADS = 32 * WARPS;

// Gathering from global memory would fetch a whole sector for each number.
DEVICE const void *cache_token(const u8 *token, int width)
{
    const int bytes = width * INPUT_BYTES;
    const int whole = (u64)token % 16 ? 0 : bytes / 16 * 16;
    for (int at = threadIdx.x * 16; at < whole; at += THREADS * 16)
        copy_16<THROUGH_L2>(shared_address(shared_memory + at), token + at);
    commit_copies();
    for (int at = whole + threadIdx.x * 2; at < bytes; at += THREADS * 2)
        *(u16 *)(shared_memory + at) = *(const u16 *)(token + at);
    wait_for_copies<0>();
    __syncthreads();
    return shared_memory;
}

// Joins the values of the lanes that hold COLUMNS neighbouring columns.
template <int COLUMNS, class Value, class Join>
DEVICE Value across_columns(Value value, Join join)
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

// The bits of the largest magnitude, among which a NaN's are the highest.
DEVICE u32 largest_bits(const Eight &values)
{
    u32 largest = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        largest = max(largest, max(__float_as_uint(fabsf(values.pairs[i].x)),
                                   __float_as_uint(fabsf(values.pairs[i].y))));
    return largest;
}

// It keeps a NaN, which int8 operands cannot.
DEVICE float scale_for(u32 largest, bool power_of_two)
{
    const float wanted = __uint_as_float(largest) / (OPERAND_TYPE == TYPE_I8 ? 127 : 448);
    const float scale = wanted < 0x1p-126f ? 0x1p-126f : wanted;
    return power_of_two && isfinite(scale)
               ? __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000)
               : scale;
}

// This thread's columns of a token. The first few stay in registers, and for most layers those are
// all.
class KeptColumns {
    static constexpr int KEPT = Config::gather ? 1 : Config::norm ? 2 : 4, STEP = 8 * THREADS;
    const InputTransform<1> &transform;
    const int start = 8 * threadIdx.x, columns;
    const float multiplier;
    InputTransform<1>::Fetched kept[KEPT];

  public:
    DEVICE KeptColumns(const InputTransform<1> &transform, int columns, float multiplier)
        : transform(transform), columns(columns), multiplier(multiplier)
    {
        UNROLL
        for (int i = 0; i < KEPT; i++)
            kept[i] = transform.fetch(
                start + i * STEP < columns ? transform.columns(start + i * STEP) : Columns());
    }

    // Calls visit(first, values).
    template <class Visit>
    DEVICE void for_each(Visit visit) const
    {
        int first = start;
        const auto use = [&](int, const Eight &values) { visit(first, values); };
        UNROLL
        for (int i = 0; i < KEPT; i++, first += STEP)
            if (first < columns)
                transform.transform(kept[i], multiplier, use);
        NO_UNROLL
        for (; first < columns; first += STEP)
            transform.transform(first, multiplier, use);
    }
};

// With all threads of the block.
DEVICE float token_scale(const KeptColumns &mine)
{
    __shared__ u32 room[WARPS];
    u32 largest = 0;
    mine.for_each([&](int, const Eight &values) { largest = max(largest, largest_bits(values)); });
    largest = __reduce_max_sync(~0u, largest);
    if (threadIdx.x % 32 == 0)
        room[threadIdx.x / 32] = largest;
    __syncthreads();
    return scale_for(__reduce_max_sync(~0u, room[threadIdx.x % WARPS]), false);
}

// Every 16 columns are stored in the order that a record has them, 0, 8, 1, 9 and so on, so that
// its words are operands as they are.
DEVICE void store_bytes(u8 *to, const Eight &values, float scale)
{
    const float inverse = __frcp_rn(scale);
    u32 words[2] = {};
    UNROLL
    for (int i = 0; i < 4; i++) {
        const float2 pair = values.pairs[i];
        // The sum's last place is 1, so its low byte is the rounded integer.
        [[maybe_unused]] const auto hosted = [&](float value) {
            return __float_as_uint(fmaf(value, inverse, 0x1.8p23f));
        };
        const u32 codes = OPERAND_TYPE == TYPE_I8
                              ? __byte_perm(hosted(pair.x), hosted(pair.y), 0x40) % 65536
                              : e4m3_pair(pair.x * inverse, pair.y * inverse);
        words[i / 2] |= codes << i % 2 * 16;
    }
    const bool odd = threadIdx.x % 2;
    const u32 other = __shfl_xor_sync(0xffffu << (threadIdx.x & 16), odd ? words[0] : words[1], 1);
    const u32 low = odd ? other : words[0], high = odd ? words[1] : other;
    *(uint2 *)to = {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
}

// Stores the eight columns from `first` on into one row. `factor` is the token's scale, if it has
// one.
DEVICE void store_row(const input_pass_args &args, i64 row, int first, const Eight &values,
                      float factor)
{
    const i64 columns = (i64)args.k_tiles * RECORD_COLUMNS;
    u8 *to = (u8 *)args.operands + (row * INPUT_TERMS * columns + first) * OPERAND_BYTES;
    if constexpr (OPERAND_BYTES == 1) {
        if constexpr (!Config::token_scales)
            factor = scale_for(across_columns<RECORD_COLUMNS>(
                                   largest_bits(values), [](u32 a, u32 b) { return max(a, b); }),
                               args.power_of_two_scales);
        store_bytes(to, values, factor);
    } else {
        store_terms(to, columns * OPERAND_BYTES, values);
        factor = group_sum(values);
    }
    if constexpr (Config::factor_group > 0)
        if (first % Config::factor_group == 0)
            args.token_factors[first / Config::factor_group * args.factor_stride + row] = factor;
    if (Config::token_scales && first == 0)
        args.token_factors[row] = factor;
}

extern "C" __global__ void __launch_bounds__(THREADS) input_pass(input_pass_args args)
{
    const int start = (blockIdx.y * THREADS + threadIdx.x) * 8,
              columns = args.k_tiles * RECORD_COLUMNS;
    if (Config::gather && args.input.columns && start < columns)
        prefetch(args.input.columns + start);
    prefetch_norm_weight<WARPS>(args.input);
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
    transform.measure<WARPS>();
    const auto store = [&](int first, const Eight &values, float scale) {
        if constexpr (!Config::grouped)
            return store_row(args, from, first, values, scale);
        NO_UNROLL
        for (int i = 0; i < args.block_pairs; i++)
            if (const int row = pairs.rows[pair + i]; row >= 0)
                store_row(args, row, first, values, scale);
    };
    if constexpr (Config::token_scales) {
        const KeptColumns mine(transform, columns, multiplier);
        const float scale = token_scale(mine);
        return mine.for_each([&](int first, const Eight &values) { store(first, values, scale); });
    }
    for (int first = start; first < columns; first += gridDim.y * THREADS * 8)
        transform.transform(first, multiplier,
                            [&](int, const Eight &values) { store(first, values, 0); });
}
