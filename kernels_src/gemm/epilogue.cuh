// From sums to outputs: row scale, bias, gated activation, residual, rounding and the store.
//
// An accumulator fragment is 16 rows by 8 tokens, as the tensor cores leave them: lane 4q + t has
// rows 2q and 2q + 1 of tokens 2t and 2t + 1, in the order [row][token].
#pragma once

#include "gemm/args.h"
#include "record/byte_converter.cuh"
#include "record/super_converter.cuh"

constexpr int OUTPUT_TYPE = Config::output_type;
constexpr int OUTPUT_BYTES = type_bits(OUTPUT_TYPE) / 8;
constexpr bool PAIRED_ROWS = Config::gating == GATING_PAIRED || Config::gating == GATING_APART;

using Weights = Either<type_bits(Config::operand_type) == 8, ByteConverter<Config::operand_type>,
                       Either<Config::sums_supers, SuperConverter<Config::operand_type>,
                              Converter<Config::operand_type>>>;
using AccumFragment = float[4];
using Sum = Either<Config::operand_type == TYPE_I8, int, float>;
using SumFragment = Sum[4]; // as the tensor cores have it

// With scale_sums: the columns whose sum is scaled at once.
constexpr int SUM_GROUP = Config::sums_supers ? RECORD_COLUMNS : GROUP;
constexpr bool SUMS_GET_OFFSETS =
    Config::scale_sums && !Config::sums_supers && OFFSET_TYPE != TYPE_NONE;

// Where the input has a scale for each K tile.
constexpr bool SCALES_K_TILES = Config::operand_type == TYPE_E4M3 && !Config::token_scales;

// For a lane's two rows of a tile. Tiles past the last row take the last's.
template <class Converter>
DEVICE void load_peaks(Converter &weights, const gemm_output &output, int tile, int lane)
{
    if constexpr (Converter::STRETCHES)
        weights.set_peaks(load_two<TYPE_F32>(
            output.peaks, min(tile * TILE_ROWS + lane / 4 * 2, (output.rows - 1) & ~1)));
}

// A group's exact sums join the totals. `factors` are the two tokens': their scales for FP8 input,
// and else their sums over the group.
DEVICE void add_group(AccumFragment &total, const SumFragment &partial, float2 scale, float2 offset,
                      float2 factors)
{
    UNROLL
    for (int i = 0; i < 4; i++) {
        const float factor = i % 2 ? factors.y : factors.x;
        const float sum = SCALES_K_TILES ? partial[i] * factor : partial[i];
        total[i] = fmaf(sum, i / 2 ? scale.y : scale.x, total[i]);
        if constexpr (SUMS_GET_OFFSETS)
            total[i] = fmaf(factor, i / 2 ? offset.y : offset.x, total[i]);
    }
}

template <int TILES, int WIDTH>
DEVICE void take_totals(AccumFragment (&totals)[TILES][WIDTH],
                        const SumFragment (&sums)[TILES][WIDTH])
{
    UNROLL
    for (int i = 0; i < 4 * TILES * WIDTH; i++)
        totals[i / 4 / WIDTH][i / 4 % WIDTH][i % 4] =
            (float)sums[i / 4 / WIDTH][i / 4 % WIDTH][i % 4];
}

DEVICE void store_to_shared(u8 *to, const AccumFragment &sums)
{
    *(float4 *)to = {sums[0], sums[1], sums[2], sums[3]};
}

DEVICE void add_from_shared(AccumFragment &sums, const u8 *from)
{
    const float4 part = *(const float4 *)from;
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
}

// The separate expert operations round gate and up before the activation.
DEVICE float inner(float value)
{
    return Config::rounds_inner ? rounded<OUTPUT_TYPE>(value) : value;
}

// Intrinsics, so that no variant of a kernel contracts the last product with what follows.
// Comparisons in place of fminf() and fmaxf(), which would swallow NaN.
DEVICE float activate(float gate, float up, float limit)
{
    gate = inner(gate), up = inner(up);
    if constexpr (Config::activation == ACTIVATION_RELU_SQUARED)
        return gate < 0 ? 0 : __fmul_rn(gate, gate);
    constexpr bool SWIGLU = Config::activation == ACTIVATION_CLAMPED_SWIGLU;
    if constexpr (SWIGLU || Config::activation == ACTIVATION_CLAMPED_SILU) {
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
    }
    if constexpr (SWIGLU)
        up += 1;
    // The tanh form of GELU is also gate * sigmoid(something).
    constexpr float GELU = 2 * 0.7978845608f;
    const float slope = Config::activation == ACTIVATION_GELU_TANH
                            ? fmaf(gate * gate, GELU * 0.044715f, GELU)
                        : SWIGLU ? 1.702f
                                 : 1;
    return __fmul_rn(__fdividef(gate, 1 + __expf(-gate * slope)), up);
}

