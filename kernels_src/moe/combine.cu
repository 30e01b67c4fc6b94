// Adds up each token's sorted rows, in slot order. A thread has eight columns. The grid's x is the
// token, and its y shares the columns.
#include "moe/routing.cuh"

constexpr int TYPE = Config::output_type;

DEVICE void add(Eight &sum, float weight, const Eight &values)
{
    UNROLL
    for (int i = 0; i < 4; i++)
        sum.pairs[i] = {fmaf(weight, values.pairs[i].x, sum.pairs[i].x),
                        fmaf(weight, values.pairs[i].y, sum.pairs[i].y)};
}

// Those of a token's slots whose loads are in flight together.
struct Batch {
    static constexpr int TURNS = (SLOTS + 11) / 12, SIZE = (SLOTS + TURNS - 1) / TURNS;
    int rows[SIZE];
    float weights[SIZE];

    DEVICE Batch(const combine_args &args, i64 token, int first)
    {
        UNROLL
        for (int i = 0; i < SIZE; i++) {
            const i64 pair = token * SLOTS + min(first + i, SLOTS - 1);
            const int row = __float_as_int(load_fresh<TYPE_F32>(args.pair_rows, pair));
            rows[i] = first + i < SLOTS ? row : -1;
            weights[i] = args.weights ? load_fresh<WEIGHT_TYPE>(args.weights, pair) : 1;
        }
    }
};

// A GEMM runs between the sort and this kernel, so rows and weights may be read before the wait.
extern "C" __global__ void __launch_bounds__(COMBINE_THREADS) combine(combine_args args)
{
    const layer_output &to = args.to;
    const i64 token = blockIdx.x;
    const int column = (blockIdx.y * COMBINE_THREADS + threadIdx.x) * 8, count = to.width - column;
    Batch batch(args, token, 0);
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (count <= 0)
        return;

    SharedWeight shared_weight;
    shared_weight.load(to, token);
    if (to.shared)
        prefetch((const u16 *)to.shared + token * to.shared_stride + column);
    if (to.residual)
        prefetch((const u16 *)to.residual + token * to.residual_stride + column);
    Eight sum = {};
    NO_UNROLL
    for (int first = 0; first < SLOTS; first += Batch::SIZE) {
        if (first)
            batch = Batch(args, token, first);
        u32 words[Batch::SIZE][4] = {};
        UNROLL
        for (int i = 0; i < Batch::SIZE; i++)
            if (batch.rows[i] >= 0)
                load_words<4>(words[i],
                              (const u16 *)args.rows + batch.rows[i] * args.row_stride + column);
        UNROLL
        for (int i = 0; i < Batch::SIZE; i++)
            add(sum, batch.rows[i] < 0 ? 0 : batch.weights[i], eight_of<TYPE>(words[i]));
    }
    const int present = args.aligned && count >= 8 ? WHOLE_AND_ALIGNED : count;
    if (to.shared)
        add(sum, shared_weight.value(to),
            load_eight<TYPE>(to.shared, token * to.shared_stride + column, present));
    if (to.residual)
        add(sum, 1, load_eight<TYPE>(to.residual, token * to.residual_stride + column, present));
    store_eight<TYPE>(to.output, token * to.output_stride + column, sum, present);
}
