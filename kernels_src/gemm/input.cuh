// Everything done to activations before the tensor cores: gather, padding, RMS norm and the split
// into bf16 terms. The decode kernel and the input pass share it.
#pragma once

#include "common/numbers.cuh"
#include "gemm/args.h"

constexpr int INPUT_TYPE = Config::input_type, OPERAND_TYPE = Config::operand_type;
constexpr int OPERAND_BYTES = type_bits(OPERAND_TYPE) / 8;
constexpr int FRAGMENT_COLUMNS = OPERAND_BYTES == 1 ? 32 : 16; // the depth of one MMA
constexpr int INPUT_TERMS = terms_of(INPUT_TYPE, OPERAND_TYPE);
constexpr int INPUT_BYTES = type_bits(INPUT_TYPE) / 8;

// An expert's arrays lie `offset` bytes after the first expert's.
DEVICE gemm_input of_expert(gemm_input input, i64 offset)
{
    input.columns = shifted(input.columns, offset);
    return input;
}

// With all threads, before the wait. The weight is seldom in L2, unlike the input.
template <int WARPS>
DEVICE void prefetch_norm_weight(const gemm_input &input)
{
    if (!Config::norm || blockIdx.x)
        return;
    NO_UNROLL
    for (int at = threadIdx.x * 128; at < input.width * INPUT_BYTES; at += WARPS * 32 * 128)
        prefetch_to_l2((const u8 *)input.norm_weight + at);
}

// Eight numbers as they were loaded. Nothing waits for them until they are widened.
struct Loaded {
    u32 words[Config::gather ? 8 : 2 * INPUT_BYTES];

    DEVICE Eight widened() const
    {
        const auto one = [&](int i) {
            return INPUT_BYTES == 4 ? __uint_as_float(words[i]) : widen<INPUT_TYPE>(words[i]).x;
        };
        Eight values;
        UNROLL
        for (int i = 0; i < 4; i++)
            values.pairs[i] =
                Config::gather ? float2{one(2 * i), one(2 * i + 1)} : two_of<INPUT_TYPE>(words, i);
        return values;
    }
};

// Eight neighbouring packed columns, and where a token keeps them.
class Columns {
    int sources[Config::gather ? 8 : 1] = {};
    u32 width = 0;

  public:
    Columns() = default; // all zero

    DEVICE Columns(const int *map, int first, int lead, int width) : width(width)
    {
        if (Config::gather && map) {
            load_words<Config::gather ? 8 : 0>((u32 *)sources, map + first);
        } else {
            UNROLL
            for (int i = 0; i < (Config::gather ? 8 : 1); i++)
                sources[i] = first + i - lead;
        }
    }

    DEVICE Loaded read(const void *token) const
    {
        Loaded loaded = {};
        UNROLL
        for (int i = 0; i < (Config::gather ? 8 : 1); i++) {
            const u8 *from = (const u8 *)token + (u32)sources[i] * INPUT_BYTES;
            if ((u32)sources[i] >= width)
                continue;
            if constexpr (Config::gather)
                loaded.words[i] = INPUT_BYTES == 4 ? *(const u32 *)from : *(const u16 *)from;
            else
                load_words<2 * INPUT_BYTES>(loaded.words, from);
        }
        return loaded;
    }
};

// Transforms up to MAX tokens.
template <int MAX>
class InputTransform {
    const gemm_input &input;
    const u8 *first_token;
    const int tokens;

    float norm_factors[MAX];

  public:
    struct Fetched {
        Loaded values[MAX], weights;
    };

    DEVICE InputTransform(const gemm_input &input, const void *first_token, int tokens)
        : input(input), first_token((const u8 *)first_token), tokens(tokens)
    {
    }

    // Packed columns first to first + 7.
    DEVICE Columns columns(int first) const
    {
        return {input.columns, first, input.lead, input.width};
    }

