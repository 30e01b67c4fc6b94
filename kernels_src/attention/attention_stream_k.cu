// Attention for any batch, however ragged. The rounds of all sequences are laid end to end and cut
// into equal stretches (stream-K), and attention_merge.cu joins the sequences that were cut. A
// stretch has a block for each row group, so all heads of a page are read at about the same time.
#include "attention/block.cuh"

// A round is a tile for each warp.
DEVICE int rounds_of(const Sequence &sequence)
{
    return (sequence.kv_tiles() + WARPS - 1) / WARPS;
}

// By one warp. Writes the rounds of each sequence and of all before it, and after those the most of
// any one.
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

// A round among all of the batch's.
struct Round {
    Sequence sequence;
    u32 rounds, index; // how many the sequence has, and which of them this is
};

DEVICE Round locate(const attention_args &args, const int *ends, u32 at)
{
    const Sequence sequence(args, sequence_at(ends, args.sequences, at));
    const u32 rounds = rounds_of(sequence);
    return {sequence, rounds, at - (ends[sequence.index] - rounds)};
}

DEVICE split_group taken_over(const attention_args &args, const int *ends, u32 at, u32 stretch)
{
    const auto [sequence, rounds, index] = locate(args, ends, at);
    const int first = (at - index) / stretch, last = (at - index + rounds - 1) / stretch;
    return {first, index ? last - first + 1 : 0, sequence.first_token, sequence.new_tokens};
}

extern "C" __global__ void __launch_bounds__(THREADS, Config::blocks)
    attention(const __grid_constant__ attention_args args)
{
    if (!args.follows_projection)
        wait_for_previous_kernel();
    split_group &cut = *(split_group *)(shared_memory + BLOCK_BYTES); // spares four registers
    int *ends = (int *)(&cut + 1);
    if (threadIdx.x < 32)
        count_rounds(args, ends);
    __syncthreads();
    const u32 groups = args.kv_heads * args.row_groups, all = ends[args.sequences - 1];
    const u32 stretch = max((all + args.split - 1) / args.split,
                            (u32)(ends[MAX_SEQUENCES] + MAX_PIECES - 2) / (MAX_PIECES - 1));
    const u32 start = blockIdx.x / groups * stretch, end = min(start + stretch, all);
    if (threadIdx.x == 0)
        cut = start < all ? taken_over(args, ends, start, stretch) : split_group{};

    NO_UNROLL
    for (u32 at = start; at < end;) {
        const auto [sequence, rounds, first] = locate(args, ends, at);
        const u32 count = min(rounds - first, end - at);
        const RowGroup group(args, blockIdx.x % groups, sequence.new_tokens);
        at += count;
        if (!group.rows) // a sequence with fewer new tokens than others
            continue;
        // Only a piece of a group needs a slot among the partials.
        const int slot = count == rounds ? -1 : 2 * (int)blockIdx.x + (first == 0);
        attend(args, sequence, group, first * WARPS,
               min((int)(first + count) * WARPS, sequence.kv_tiles()));
        NO_UNROLL
        for (int item = threadIdx.x; item < group.rows * ROW_ITEMS; item += THREADS) {
            const partial mine = merge_warps(item);
            if (slot < 0)
                store_item(args, sequence.first_token, group, item, mine);
            else
                args.partials[slot * ROWS * ROW_ITEMS + item] = mine;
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
