// Weights to E4M3, with a scale for each row and 128 columns.
#include "head/exact_dot.cuh"
#include "head/fp8_args.h"

constexpr int BLOCK_LANES = FP8_BLOCK / 8;

// With all lanes of a warp. fmaxf() leaves NaN out.
DEVICE float block_scale(const Eight &values)
{
    float largest = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        largest = fmaxf(largest, fmaxf(fabsf(values.pairs[i].x), fabsf(values.pairs[i].y)));
    UNROLL
    for (int distance = 1; distance < BLOCK_LANES; distance *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
    return largest == 0 ? 1 : __fdiv_rn(largest, 448);
}

// Gives the IEEE quotient's code for any 16-bit number of the block, in five instructions for each
// where a division takes fifteen: the product with the reciprocal, corrected by its exact
// remainder.
class Divider {
    float lift, divisor, reciprocal;

  public:
    // A tiny scale is lifted, or the remainder would underflow. An infinite one must give zeros.
    DEVICE explicit Divider(float scale)
        : lift(scale < 0x1p-64f ? 0x1p64f : 1), divisor(fminf(scale * lift, 0x1p127f)),
          reciprocal(__frcp_rn(scale * lift))
    {
    }

    DEVICE float operator()(float value) const
    {
        const float lifted = value * lift, guess = lifted * reciprocal;
        return copysignf(fmaf(fmaf(-guess, divisor, lifted), reciprocal, guess), value); // for -0
    }
};

DEVICE void store_codes(u8 *to, const Eight &values, const Divider &divide, int count)
{
    u64 codes = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
        codes |= (u64)e4m3_pair(divide(values.pairs[i].x), divide(values.pairs[i].y)) << 16 * i;
    if constexpr (ALIGNED) {
        *(u64 *)to = codes;
    } else {
        UNROLL
        for (int i = 0; i < 8; i++)
            if (i < count)
                to[i] = (u8)(codes >> 8 * i);
    }
}

extern "C" __global__ void __launch_bounds__(QUANTIZE_THREADS) fp8_quantize(fp8_quantize_args args)
{
    const u32 piece = blockIdx.x * (QUANTIZE_THREADS / BLOCK_LANES) + threadIdx.x / BLOCK_LANES;
    const int first_row = piece / args.blocks * QUANTIZE_ROWS, block = piece % args.blocks;
    const int column = block * FP8_BLOCK + threadIdx.x % BLOCK_LANES * 8;
    const bool inside = column < args.inputs;
    wait_for_previous_kernel();
    let_next_kernel_start();

    // Lanes past an edge read again what others do, which changes no maximum, and store nothing.
    Eight values[QUANTIZE_ROWS];
    UNROLL
    for (int i = 0; i < QUANTIZE_ROWS; i++) {
        const i64 row = min(first_row + i, args.outputs - 1);
        values[i] = load_columns((const u16 *)args.source + row * args.inputs,
                                 inside ? column : block * FP8_BLOCK, args.inputs);
    }
    UNROLL
    for (int i = 0; i < QUANTIZE_ROWS; i++) {
        const i64 row = first_row + i;
        const float scale = block_scale(values[i]);
        if (!inside || row >= args.outputs)
            continue;
        store_codes(args.codes + row * args.inputs + column, values[i], Divider(scale),
                    args.inputs - column);
        if (column % FP8_BLOCK == 0)
            args.scales[row * args.blocks + block] = scale;
    }
}
