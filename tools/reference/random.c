#include "reference/random.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "reference/elements.h"

enum { PARALLEL_FROM = 1 << 20 };

// Each tensor draws from its own sequence.
enum sequence { CODES, ZEROS, SCALES, OFFSETS, BIAS };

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

// `spread` is the root mean square of what the scales multiply.
static struct mircuda_tensor scales(const struct random_recipe *recipe, int64_t rows,
                                    int64_t columns, double spread)
{
    const struct mircuda_tensor tensor = new_tensor(recipe->scale_dtype, rows, columns);
    const uint64_t seed = random_bits(recipe->seed, SCALES);
    const double typical = 1 / (spread * sqrt(recipe->inputs));
    const bool exponents = mircuda_dtype_size(tensor.dtype) == 1;
#pragma omp parallel for if (rows * columns > PARALLEL_FROM)
    for (int64_t i = 0; i < rows * columns; i++) {
        const uint64_t bits = random_bits(seed, i);
        double scale = typical * (0.5 + random_uniform(bits));
        if (recipe->extremes && i > 0 && bits % 8 == 0)
            scale *= bits & 8 && !exponents ? 0 : 0x1p-6;
        if (recipe->format == MIRCUDA_FORMAT_MLX_AFFINE && bits & 16)
            scale = -scale;
        if (recipe->format == MIRCUDA_FORMAT_FP8_DIVIDING)
            scale = 1 / scale;
        if (exponents)
            ((uint8_t *)tensor.data)[i] = 127 + lround(log2(scale));
        else
            element_store((void *)tensor.data, tensor.dtype, i, scale);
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

struct mircuda_matrix random_matrix(const struct random_recipe *recipe)
{
    const int64_t k = recipe->inputs, n = recipe->outputs;
    const int64_t group_size = recipe->group_size > 0 ? recipe->group_size : k;
    const int64_t groups = howmany(k, group_size);
    struct mircuda_matrix m =
        *mircuda_matrix(.format = recipe->format, .bits = recipe->bits, .inputs = k, .outputs = n,
                        .group_size = recipe->group_size, .block_rows = recipe->block_rows,
                        .first_row = recipe->first_row, .row_count = recipe->row_count,
                        .row_step = recipe->row_step, .fp8_input = recipe->fp8_input);
    if (m.format == MIRCUDA_FORMAT_PLAIN) {
        m.codes = bell(recipe, CODES, new_tensor(recipe->scale_dtype, n, k), 0, 1 / sqrt(k));
    } else if (m.format == MIRCUDA_FORMAT_PLAIN_TRANSPOSED) {
        m.codes = bell(recipe, CODES, new_tensor(recipe->scale_dtype, k, n), 0, 1 / sqrt(k));
    } else if (is_fp8(m.format)) {
        const double spread_of_all_codes = 100;
        const int64_t block_rows = m.block_rows < 0 ? n : MAX(m.block_rows, 1);
        m.codes = noise(recipe, CODES, MIRCUDA_F8_E4M3, n, k);
        m.scales = scales(recipe, howmany(n, block_rows), groups, spread_of_all_codes);
        if (m.format == MIRCUDA_FORMAT_FP8_TRANSPOSED) {
            transpose(&m.codes);
            transpose(&m.scales);
        }
    } else {
        fill_integers(recipe, groups, &m);
    }
    if (recipe->order)
        m.group_index = group_index(recipe, group_size, groups);
    m.bias = random_vector(recipe->bias_dtype, n, 0, 0.5, recipe->seed);
    return m;
}

void random_matrix_free(struct mircuda_matrix *matrix)
{
    const struct mircuda_tensor *tensors[] = {&matrix->codes, &matrix->scales,
                                              &matrix->zeros, &matrix->offsets,
                                              &matrix->bias,  &matrix->group_index};
    for (size_t i = 0; i < sizeof tensors / sizeof *tensors; i++)
        free((void *)tensors[i]->data);
    *matrix = (struct mircuda_matrix){0};
}
