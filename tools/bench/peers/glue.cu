// What an engine runs between a peer's products, for one bf16 token. Each kernel may be chained,
// and then fetches its weights before it waits. Blocks have whole warps.
constexpr int LENGTH = 8, WARP = 32, MOST_THREADS = 1024;

struct alignas(16) Vector {
    unsigned pairs[LENGTH / 2];

    __device__ float operator[](int i) const
    {
        return __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }
};

__device__ Vector rounded(const float (&values)[LENGTH])
{
    Vector vector;
    for (int i = 0; i < LENGTH / 2; i++)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
            : "=r"(vector.pairs[i])
            : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    return vector;
}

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

// Once in a kernel.
__device__ float block_sum(float value)
{
    __shared__ float sums[MOST_THREADS / WARP];
    const unsigned lane = threadIdx.x % WARP;
    value = warp_sum(value);
    if (!lane)
        sums[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / WARP ? sums[lane] : 0);
}

// Adds the weighted rows of `updates` to the residual, and normalizes that. A thread has one
// vector.
extern "C" __global__ void add_and_normalize(const Vector *residual, const Vector *updates,
                                             const float *weights, int rows,
                                             const Vector *norm_weight, float epsilon, Vector *sum,
                                             Vector *normalized)
{
    const Vector scale = norm_weight[threadIdx.x];
    wait_then_trigger();
    const Vector old = residual[threadIdx.x];
    float values[LENGTH] = {}, squares = 0;
#pragma unroll 8
    for (int row = 0; row < rows; row++) {
        const Vector update = updates[row * blockDim.x + threadIdx.x];
        for (int i = 0; i < LENGTH; i++)
            values[i] += weights[row] * update[i];
    }
    for (int i = 0; i < LENGTH; i++) {
        values[i] += old[i];
        squares += values[i] * values[i];
    }
    sum[threadIdx.x] = rounded(values);
    const float factor = rsqrtf(block_sum(squares) / (blockDim.x * LENGTH) + epsilon);
    for (int i = 0; i < LENGTH; i++)
        values[i] *= factor * scale[i];
    normalized[threadIdx.x] = rounded(values);
}

// A row of `joined` has `width` vectors of the gate, then as many of up.
extern "C" __global__ void activate(const Vector *joined, int rows, int width, Vector *output)
{
    wait_then_trigger();
    const int at = blockIdx.x * blockDim.x + threadIdx.x, row = at / width;
    if (row >= rows)
        return;
    const Vector gate = joined[at + row * width], up = joined[at + (row + 1) * width];
    float values[LENGTH];
    for (int i = 0; i < LENGTH; i++)
        values[i] = __fdividef(gate[i], 1 + __expf(-gate[i])) * up[i];
    output[at] = rounded(values);
}

// A block has one expert, and a thread one vector.
extern "C" __global__ void score(const Vector *input, const Vector *router, float *scores)
{
    const Vector weights = router[blockIdx.x * blockDim.x + threadIdx.x];
    wait_then_trigger();
    const Vector values = input[threadIdx.x];
    float sum = 0;
    for (int i = 0; i < LENGTH; i++)
        sum += weights[i] * values[i];
    sum = block_sum(sum);
    if (!threadIdx.x)
        scores[blockIdx.x] = sum;
}

// The best experts, and the softmax of their scores. A thread ranks one expert.
extern "C" __global__ void choose(const float *scores, int top_k, int *ids, float *weights)
{
    __shared__ float all[MOST_THREADS];
    wait_then_trigger();
    const float own = all[threadIdx.x] = scores[threadIdx.x];
    __syncthreads();
    int rank = 0;
    float largest = own;
#pragma unroll 32
    for (unsigned other = 0; other < blockDim.x; other++) {
        rank += (all[other] > own) | ((all[other] == own) & (other < threadIdx.x));
        largest = fmaxf(largest, all[other]);
    }
    const float share = rank < top_k ? __expf(own - largest) : 0, total = block_sum(share);
    if (rank < top_k) {
        ids[rank] = threadIdx.x;
        weights[rank] = share / total;
    }
}
