// Unquantized weights beside quantized ones. Each result is freed by random_matrix_free().
#ifndef REFERENCE_FP8_H
#define REFERENCE_FP8_H

#include "reference/reference.h"

// A dense BF16 or F16 matrix of zeros. It also serves for tokens, one in each row.
struct mircuda_matrix plain_matrix(mircuda_dtype dtype, int64_t rows, int64_t columns);
void *plain_row(const struct mircuda_matrix *matrix, int64_t row);
double plain_load(const struct mircuda_matrix *matrix, int64_t row, int64_t column);
void plain_store(const struct mircuda_matrix *matrix, int64_t row, int64_t column, float value);

// The codes and scales that mircuda_fp8_quantize() must give for such a matrix, bit for bit.
struct mircuda_matrix reference_fp8_quantize(const struct mircuda_matrix *plain);

// Weights that `quantized` could have been made from: all its rows, each with a random error of
// about `error` times its norm.
struct mircuda_matrix random_original(const struct mircuda_matrix *quantized, mircuda_dtype dtype,
                                      double error);

// [tokens][rows] products of the first `tokens` rows of `input`, with the bound of an f32 sum over
// weights that are not rounded. Free the result.
struct reference_value *reference_logits(const struct mircuda_matrix *weights,
                                         const struct mircuda_matrix *input, int64_t tokens);

#endif
