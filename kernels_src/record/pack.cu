// Packs a matrix of any checkpoint format. A warp writes its rows of one record.
#include "record/source.cuh"

// -1 for padding.
DEVICE int source_column(const pack_args &args, int packed_column)
{
    int column = packed_column - args.lead;
    load_if<4>(args.columns, args.columns + packed_column, (u32 *)&column);
    return (u32)column < (u32)args.inputs ? args.first_column + column : -1;
}

// A record's E5M3 scale is positive, so the codes take over a scale's sign, or its being zero.
DEVICE u32 with_sign_of_scale(const pack_args &args, u32 code, int row, int column)
{
    const float scale = read_scale(args.source, row, column / args.source.group_size);
    return scale == 0 ? 0 : scale < 0 ? code ^ 8 : code;
}

// Adds one row's codes to a lane's words. Returns a bit for each fragment with a code that is no
// number.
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
            u32 code = read_code(args.source, row, max(column, 0)) & ~(column >> 31);
            if constexpr (SCALE_TYPE == TYPE_E5M3)
                code = with_sign_of_scale(args, code, row, max(column, 0));
            if constexpr (FROM_BYTES && INTEGER) {
                nans |= (code >> BITS != 0) << fragment;
                code %= 1 << BITS;
            }
            nans |= (CODE_TYPE == TYPE_E4M3 && code % 128 == 127) << fragment;
            const int quad = 2 * fragment + half;
            [[maybe_unused]] const int i = byte % 2 * 2 + half; // the register
            const int bit = PLAIN   ? (2 * (4 * fragment + i) + byte / 2) * BITS
                            : TABLE ? (4 * quad + byte) * BITS
                                    : quad / WORD_QUADS * 32 + 8 * byte + quad % WORD_QUADS * BITS;
            words[bit / 32] |=
                CODE_TYPE == TYPE_E2M1 ? e2m1_bits(code, i, byte / 2) : code << bit % 32;
        }
    }
    return nans;
}

// `largest` is the row's largest exponent, for E8M0.
template <int TYPE>
DEVICE void store_field(u8 *array, int index, float value, int largest = 0)
{
    if constexpr (TYPE == TYPE_U8)
        array[index] = (int)value + 128;
    else if constexpr (TYPE == TYPE_E8M0)
        array[index] = max((int)value - largest + E8M0_LARGEST, 0);
    else if constexpr (TYPE == TYPE_E5M3)
        array[index] = isnan(value) ? 0xff
                       : value == 0 ? 0
                                    : (__float_as_uint(fabsf(value)) >> 20) - (127 - E5M3_BIAS) * 8;
    else if constexpr (TYPE != TYPE_NONE)
        store_number<TYPE>(array, index, value);
}

// What is left of 2^(largest - 127) when the record has E8M0_LARGEST in its place.
DEVICE float scale_of_exponents(int largest)
{
    const float half = __uint_as_float(largest < 2 ? 1 << (21 + largest) : (largest - 1) << 23);
    return largest == NAN_EXPONENT ? not_a_number() : half * (2.f / (1 << E8M0_SHIFT));
}

// The largest magnitude that a group's codes can stand for.
DEVICE float peak_of(float scale, int zero)
{
    const float code = INTEGER                  ? (float)max(zero, (int)(1ull << BITS) - 1 - zero)
                       : CODE_TYPE == TYPE_E2M1 ? 6
                                                : 448;
    return code * (SCALE_TYPE == TYPE_NONE   ? 1
                   : SCALE_TYPE == TYPE_E8M0 ? 1 << E8M0_SHIFT
                                             : fabsf(scale));
}

