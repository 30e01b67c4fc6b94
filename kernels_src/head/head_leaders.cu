// A block is one warp, and takes one group of rows. One more block measures the input.
#include "head/head.cuh"

// The group's row with the best first-pass logit. Any row would be right, and this one is quickest.
DEVICE int find_leader(const float *logits, int rows, int group, int lane)
{
    constexpr int BATCH = 32, STRIDE = 32 * HEAD_LEADERS;
    int leader = dealt_row(lane, group, HEAD_LEADERS);
    float best = -infinity();
    NO_UNROLL
    for (int first = leader; first < rows; first += BATCH * STRIDE) {
        float values[BATCH];
        UNROLL
        for (int i = 0; i < BATCH; i++)
            values[i] = logits[i * STRIDE < rows - first ? first + i * STRIDE : first];
        UNROLL
        for (int i = 0; i < BATCH; i++)
            if (values[i] > best)
                best = values[i], leader = first + i * STRIDE;
    }
    // Lanes without rows lose to lane 0, which has the lowest.
    return row_of(warp_max(logit_key(best, leader)));
}

// Zeros give exact sums, so they keep the norm 0, and a padding token of zeros has few candidates.
DEVICE float input_norm(const u16 *input, int inputs, int lane)
{
    double squares = 0;
#pragma unroll 8
    for (int first = lane * 8; first < inputs; first += WARP_COLUMNS) {
        const Eight values = load_columns(input, first, inputs);
        UNROLL
        for (int i = 0; i < 4; i++) {
            const double low = values.pairs[i].x, high = values.pairs[i].y;
            squares += low * low + high * high;
        }
    }
    const double norm = norm_across<32>(squares);
    return norm == 0 ? 0 : rounded_up(norm);
}

extern "C" __global__ void __launch_bounds__(32) head_leaders(head_args args)
{
    const i64 token = blockIdx.x;
    const int group = blockIdx.y, lane = threadIdx.x, rows = args.exact.outputs;
    const int runs = (rows - 1) / HEAD_RUN_ROWS + 1;
    const int leaders = args.exhaustive ? 0 : runs < HEAD_LEADERS ? runs : HEAD_LEADERS;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (group == HEAD_LEADERS) {
        const float norm = input_norm(input_of(args.exact, token), args.exact.inputs, lane);
        if (lane == 0) {
            args.input_norms[token] = norm;
            args.counts[token] = {0, leaders};
        }
        return;
    }
    u64 key = 0;
    if (group < leaders) {
        const float *logits = args.first_pass + token * args.first_pass_stride;
        key = exact_key(args, token, find_leader(logits, rows, group, lane));
    }
    if (lane == 0)
        args.leaders[token * HEAD_LEADERS + group] = key;
}
