// The largest of any number of keys, found by one block. The result does not depend on their order.
#pragma once

#include "common/ptx.cuh"
#include "head/exact_args.h"

// Ranks by value, with +0 above -0, and then by the lower row. Bit 0 is free. No key is 0, which
// stands for none.
DEVICE u64 rank_key(float value, int row)
{
    const int bits = __float_as_int(value);
    return (u64)(bits ^ (bits >> 31 | 0x80000000)) << 32 | ~(u32)row << 1;
}

DEVICE float value_of(u64 key)
{
    const int image = (int)(key >> 32);
    return __uint_as_float(image ^ (~image >> 31 | 0x80000000));
}

// Of the key 0 it is no row of any matrix.
DEVICE int row_of(u64 key)
{
    return (int)(~(u32)key >> 1);
}

DEVICE u64 warp_max(u64 key)
{
    const u32 high = __reduce_max_sync(~0u, (u32)(key >> 32));
    return (u64)high << 32 | __reduce_max_sync(~0u, key >> 32 == high ? (u32)key : 0);
}

// Thread t visits keys t, t + TOP_K_THREADS and so on, and reads several at a time.
template <class KeyAt, class Visit>
DEVICE void for_each_key(int count, KeyAt key_at, Visit visit)
{
    constexpr int BATCH = 4;
    NO_UNROLL
    for (int first = threadIdx.x % TOP_K_THREADS; first < count; first += BATCH * TOP_K_THREADS) {
        u64 keys[BATCH];
        UNROLL
        for (int i = 0; i < BATCH; i++)
            keys[i] = key_at(min(first + i * TOP_K_THREADS, count - 1));
        UNROLL
        for (int i = 0; i < BATCH && first + i * TOP_K_THREADS < count; i++)
            if (keys[i])
                visit(keys[i]);
    }
}

// Radix selection stops once it is within this many keys of k, as ranking them is quicker.
constexpr int SPARE_KEYS = 32, MOST_TOP_KEYS = 128;

// The value of a byte at which the k-th key lies, and how many keys lie above, and at or above it.
struct Digit {
    int value;
    u32 above, reaching;
};

// Every warp finds it for itself. `above` keys are larger than all that the bins count. With fewer
// than k keys, it is 0 and none reach it.
DEVICE Digit find_digit(const u32 *bins, u32 above, u32 k)
{
    const int lane = threadIdx.x % 32;
    u32 counts[8], mine = 0;
    UNROLL
    for (int i = 0; i < 8; i++)
        mine += counts[i] = bins[8 * lane + i];
    u32 onward = mine;
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
        const u32 later = __shfl_down_sync(~0u, onward, distance);
        onward += lane + distance < 32 ? later : 0;
    }
    Digit digit = {};
    u32 reaching = above + onward - mine;
    UNROLL
    for (int i = 7; i >= 0; i--) {
        if (reaching < k && reaching + counts[i] >= k)
            digit = {8 * lane + i, reaching, reaching + counts[i]};
        reaching += counts[i];
    }
    return {__reduce_max_sync(~0u, digit.value), __reduce_max_sync(~0u, digit.above),
            __reduce_max_sync(~0u, digit.reaching)};
}

// A bound that the k largest keys reach, and no more than SPARE_KEYS others.
template <class KeyAt>
DEVICE u64 find_cutoff(int k, int count, KeyAt key_at)
{
    static_assert(TOP_K_THREADS == 256, "a thread clears the bin of one byte value");
    __shared__ __align__(16) u32 bins[256];
    u64 cutoff = 0;
    Digit digit = {0, 0, (u32)count};
    NO_UNROLL
    for (int shift = 56; shift >= 0 && digit.reaching > k + SPARE_KEYS; shift -= 8) {
        bins[threadIdx.x] = 0;
        __syncthreads();
        for_each_key(count, key_at, [&](u64 key) {
            const u64 byte = (key ^ cutoff) >> shift; // more than a byte if an earlier one differs
            if (byte < 256)
                atomicAdd(&bins[byte], 1);
        });
        __syncthreads();
        digit = find_digit(bins, digit.above, k);
        cutoff |= (u64)digit.value << shift;
        __syncthreads();
    }
    return cutoff;
}

// The k largest of `count` distinct keys, in shared memory and in descending order, filled up with
// 0. Once in a kernel, with all threads of the block.
template <class KeyAt>
DEVICE const u64 *find_top(int k, int count, KeyAt key_at)
{
    __shared__ u64 finalists[MOST_TOP_KEYS + SPARE_KEYS], top[MOST_TOP_KEYS];
    __shared__ int finalist_count;
    const int thread = threadIdx.x;
    if (thread < k)
        top[thread] = 0;
    if (thread == 0)
        finalist_count = 0;
    __syncthreads();
    const auto nominate = [&](u64 key) { finalists[atomicAdd(&finalist_count, 1)] = key; };
    if (k == 1) {
        u64 best = 0;
        for_each_key(count, key_at, [&](u64 key) { best = max(best, key); });
        best = warp_max(best);
        if (thread % 32 == 0 && best)
            nominate(best);
    } else {
        const u64 cutoff = find_cutoff(k, count, key_at);
        for_each_key(count, key_at, [&](u64 key) {
            if (key >= cutoff)
                nominate(key);
        });
    }
    __syncthreads();
    if (thread < finalist_count) {
        const u64 key = finalists[thread];
        int rank = 0;
#pragma unroll 4
        for (int i = 0; i < finalist_count; i++)
            rank += finalists[i] > key;
        if (rank < k)
            top[rank] = key;
    }
    __syncthreads();
    return top;
}
