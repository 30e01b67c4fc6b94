// Attention in one launch, for few sequences or short ones. Each row group has a block, or a
// cluster whose blocks split its positions and merge through distributed shared memory.
#include "attention/block.cuh"

// Item i is merged by block i % split. Each block sends it one partial, as two stores of 16 bytes.
class ClusterMerge {
    const int split, shift = __ffs(split) - 1, items;
    const Barrier filled = {shared_address(shared_memory) + BLOCK_BYTES};
    partial *const buffer = (partial *)(shared_memory + BLOCK_BYTES + 16); // [sender][item / split]
    const int rank = cluster_rank(), slots = (items + split - 1) >> shift;
    const int owned = (items - rank + split - 1) >> shift;

  public:
    DEVICE ClusterMerge(int split, int items) : split(split), items(items)
    {
        if (threadIdx.x == 0) {
            filled.init(1);
            filled.arrive_expecting(owned * split * sizeof(partial));
            publish_barriers();
        }
        cluster_arrive();
    }

    template <class Store>
    DEVICE void finish(Store store) const
    {
        cluster_wait(); // until every block's barrier exists
        NO_UNROLL
        for (int item = threadIdx.x; item < items; item += THREADS) {
            const partial mine = merge_warps(item);
            const u32 to = shared_address(buffer + rank * slots + (item >> shift));
            store_to_block(item & (split - 1), to, filled, mine.sums);
            store_to_block(item & (split - 1), to + 16, filled, {mine.top, mine.total});
        }
        filled.wait(0);
        merge_items<4, THREADS>(
            owned, split, [&](int slot, int sender) { return buffer[sender * slots + slot]; },
            [&](int slot, const partial &all) { store(slot * split + rank, all); });
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, Config::blocks)
    attention(const __grid_constant__ attention_args args)
{
    if (!args.follows_projection)
        wait_for_previous_kernel();
    const u32 index = Config::is_split_k ? cluster_index() : blockIdx.x;
    const u32 groups = args.kv_heads * args.row_groups;
    const Sequence sequence(args, index / groups);
    const RowGroup group(args, index % groups, sequence.new_tokens);
    const int items = group.rows * ROW_ITEMS;
    const auto store = [&](int item, const partial &all) {
        store_item(args, sequence.first_token, group, item, all);
    };
    if (!items) {
        wait_for_previous_kernel();
        let_next_kernel_start();
    } else if constexpr (Config::is_split_k) {
        const ClusterMerge cluster(args.split, items);
        const int tiles = (sequence.kv_tiles() + args.split - 1) / args.split,
                  first = cluster_rank() * tiles;
        attend(args, sequence, group, first, min(first + tiles, sequence.kv_tiles()));
        cluster.finish(store);
    } else {
        attend(args, sequence, group, 0, sequence.kv_tiles());
        NO_UNROLL
        for (int item = threadIdx.x; item < items; item += THREADS)
            store(item, merge_warps(item));
    }
    if (blockIdx.x == sequence.index * groups * args.split)
        zero_unused_rows(args, sequence);
}
