// What generating needs between the library's calls. The type is bf16, or f16 if HALF is defined.
constexpr int LENGTH = 8, WARP = 32, MOST_THREADS = 1024, MOST_HEAD_SIZE = 256, MOST_COLUMNS = 512;

struct Number {
    unsigned short bits;

    __device__ float get() const
    {
#ifdef HALF
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
#else
        return __uint_as_float((unsigned)bits << 16);
#endif
    }

    __device__ void set(float value)
    {
#ifdef HALF
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#endif
    }
};

struct alignas(16) Vector {
    Number at[LENGTH];
};

__device__ void wait_then_trigger()
{
#if MIRCUDA_ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ float warp_sum(float value)
{
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

struct norm_args {
    const Vector *input, *residual, *weight; // the residual may be null
    Vector *output;
    int vectors; // of a row
    float epsilon, weight_offset;
};

// output = residual + rms_norm(input) * weight. A block has one row, and whole warps.
extern "C" __global__ void __launch_bounds__(MOST_THREADS) rms_norm(norm_args args)
{
    __shared__ float sums[MOST_THREADS / WARP];
    const int thread = (int)threadIdx.x, threads = (int)blockDim.x, lane = thread % WARP;
    const long long row = (long long)blockIdx.x * args.vectors;
    if (thread < args.vectors)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(args.weight + thread));
    wait_then_trigger();
    float sum = 0;
    for (int at = thread; at < args.vectors; at += threads) {
        const Vector x = args.input[row + at];
#pragma unroll
        for (int i = 0; i < LENGTH; i++)
            sum += x.at[i].get() * x.at[i].get();
    }
    sum = warp_sum(sum);
    if (!lane)
        sums[thread / WARP] = sum;
    __syncthreads();
    sum = warp_sum(lane < threads / WARP ? sums[lane] : 0);
    const float scale = rsqrtf(sum / (float)(args.vectors * LENGTH) + args.epsilon);
    for (int at = thread; at < args.vectors; at += threads) {
        const Vector x = args.input[row + at], weight = args.weight[at];
        Vector y = args.residual ? args.residual[row + at] : Vector{};
#pragma unroll
        for (int i = 0; i < LENGTH; i++)
            y.at[i].set(y.at[i].get() +
                        x.at[i].get() * scale * (weight.at[i].get() + args.weight_offset));
        args.output[row + at] = y;
    }
}

struct prompt_args {
    Number *qkv;                             // [batch][length][heads + 2 * kv_heads][size]
    Number *keys, *values;                   // [batch][kv_heads][slots][size]
    const float *angles;                     // [length][size]: cosines, then sines
    const Number *query_weight, *key_weight; // null without a norm
    int length, slots, heads, kv_heads, size;
    float epsilon, weight_offset;
};

// For a prompt, what attention does to a new token: the norm and rotation of q and k, here in
// place, and the copy of k and v into the cache. A block has one token, and a warp a head at a
// time.
extern "C" __global__ void __launch_bounds__(MOST_THREADS) take_prompt(prompt_args args)
{
    constexpr int TURNS = MOST_HEAD_SIZE / 2 / WARP;
    const int lane = (int)threadIdx.x % WARP, half = args.size / 2;
    const int all_heads = args.heads + 2 * args.kv_heads;
    const long long token = blockIdx.x, sequence = token / args.length,
                    position = token % args.length;
    const float *angles = args.angles + position * args.size;
    wait_then_trigger();
    for (int head = (int)threadIdx.x / WARP; head < all_heads; head += (int)blockDim.x / WARP) {
        const bool is_query = head < args.heads, is_value = head >= args.heads + args.kv_heads;
        const Number *weight = is_value ? nullptr : is_query ? args.query_weight : args.key_weight;
        const int kv_head = is_query ? 0 : (head - args.heads) % args.kv_heads;
        Number *x = args.qkv + (token * all_heads + head) * args.size;
        Number *cached = (is_value ? args.values : args.keys) +
                         ((sequence * args.kv_heads + kv_head) * args.slots + position) * args.size;
        float low[TURNS], high[TURNS], sum = 0;
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const int i = turn * WARP + lane;
            low[turn] = i < half ? x[i].get() : 0;
            high[turn] = i < half ? x[half + i].get() : 0;
            sum += low[turn] * low[turn] + high[turn] * high[turn];
        }
        const float scale = rsqrtf(warp_sum(sum) / (float)args.size + args.epsilon);
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const int i = turn * WARP + lane;
            if (i >= half)
                break;
            float a = low[turn], b = high[turn];
            if (weight) {
                a *= scale * (weight[i].get() + args.weight_offset);
                b *= scale * (weight[half + i].get() + args.weight_offset);
            }
            Number first, second;
            first.set(is_value ? a : a * angles[i] - b * angles[half + i]);
            second.set(is_value ? b : b * angles[i] + a * angles[half + i]);
            if (!is_value)
                x[i] = first, x[half + i] = second;
            if (!is_query)
                cached[i] = first, cached[half + i] = second;
        }
    }
}

__device__ float load(const void *array, bool is_f32, long long at)
{
    return is_f32 ? ((const float *)array)[at] : ((const Number *)array)[at].get();
}

struct top_k_args {
    const void *input; // [row][columns]
    void *values;      // [row][k], the largest first
    long long *indices;
    int columns, k, is_f32;
};

// torch.topk for a router's short rows: NaN is the largest, and the lower index wins a tie. A block
// has one row, and each thread counts the columns that come before its own.
extern "C" __global__ void __launch_bounds__(MOST_COLUMNS) top_k(top_k_args args)
{
    __shared__ unsigned long long keys[MOST_COLUMNS];
    const int column = (int)threadIdx.x;
    const long long row = blockIdx.x, from = row * args.columns + column;
    wait_then_trigger();
    const float value = load(args.input, args.is_f32, from);
    const unsigned bits = __float_as_uint(value);
    const unsigned order = isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    const unsigned long long key = (unsigned long long)order << 32 | (MOST_COLUMNS - column);
    keys[column] = key;
    __syncthreads();
    int rank = 0;
#pragma unroll 16
    for (int other = 0; other < args.columns; other++)
        rank += keys[other] > key;
    if (rank >= args.k)
        return;
    const long long to = row * args.k + rank;
    args.indices[to] = column;
    if (args.is_f32)
        ((float *)args.values)[to] = value;
    else
        ((Number *)args.values)[to].set(value);
}

struct routing_args {
    const long long *indices;
    const void *values;
    int *ids;
    float *weights;
    int count, is_f32;
};

// A router's choice in the types that an MoE layer takes.
extern "C" __global__ void __launch_bounds__(MOST_THREADS) take_routing(routing_args args)
{
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    wait_then_trigger();
    if (at >= args.count)
        return;
    args.ids[at] = (int)args.indices[at];
    args.weights[at] = load(args.values, args.is_f32, at);
}
