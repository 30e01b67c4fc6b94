// The checkpoint layouts of docs/formats.md, read one number at a time.
#include <math.h>
#include <string.h>

#include "reference/reference.h"

// The weight of a code is (code - zero) * scale + offset.
struct group {
    double zero, scale, offset;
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

static double fp8_scale(const struct mircuda_matrix *m, int64_t n, int64_t group)
{
    const int64_t block = m->block_rows < 0 ? 0 : m->block_rows ? n / m->block_rows : n;
    const int64_t columns = m->scales.rank == 2 ? m->scales.shape[1] : 1;
    const mircuda_dtype dtype = m->scales.dtype == MIRCUDA_U8 ? MIRCUDA_F8_E8M0 : m->scales.dtype;
    return element_load(m->scales.data, dtype,
                        m->format == MIRCUDA_FORMAT_FP8_TRANSPOSED ? group * columns + block
                                                                   : block * columns + group);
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
           matrix->offsets.bytes + matrix->bias.bytes;
}

void reference_decode_row(const struct mircuda_matrix *matrix, int64_t row, double *weights,
                          double *sizes)
{
    const bool indexed = matrix->group_index.data && (int32_t)word_at(&matrix->group_index, 0) >= 0;
    const bool grouped = matrix->group_size > 0 && matrix->group_size < matrix->inputs;
    const uint32_t group_size = grouped ? matrix->group_size : matrix->inputs;
    struct group group = {0};
    for (uint32_t k = 0, loaded = UINT32_MAX; k < matrix->inputs; k++) {
        const uint32_t wanted = indexed ? word_at(&matrix->group_index, k) : k / group_size;
        if (wanted != loaded)
            group = group_at(matrix, row, loaded = wanted);
        const double product = (code_at(matrix, row, k) - group.zero) * group.scale;
        weights[k] = product + group.offset;
        sizes[k] = fabs(product) + fabs(group.offset);
    }
}
