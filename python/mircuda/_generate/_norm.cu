// output = residual + rms_norm(input) * weight, for the norms that no layer can fuse. A block has
// one row, and whole warps. The type is bf16, or f16 if HALF is defined.
constexpr int LENGTH = 8, WARP = 32, MOST_THREADS = 1024;

struct alignas(16) Vector {
    unsigned short bits[LENGTH];

    __device__ float get(int i) const
    {
#ifdef HALF
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits[i]));
        return value;
#else
        return __uint_as_float((unsigned)bits[i] << 16);
#endif
    }

    __device__ void set(int i, float value)
    {
#ifdef HALF
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits[i]) : "f"(value));
#else
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits[i]) : "f"(value));
#endif
    }
};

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

extern "C" __global__ void __launch_bounds__(MOST_THREADS) rms_norm(norm_args args)
{
    __shared__ float sums[MOST_THREADS / WARP];
    const int thread = (int)threadIdx.x, threads = (int)blockDim.x, lane = thread % WARP;
    const long long row = (long long)blockIdx.x * args.vectors;
    if (thread < args.vectors)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(args.weight + thread));
#if MIRCUDA_ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    float sum = 0;
    for (int at = thread; at < args.vectors; at += threads) {
        const Vector x = args.input[row + at];
#pragma unroll
        for (int i = 0; i < LENGTH; i++)
            sum += x.get(i) * x.get(i);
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
            y.set(i, y.get(i) + x.get(i) * scale * (weight.get(i) + args.weight_offset));
        args.output[row + at] = y;
    }
}
