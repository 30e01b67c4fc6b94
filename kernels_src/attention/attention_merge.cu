// Joins the pieces of the row groups that attention_stream_k.cu has cut. It has the same grid, and
// a group's items are shared out among the blocks whose counterparts took it over.
#include "attention/partial.cuh"

extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    attention(const __grid_constant__ attention_args args)
{
    wait_for_previous_kernel();
    let_next_kernel_start();
    const split_group cut = args.split_groups[blockIdx.x];
    if (!cut.pieces)
        return;
    const u32 groups = args.kv_heads * args.row_groups, index = blockIdx.x % groups;
    const RowGroup group(args, index, cut.new_tokens);
    const u32 items = group.rows * ROW_ITEMS, share = (items + cut.pieces - 2) / (cut.pieces - 1u);
    const int first = (blockIdx.x / groups - cut.first_stretch - 1) * share;
    const partial *partials =
        args.partials + 2 * (cut.first_stretch * groups + index) * ROWS * ROW_ITEMS + first;
    merge_items<MAX_PIECES / 32, MERGE_THREADS>(
        min((int)share, (int)items - first), cut.pieces,
        [&](int item, int piece) {
            return partials[(2 * piece * groups + (piece == 0)) * ROWS * ROW_ITEMS + item];
        },
        [&](int item, const partial &all) {
            store_item(args, cut.first_token, group, first + item, all);
        });
}