DEVICE void write_group(const pack_args &args, u8 *record, int index, int row, int packed_row,
                        int group, bool has_nan)
{
    const pack_source &source = args.source;
    // A NaN goes into a scale that only its own row has.
    constexpr bool OWN_SCALES = SCALE_TYPE != TYPE_NONE && !Config::shared_scales;
    const float scale = PLAIN                   ? 1
                        : has_nan && OWN_SCALES ? not_a_number()
                                                : read_scale(source, row, group);
    const int largest = SCALE_TYPE == TYPE_E8M0 ? (int)args.largest_exponents[packed_row] : 0;
    store_field<SCALE_TYPE>(record + SCALES_AT, index, scale, largest);
    if constexpr (OFFSET_TYPE != TYPE_NONE)
        store_field<OFFSET_TYPE>(record + OFFSETS_AT, index, read_offset(source, row, group));
    const int zero = ZERO_BITS ? (int)read_zero(source, row, group) : FIXED_ZERO;
    if constexpr (ZERO_BITS)
        atomicOr((u32 *)(record + ZEROS_AT) + index * ZERO_BITS / 32,
                 (u32)zero << index * ZERO_BITS % 32);
    if (args.peaks)
        atomicMax((u32 *)args.peaks + packed_row, __float_as_uint(peak_of(scale, zero)));
    if constexpr (FROM_GGUF && SUPER_TYPE != TYPE_NONE) {
        const GgufWeight first = read_gguf(source, row, group * source.group_size);
        u16 *supers = (u16 *)(record + SUPERS_AT + packed_row % TILE_ROWS / 2 * SUPER_BYTES);
        supers[packed_row % 2] = first.super_scale;
        if constexpr (OFFSET_TYPE != TYPE_NONE)
            supers[2 + packed_row % 2] = first.super_offset;
    }
    if (!args.row_scales)
        return;
    const float row_scale =
        read_factor(source, row) * (SCALE_TYPE == TYPE_NONE   ? scale
                                    : SCALE_TYPE == TYPE_E8M0 ? scale_of_exponents(largest)
                                                              : 1);
    // Every record writes the row's scale, and a NaN must win.
    atomicMax((u32 *)args.row_scales + packed_row,
              has_nan && !OWN_SCALES ? ~0u : __float_as_uint(row_scale));
}

// A block takes one K tile of a band, and the grid's x runs over the K tiles first.
extern "C" __global__ void __launch_bounds__(BAND_TILES * 32, !INTEGER && CODE_TYPE != TYPE_E4M3 ||
                                                                      FROM_GGUF || MIRCUDA_ARCH > 90
                                                                  ? 2
                                                                  : 4) pack(pack_args args)
{
    const int lane = threadIdx.x % 32, k_tile = blockIdx.x % args.k_tiles;
    const int band = args.first_packed_row / BAND_ROWS + blockIdx.x / args.k_tiles;
    const int tile = band * BAND_TILES + threadIdx.x / 32;
    u8 *record = args.records + record_offset(tile, k_tile, args.k_tiles);

    const bool finds_exponents = SCALE_TYPE == TYPE_E8M0 && args.finds_exponents;
    u32 words[PLAIN ? LANE_WORDS : QUAD_WORDS] = {};
    UNROLL
    for (int half = 0; half < 2; half++) {
        const int packed_row = tile * TILE_ROWS + lane / 4 * 2 + half;
        const int distance = packed_row - args.first_packed_row;
        const int index = distance / args.packed_row_step;
        const int row = args.first_row + index * args.row_step;
        const bool mine =
            distance >= 0 && distance % args.packed_row_step == 0 && index < args.rows;
        u32 nans = mine && !finds_exponents ? gather_codes(args, words, row, half,
                                                           k_tile * RECORD_COLUMNS + lane % 4 * 2)
                                            : 0;
        nans |= __shfl_xor_sync(~0u, nans, 1);
        nans |= __shfl_xor_sync(~0u, nans, 2);
        if (!mine)
            continue;
        for (int group = lane % 4; group < GROUPS; group += 4) {
            const int source_group = args.groups[k_tile * GROUPS + group];
            if (source_group >= 0 && finds_exponents)
                atomicMax(args.largest_exponents + packed_row,
                          (u32)read_scale(args.source, row, source_group));
            else if (source_group >= 0)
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
