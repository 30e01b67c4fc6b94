#include "reference/random.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "reference/elements.h"
#include "reference/gguf.h"

enum { PARALLEL_FROM = 1 << 20 };

// Each tensor draws from its own sequence.
enum sequence { CODES, ZEROS, SCALES, OFFSETS, BIAS, GLOBAL, NESTED };

// SplitMix64.
uint64_t random_bits(uint64_t seed, uint64_t index)
{
    uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

double random_uniform(uint64_t bits)
{
    return (int64_t)(bits >> 11) * 0x1p-53;
}

double random_bell(uint64_t bits)
{
    const int sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    return (sum - 2 * 0xffff) * (sqrt(3) / 0x10000);
}

static int64_t count_of(const struct mircuda_tensor *tensor)
{
    return (int64_t)(tensor->bytes / mircuda_dtype_size(tensor->dtype));
}

// A `columns` of 0 makes a vector.
static struct mircuda_tensor new_tensor(mircuda_dtype dtype, int64_t rows, int64_t columns)
{
    const size_t bytes = rows * MAX(columns, 1) * mircuda_dtype_size(dtype);
    return (struct mircuda_tensor){.data = allocate(bytes, 1),
                                   .bytes = bytes,
                                   .dtype = dtype,
                                   .rank = columns ? 2 : 1,
                                   .shape = {rows, columns}};
}

// Any bits are valid codes and zeros in every layout, so none needs a packer.
static struct mircuda_tensor noise(const struct random_recipe *recipe, enum sequence sequence,
                                   mircuda_dtype dtype, int64_t rows, int64_t columns)
{
    const struct mircuda_tensor tensor = new_tensor(dtype, rows, columns);
    const size_t row_bytes = tensor.bytes / rows;
#pragma omp parallel for if (tensor.bytes > PARALLEL_FROM)
    for (int64_t row = 0; row < rows; row++) {
        uint8_t *bytes = (uint8_t *)tensor.data + row * row_bytes;
        const uint64_t seed = random_bits(random_bits(recipe->seed, sequence), row);
        const bool extreme = recipe->extremes && seed % 4 == 0;
        for (size_t at = 0; at < row_bytes; at += sizeof seed) {
            const uint64_t bits = extreme ? -(seed >> 63) : random_bits(seed, at);
            memcpy(bytes + at, &bits, MIN(sizeof bits, row_bytes - at));
        }
        for (size_t at = 0; dtype == MIRCUDA_F8_E4M3 && at < row_bytes; at++)
            bytes[at] -= (bytes[at] & 0x7f) == 0x7f; // NaN becomes the largest number
    }
    return tensor;
}

static struct mircuda_tensor bell(const struct random_recipe *recipe, enum sequence sequence,
                                  struct mircuda_tensor tensor, double mean, double deviation)
{
    const uint64_t seed = random_bits(recipe->seed, sequence);
    const int64_t count = count_of(&tensor);
#pragma omp parallel for if (count > PARALLEL_FROM)
    for (int64_t i = 0; i < count; i++)
        element_store((void *)tensor.data, tensor.dtype, i,
                      mean + deviation * random_bell(random_bits(seed, i)));
    return tensor;
}

struct mircuda_tensor random_vector(mircuda_dtype dtype, int64_t count, double mean,
                                    double deviation, uint64_t seed)
{
    if (!dtype)
        return (struct mircuda_tensor){0};
    return bell(&(struct random_recipe){.seed = seed}, BIAS, new_tensor(dtype, count, 0), mean,
                deviation);
}

static const double spread_of_e2m1 = 2.93;

// NVFP4's lets the scales use the top of E4M3's range. Without one, many of them are subnormal.
static double global_factor(const struct random_recipe *recipe)
{
    if (!recipe->global)
        return 1;
    const bool nvfp4 = recipe->format == MIRCUDA_FORMAT_NVFP4 ||
                       recipe->format == MIRCUDA_FORMAT_NVFP4_TRANSPOSED ||
                       recipe->format == GGUF_FORMAT(NVFP4);
    const double factor = exp2(3 * random_uniform(random_bits(recipe->seed, GLOBAL)) - 1.5);
    return nvfp4 ? factor / (80 * spread_of_e2m1 * sqrt(recipe->inputs)) : factor;
}

// `spread` is the root mean square of what the scales multiply.
static double typical_scale(const struct random_recipe *recipe, double spread)
{
    return 1 / (spread * sqrt(recipe->inputs) * global_factor(recipe));
}

// Scale `i`, in units of the typical one.
static double relative_scale(const struct random_recipe *recipe, uint64_t bits, int64_t i,
                             bool may_be_zero)
{
    const double scale = 0.5 + random_uniform(bits);
    if (recipe->extremes && i > 0 && bits % 8 == 0)
        return bits & 8 && may_be_zero ? 0 : scale * 0x1p-6;
    return scale;
}

static struct mircuda_tensor scales(const struct random_recipe *recipe, int64_t rows,
                                    int64_t columns, double spread)
{
    const struct mircuda_tensor tensor = new_tensor(recipe->scale_dtype, rows, columns);
    const uint64_t seed = random_bits(recipe->seed, SCALES);
    const double typical = typical_scale(recipe, spread);
    const bool exponents = recipe->format == MIRCUDA_FORMAT_MXFP4 || is_fp8(recipe->format);
    const mircuda_dtype dtype = tensor.dtype != MIRCUDA_U8 ? tensor.dtype
                                : exponents                ? MIRCUDA_F8_E8M0
                                                           : MIRCUDA_F8_E4M3;
#pragma omp parallel for if (rows * columns > PARALLEL_FROM)
    for (int64_t i = 0; i < rows * columns; i++) {
        const uint64_t bits = random_bits(seed, i);
        double scale = typical * relative_scale(recipe, bits, i, dtype != MIRCUDA_F8_E8M0);
        if (recipe->format == MIRCUDA_FORMAT_MLX_AFFINE && bits & 16)
            scale = -scale;
        if (recipe->format == MIRCUDA_FORMAT_FP8_DIVIDING)
            scale = 1 / scale;
        element_store((void *)tensor.data, dtype, i, scale);
    }
    return tensor;
}

// Offsets of about `steps` times their scale.
static struct mircuda_tensor offsets(const struct random_recipe *recipe,
                                     const struct mircuda_tensor *scales, double steps)
{
    const mircuda_dtype dtype = scales->dtype;
    const struct mircuda_tensor tensor =
        bell(recipe, OFFSETS, new_tensor(dtype, scales->shape[0], scales->shape[1]), steps,
             (1 << recipe->bits) / 10.0);
    for (int64_t i = 0, count = count_of(&tensor); i < count; i++)
        element_store((void *)tensor.data, dtype, i,
                      element_load(tensor.data, dtype, i) * element_load(scales->data, dtype, i));
    return tensor;
}

static struct mircuda_tensor group_index(const struct random_recipe *recipe, int64_t group_size,
                                         int64_t groups)
{
    const struct mircuda_tensor tensor = new_tensor(MIRCUDA_I32, recipe->inputs, 0);
    int32_t *index = (int32_t *)tensor.data;
    for (int64_t k = 0; k < recipe->inputs; k++) {
        const uint64_t bits = random_bits(recipe->order_seed, k);
        const int64_t place = recipe->order == ORDER_SHUFFLED ? (int64_t)(bits % (k + 1)) : k;
        index[k] = index[place];
        index[place] = k / group_size;
        if (recipe->order == ORDER_UNEVEN) {
            // Low groups are crowded, and group 1 stays empty.
            const int32_t group = pow(random_uniform(bits), 2) * groups;
            index[k] = group == 1 && groups > 2 ? 2 : group;
        }
    }
    return tensor;
}

static void fill_integers(const struct random_recipe *recipe, int64_t groups,
                          struct mircuda_matrix *m)
{
    const int64_t k = m->inputs, n = m->outputs;
    const int64_t k_words = howmany(k * m->bits, 32), n_words = howmany(n * m->bits, 32);
    const int levels = 1 << m->bits;
    // The spread of a code about the middle, and about a zero point as random as itself.
    const double centred = levels / sqrt(12), uncentred = levels / sqrt(6);
    switch (m->format) {
    case MIRCUDA_FORMAT_AWQ:
        m->codes = noise(recipe, CODES, MIRCUDA_I32, k, n_words);
        m->zeros = noise(recipe, ZEROS, MIRCUDA_I32, groups, n_words);
        m->scales = scales(recipe, groups, n, uncentred);
        break;
    case MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS:
        m->codes = noise(recipe, CODES, MIRCUDA_U32, k, n_words);
        m->zeros = bell(recipe, ZEROS, new_tensor(MIRCUDA_F32, groups, n), 7.5, 2);
        m->scales = scales(recipe, groups, n, centred);
        break;
    case MIRCUDA_FORMAT_MARLIN:
        m->codes = noise(recipe, CODES, MIRCUDA_I32, k / 16, 2 * n);
        m->scales = scales(recipe, groups, n, centred);
        break;
    case MIRCUDA_FORMAT_COMPRESSED_TENSORS:
        m->codes = noise(recipe, CODES, MIRCUDA_I32, n, k_words);
        if (!recipe->symmetric)
            m->zeros = noise(recipe, ZEROS, MIRCUDA_I32, n_words, groups);
        m->scales = scales(recipe, n, groups, recipe->symmetric ? centred : uncentred);
        break;
    case MIRCUDA_FORMAT_MLX_AFFINE:
        m->codes = noise(recipe, CODES, MIRCUDA_U32, n, k_words);
        m->scales = scales(recipe, n, groups, centred);
        m->offsets = offsets(recipe, &m->scales, -0.5 * (levels - 1));
        break;
    case MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS:
        m->codes = noise(recipe, CODES, MIRCUDA_U32, k_words, n);
        m->scales = scales(recipe, groups, n, centred);
        m->offsets = offsets(recipe, &m->scales, 0);
        break;
    default:
        m->codes = noise(recipe, CODES, MIRCUDA_I32, k_words, n);
        m->zeros = noise(recipe, ZEROS, MIRCUDA_I32, groups, n_words);
        m->scales = scales(recipe, groups, n, uncentred);
    }
}

static void transpose(struct mircuda_tensor *tensor)
{
    const int64_t rows = tensor->shape[0], columns = tensor->shape[1];
    const size_t each = mircuda_dtype_size(tensor->dtype);
    const struct mircuda_tensor turned = new_tensor(tensor->dtype, columns, rows);
    for (int64_t i = 0; i < rows * columns; i++)
        memcpy((char *)turned.data + (i % columns * rows + i / columns) * each,
               (const char *)tensor->data + i * each, each);
    free((void *)tensor->data);
    *tensor = turned;
}

static int64_t row_blocks(const struct mircuda_matrix *m)
{
    return m->block_rows < 0 ? 1 : howmany(m->outputs, MAX(m->block_rows, 1));
}

static void fill_floats(const struct random_recipe *recipe, int64_t groups,
                        struct mircuda_matrix *m)
{
    const double spread_of_e4m3 = 100;
    if (is_fp8(m->format)) {
        m->codes = noise(recipe, CODES, MIRCUDA_F8_E4M3, m->outputs, m->inputs);
        m->scales = scales(recipe, row_blocks(m), groups, spread_of_e4m3);
    } else {
        m->codes = noise(recipe, CODES, MIRCUDA_U8, m->outputs, howmany(m->inputs, 2));
        m->scales = scales(recipe, m->outputs, groups, spread_of_e2m1);
    }
    if (m->format == MIRCUDA_FORMAT_MXFP4 && recipe->extremes && groups > 1) {
        // Producers give a group of zeros the exponent 0.
        memset((void *)m->codes.data, 0, m->group_size / 2);
        *(uint8_t *)m->scales.data = 0;
    }
    if (m->format == MIRCUDA_FORMAT_FP8_TRANSPOSED ||
        m->format == MIRCUDA_FORMAT_NVFP4_TRANSPOSED) {
        transpose(&m->codes);
        transpose(&m->scales);
    }
}

static struct mircuda_tensor signed_bytes(const struct random_recipe *recipe,
                                          enum sequence sequence, int64_t rows, int64_t columns)
{
    const struct mircuda_tensor tensor = noise(recipe, sequence, MIRCUDA_I8, rows, columns);
    int8_t *bytes = (int8_t *)tensor.data;
    const int levels = 1 << recipe->bits;
    for (int64_t i = 0; i < rows * columns; i++)
        bytes[i] = (int8_t)((bytes[i] & (levels - 1)) - levels / 2);
    return tensor;
}

static void fill_int_quantized(const struct random_recipe *recipe, int64_t groups,
                               struct mircuda_matrix *m)
{
    m->codes = signed_bytes(recipe, CODES, m->outputs, m->inputs);
    if (!recipe->symmetric)
        m->zeros = signed_bytes(recipe, ZEROS, row_blocks(m), groups);
    m->scales =
        scales(recipe, row_blocks(m), groups, (1 << m->bits) / sqrt(recipe->symmetric ? 12 : 6));
}

static struct mircuda_tensor flattened(struct mircuda_tensor tensor, int32_t rank, int64_t count)
{
    return (struct mircuda_tensor){tensor.data,
                                   count * mircuda_dtype_size(tensor.dtype),
                                   .dtype = tensor.dtype,
                                   rank,
                                   {count, rank - 1}};
}

static void fill_bitsandbytes(const struct random_recipe *recipe, struct mircuda_matrix *m)
{
    static const float nf4[16] = {-1,           -0.6961928f,  -0.52507305f, -0.3949175f,
                                  -0.28444138f, -0.18477343f, -0.09105004f, 0,
                                  0.0795803f,   0.1609302f,   0.2461123f,   0.33791524f,
                                  0.44070983f,  0.562617f,    0.72295684f,  1};
    static const float fp4[8] = {0, 0.0625f, 8, 12, 4, 6, 2, 3};
    const double spread_of_tables = 0.5;
    const int64_t weights = m->outputs * m->inputs, count = howmany(weights, m->group_size);
    m->table = new_tensor(MIRCUDA_F32, 16, 0);
    for (int i = 0; i < 16; i++)
        ((float *)m->table.data)[i] = recipe->symmetric ? fp4[i % 8] / (i < 8 ? 12 : -12) : nf4[i];
    m->codes = flattened(noise(recipe, CODES, MIRCUDA_U8, m->outputs, howmany(m->inputs, 2)), 2,
                         howmany(weights, 2));
    if (recipe->scale_dtype != MIRCUDA_U8) {
        m->scales = flattened(scales(recipe, count, 1, spread_of_tables), 1, count);
        return;
    }
    // Like the real table, this one is densest around 0. A few scales come out negative.
    m->scales = flattened(noise(recipe, SCALES, MIRCUDA_U8, howmany(count, 64), 64), 1, count);
    m->nested_table = new_tensor(MIRCUDA_F32, 256, 0);
    for (int i = 0; i < 256; i++)
        ((float *)m->nested_table.data)[i] = pow((i - 127) / 128.0, 3);
    m->nested_group_size = 256;
    m->nested_offset = typical_scale(recipe, spread_of_tables);
    m->nested_scales =
        bell(recipe, NESTED, new_tensor(MIRCUDA_F32, howmany(count, m->nested_group_size), 0),
             m->nested_offset, 0.1 * m->nested_offset);
}

// From a sample of blocks with the factor 1: the minimum that centres their weights, and the root
// mean square that these then have.
struct block_statistics {
    double minimum, spread;
};
static struct block_statistics sample_blocks(const struct gguf_type *type)
{
    enum { WEIGHTS = 4096 };
    uint8_t block[GGUF_MOST_BYTES];
    double products = 0, offsets = 0, squares[3] = {0};
    for (int k = 0; k < WEIGHTS; k++) {
        if (k % type->weights == 0) {
            for (int i = 0; i < type->bytes; i++)
                block[i] = random_bits(k, i);
            gguf_store_factors(type, block, 1, 1);
        }
        const struct gguf_terms terms = gguf_decode(type, block, k % type->weights);
        products += terms.product;
        offsets += terms.offset;
        squares[0] += terms.product * terms.product;
        squares[1] += 2 * terms.product * terms.offset;
        squares[2] += terms.offset * terms.offset;
    }
    const double minimum = offsets ? -products / offsets : 0;
    return (struct block_statistics){
        minimum, sqrt((squares[0] + minimum * (squares[1] + minimum * squares[2])) / WEIGHTS)};
}

// Any bits will do here too, but for the factors.
static void fill_gguf(const struct random_recipe *recipe, const struct gguf_type *type,
                      struct mircuda_matrix *m)
{
    const int64_t columns = howmany(m->inputs, type->weights), count = m->outputs * columns;
    const struct mircuda_tensor codes =
        noise(recipe, CODES, MIRCUDA_U8, m->outputs, columns * type->bytes);
    m->codes = codes;
    const struct block_statistics sample = sample_blocks(type);
    const double typical = typical_scale(recipe, sample.spread);
    const uint64_t seed = random_bits(recipe->seed, SCALES);
#pragma omp parallel for if (codes.bytes > PARALLEL_FROM)
    for (int64_t i = 0; i < count; i++) {
        uint8_t *block = (uint8_t *)codes.data + i * type->bytes;
        const uint64_t bits = random_bits(seed, i);
        const double factor = typical * relative_scale(recipe, bits, i, true);
        if (factor)
            gguf_store_factors(type, block, type->any_sign && bits & 16 ? -factor : factor,
                               factor * sample.minimum * (0.9 + 0.2 * (bits >> 5 & 63) / 64));
        else
            memset(block, 0, type->bytes);
    }
}

static void add_global_scale(const struct random_recipe *recipe, struct mircuda_matrix *m)
{
    const double factor = global_factor(recipe);
    m->global_scale_kind = recipe->global - GLOBAL_FACTOR + MIRCUDA_GLOBAL_FACTOR;
    m->global_scale = new_tensor(MIRCUDA_F32, 1, 0);
    element_store((void *)m->global_scale.data, MIRCUDA_F32, 0,
                  recipe->global == GLOBAL_DIVISOR   ? 1 / factor
                  : recipe->global == GLOBAL_MAXIMUM ? 6 * 448 * factor
                                                     : factor);
}

struct mircuda_matrix random_matrix(const struct random_recipe *recipe)
{
    const int64_t k = recipe->inputs, n = recipe->outputs;
    const int64_t group_size = recipe->group_size > 0 ? recipe->group_size : k;
    const int64_t groups = howmany(k, group_size);
    const struct gguf_type *type = gguf_type_of(recipe->format);
    struct mircuda_matrix m =
        *mircuda_matrix(.format = recipe->format, .bits = recipe->bits, .inputs = k, .outputs = n,
                        .group_size = recipe->group_size, .block_rows = recipe->block_rows,
                        .first_row = recipe->first_row, .row_count = recipe->row_count,
                        .row_step = recipe->row_step, .activations = recipe->activations,
                        .quantize = recipe->quantize);
    if (m.format == MIRCUDA_FORMAT_PLAIN)
        m.codes =
            bell(recipe, CODES, new_tensor(recipe->scale_dtype, n, k), 0, typical_scale(recipe, 1));
    else if (m.format == MIRCUDA_FORMAT_PLAIN_TRANSPOSED)
        m.codes =
            bell(recipe, CODES, new_tensor(recipe->scale_dtype, k, n), 0, typical_scale(recipe, 1));
    else if (is_fp8(m.format) || is_fp4(m.format))
        fill_floats(recipe, groups, &m);
    else if (m.format == MIRCUDA_FORMAT_INT_QUANTIZED)
        fill_int_quantized(recipe, groups, &m);
    else if (m.format == MIRCUDA_FORMAT_BITSANDBYTES_4BIT)
        fill_bitsandbytes(recipe, &m);
    else if (type)
        fill_gguf(recipe, type, &m);
    else
        fill_integers(recipe, groups, &m);
    if (recipe->order)
        m.group_index = group_index(recipe, group_size, groups);
    if (recipe->global)
        add_global_scale(recipe, &m);
    m.bias = random_vector(recipe->bias_dtype, n, 0, 0.5, recipe->seed);
    return m;
}

void random_matrix_free(struct mircuda_matrix *matrix)
{
    const struct mircuda_tensor *tensors[MATRIX_TENSOR_COUNT] = MATRIX_TENSORS(matrix);
    for (int i = 0; i < MATRIX_TENSOR_COUNT; i++)
        free((void *)tensors[i]->data);
    *matrix = (struct mircuda_matrix){0};
}