// An expert's arrays lie `offset` bytes after the first expert's.
DEVICE gemm_output of_expert(gemm_output output, i64 offset)
{
    output.row_scales = shifted(output.row_scales, offset);
    output.biases = shifted(output.biases, offset);
    output.peaks = shifted(output.peaks, offset);
    return output;
}

// One lane's outputs in one tile. Making it reads only packed weights, so may precede the wait.
class Epilogue {
    static constexpr int LANE_TOKENS = Config::tokens == 1 ? 1 : 2; // of a fragment
    const gemm_output &output;
    const int row, first_token;
    int tokens; // from this lane's first on; none if its rows do not exist
    const u8 *first_output;
    float2 scale = {Weights::FACTOR, Weights::FACTOR}, bias = {};

    static DEVICE int column_of(int row) { return PAIRED_ROWS ? row / 2 : row; }
    DEVICE bool has_second() const { return !PAIRED_ROWS && row + 1 < output.rows; }

    // A token's numbers for the lane's two rows, as they were loaded.
    template <int TYPE, bool IN_PAIRS>
    struct Two {
        u32 words[2] = {};

        DEVICE void load(const Epilogue &lane, const void *array, i64 stride, int token)
        {
            constexpr int BYTES = type_bits(TYPE) / 8;
            const u8 *first =
                (const u8 *)array + (lane.first_token * stride + column_of(lane.row)) * BYTES;
            const u8 *from = first + (u32)token * (u64)(stride * BYTES);
            const bool wanted = token < (array ? lane.tokens : 0);
            load_if<IN_PAIRS ? 2 * BYTES : BYTES>(wanted, from, words);
            if constexpr (!IN_PAIRS && !PAIRED_ROWS)
                load_if<BYTES>(wanted && lane.has_second(), from + BYTES, words + 1);
        }

        DEVICE float2 values() const
        {
            return IN_PAIRS || TYPE == TYPE_F32
                       ? two_of<TYPE>(words, 0)
                       : float2{widen<TYPE>(words[0]).x, widen<TYPE>(words[1]).x};
        }
    };

    static DEVICE u32 bits_of(float low, float high = 0)
    {
        return OUTPUT_TYPE == TYPE_F32 ? __float_as_uint(low) : narrow<OUTPUT_TYPE>(low, high);
    }

    template <bool IN_PAIRS>
    DEVICE void store(int token, float low, float high) const
    {
        const u8 *to = first_output + (u32)token * (u64)(output.stride * OUTPUT_BYTES);
        const bool wanted = token < tokens;
        if constexpr (Config::staged_store) { // it has room for all
            __builtin_assume(__isShared(to));
            PAIRED_ROWS ? store_number<OUTPUT_TYPE>((void *)to, 0, low)
                        : store_two<OUTPUT_TYPE>((void *)to, 0, low, high);
        } else if constexpr (IN_PAIRS) {
            store_if<2 * OUTPUT_BYTES>(wanted, to, bits_of(low, high), __float_as_uint(high));
        } else {
            store_if<OUTPUT_BYTES>(wanted, to, bits_of(low));
            if constexpr (Config::gating == GATING_APART)
                store_if<OUTPUT_BYTES>(wanted,
                                       to + ((const u8 *)output.other - (const u8 *)output.data),
                                       bits_of(high));
            else if constexpr (!PAIRED_ROWS)
                store_if<OUTPUT_BYTES>(wanted && has_second(), to + OUTPUT_BYTES, bits_of(high));
        }
    }

    // The output may be the residual, so no load can pass a store. Batches keep many in flight.
    template <bool IN_PAIRS, int TOKEN_FRAGMENTS>
    DEVICE void finish_all(const AccumFragment (&sums)[TOKEN_FRAGMENTS]) const
    {
        constexpr int BATCH =
            IN_PAIRS && OUTPUT_BYTES == 2 && Config::gating == GATING_NONE ? 8 : 4;
        UNROLL
        for (int first = 0; first < TOKEN_FRAGMENTS; first += BATCH) {
            Extras<IN_PAIRS> extras[BATCH];
            UNROLL
            for (int i = 0; i < BATCH && first + i < TOKEN_FRAGMENTS; i++)
                extras[i] = fetch<IN_PAIRS>(first + i);
            UNROLL
            for (int i = 0; i < BATCH && first + i < TOKEN_FRAGMENTS; i++)
                finish_fragment(sums[first + i], extras[i], first + i);
        }
    }