    DEVICE Fetched fetch(const Columns &columns, bool with_weights = Config::norm) const
    {
        Fetched fetched = {};
        UNROLL
        for (int token = 0; token < MAX; token++)
            if (token < tokens)
                fetched.values[token] =
                    columns.read(first_token + token * input.stride * INPUT_BYTES);
        if (with_weights)
            fetched.weights = columns.read(input.norm_weight);
        return fetched;
    }

    // Finds what the norm needs, with all threads of the block.
    template <int WARPS>
    DEVICE void measure()
    {
        if constexpr (Config::norm) {
            constexpr int threads = WARPS * 32;
            const int thread = threadIdx.x;
            __shared__ __align__(16) float room[MAX * WARPS];
            const float share = __frcp_rn(input.width);
            float squares[MAX] = {};
            // Each iteration waits for L2, so one covers a typical token where registers allow.
            constexpr int BATCH = Config::gather || MAX > 1 || WARPS >= 16 ? 1 : WARPS >= 8 ? 2 : 4;
            NO_UNROLL
            for (int first = 8 * thread; first < input.width; first += 8 * threads * BATCH) {
                Fetched fetched[BATCH];
                UNROLL
                for (int i = 0; i < BATCH; i++)
                    fetched[i] =
                        fetch(Columns(nullptr, first + 8 * threads * i, 0, input.width), false);
                UNROLL
                for (int i = 0; i < BATCH * MAX * 4; i++) {
                    const int token = i / 4 % MAX;
                    const float2 pair = fetched[i / 4 / MAX].values[token].widened().pairs[i % 4];
                    squares[token] = fmaf(pair.x, pair.x, fmaf(pair.y, pair.y, squares[token]));
                }
            }
            UNROLL
            for (int token = 0; token < MAX; token++) {
                const float sum = warp_sum(squares[token]);
                if (thread % 32 == 0)
                    room[token * WARPS + thread / 32] = sum;
            }
            __syncthreads();
            UNROLL
            for (int token = 0; token < MAX; token++) {
                float sum = 0;
                UNROLL
                for (int warp = 0; warp < WARPS; warp++)
                    sum += room[token * WARPS + warp];
                norm_factors[token] = rsqrtf(fmaf(sum, share, input.norm_epsilon));
            }
        }
    }

    // Calls use(token, values). `multiplier` scales the norm's weight, or without a norm the input.
    template <class Use>
    DEVICE void transform(const Fetched &fetched, float multiplier, Use use) const
    {
        const Eight weights = fetched.weights.widened();
        UNROLL
        for (int token = 0; token < MAX; token++) {
            if (token >= tokens)
                break;
            Eight values = fetched.values[token].widened();
            const auto change = [&](float value, float weight) {
                weight = Config::norm_adds_one ? 1 + weight : weight;
                const auto times = [&](float number) {
                    return multiplier == 1 ? number : rounded<INPUT_TYPE>(number * multiplier);
                };
                return Config::norm
                           ? rounded<INPUT_TYPE>(value * norm_factors[token] * times(weight))
                           : times(value);
            };
            UNROLL
            for (int i = 0; i < 4; i++) {
                float2 &pair = values.pairs[i];
                pair = {change(pair.x, weights.pairs[i].x), change(pair.y, weights.pairs[i].y)};
            }
            use(token, values);
        }
    }

    template <class Use>
    DEVICE void transform(int first, float multiplier, Use use) const
    {
        transform(fetch(columns(first)), multiplier, use);
    }
};

// Stores eight columns as operands, with their terms `distance` bytes apart.
template <bool HALVE_LAST = false>
DEVICE void store_terms(u8 *to, i64 distance, Eight values)
{
    UNROLL
    for (int term = 0; term < INPUT_TERMS; term++) {
        const auto take = [&](int i) {
            float2 &pair = values.pairs[i];
            const float share = HALVE_LAST ? 0.5f : 1;
            return term + 1 == INPUT_TERMS ? narrow<OPERAND_TYPE>(pair.x * share, pair.y * share)
                                           : take_bf16_term(pair, term == 0);
        };
        *(uint4 *)(to + term * distance) = {take(0), take(1), take(2), take(3)};
    }
}
