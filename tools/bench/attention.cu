// Stands where attention would in a benchmark, with a block for each multiprocessor. It takes the
// time and the shared memory of a kernel for a short context, and gives each head its value.
#include "attention_args.h"

constexpr unsigned long long NANOSECONDS = 8000;
constexpr int TILE_BYTES = 32 << 10;

__device__ unsigned long long now()
{
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds)::"memory");
    return nanoseconds;
}

__device__ void spin_until(unsigned long long end)
{
    while (now() < end) {
    }
}

template <class Bits>
__device__ void attend(const attention_args &args, volatile unsigned *slot, unsigned long long end)
{
    const int width = args.heads * args.head_width, kv_width = args.kv_heads * args.head_width;
    const int group_width = width / args.kv_heads;
    const int stride = gridDim.x * blockDim.x, count = args.tokens * width;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
        const long long token = i / width;
        const int column = i % width;
        const int key = width + column / group_width * args.head_width + column % args.head_width;
        const Bits *row = static_cast<const Bits *>(args.qkv) + token * (width + 2 * kv_width);
        const Bits value = row[key + kv_width];
        *slot = row[column] ^ row[key];
        if (i + stride >= count)
            spin_until(end);
        static_cast<Bits *>(args.output)[i] = value;
    }
}

extern "C" __global__ void __launch_bounds__(ATTENTION_THREADS) attention(attention_args args)
{
    __shared__ unsigned tile[TILE_BYTES / sizeof(unsigned)];
#if MIRCUDA_ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (args.triggers)
        asm volatile("griddepcontrol.launch_dependents;");
#endif
    const unsigned long long end = now() + NANOSECONDS;
    if (args.element_bytes == 2)
        attend<unsigned short>(args, &tile[threadIdx.x], end);
    else
        attend<unsigned>(args, &tile[threadIdx.x], end);
    spin_until(end);
}
