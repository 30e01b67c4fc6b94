// Single PTX instructions under readable names. Shared memory is addressed by 32-bit offsets.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// std::conditional_t, which NVRTC lacks.
template <bool FIRST, class A, class B>
struct Choice {
    using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
    using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Choice<FIRST, A, B>::Type;

constexpr bool IS_HOPPER_OR_LATER = MIRCUDA_ARCH >= 90; // has bulk copies and dependent launch

extern __shared__ __align__(1024) u8 shared_memory[];

DEVICE u32 shared_address(const void *pointer)
{
    return (u32)__cvta_generic_to_shared(pointer);
}

// The same value, which the compiler then knows to be equal across the warp.
DEVICE int uniform(int value)
{
    return __shfl_sync(~0u, value, 0);
}

// True in one lane. Unlike a comparison, this tells the compiler that the lane is alone.
DEVICE bool elect_one()
{
    u32 elected = threadIdx.x % 32 == 0;
    if constexpr (IS_HOPPER_OR_LATER)
        asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Makes the compiler compute a value here. It would otherwise sink it into the critical path.
DEVICE void materialize(u32 &value)
{
    asm volatile("" : "+r"(value));
}

DEVICE void materialize(u32 (&values)[4])
{
    asm volatile("" : "+r"(values[0]), "+r"(values[1]), "+r"(values[2]), "+r"(values[3]));
}

DEVICE void materialize(const u8 *&value)
{
    asm volatile("" : "+l"(value));
}

// Programmatic dependent launch. Each of our kernels lets the next one start only after its own
// wait, so at most two are in flight. Hence the rule: before its wait a kernel writes nothing, and
// reads only packed weights or, if the kernel before it is ours, what earlier kernels wrote. The
// host checks that order wherever a kernel relies on it.
DEVICE void wait_for_previous_kernel()
{
    if constexpr (IS_HOPPER_OR_LATER)
        asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE void let_next_kernel_start()
{
    if constexpr (IS_HOPPER_OR_LATER)
        asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Keeps NULL.
template <class T>
DEVICE const T *shifted(const T *array, i64 bytes)
{
    return array ? (const T *)((const u8 *)array + bytes) : nullptr;
}

DEVICE void prefetch(const void *global)
{
    asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// L2 is coherent, so this cannot leave stale data behind.
DEVICE void prefetch_to_l2(const void *global)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Global memory, with a predicate. The compiler would put a branch around each access and all that
// leads up to it, and a lone warp takes about 50 cycles for such a branch.
template <int BYTES>
DEVICE void store_if(bool wanted, const void *to, u32 low, u32 high = 0)
{
#define STORE_IF(type, values)                                                                     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." type " [%1], " values       \
                 "; }" ::"r"(+wanted),                                                             \
                 "l"(to), "r"(low), "r"(high)                                                      \
                 : "memory")
    if constexpr (BYTES == 8)
        STORE_IF("v2.b32", "{%2, %3}");
    else if constexpr (BYTES == 4)
        STORE_IF("b32", "%2");
    else
        STORE_IF("b16", "%2");
}

// Leaves the words as they are unless `wanted`.
template <int BYTES>
DEVICE void load_if(bool wanted, const void *from, u32 *words)
{
#define LOAD_IF(values, ...)                                                                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " values "; }"                                    \
                 : __VA_ARGS__                                                                     \
                 : "r"(+wanted), "l"(from)                                                         \
                 : "memory")
    if constexpr (BYTES == 16)
        LOAD_IF("%4, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%5]", "+r"(words[0]), "+r"(words[1]),
                "+r"(words[2]), "+r"(words[3]));
    else if constexpr (BYTES == 8)
        LOAD_IF("%2, 0; @p ld.global.v2.b32 {%0, %1}, [%3]", "+r"(words[0]), "+r"(words[1]));
    else if constexpr (BYTES == 4)
        LOAD_IF("%1, 0; @p ld.global.b32 %0, [%2]", "+r"(words[0]));
    else
        LOAD_IF("%1, 0; @p ld.global.u16 %0, [%2]", "+r"(words[0]));
}

// An mbarrier. A phase ends when all arrivals, and all announced bytes, have come.
struct Barrier {
    u32 address;

    DEVICE Barrier operator[](int index) const { return {address + 8 * index}; }

    DEVICE void init(int arrivals) const
    {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() const
    {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address)
                     : "memory");
    }
    DEVICE void arrive_expecting(int bytes) const
    {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                     : "memory");
    }
    // Arrives once this thread's copy_16() calls so far have landed.
    DEVICE void arrive_after_copies() const
    {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
    }
    DEVICE void wait(int parity) const
    {
#if MIRCUDA_ARCH >= 90
#define MBARRIER_POLL "mbarrier.try_wait"
#else
#define MBARRIER_POLL "mbarrier.test_wait"
#endif
        asm volatile("{ .reg .pred done; again: " MBARRIER_POLL
                     ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(address),
                     "r"(parity)
                     : "memory");
    }
};

// Makes initialized barriers visible to the copy engine and to the cluster.
DEVICE void publish_barriers()
{
    if constexpr (IS_HOPPER_OR_LATER)
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// L2 policies, as `createpolicy` encodes them for all of the data.
constexpr u64 KEEP_IN_L2 = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000;

enum Caching { THROUGH_L1, THROUGH_L2, READ_ONCE };

// Copies 16 bytes asynchronously, or writes zeros if they are not `present`.
template <Caching CACHING>
DEVICE void copy_16(u32 to, const void *from, bool present = true)
{
    const int bytes = present ? 16 : 0;
    if constexpr (CACHING == READ_ONCE && IS_HOPPER_OR_LATER)
        asm volatile(
            "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(to),
            "l"(from), "r"(bytes), "l"(EVICT_FIRST)
            : "memory");
    else if constexpr (CACHING == THROUGH_L1)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(bytes)
                     : "memory");
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(bytes)
                     : "memory");
}

