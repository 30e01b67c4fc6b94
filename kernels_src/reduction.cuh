// Adding up partial sums, always in the same order.
#pragma once

#include "epilogue.cuh"

// A group's exact sums join the totals. `input_sums` are the two tokens' sums over the group.
DEVICE void add_group(Unit &total, const Unit &partial, float2 scale, float2 offset,
                      float2 input_sums)
{
    UNROLL
    for (int i = 0; i < 4; i++) {
        total[i] = fmaf(partial[i], i / 2 ? scale.y : scale.x, total[i]);
        if constexpr (OFFSET_TYPE != TYPE_NONE)
            total[i] =
                fmaf(i % 2 ? input_sums.y : input_sums.x, i / 2 ? offset.y : offset.x, total[i]);
    }
}

// Adds `count` copies of a lane's part of a unit, `distance` bytes apart in shared memory.
template <int MOST>
DEVICE void add_copies(Unit &sum, const u8 *first, int distance, int count)
{
    UNROLL
    for (int copy = 0; copy < MOST; copy++) {
        const float4 part = copy < count ? *(const float4 *)(first + copy * distance) : float4{};
        const Unit parts = {part.x, part.y, part.z, part.w};
        UNROLL
        for (int i = 0; i < 4; i++)
            sum[i] = copy ? sum[i] + parts[i] : parts[i];
    }
}

// The blocks of a cluster share K. Each owns some of the units, and all send it their sums for
// those. No block waits for more than its own inbox.
template <int OCTETS>
struct ClusterSum {
    const gemm_tiling &tiling;
    int rank, units;

    DEVICE Barrier filled() const { return {shared_address(shared_memory) + tiling.barriers_at}; }
    DEVICE int owned() const
    {
        return max(min(tiling.inbox_units, units - rank * tiling.inbox_units), 0);
    }

    // By one thread, before the block publishes its barriers.
    DEVICE void init() const
    {
        if constexpr (HAS_CLUSTERS) {
            filled().init(1);
            filled().arrive_expecting(owned() * tiling.split * UNIT_BYTES);
        }
    }

    // Every thread says when the block's inbox may be written, and waits for that before it sends.
    DEVICE void open_inbox() const
    {
        if constexpr (HAS_CLUSTERS)
            cluster_arrive();
    }
    DEVICE void wait_for_inboxes() const
    {
        if constexpr (HAS_CLUSTERS)
            cluster_wait();
    }

    // Units count through the block's tiles, octets first.
    DEVICE void send(int unit, const Unit &sums, int lane) const
    {
        const int owner = unit * tiling.inbox_reciprocal >> 16;
        const int slot = unit + (rank - owner) * tiling.inbox_units;
        if constexpr (HAS_CLUSTERS)
            store_to_block(owner,
                           shared_address(shared_memory) + tiling.inbox_at + slot * UNIT_BYTES +
                               lane * 16,
                           filled(), sums);
    }

    DEVICE void finish(const Epilogue &epilogue, int first_tile, int first_token, int warp,
                       int warps, int lane) const
    {
        filled().wait(0);
        NO_UNROLL
        for (int slot = warp; slot < owned(); slot += warps) {
            Unit sum[1];
            add_copies<MAX_SPLIT>(sum[0],
                                  shared_memory + tiling.inbox_at + slot * UNIT_BYTES + lane * 16,
                                  tiling.inbox_units * UNIT_BYTES, tiling.split);
            const int unit = rank * tiling.inbox_units + slot;
            epilogue.finish(sum, first_tile + unit / OCTETS, first_token + unit % OCTETS * OCTET,
                            lane);
        }
    }
};
