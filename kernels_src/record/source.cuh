// Reads codes, scales and zeros where a checkpoint's format has them.
#pragma once

#include "record/gguf.cuh"
#include "record/pack_args.h"
#include "record/record.cuh"

constexpr bool FROM_GGUF = Config::source >= SOURCE_GGUF;
constexpr bool FROM_BYTES = Config::source == SOURCE_BYTES || Config::source == SOURCE_QUANTIZED;

// In place of an E8M0 exponent. GGUF reads 255 as a number.
constexpr int NAN_EXPONENT = 256;

DEVICE i64 element_of(const pack_field &field, int row, int column)
{
    if (field.arrangement == MARLIN_GROUP_SCALES)
        row = row / 64 * 64 + row % 8 * 8 + row % 64 / 8;
    else if (field.arrangement == MARLIN_CHANNEL_SCALES)
        row = row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    return row * field.row_stride + column * field.column_stride;
}

DEVICE u32 read_byte(const pack_field &field, int row, int column)
{
    return ((const u8 *)field.data)[row * field.row_stride + column * field.column_stride];
}

DEVICE float read_float(const pack_field &field, int row, int column)
{
    const i64 at = element_of(field, row, column);
    if (field.type == TYPE_E8M0) {
        const u32 exponent = ((const u8 *)field.data)[at];
        // The ends of the range, 2^-127 and NaN, both need the mantissa's first bit.
        return __uint_as_float(exponent << 23 | (exponent % 255 ? 0 : 1 << 22));
    }
    return field.type == TYPE_F32   ? load_number<TYPE_F32>(field.data, at)
           : field.type == TYPE_F16 ? load_number<TYPE_F16>(field.data, at)
                                    : load_number<TYPE_BF16>(field.data, at);
}

DEVICE int awq_nibble(int index)
{
    return index / 2 + index % 2 * 4;
}

// Without a branch, so that a thread can have all of its loads in flight together.
DEVICE u32 read_integer(const pack_field &field, u32 row, u32 column, const u32 *word_addends)
{
    const bool marlin = BITS == 4 && field.arrangement == MARLIN_CODES;
    const bool along_rows = field.arrangement != STREAM_ALONG_COLUMNS && !marlin;
    const u32 index = field.arrangement == AWQ_NIBBLES ? row / 8 * 8 + awq_nibble(row % 8) : row;
    const u32 row_bit = along_rows ? index * BITS : marlin ? row % 16 / 8 * 8 : 0;
    const u32 column_bit = along_rows || marlin ? 0 : column * BITS, tiled = marlin ? column : 0;
    // Marlin has 16 columns of 64 rows in 128 words.
    const u32 row_word = along_rows ? row_bit / 32
                         : marlin   ? row / 64 * 128 + row % 8 * 16 + row % 64 / 16
                                    : row;
    const u32 column_word = along_rows ? column : tiled / 16 + column_bit / 32;
    const u32 shift = (row_bit + column_bit + (tiled & 8) / 2 + tiled % 2 * 16) % 32;
    const u32 *first = (const u32 *)field.data + row_word * (marlin ? 1 : field.row_stride) +
                       column_word * field.column_stride + (tiled & 6) * 2;
    const auto word = [&](u32 further) {
        const u32 i = ((along_rows ? row_word : column_word) + further) % 3;
        const u32 addend = !word_addends ? 0
                           : i == 0      ? word_addends[0]
                           : i == 1      ? word_addends[1]
                                         : word_addends[2];
        return first[further * (along_rows ? field.row_stride : field.column_stride)] + addend;
    };
    const u32 high = 32 % BITS ? word(shift + BITS > 32) : 0;
    return __funnelshift_r(word(0), high, shift) & ((1ull << BITS) - 1);
}

// Each of a GGUF block's bytes is read alone, as blocks have no alignment.
DEVICE GgufWeight read_gguf(const pack_source &source, int row, u32 column)
{
    const u8 *block = (const u8 *)source.codes.data + row * source.codes.row_stride +
                      column / source.block_size * source.codes.column_stride;
    return GgufBlock{block, column % source.block_size}.weight<Config::source - SOURCE_GGUF>();
}

// A byte that the codes' width cannot hold gives a larger number.
DEVICE u32 read_code(const pack_source &source, int row, int column)
{
    const pack_field &field = source.codes;
    [[maybe_unused]] const i64 at = row * field.row_stride + column * field.column_stride;
    if constexpr (FROM_GGUF)
        return read_gguf(source, row, column).code;
    else if constexpr (FROM_BYTES)
        return (read_byte(field, row, column) + source.zero_addend) % 256;
    else if constexpr (INTEGER)
        return read_integer(field, row, column, nullptr);
    else if constexpr (CODE_TYPE == TYPE_E2M1)
        return read_byte(field, row, column / 2) >> column % 2 * 4 & 15;
    else if constexpr (TABLE)
        return ((const u8 *)field.data)[at / 2] >> (at % 2 ? 0 : 4) & 15;
    else
        return BITS == 8    ? ((const u8 *)field.data)[at]
               : BITS == 16 ? ((const u16 *)field.data)[at]
                            : ((const u32 *)field.data)[at];
}

DEVICE u32 read_zero(const pack_source &source, int row, int group)
{
    const u32 stored = FROM_BYTES
                           ? read_byte(source.zeros, row / source.scale_rows, group)
                           : read_integer(source.zeros, row, group, source.zero_word_addends);
    return (stored + source.zero_addend) & source.zero_mask;
}

DEVICE float read_bitsandbytes_scale(const pack_source &source, int row, int group)
{
    const pack_field &field = source.scales;
    const i64 at = (row * field.row_stride + group * field.column_stride) / source.block_size;
    if (!source.nested_table.data)
        return ((const float *)field.data)[at];
    const float entry = ((const float *)source.nested_table.data)[((const u8 *)field.data)[at]];
    return fmaf(entry, ((const float *)source.nested_scales.data)[at / source.nested_group_size],
                source.nested_offset);
}

// For a record of E8M0 scales, the exponent.
DEVICE float read_scale(const pack_source &source, int row, int group)
{
    const pack_field &field = source.scales;
    if constexpr (FROM_GGUF) {
        return read_gguf(source, row, group * source.group_size).scale;
    } else if constexpr (TABLE) {
        return read_bitsandbytes_scale(source, row, group);
    } else if constexpr (CODE_TYPE == TYPE_E2M1 && !FROM_BYTES) {
        const u32 byte = read_byte(field, row, group);
        if (SCALE_TYPE == TYPE_E8M0)
            return (float)(byte == 255 ? NAN_EXPONENT : byte);
        return byte % 128 == 127 ? not_a_number()
                                 : e4m3_magnitude(byte) * (byte / 128 ? -1.f : 1.f);
    } else {
        const float stored = read_float(field, row / source.scale_rows, group);
        return CODE_TYPE == TYPE_E4M3 && field.arrangement == DIVISORS ? __frcp_rn(stored) : stored;
    }
}

DEVICE float read_offset(const pack_source &source, int row, int group)
{
    if constexpr (FROM_GGUF)
        return read_gguf(source, row, group * source.group_size).offset;
    return source.offsets.data ? read_float(source.offsets, row, group)
                               : (FIXED_ZERO - read_float(source.zeros, row, group)) *
                                     read_scale(source, row, group);
}

DEVICE float read_factor(const pack_source &source, int row)
{
    const float stored = source.factors.data ? read_float(source.factors, row, 0) : 1;
    return (source.factors.arrangement == DIVISORS ? __frcp_rn(stored) : stored) / source.divisor;
}