DEVICE void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING_GROUPS>
DEVICE void wait_for_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_GROUPS) : "memory");
}

// On sm_120 a cluster address compiles to a call into the driver, which reserves gigabytes for it.
// The CTA form needs NVRTC 12.8, as every GPU after Hopper does.
#if MIRCUDA_ARCH > 90
#define BULK_DESTINATION "shared::cta"
#else
#define BULK_DESTINATION "shared::cluster"
#endif

DEVICE void copy_bulk(u32 to, const void *from, int bytes, Barrier landed, u64 policy)
{
    asm volatile("cp.async.bulk." BULK_DESTINATION ".global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(landed.address), "l"(policy)
                 : "memory");
}

// TMA writes through the async proxy, which barriers alone do not order after ld.shared. This must
// come between reading a stage and letting TMA refill it.
DEVICE void fence_before_refill()
{
    if constexpr (IS_HOPPER_OR_LATER)
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void prefetch_bulk(const void *global, int bytes)
{
    if constexpr (IS_HOPPER_OR_LATER)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
}

DEVICE void copy_box(u32 to, const void *tensor_map, int column, int row, Barrier landed)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(tensor_map), "r"(column), "r"(row), "r"(landed.address)
                 : "memory");
}

DEVICE void prefetch_tensor_map(const void *tensor_map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(tensor_map));
}

// Clusters lie along the grid's x.
DEVICE int cluster_rank()
{
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

DEVICE u32 cluster_index()
{
    u32 index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

// Orders no memory by itself.
DEVICE void cluster_arrive()
{
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

DEVICE void cluster_wait()
{
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

// Writes to the shared memory of block `rank` of the cluster, counting on that block's barrier.
DEVICE void store_to_block(int rank, u32 address, Barrier landed, const float (&values)[4])
{
    asm volatile("{ .reg .b32 to, barrier;"
                 "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                 "[to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(address),
                 "r"(landed.address), "r"(rank), "f"(values[0]), "f"(values[1]), "f"(values[2]),
                 "f"(values[3])
                 : "memory");
}

// Four 8 x 8 matrices of 16-bit numbers; lane i names row i % 8 of matrix i / 8.
DEVICE void load_matrices(u32 (&to)[4], u32 row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void load_matrices(u32 (&to)[2], u32 row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(row)
                 : "memory");
}

DEVICE void load_transposed_matrices(u32 (&to)[4], u32 row)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
}

// Of one such matrix, of which each lane holds a pair.
DEVICE u32 transpose_matrix(u32 pair)
{
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// (value & MASK) | BITS in one instruction, which the compiler does not find for two constants.
DEVICE u32 mask_and_set(u32 value, u32 mask, u32 bits)
{
    if (!bits)
        return value & mask;
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
    return value;
}

// Picks four of eight bytes; a selector of 8 or more spreads that byte's sign instead.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selectors)
{
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
    return low;
}

DEVICE u32 pick_bytes(u32 value, u32 selectors)
{
    return pick_bytes(value, 0, selectors);
}
