// The wgmma instruction, whose first operand is in registers and whose second is in shared memory.
#pragma once

#include "gemm/epilogue.cuh"

// An operand list has no loops, so the host writes this function for each width that is used:
//     void wgmma(SumFragment (&sums)[width], const u32 (&first)[4], u64 second, bool accumulate)
WGMMA_FUNCTIONS

DEVICE void wgmma_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
DEVICE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums across a wait.
template <int WIDTH, class Number>
DEVICE void fence_accumulators(Number (&sums)[WIDTH][4])
{
    UNROLL
    for (int i = 0; i < 4 * WIDTH; i++) {
        if constexpr (Config::operand_type == TYPE_I8 && WIDTH)
            asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
        else
            asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
    }
}

// Of an operand made of blocks of 8 rows by 16 bytes, which lie this many bytes apart.
DEVICE u64 operand_descriptor(const void *first, u64 along_k, u64 along_rows)
{
    return along_rows / 16 << 32 | along_k / 16 << 16 | (shared_address(first) & 0x3ffff) / 16;
}

// Of a box with the 128-byte swizzle, in which eight tokens take 1024 bytes.
DEVICE u64 box_descriptor(const void *box)
{
    return 1ull << 62 | operand_descriptor(box, 16, 1024);
}
