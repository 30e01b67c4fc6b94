// The checkpoint layouts of docs/formats.md, read one number at a time.
#include <math.h>
#include <string.h>

#include "reference/gguf.h"
#include "reference/reference.h"

// The weight of a code is (code - zero) * scale + offset.
struct group {
    double zero, scale, offset;
    double cancelled; // by a scale that is itself a sum: its terms' magnitudes less its own
};

// A run of words that is read as one little-endian bit string.
struct stream {
    const struct mircuda_tensor *tensor;
    int64_t first, stride;
    uint32_t addends[3]; // added to the words in turn, before they are split
};

static uint32_t word_at(const struct mircuda_tensor *tensor, int64_t index)
{
    uint32_t word;
    memcpy(&word, (const char *)tensor->data + index * sizeof word, sizeof word);
    return word;
}

static double number_at(const struct mircuda_tensor *tensor, int64_t index)
{
    return element_load(tensor->data, tensor->dtype, index);
}

static struct stream tensor_row(const struct mircuda_tensor *tensor, int64_t row)
{
    return (struct stream){tensor, row * tensor->shape[1], 1};
}

static struct stream tensor_column(const struct mircuda_tensor *tensor, int64_t column)
{
    return (struct stream){tensor, column, tensor->shape[1]};
}

static uint32_t stream_word(const struct stream *stream, uint32_t i)
{
    return word_at(stream->tensor, stream->first + i * stream->stride) + stream->addends[i % 3];
}

static unsigned stream_element(struct stream stream, int bits, int64_t index)
{
    const uint32_t word = index * bits / 32, shift = index * bits % 32;
    uint64_t window = stream_word(&stream, word);
    if (shift + bits > 32)
        window |= (uint64_t)stream_word(&stream, word + 1) << 32;
    return window >> shift & ((1u << bits) - 1);
}

// AWQ and Marlin keep a word's even elements in its low half, and the odd ones in its high half.
static unsigned interleaved_nibble(uint32_t word, int64_t element)
{
    return word >> (element % 2 * 16 + element / 2 * 4) & 15;
}

static unsigned awq_element(const struct mircuda_tensor *tensor, int64_t row, int64_t n)
{
    return interleaved_nibble(word_at(tensor, row * tensor->shape[1] + n / 8), n % 8);
}

static unsigned marlin_code(const struct mircuda_matrix *m, int64_t n, int64_t k)
{
    const int64_t thread = n % 8 * 4 + k % 8 / 2;
    const int64_t word = k / 16 * 2 * m->outputs + n / 64 * 128 + thread * 4 + n % 64 / 16;
    return interleaved_nibble(word_at(&m->codes, word), k % 2 + k / 8 % 2 * 2 + n / 8 % 2 * 4);
}

static int64_t marlin_scale_column(const struct mircuda_matrix *m, int64_t n)
{
    if (m->scales.shape[0] > 1)
        return n / 64 * 64 + n % 8 * 8 + n % 64 / 8;
    return n / 32 * 32 + n % 8 / 2 * 8 + n % 32 / 8 * 2 + n % 2;
}

static unsigned nibble_at(const struct mircuda_tensor *tensor, int64_t byte, bool high)
{
    return ((const uint8_t *)tensor->data)[byte] >> 4 * high & 15;
}

static double code_at(const struct mircuda_matrix *m, int64_t n, int64_t k)
{
    switch (m->format) {
    case MIRCUDA_FORMAT_AWQ:
    case MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS:
        return awq_element(&m->codes, k, n);
    case MIRCUDA_FORMAT_MARLIN:
        return marlin_code(m, n, k);
    case MIRCUDA_FORMAT_COMPRESSED_TENSORS:
    case MIRCUDA_FORMAT_MLX_AFFINE:
        return stream_element(tensor_row(&m->codes, n), m->bits, k);
    case MIRCUDA_FORMAT_PLAIN:
        return number_at(&m->codes, n * m->inputs + k);
    case MIRCUDA_FORMAT_PLAIN_TRANSPOSED:
        return number_at(&m->codes, k * m->outputs + n);
    case MIRCUDA_FORMAT_FP8:
    case MIRCUDA_FORMAT_FP8_DIVIDING:
        return element_load(m->codes.data, MIRCUDA_F8_E4M3, n * m->inputs + k);
    case MIRCUDA_FORMAT_FP8_TRANSPOSED:
        return element_load(m->codes.data, MIRCUDA_F8_E4M3, k * m->outputs + n);
    case MIRCUDA_FORMAT_MXFP4:
    case MIRCUDA_FORMAT_NVFP4:
        return e2m1_value(nibble_at(&m->codes, n * (m->inputs / 2) + k / 2, k % 2));
    case MIRCUDA_FORMAT_NVFP4_TRANSPOSED:
        return e2m1_value(nibble_at(&m->codes, k / 2 * m->outputs + n, k % 2));
    case MIRCUDA_FORMAT_INT_QUANTIZED:
        return element_load(m->codes.data, MIRCUDA_I8, n * m->inputs + k);
    case MIRCUDA_FORMAT_BITSANDBYTES_4BIT: {
        const int64_t i = n * m->inputs + k;
        return number_at(&m->table, nibble_at(&m->codes, i / 2, i % 2 == 0));
    }
    default:
        return stream_element(tensor_column(&m->codes, n), m->bits, k);
    }
}

