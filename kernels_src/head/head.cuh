// The output head, after its first pass over the quantized weights:
//
// 1. head_leaders splits the rows into groups, and computes the exact logit of each group's leader.
// 2. The k-th best of these is a threshold that the top k must reach. head_candidates computes each
//    other row whose upper bound reaches it, and lists those that survive.
// 3. head_top_k picks from the leaders and the survivors.
//
// With w a row, q its quantized form and x the input, the two passes differ by |x| |w - q| at most,
// and by the rounding of their sums. head_measure puts both into one norm for each row.
#pragma once

#include "common/top_k.cuh"
#include "head/exact_dot.cuh"
#include "head/head_args.h"

DEVICE float infinity()
{
    return __uint_as_float(0x7f800000);
}

// NaN ranks as -infinity, and is remembered in the free bit. The zeros are equal.
constexpr u64 IS_NAN = 1;

DEVICE u64 logit_key(float logit, int row)
{
    return rank_key(fmaxf(logit, -infinity()) + 0.0f, row) | (isnan(logit) ? IS_NAN : 0);
}

// With all lanes of a warp.
DEVICE u64 exact_key(const head_args &args, i64 token, int row)
{
    const float bias = args.biases ? args.biases[row] : 0;
    return logit_key(exact_dot(args.exact, token, row) + bias, row);
}

// Likely tokens have neighbouring ids, so short runs of rows are dealt out to the groups in turn.
DEVICE int dealt_row(int index, int group, int groups)
{
    return (index / HEAD_RUN_ROWS * groups + group) * HEAD_RUN_ROWS + index % HEAD_RUN_ROWS;
}

// The root of the sum over LANES neighbouring lanes. No square of a float leaves f64's range.
template <int LANES>
DEVICE double norm_across(double squares)
{
    UNROLL
    for (int distance = 1; distance < LANES; distance *= 2)
        squares += __shfl_xor_sync(~0u, squares, distance);
    return sqrt(squares);
}

// A norm as a factor of the bound. The small addend covers all that the sums lose to underflow.
// With a larger norm they might overflow, and then nothing can be ruled out. NaN stays.
DEVICE float rounded_up(double norm)
{
    return norm > 0x1p56 ? infinity() : __double2float_ru(norm * (1 + 0x1p-24) + 0x1p-50);
}
