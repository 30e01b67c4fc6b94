// Adding up the sums of the teams and blocks that share K, always in the same order.
//
// The warps with the same rows have one owner, in team 0 of one block. The others send it their
// sums and leave, so no block waits for more than its own inbox.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/wgmma/loaders.cuh"

constexpr bool SPLIT = SPEC_SPLIT; // the blocks of a cluster share K
constexpr bool SHARES_K = SPLIT || TEAMS > 1;

DEVICE void sync_multipliers()
{
    asm volatile("bar.sync 1, %0;" ::"n"(WARPGROUPS * WARPGROUP_THREADS) : "memory");
}

class ClusterSum {
    static constexpr int TEAM_WARPS = TEAM_WARPGROUPS * 4, WARP_BYTES = WARP_UNITS * UNIT_BYTES;
    const gemm_tiling &tiling;
    const int split = SPLIT ? tiling.split : 1, senders = split * TEAMS - 1;
    const Barrier filled = {shared_address(shared_memory) + tiling.barriers_at};
    int owner = 0, inbox = 0, place = 0;

  public:
    const int rank = SPLIT ? cluster_rank() : 0;

    DEVICE explicit ClusterSum(const gemm_tiling &tiling) : tiling(tiling) {}

    // In every multiplying thread, before it adds.
    DEVICE void find_owner(int team, int member, int lane)
    {
        owner = (u32)member % split;
        inbox = tiling.inbox_at + (u32)member / split * senders * WARP_BYTES + lane * 16;
        const int sender = rank * TEAMS + team;
        place = sender == owner * TEAMS ? -1 : sender - (sender > owner * TEAMS);
    }

    // By one thread, before the block publishes its barriers.
    DEVICE void init() const
    {
        const int owned = (u32)(TEAM_WARPS - rank + split - 1) / split;
        filled.init(1);
        filled.arrive_expecting(owned * senders * WARP_BYTES);
    }

    // An inbox that lies over the rings opens only when they are drained.
    DEVICE bool opens_late() const { return tiling.inbox_at == 0; }

    // Once in every multiplying thread, also where there is nothing to add; if SPLIT, in all.
    // racecheck hangs unless they all do it last.
    DEVICE void wait_for_inboxes() const
    {
        if (opens_late())
            SPLIT ? cluster_arrive() : sync_multipliers();
        if constexpr (SPLIT)
            cluster_wait();
    }

    // Returns true, with the whole sums, in the owner.
    DEVICE bool add(Unit (&totals)[WARP_TILES][WARP_OCTETS]) const
    {
        wait_for_inboxes();
        UNROLL
        for (int i = 0; i < WARP_UNITS; i++) {
            if (place < 0)
                break;
            u8 *to = shared_memory + inbox + place * WARP_BYTES + i * UNIT_BYTES;
            if constexpr (SPLIT)
                store_to_block(owner, shared_address(to), filled,
                               totals[i / WARP_OCTETS][i % WARP_OCTETS]);
            else
                store_to_shared(to, totals[i / WARP_OCTETS][i % WARP_OCTETS]);
        }
        if constexpr (!SPLIT)
            sync_multipliers();
        if (place >= 0)
            return false;
        if constexpr (SPLIT)
            filled.wait(0);
        _Pragma("unroll (WARP_UNITS <= 2 ? 4 : 1)") for (int sender = 0; sender < senders; sender++)
        {
            UNROLL
            for (int i = 0; i < WARP_UNITS; i++)
                add_from_shared(totals[i / WARP_OCTETS][i % WARP_OCTETS],
                                shared_memory + inbox + sender * WARP_BYTES + i * UNIT_BYTES);
        }
        return true;
    }
};