static unsigned gptq_zero(const struct mircuda_matrix *m, int64_t n, int64_t group)
{
    struct stream zeros = tensor_row(&m->zeros, group);
    if (m->format == MIRCUDA_FORMAT_GPTQ_V2)
        return stream_element(zeros, m->bits, n);
    if (m->format == MIRCUDA_FORMAT_BOOSTR_GPTQ_UNWRAPPED_ZEROS)
        return stream_element(zeros, m->bits, n) + 1;
    if (m->format == MIRCUDA_FORMAT_GPTQ_V1 && m->bits == 3)
        return (stream_element(zeros, m->bits, n) + 1) % 8;
    static const uint32_t subtracted[][3] = {
        [2] = {0x55555555, 0x55555555, 0x55555555},
        [3] = {0x24924924, 0x92492492, 0x49249249},
        [4] = {0x11111111, 0x11111111, 0x11111111},
        [8] = {0x01010101, 0x01010101, 0x01010101},
    };
    memcpy(zeros.addends, subtracted[m->bits], sizeof zeros.addends);
    return stream_element(zeros, m->bits, n);
}

// Where rows may share their scales.
static int64_t block_index(const struct mircuda_matrix *m, int64_t n, int64_t group)
{
    const int64_t block = m->block_rows < 0 ? 0 : m->block_rows ? n / m->block_rows : n;
    const int64_t columns = m->scales.rank == 2 ? m->scales.shape[1] : 1;
    return m->format == MIRCUDA_FORMAT_FP8_TRANSPOSED ? group * columns + block
                                                      : block * columns + group;
}

static double fp8_scale(const struct mircuda_matrix *m, int64_t n, int64_t group)
{
    const mircuda_dtype dtype = m->scales.dtype == MIRCUDA_U8 ? MIRCUDA_F8_E8M0 : m->scales.dtype;
    return element_load(m->scales.data, dtype, block_index(m, n, group));
}

static struct group bitsandbytes_group(const struct mircuda_matrix *m, int64_t group)
{
    const double stored = number_at(&m->scales, group);
    if (m->scales.dtype != MIRCUDA_U8)
        return (struct group){0, stored};
    const double product = number_at(&m->nested_table, (int64_t)stored) *
                           number_at(&m->nested_scales, group / m->nested_group_size);
    const double scale = product + m->nested_offset;
    return (struct group){0, scale, 0, fabs(product) + fabsf(m->nested_offset) - fabs(scale)};
}

static struct group group_at(const struct mircuda_matrix *m, int64_t n, int64_t group)
{
    const int64_t by_row = n * m->scales.shape[1] + group, by_group = group * m->outputs + n;
    switch (m->format) {
    case MIRCUDA_FORMAT_AWQ:
        return (struct group){awq_element(&m->zeros, group, n), number_at(&m->scales, by_group)};
    case MIRCUDA_FORMAT_MARLIN:
        return (struct group){
            8, number_at(&m->scales, group * m->outputs + marlin_scale_column(m, n))};
    case MIRCUDA_FORMAT_COMPRESSED_TENSORS:
        return (struct group){m->zeros.data
                                  ? stream_element(tensor_column(&m->zeros, group), m->bits, n)
                                  : 1u << (m->bits - 1),
                              number_at(&m->scales, by_row)};
    case MIRCUDA_FORMAT_MLX_AFFINE:
        return (struct group){0, number_at(&m->scales, by_row), number_at(&m->offsets, by_row)};
    case MIRCUDA_FORMAT_PLAIN:
    case MIRCUDA_FORMAT_PLAIN_TRANSPOSED:
        return (struct group){0, 1};
    case MIRCUDA_FORMAT_FP8:
    case MIRCUDA_FORMAT_FP8_TRANSPOSED:
        return (struct group){0, fp8_scale(m, n, group)};
    case MIRCUDA_FORMAT_FP8_DIVIDING:
        return (struct group){0, (float)(1 / fp8_scale(m, n, group))};
    case MIRCUDA_FORMAT_MXFP4:
        return (struct group){0, element_load(m->scales.data, MIRCUDA_F8_E8M0, by_row)};
    case MIRCUDA_FORMAT_NVFP4:
        return (struct group){0, element_load(m->scales.data, MIRCUDA_F8_E4M3, by_row)};
    case MIRCUDA_FORMAT_NVFP4_TRANSPOSED:
        return (struct group){0, element_load(m->scales.data, MIRCUDA_F8_E4M3, by_group)};
    case MIRCUDA_FORMAT_INT_QUANTIZED:
        return (struct group){m->zeros.data ? number_at(&m->zeros, block_index(m, n, group)) : 0,
                              number_at(&m->scales, block_index(m, n, group))};
    case MIRCUDA_FORMAT_BITSANDBYTES_4BIT:
        return bitsandbytes_group(m, group);
    case MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS: {
        // No code cancels a fractional zero exactly, so it counts as an offset from the middle.
        const double scale = number_at(&m->scales, by_group);
        return (struct group){8, scale, (8 - number_at(&m->zeros, by_group)) * scale};
    }
    case MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS:
        return (struct group){8, number_at(&m->scales, by_group), number_at(&m->offsets, by_group)};
    default:
        return (struct group){gptq_zero(m, n, group), number_at(&m->scales, by_group)};
    }
}