  public:
    // What a fragment needs from earlier kernels, for the lane's two tokens.
    template <bool IN_PAIRS = false>
    struct Extras {
        Two<OUTPUT_TYPE, IN_PAIRS> added[2];
        Two<TYPE_F32, false> gates[2];
        Pending<TYPE_F32> token_scales[2];
    };

    DEVICE Epilogue(const gemm_output &output, int tile, int fragment_token, int token_end,
                    int lane)
        : output(output), row(tile * TILE_ROWS + lane / 4 * 2),
          first_token(fragment_token + lane % 4 * 2),
          tokens(row < output.rows ? token_end - first_token : 0),
          first_output((const u8 *)output.data +
                       (first_token * output.stride + column_of(row)) * OUTPUT_BYTES)
    {
        if (output.row_scales && tokens > 0) {
            const float2 stored = load_two<TYPE_F32>(output.row_scales, row);
            scale = {scale.x * stored.x, scale.y * stored.y};
        }
        if (Weights::STRETCHES && tokens > 0) {
            const float2 peaks = load_two<TYPE_F32>(output.peaks, row);
            scale = {scale.x * peaks.x, scale.y * peaks.y};
        }
        if (output.biases && tokens > 0)
            bias = load_two<TYPE_F32>(output.biases, row);
    }

    DEVICE void materialize_addresses() { materialize(first_output), materialize((u32 &)tokens); }

    // For a kernel that cannot spare the registers to make its epilogue early.
    static DEVICE void prefetch_tile(const gemm_output &output, int tile)
    {
        if (output.row_scales && tile * TILE_ROWS < output.rows)
            prefetch(output.row_scales + tile * TILE_ROWS);
        if (output.biases && tile * TILE_ROWS < output.rows)
            prefetch(output.biases + tile * TILE_ROWS);
    }

    template <bool IN_PAIRS = false>
    DEVICE Extras<IN_PAIRS> fetch(int token_fragment) const
    {
        Extras<IN_PAIRS> extras;
        UNROLL
        for (int i = 0; i < LANE_TOKENS; i++) {
            const int token = token_fragment * MMA_TOKENS + i;
            if constexpr (Config::residual)
                extras.added[i].load(*this, output.residual, output.residual_stride, token);
            if constexpr (Config::gating == GATING_STORED)
                extras.gates[i].load(*this, output.other, output.rows, token);
            if constexpr (Config::token_scales)
                extras.token_scales[i].load(token < tokens, output.token_scales + first_token,
                                            token);
        }
        return extras;
    }

    // The two rows' products for the lane's first or second token.
    DEVICE float2 values(const AccumFragment &sums, int token, float token_scale = 1) const
    {
        return {fmaf(sums[token] * token_scale, scale.x, bias.x),
                fmaf(sums[2 + token] * token_scale, scale.y, bias.y)};
    }

    template <bool IN_PAIRS>
    DEVICE void finish_fragment(const AccumFragment &sums, const Extras<IN_PAIRS> &extras,
                                int token_fragment) const
    {
        UNROLL
        for (int i = 0; i < LANE_TOKENS; i++) {
            auto [low, high] =
                values(sums, i, Config::token_scales ? extras.token_scales[i].value() : 1);
            const float2 gates = extras.gates[i].values(), added = extras.added[i].values();
            const float limit = output.activation_limit;
            if constexpr (Config::gating == GATING_PAIRED)
                low = activate(low, high, limit);
            else if constexpr (Config::gating == GATING_STORED)
                low = activate(gates.x, low, limit), high = activate(gates.y, high, limit);
            else if constexpr (Config::activation != ACTIVATION_NONE)
                low = activate(low, 0, limit), high = activate(high, 0, limit);
            if constexpr (Config::residual)
                low += added.x, high += added.y;
            store<IN_PAIRS>(token_fragment * MMA_TOKENS + i, low, high);
        }
    }

    template <int TOKEN_FRAGMENTS>
    DEVICE void finish(const AccumFragment (&sums)[TOKEN_FRAGMENTS]) const
    {
        if (!Config::staged_store && output.in_pairs && has_second())
            finish_all<true>(sums);
        else
            finish_all<false>(sums);
    }
};
