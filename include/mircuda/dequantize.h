// Rows of packed weights as floating-point numbers: a whole matrix, or a quantized embedding.
#ifndef MIRCUDA_DEQUANTIZE_H
#define MIRCUDA_DEQUANTIZE_H

#include "weights.h"

typedef struct mircuda_dequantize mircuda_dequantize;

struct mircuda_dequantize_params {
    uint32_t struct_size;
    const mircuda_layout *layout; // required; not kept
    mircuda_dtype output_dtype;   // required: BF16, F16 or F32
};
#define mircuda_dequantize_params(...) MIRCUDA_PARAMS(mircuda_dequantize_params, __VA_ARGS__)

// Rows count through joined matrices in order: a gated pair has all gate rows, then all up rows.
struct mircuda_dequantize_call {
    uint32_t struct_size;
    const mircuda_weights *weights;

    // Row numbers in device memory; one out of range gives zeros. NULL means 0, 1, 2 and so on.
    const void *ids;
    mircuda_dtype id_dtype; // I32 or I64
    int64_t rows;           // to write; 0 succeeds and launches nothing

    void *output;          // [rows][K], without the bias
    int64_t output_stride; // in elements; 0 means K
    void *stream;
};
#define mircuda_dequantize_call(...) MIRCUDA_PARAMS(mircuda_dequantize_call, __VA_ARGS__)

MIRCUDA_API mircuda_status mircuda_dequantize_create(mircuda_device *device,
                                                     const struct mircuda_dequantize_params *params,
                                                     mircuda_dequantize **dequantize);
MIRCUDA_API void mircuda_dequantize_destroy(mircuda_dequantize *dequantize);

// As safe under threads and capture as mircuda_linear_run().
MIRCUDA_API mircuda_status mircuda_dequantize_run(const mircuda_dequantize *dequantize,
                                                  const struct mircuda_dequantize_call *call);

#endif
