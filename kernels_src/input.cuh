// All that can happen to activations on their way to the tensor cores: gathering, padding, RMS
// norm and the split into bf16 terms. The decode kernel and the input pass share it.
#pragma once

#include "gemm_args.h"
#include "numbers.cuh"

constexpr int INPUT_TYPE = SPEC_INPUT_TYPE, OPERAND_TYPE = SPEC_OPERAND_TYPE;
constexpr int INPUT_TERMS = INPUT_TYPE == OPERAND_TYPE ? 1 : INPUT_TYPE == TYPE_F16 ? 2 : 3;
constexpr int INPUT_BYTES = type_bits(INPUT_TYPE) / 8;
constexpr bool GATHER = SPEC_GATHER; // columns are mapped or unaligned, so are read one by one
constexpr bool NORM = SPEC_NORM;

using Terms = u32[INPUT_TERMS][4];

struct Eight {
    float2 pairs[4];
};

// Eight neighbouring packed columns, and where a token keeps them.
class Columns
{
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
        Eight values;
        if constexpr (GATHER) {
            const auto one = [&](int i) {
                return (u32)sources[i] < (u32)width ? load_number<INPUT_TYPE>(token, sources[i])
                                                    : 0;
            };
            UNROLL
            for (int i = 0; i < 4; i++)
                values.pairs[i] = {one(2 * i), one(2 * i + 1)};
        } else {
            u32 words[2 * INPUT_BYTES] = {};
            if ((u32)sources[0] < (u32)width)
                load_words<2 * INPUT_BYTES>(words, (const u8 *)token + sources[0] * INPUT_BYTES);
            UNROLL
            for (int i = 0; i < 4; i++)
                values.pairs[i] = two_of<INPUT_TYPE>(words, i);
        }
        return values;
    }
};

// Transforms up to MAX tokens.
template <int MAX>
class Transformer
{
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

    // Calls use(token, terms, sum) with each token's operands for packed columns first to first
    // + 7.
    template <class Use>
    DEVICE void transform(int first, Use use) const
    {
        const Columns columns(input.columns, first, input.lead, input.width);
        Eight values[MAX];
        read(columns, values);
        const Eight weights = NORM ? columns.read(input.norm_weight) : Eight{};
        UNROLL
        for (int token = 0; token < MAX; token++) {
            if (token >= tokens)
                break;
            Terms terms;
            float sum = 0;
            UNROLL
            for (int i = 0; i < 4; i++) {
                float2 pair = values[token].pairs[i];
                if constexpr (NORM)
                    pair = {rounded<INPUT_TYPE>(pair.x * norm_factors[token] * weights.pairs[i].x),
                            rounded<INPUT_TYPE>(pair.y * norm_factors[token] * weights.pairs[i].y)};
                sum += pair.x + pair.y;
                UNROLL
                for (int term = 0; term < INPUT_TERMS; term++)
                    terms[term][i] = INPUT_TERMS == 1 ? narrow<OPERAND_TYPE>(pair.x, pair.y)
                                                      : take_bf16_term(pair);
            }
            use(token, terms, sum);
        }
    }
};

// Stores the terms `distance` bytes apart.
DEVICE void store_terms(u8 *to, i64 distance, const Terms &terms)
{
    UNROLL
    for (int term = 0; term < INPUT_TERMS; term++)
        *(uint4 *)(to + term * distance) = {terms[term][0], terms[term][1], terms[term][2],
                                            terms[term][3]};
}
