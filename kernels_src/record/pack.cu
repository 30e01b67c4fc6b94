// Packs a matrix of any checkpoint format. A warp writes its rows of one record.
#include "record/pack_args.h"
#include "record/record.cuh"

DEVICE i64 element_of(const pack_field &field, int row, int column)
{
    if (field.arrangement == MARLIN_GROUP_SCALES)
        row = row / 64 * 64 + row % 8 * 8 + row % 64 / 8;
    else if (field.arrangement == MARLIN_CHANNEL_SCALES)
        row = row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    return row * field.row_stride + column * field.column_stride;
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

DEVICE u32 read_code(const pack_field &field, int row, int column)
{
    if constexpr (INTEGER)
        return read_integer(field, row, column, nullptr);
    const i64 at = row * field.row_stride + column * field.column_stride;
    return BITS == 8    ? ((const u8 *)field.data)[at]
           : BITS == 16 ? ((const u16 *)field.data)[at]
                        : ((const u32 *)field.data)[at];
}

// -1 for padding.
DEVICE int source_column(const pack_args &args, int packed_column)
{
    int column = packed_column - args.lead;
    load_if<4>(args.columns, args.columns + packed_column, (u32 *)&column);
    return (u32)column < (u32)args.inputs ? args.first_column + column : -1;
}

// Adds one row's codes to a lane's words. Returns a bit for each fragment with an FP8 NaN.
DEVICE u32 gather_codes(const pack_args &args, u32 *words, int row, int half, int first_column)
{
    u32 nans = 0;
    int columns[4 * FRAGMENTS];
    UNROLL
    for (int i = 0; i < 4 * FRAGMENTS; i++)
        columns[i] = source_column(args, first_column + i / 4 * 16 + quad_column(i % 4));
    UNROLL
    for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
        UNROLL
        for (int byte = 0; byte < 4; byte++) {
            const int column = columns[4 * fragment + byte];
            const u32 code = read_code(args.source.codes, row, max(column, 0)) & ~(column >> 31);
            const int quad = 2 * fragment + half;
            [[maybe_unused]] const int pair = 4 * fragment + byte % 2 * 2 + half;
            const int bit = PLAIN ? (2 * pair + byte / 2) * BITS
                                  : quad / WORD_QUADS * 32 + 8 * byte + quad % WORD_QUADS * BITS;
            words[bit / 32] |= code << bit % 32;
            nans |= (CODE_TYPE == TYPE_E4M3 && code % 128 == 127) << fragment;
        }
    }
    return nans;
}

DEVICE void write_group(const pack_args &args, u8 *record, int index, int row, int packed_row,
                        int group, bool has_nan)
{
    const pack_source &source = args.source;
    if constexpr (!PLAIN) {
        // A NaN goes into a scale that only its own row has.
        float scale = has_nan && !Config::shared_scales
                          ? __uint_as_float(0x7fffffff)
                          : read_float(source.scales, row / source.scale_rows, group);
        if (CODE_TYPE == TYPE_E4M3 && source.scales.arrangement == DIVISORS)
            scale = __frcp_rn(scale);
        if constexpr (SCALE_TYPE != TYPE_NONE)
            store_number<SCALE_TYPE>(record + SCALES_AT, index, scale);
        // Every record writes the row's scale, and a NaN must win.
        if constexpr (SCALE_TYPE == TYPE_NONE || Config::shared_scales)
            atomicMax((u32 *)args.row_scales + packed_row,
                      has_nan ? ~0u : __float_as_uint(Config::shared_scales ? 1 : scale));
        if constexpr (OFFSET_TYPE != TYPE_NONE)
            store_number<OFFSET_TYPE>(
                record + OFFSETS_AT, index,
                source.offsets.data ? read_float(source.offsets, row, group)
                                    : (FIXED_ZERO - read_float(source.zeros, row, group)) * scale);
    }
    if constexpr (ZERO_BITS) {
        const u32 stored = read_integer(source.zeros, row, group, source.zero_word_addends);
        atomicOr((u32 *)(record + ZEROS_AT) + index * ZERO_BITS / 32,
                 ((stored + source.zero_addend) & source.zero_mask) << index * ZERO_BITS % 32);
    }
}

// A block takes one K tile of a band, and the grid's x runs over the K tiles first.
extern "C" __global__ void __launch_bounds__(BAND_TILES * 32, PLAIN || MIRCUDA_ARCH > 90 ? 2 : 4)
    pack(pack_args args)
{
    const int lane = threadIdx.x % 32, k_tile = blockIdx.x % args.k_tiles;
    const int band = args.first_packed_row / BAND_ROWS + blockIdx.x / args.k_tiles;
    const int tile = band * BAND_TILES + threadIdx.x / 32;
    u8 *record = args.records + record_offset(tile, k_tile, args.k_tiles);

    u32 words[PLAIN ? LANE_WORDS : QUAD_WORDS] = {};
    UNROLL
    for (int half = 0; half < 2; half++) {
        const int packed_row = tile * TILE_ROWS + lane / 4 * 2 + half;
        const int distance = packed_row - args.first_packed_row;
        const int index = distance / args.packed_row_step;
        const int row = args.first_row + index * args.row_step;
        const bool mine =
            distance >= 0 && distance % args.packed_row_step == 0 && index < args.rows;
        u32 nans =
            mine ? gather_codes(args, words, row, half, k_tile * RECORD_COLUMNS + lane % 4 * 2) : 0;
        nans |= __shfl_xor_sync(~0u, nans, 1);
        nans |= __shfl_xor_sync(~0u, nans, 2);
        if (!mine)
            continue;
        for (int group = lane % 4; group < GROUPS; group += 4) {
            const int source_group = args.groups[k_tile * GROUPS + group];
            if (source_group >= 0)
                write_group(args, record, field_index(lane / 4, group) + half, row, packed_row,
                            source_group, nans >> group * (GROUP / 16) & ((1 << GROUP / 16) - 1));
        }
        if (args.source.bias.data && k_tile == 0 && lane % 4 == 0)
            args.biases[packed_row] = read_float(args.source.bias, row, 0);
    }

    UNROLL
    for (int word = 0; word < LANE_WORDS; word++) {
        UNROLL
        for (int quad_word = LANE_WORDS; quad_word < QUAD_WORDS; quad_word++) {
            const SparePiece piece(quad_word, word);
            words[word] |= (words[quad_word] & piece.mask) << piece.shift;
        }
        // The other row of this word may come from another matrix.
        *(u32 *)(record + word_offset(lane, word)) |= words[word];
    }
}
