// Adds up each token's sorted rows, in slot order. A thread has eight columns. The grid's x is the
// token, and its y shares the columns.
#include "routing.cuh"

constexpr int TYPE = SPEC_OUTPUT_TYPE;

DEVICE void add(Eight &sum, float weight, const Eight &values)
{
    UNROLL
    for (int i = 0; i < 4; i++)
        sum.pairs[i] = {fmaf(weight, values.pairs[i].x, sum.pairs[i].x),
                        fmaf(weight, values.pairs[i].y, sum.pairs[i].y)};
}

extern "C" __global__ void __launch_bounds__(COMBINE_THREADS) combine(combine_args args)
{
    constexpr int BATCH = SLOTS < 8 ? SLOTS : 8; // loads in flight
    const layer_output &to = args.to;
    const i64 token = blockIdx.x;
    const int column = (blockIdx.y * COMBINE_THREADS + threadIdx.x) * 8, count = to.width - column;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (count <= 0)
        return;

    Eight sum = {};
    for (int first = 0; first < SLOTS; first += BATCH) {
        int rows[BATCH];
        float weights[BATCH];
        Eight values[BATCH];
        UNROLL
        for (int i = 0; i < BATCH; i++) {
            const i64 pair = token * SLOTS + min(first + i, SLOTS - 1);
            rows[i] = first + i < SLOTS ? args.pair_rows[pair] : -1;
            weights[i] = args.weights ? load_number<WEIGHT_TYPE>(args.weights, pair) : 1;
        }
        UNROLL
        for (int i = 0; i < BATCH; i++)
            values[i] = rows[i] < 0
                            ? Eight{}
                            : load_eight<TYPE>(args.rows, rows[i] * args.row_stride + column);
        UNROLL
        for (int i = 0; i < BATCH; i++)
            add(sum, rows[i] < 0 ? 0 : weights[i], values[i]);
    }
    const int present = args.aligned && count >= 8 ? WHOLE_AND_ALIGNED : count;
    if (to.shared)
        add(sum, shared_expert_weight(to, token),
            load_eight<TYPE>(to.shared, token * to.shared_stride + column, present));
    if (to.residual)
        add(sum, 1, load_eight<TYPE>(to.residual, token * to.residual_stride + column, present));
    store_eight<TYPE>(to.output, token * to.output_stride + column, sum, present);
}