size_t reference_matrix_bytes(const struct mircuda_matrix *matrix)
{
    return matrix->codes.bytes + matrix->scales.bytes + matrix->zeros.bytes +
           matrix->offsets.bytes + matrix->bias.bytes + matrix->global_scale.bytes +
           matrix->table.bytes + matrix->nested_table.bytes + matrix->nested_scales.bytes;
}

static int64_t inputs_of_a_group(const struct mircuda_matrix *m)
{
    if (!m->group_size && is_fp4(m->format))
        return m->format == MIRCUDA_FORMAT_MXFP4 ? 32 : 16;
    return m->group_size > 0 ? m->group_size : m->inputs;
}

static void decode_groups(const struct mircuda_matrix *m, int64_t row, double *weights,
                          double *sizes)
{
    const bool indexed = m->group_index.data && (int32_t)word_at(&m->group_index, 0) >= 0;
    const int64_t group_size = inputs_of_a_group(m);
    // The groups of bitsandbytes take no notice of where a row ends.
    const int64_t start = m->format == MIRCUDA_FORMAT_BITSANDBYTES_4BIT ? row * m->inputs : 0;
    struct group group = {0};
    for (int64_t k = 0, loaded = -1; k < m->inputs; k++) {
        const int64_t wanted = indexed ? word_at(&m->group_index, k) : (start + k) / group_size;
        if (wanted != loaded)
            group = group_at(m, row, loaded = wanted);
        const double code = code_at(m, row, k) - group.zero;
        weights[k] = code * group.scale + group.offset;
        sizes[k] = fabs(code) * (fabs(group.scale) + group.cancelled) + fabs(group.offset);
    }
}

static void decode_blocks(const struct mircuda_matrix *m, const struct gguf_type *type, int64_t row,
                          double *weights, double *sizes)
{
    const uint8_t *blocks = (const uint8_t *)m->codes.data + row * m->codes.shape[1];
    for (int k = 0; k < m->inputs; k++) {
        const struct gguf_terms terms =
            gguf_decode(type, blocks + k / type->weights * type->bytes, k % type->weights);
        weights[k] = terms.product + terms.offset;
        sizes[k] = fabs(terms.product) + fabs(terms.offset);
    }
}

static double global_factor(const struct mircuda_matrix *m)
{
    const double stored = number_at(&m->global_scale, 0);
    return m->global_scale_kind == MIRCUDA_GLOBAL_DIVISOR   ? 1 / stored
           : m->global_scale_kind == MIRCUDA_GLOBAL_MAXIMUM ? stored / (6 * 448)
                                                            : stored;
}

void reference_decode_row(const struct mircuda_matrix *matrix, int64_t row, double *weights,
                          double *sizes)
{
    const struct gguf_type *type = gguf_type_of(matrix->format);
    if (type)
        decode_blocks(matrix, type, row, weights, sizes);
    else
        decode_groups(matrix, row, weights, sizes);
    if (!matrix->global_scale.data)
        return;
    const double factor = global_factor(matrix);
    for (int64_t k = 0; k < matrix->inputs; k++) {
        weights[k] *= factor;
        sizes[k] *= fabs(factor);
    }
}

double reference_row_peak(const struct mircuda_matrix *m, int64_t row)
{
    const struct gguf_type *type = gguf_type_of(m->format);
    const int64_t group_size = type ? type->weights : inputs_of_a_group(m);
    const bool floats = is_fp4(m->format) || is_fp8(m->format);
    if (!type && !floats && (!m->scales.data || m->table.data))
        return 0;
    double peak = 0;
    for (int64_t i = 0; i * group_size < m->inputs; i++) {
        if (type) {
            const uint8_t *blocks = (const uint8_t *)m->codes.data + row * m->codes.shape[1];
            peak = fmax(peak, gguf_peak(type, blocks + i * type->bytes));
            continue;
        }
        const struct group group = group_at(m, row, i);
        const double lowest = m->format == MIRCUDA_FORMAT_INT_QUANTIZED ? -exp2(m->bits - 1) : 0;
        const double code =
            floats ? is_fp4(m->format) ? 6 : 448
                   : fmax(group.zero - lowest, lowest + exp2(m->bits) - 1 - group.zero);
        peak = fmax(peak, code * fabs(group.scale));
    }
    return m->global_scale.data ? peak * fabs(global_factor(m)) : peak;
}
