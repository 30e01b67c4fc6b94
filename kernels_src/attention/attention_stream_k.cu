// Attention for any batch, however ragged. The rounds of all row groups are laid end to end, and
// each block takes an equal stretch of them (stream-K). attention_merge.cu joins the groups that
// were cut.
#include "attention/block.cuh"

// A round is a tile for each warp.
DEVICE int rounds_of(const Sequence &sequence)
{
    return (sequence.kv_tiles() + WARPS - 1) / WARPS;
}

// By one warp. Writes the rounds of a row group of each sequence and of all before it, and after
// those the most of any one.
DEVICE void count_rounds(const attention_args &args, int *ends)
{
    const int lane = threadIdx.x;
    int rounds[MAX_SEQUENCES / 32], before = 0, most = 0;
    UNROLL
    for (int i = 0; i < MAX_SEQUENCES / 32; i++)
        rounds[i] = 32 * i + lane < args.sequences ? rounds_of(Sequence(args, 32 * i + lane)) : 0;
    UNROLL
    for (int i = 0; i < MAX_SEQUENCES / 32; i++) {
        if (32 * i >= args.sequences)
            break;
        ends[32 * i + lane] = before + sum_before(rounds[i], lane) + rounds[i];
        before += __reduce_add_sync(~0u, rounds[i]);
        most = max(most, __reduce_max_sync(~0u, rounds[i]));
    }
    if (lane == 0)
        ends[MAX_SEQUENCES] = most;
}

// The first sequence with more rounds up to its end than `round`.
DEVICE int sequence_at(const int *ends, int sequences, int round)
{
    int index = 0;
    UNROLL
    for (int distance = MAX_SEQUENCES / 2; distance; distance /= 2)
        index += index + distance < sequences && ends[index + distance - 1] <= round ? distance : 0;
    return index;
}

extern "C" __global__ void __launch_bounds__(THREADS, Config::blocks)
    attention(const __grid_constant__ attention_args args)
{
    if (!args.follows_projection)
        wait_for_previous_kernel();
    int *ends = (int *)(shared_memory + BLOCK_BYTES);
    if (threadIdx.x < 32)
        count_rounds(args, ends);
    __syncthreads();
    const u32 groups = args.kv_heads * args.row_groups, all = ends[args.sequences - 1] * groups;
    const u32 stretch = max((all + gridDim.x - 1) / gridDim.x,
                            (u32)(ends[MAX_SEQUENCES] + MAX_PIECES - 2) / (MAX_PIECES - 1));
    const u32 end = min((blockIdx.x + 1) * stretch, all);

    split_group cut = {};
    NO_UNROLL
    for (u32 at = blockIdx.x * stretch; at < end;) {
        const Sequence sequence(args, sequence_at(ends, args.sequences, at / groups));
        const u32 rounds = rounds_of(sequence),
                  within = at - (ends[sequence.index] - rounds) * groups;
        const u32 index = within / rounds, first = within % rounds,
                  count = min(rounds - first, end - at);
        const RowGroup group(args, index, sequence.new_tokens);
        if (first > 0) {
            const u32 first_block = (at - first) / stretch;
            cut = {(short)first_block,
                   (short)((at - first + rounds - 1) / stretch - first_block + 1),
                   sequence.first_token, sequence.new_tokens, (int)index};
        }
        at += count;
        if (!group.rows) // a sequence with fewer new tokens than others
            continue;
        attend(args, sequence, group, first * WARPS,
               min((int)(first + count) * WARPS, sequence.kv_tiles()));
        partial *partials = args.partials + (2 * blockIdx.x + (first == 0)) * ROWS * ROW_ITEMS;
        NO_UNROLL
        for (int item = threadIdx.x; item < group.rows * ROW_ITEMS; item += THREADS) {
            const partial mine = merge_warps(item);
            if (count == rounds)
                store_item(args, sequence.first_token, group, item, mine);
            else
                partials[item] = mine;
        }
        __syncthreads();
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (threadIdx.x == 0)
        args.split_groups[blockIdx.x] = cut;
    NO_UNROLL
    for (int index = gridDim.x - 1 - blockIdx.x; index < args.sequences; index += gridDim.x)
        zero_unused_rows(args, Sequence(args, index));
}
