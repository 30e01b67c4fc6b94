// A logit from the unquantized weights. The order of its f32 sum depends on K alone: lane l takes
// every 32nd run of eight columns, from run l on.
#pragma once

#include "common/numbers.cuh"
#include "head/exact_args.h"

constexpr int INPUT_TYPE = Config::input_type;
constexpr bool ALIGNED = !Config::gather; // every row starts on a multiple of 16 bytes
constexpr int WARP_COLUMNS = 32 * 8;

DEVICE const u16 *input_of(const exact_operands &operands, i64 token)
{
    return (const u16 *)operands.input + token * operands.input_stride;
}

// Columns past the row's end are zero.
DEVICE Eight load_columns(const u16 *row, int first, int inputs)
{
    return load_eight<INPUT_TYPE>(row, first, ALIGNED ? WHOLE_AND_ALIGNED : min(inputs - first, 8));
}

DEVICE void add_products(float2 &sums, const Eight &weights, const Eight &input)
{
    UNROLL
    for (int i = 0; i < 4; i++)
        sums = {fmaf(weights.pairs[i].x, input.pairs[i].x, sums.x),
                fmaf(weights.pairs[i].y, input.pairs[i].y, sums.y)};
}

// One lane's share of as many columns as fit in its warp's room. `weights` and `input` point at its
// first column, and `left` counts from there. The weights come through shared memory, so that they
// cost one trip to memory and do not push the input out of L1. A lane reads only its own copies.
DEVICE void add_stretch(float2 &sums, const u16 *weights, const u16 *input, int left,
                        const u8 *room)
{
    constexpr int BATCH = 8;
    NO_UNROLL
    for (int first = 0; first < left; first += BATCH * WARP_COLUMNS) {
        UNROLL
        for (int i = 0; i < BATCH; i++) {
            const int column = first + i * WARP_COLUMNS;
            if (column < left)
                copy_16<THROUGH_L2>(shared_address(room + 2 * column), weights + column);
        }
    }
    commit_copies();
    wait_for_copies<0>();
    NO_UNROLL
    for (int first = 0; first < left; first += BATCH * WARP_COLUMNS) {
        const auto load_batch = [&](u32(&words)[BATCH][4], const u16 *row) {
            UNROLL
            for (int i = 0; i < BATCH; i++)
                if (first + i * WARP_COLUMNS < left)
                    load_words<4>(words[i], row + first + i * WARP_COLUMNS);
        };
        u32 input_words[BATCH][4] = {}, weight_words[BATCH][4] = {};
        load_batch(input_words, input);
        load_batch(weight_words, (const u16 *)room);
        UNROLL
        for (int i = 0; i < BATCH; i++)
            add_products(sums, eight_of<INPUT_TYPE>(weight_words[i]),
                         eight_of<INPUT_TYPE>(input_words[i]));
    }
}

// With all lanes of a warp, which all get the result.
DEVICE float exact_dot(const exact_operands &operands, i64 token, int row)
{
    constexpr int STRETCH = ALIGNED ? EXACT_WARP_BYTES / 2 : WARP_COLUMNS;
    const int lane = threadIdx.x % 32, inputs = operands.inputs;
    const u16 *weights = (const u16 *)operands.weights + (i64)row * inputs;
    const u16 *input = input_of(operands, token);
    float2 sums = {};
    for (int first = lane * 8; first < inputs; first += STRETCH) {
        if constexpr (ALIGNED)
            add_stretch(sums, weights + first, input + first, min(inputs - first, STRETCH),
                        shared_memory + threadIdx.x / 32 * EXACT_WARP_BYTES + lane * 16);
        else
            add_products(sums, load_columns(weights, first, inputs),
                         load_columns(input, first, inputs));
    }
    return warp_sum(sums.x + sums.y);
}
