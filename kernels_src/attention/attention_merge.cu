// Joins the pieces of the row groups that attention_stream_k.cu has cut. It has the same grid, and
// a block takes the group that began in its counterpart.
#include "attention/partial.cuh"

extern "C" __global__ void __launch_bounds__(MERGE_THREADS)
    attention(const __grid_constant__ attention_args args)
{
    wait_for_previous_kernel();
    let_next_kernel_start();
    const split_group cut = args.split_groups[blockIdx.x];
    const RowGroup group(args, cut.group, cut.new_tokens);
    NO_UNROLL
    for (int item = threadIdx.x; item < group.rows * ROW_ITEMS; item += MERGE_THREADS)
        store_item(
            args, cut.first_token, group, item, merge<16>(cut.pieces, [&](int piece) {
                return args
                    .partials[(2 * (blockIdx.x + piece) + (piece == 0)) * ROWS * ROW_ITEMS + item];
            }));
}
