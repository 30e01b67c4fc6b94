#include "reference/fp8.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "mircuda/fp8.h"
#include "reference/random.h"

static struct mircuda_tensor zeros(mircuda_dtype dtype, int64_t rows, int64_t columns)
{
    const size_t bytes = rows * columns * mircuda_dtype_size(dtype);
    return (struct mircuda_tensor){allocate(bytes, 1), bytes, NULL, dtype, 2, {rows, columns}};
}

struct mircuda_matrix plain_matrix(mircuda_dtype dtype, int64_t rows, int64_t columns)
{
    return *mircuda_matrix(.format = MIRCUDA_FORMAT_PLAIN, .inputs = columns, .outputs = rows,
                           .codes = zeros(dtype, rows, columns));
}

void *plain_row(const struct mircuda_matrix *matrix, int64_t row)
{
    return (uint16_t *)matrix->codes.data + row * matrix->inputs;
}

double plain_load(const struct mircuda_matrix *matrix, int64_t row, int64_t column)
{
    return element_load(plain_row(matrix, row), matrix->codes.dtype, column);
}

void plain_store(const struct mircuda_matrix *matrix, int64_t row, int64_t column, float value)
{
    element_store(plain_row(matrix, row), matrix->codes.dtype, column, value);
}

struct mircuda_matrix reference_fp8_quantize(const struct mircuda_matrix *plain)
{
    const int64_t rows = plain->outputs, columns = plain->inputs;
    const int64_t blocks = howmany(columns, MIRCUDA_FP8_BLOCK);
    const struct mircuda_matrix quantized =
        *mircuda_matrix(.format = MIRCUDA_FORMAT_FP8, .inputs = columns, .outputs = rows,
                        .group_size = MIRCUDA_FP8_BLOCK,
                        .codes = zeros(MIRCUDA_F8_E4M3, rows, columns),
                        .scales = zeros(MIRCUDA_F32, rows, blocks));
    uint8_t *codes = (uint8_t *)quantized.codes.data;
#pragma omp parallel for
    for (int64_t i = 0; i < rows * blocks; i++) {
        const int64_t row = i / blocks, first = i % blocks * MIRCUDA_FP8_BLOCK;
        const int64_t end = MIN(first + MIRCUDA_FP8_BLOCK, columns);
        float largest = 0;
        for (int64_t k = first; k < end; k++) {
            const float size = (float)fabs(plain_load(plain, row, k));
            largest = size > largest ? size : largest;
        }
        const float scale = largest ? largest / 448 : 1;
        ((float *)quantized.scales.data)[i] = scale;
        for (int64_t k = first; k < end; k++)
            element_store(codes, MIRCUDA_F8_E4M3, row * columns + k,
                          (float)plain_load(plain, row, k) / scale);
    }
    return quantized;
}

struct mircuda_matrix random_original(const struct mircuda_matrix *quantized, mircuda_dtype dtype,
                                      double error)
{
    const int64_t columns = quantized->inputs;
    const struct mircuda_matrix original = plain_matrix(dtype, quantized->outputs, columns);
#pragma omp parallel for
    for (int64_t row = 0; row < quantized->outputs; row++) {
        double *weights = allocate(2 * columns, sizeof *weights), squares = 0;
        reference_decode_row(quantized, row, weights, weights + columns);
        for (int64_t k = 0; k < columns; k++)
            squares += weights[k] * weights[k];
        const double deviation = error * sqrt(squares / columns);
        const uint64_t seed = random_bits(columns, row);
        for (int64_t k = 0; k < columns; k++)
            plain_store(&original, row, k,
                        weights[k] + deviation * random_bell(random_bits(seed, k)));
        free(weights);
    }
    return original;
}

struct reference_value *reference_logits(const struct mircuda_matrix *weights,
                                         const struct mircuda_matrix *input, int64_t tokens)
{
    const int64_t count = tokens * input->inputs;
    float *wide = allocate(count, sizeof *wide);
    for (int64_t i = 0; i < count; i++)
        wide[i] = (float)plain_load(input, 0, i);
    const struct mircuda_weights_params *source = mircuda_weights_params(.matrices = {weights});
    struct reference_value *values = reference_linear(
        source, mircuda_linear_params(.input_dtype = MIRCUDA_F32),
        mircuda_linear_call(.tokens = tokens, .input = wide), NULL, reference_outputs(source));
    free(wide);
    return values;
}
