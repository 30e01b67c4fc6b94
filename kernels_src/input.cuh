// All that can happen to activations on their way to the tensor cores: gathering, padding, RMS
// norm, the split into bf16 terms and rounding to FP8. The decode kernel and the input pass share
// it.
#pragma once

#include "gemm_args.h"
#include "numbers.cuh"

constexpr int INPUT_TYPE = SPEC_INPUT_TYPE, OPERAND_TYPE = SPEC_OPERAND_TYPE;
constexpr bool FP8_INPUT = OPERAND_TYPE == TYPE_E4M3;
constexpr int INPUT_TERMS = terms_of(INPUT_TYPE, OPERAND_TYPE);
constexpr int INPUT_BYTES = type_bits(INPUT_TYPE) / 8;
constexpr bool GATHER = SPEC_GATHER; // columns are mapped or unaligned, so are read one by one
constexpr bool NORM = SPEC_NORM;

using Terms = u32[INPUT_TERMS][4];

// An expert's arrays lie `offset` bytes after the first expert's.
DEVICE gemm_input of_expert(gemm_input input, i64 offset)
{
    input.columns = shifted(input.columns, offset);
    return input;
}

// Eight neighbouring packed columns, and where a token keeps them.
class Columns {
    int sources[GATHER ? 8 : 1], width;

  public:
    DEVICE Columns(const int *map, int first, int lead, int width) : width(width)
    {
        if (GATHER && map) {
            load_words<GATHER ? 8 : 0>((u32 *)sources, map + first);
        } else {
            UNROLL
            for (int i = 0; i < (GATHER ? 8 : 1); i++)
                sources[i] = first + i - lead;
        }
    }

    DEVICE Eight read(const void *token) const
    {
        if constexpr (!GATHER)
            return (u32)sources[0] < (u32)width ? load_eight<INPUT_TYPE>(token, sources[0])
                                                : Eight{};
        const auto one = [&](int i) {
            return (u32)sources[i] < (u32)width ? load_number<INPUT_TYPE>(token, sources[i]) : 0;
        };
        Eight values;
        UNROLL
        for (int i = 0; i < 4; i++)
            values.pairs[i] = {one(2 * i), one(2 * i + 1)};
        return values;
    }
};

// Transforms up to MAX tokens.
template <int MAX>
class Transformer {
    const gemm_input &input;
    const u8 *first_token;

    const int tokens;
    float norm_factors[MAX];

    DEVICE void read(const Columns &columns, Eight (&values)[MAX]) const
    {
        UNROLL
        for (int token = 0; token < MAX; token++)
            values[token] = token < tokens
                                ? columns.read(first_token + token * input.stride * INPUT_BYTES)
                                : Eight{};
    }

  public:
    DEVICE Transformer(const gemm_input &input, const void *first_token, int tokens)
        : input(input), first_token((const u8 *)first_token), tokens(tokens)
    {
    }

    // The map is part of the packed weights, so this may precede the wait.
    DEVICE void prefetch_map(int first) const
    {
        if (GATHER && input.columns)
            prefetch(input.columns + first);
    }

    DEVICE void prefetch_columns(int first) const
    {
        prefetch_map(first);
        UNROLL
        for (int token = 0; token < MAX; token++)
            if (!GATHER && !NORM && token < tokens && first < input.width)
                prefetch(first_token + (token * input.stride + first) * INPUT_BYTES);
    }

    // Finds what the norm needs, with all threads of the block.
    template <int WARPS>
    DEVICE void measure()
    {
        if constexpr (NORM) {
            constexpr int threads = WARPS * 32;
            const int thread = threadIdx.x;
            __shared__ float room[WARPS * MAX];
            float squares[MAX] = {};
            for (int first = 8 * thread; first < input.width; first += 8 * threads) {
                Eight values[MAX];
                read(Columns(nullptr, first, 0, input.width), values);
                UNROLL
                for (int i = 0; i < MAX * 4; i++) {
                    const float2 pair = values[i / 4].pairs[i % 4];
                    squares[i / 4] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares[i / 4]));
                }
            }
            UNROLL
            for (int token = 0; token < MAX; token++) {
                const float sum = warp_sum(squares[token]);
                if (thread % 32 == 0)
                    room[thread / 32 * MAX + token] = sum;
            }
            __syncthreads();
            UNROLL
            for (int token = 0; token < MAX; token++) {
                const int lane = thread % 32;
                const float sum = warp_sum(lane < WARPS ? room[lane * MAX + token] : 0);
                norm_factors[token] = rsqrtf(sum / input.width + input.norm_epsilon);
            }
        }
    }

    // Calls use(token, values) for packed columns first to first + 7. `multiplier` scales the
    // norm's weight, or without a norm the input.
    template <class Use>
    DEVICE void transform(int first, float multiplier, Use use) const
    {
        const Columns columns(input.columns, first, input.lead, input.width);
        Eight values[MAX];
        read(columns, values);
        const Eight weights = NORM ? columns.read(input.norm_weight) : Eight{};
        UNROLL
        for (int token = 0; token < MAX; token++) {
            if (token >= tokens)
                break;
            const auto change = [&](float value, float weight) {
                const auto times = [&](float number) {
                    return multiplier == 1 ? number : rounded<INPUT_TYPE>(number * multiplier);
                };
                return NORM ? rounded<INPUT_TYPE>(value * norm_factors[token] * times(weight))
                            : times(value);
            };
            UNROLL
            for (int i = 0; i < 4; i++) {
                float2 &pair = values[token].pairs[i];
                pair = {change(pair.x, weights.pairs[i].x), change(pair.y, weights.pairs[i].y)};
            }
            use(token, values[token]);
        }
    }
};

// Stores eight columns as operands, with their terms `distance` bytes apart.
DEVICE void store_terms(u8 *to, i64 distance, Eight values)
{
    UNROLL
    for (int term = 0; term < INPUT_TERMS; term++) {
        const auto take = [&](int i) {
            float2 &pair = values.pairs[i];
            return INPUT_TERMS == 1 ? narrow<OPERAND_TYPE>(pair.x, pair.y) : take_bf16_term(pair);
        };
        *(uint4 *)(to + term * distance) = {take(0), take(1), take(2), take(3)};
    }
}
