// Seeded random numbers, and random matrices in every checkpoint format.
#ifndef REFERENCE_RANDOM_H
#define REFERENCE_RANDOM_H

#include "mircuda/matrix.h"

// Element `index` of the sequence that `seed` names, so that threads can fill an array in any
// order. Its result also serves as the seed of a further sequence.
uint64_t random_bits(uint64_t seed, uint64_t index);
double random_uniform(uint64_t bits); // from 0 up to 1
double random_bell(uint64_t bits);    // nearly normal, with mean 0 and variance 1

// The group_index, in the formats that have one.
enum random_order {
    ORDER_NONE,
    ORDER_ASCENDING, // present, but no different from none
    ORDER_SHUFFLED,  // act-order
    ORDER_UNEVEN,    // groups of any size, empty ones included
};

// A global scale, and how it is stored.
enum random_global { GLOBAL_NONE, GLOBAL_FACTOR, GLOBAL_DIVISOR, GLOBAL_MAXIMUM };

// The settings must be ones that the format can hold.
struct random_recipe {
    mircuda_format format;
    int32_t bits;
    int64_t inputs, outputs, group_size;
    mircuda_dtype scale_dtype; // of plain weights too; U8 gives bitsandbytes double quantization
    mircuda_dtype bias_dtype;  // none for no bias
    enum random_order order;
    bool symmetric; // compressed-tensors without zeros; bitsandbytes' FP4 in place of NF4
    bool extremes;  // a quarter of the codes and zeros all 0 or all 1 bits; zero and tiny scales
    int64_t block_rows, first_row, row_count;
    uint64_t seed;
    uint64_t order_seed; // matrices that agree in it have the same column order
    int64_t row_step;
    mircuda_activations activations;
    enum random_global global; // its value varies with the seed
    mircuda_quantize quantize;
};

// A matrix in host memory that turns inputs of unit scale into outputs of unit scale.
struct mircuda_matrix random_matrix(const struct random_recipe *recipe);
void random_matrix_free(struct mircuda_matrix *matrix);

// All the tensors of a matrix, present or not.
#define MATRIX_TENSORS(m)                                                                          \
    {                                                                                              \
        &(m)->codes, &(m)->scales, &(m)->zeros, &(m)->offsets, &(m)->bias, &(m)->group_index,      \
            &(m)->global_scale, &(m)->table, &(m)->nested_table, &(m)->nested_scales               \
    }
enum { MATRIX_TENSOR_COUNT = 10 };

// Absent if `dtype` is none. Free its data.
struct mircuda_tensor random_vector(mircuda_dtype dtype, int64_t count, double mean,
                                    double deviation, uint64_t seed);

#endif
