// Block FP8: quantizing weights on the GPU, and refining the leading logits of an FP8 projection.
// The projection itself is a linear layer over MIRCUDA_FORMAT_FP8 with a group_size of 128.
#ifndef MIRCUDA_FP8_H
#define MIRCUDA_FP8_H

#include "device.h"

enum { MIRCUDA_FP8_BLOCK = 128, MIRCUDA_REFINED_LOGITS = 128 };

typedef struct mircuda_fp8 mircuda_fp8;

struct mircuda_fp8_params {
    uint32_t struct_size;
    mircuda_dtype dtype;     // required: BF16 or F16, of the source, the input and the logits
    int64_t inputs, outputs; // K and N, each 1 to 2^24, and at most 2^40 weights
};
#define mircuda_fp8_params(...) MIRCUDA_PARAMS(mircuda_fp8_params, __VA_ARGS__)

// Compiles or loads the kernels. The calls below are then as safe under threads and capture as
// mircuda_linear_run(). They take dense device arrays. Where K is a multiple of 8, the source and
// the input must be aligned to 16 bytes and the codes to 8.
MIRCUDA_API mircuda_status mircuda_fp8_create(mircuda_device *device,
                                              const struct mircuda_fp8_params *params,
                                              mircuda_fp8 **fp8);
MIRCUDA_API void mircuda_fp8_destroy(mircuda_fp8 *fp8);

// A block is one row by 128 columns; the last may be short. With a its largest magnitude, the scale
// is a / 448, or 1 if a is 0, and a code is source / scale rounded to E4M3. Both divisions are
// IEEE. NaN is left out of a and gets a NaN code.
struct mircuda_fp8_quantize_call {
    uint32_t struct_size;
    const void *source; // [N][K]
    uint8_t *codes;     // [N][K]
    float *scales;      // [N][ceil(K / 128)]
    void *stream;
};
#define mircuda_fp8_quantize_call(...) MIRCUDA_PARAMS(mircuda_fp8_quantize_call, __VA_ARGS__)

MIRCUDA_API mircuda_status mircuda_fp8_quantize(const mircuda_fp8 *fp8,
                                                const struct mircuda_fp8_quantize_call *call);

// Each token's 128 largest finite logits, or as many as there are, are computed again from the
// original weights, in place. On equal logits the lower index wins, and +0 ranks above -0.
// The true arg-max need not be among them: head.h guarantees that.
struct mircuda_fp8_refine_call {
    uint32_t struct_size;
    int64_t tokens;     // 0 succeeds and launches nothing
    const void *source; // [N][K]
    const void *input;  // [tokens][K]
    void *logits;       // [tokens][N]
    void *scratch;      // as in mircuda_linear_call
    size_t scratch_bytes;
    void *stream;
};
#define mircuda_fp8_refine_call(...) MIRCUDA_PARAMS(mircuda_fp8_refine_call, __VA_ARGS__)

MIRCUDA_API size_t mircuda_fp8_refine_scratch_bytes(const mircuda_fp8 *fp8, int64_t tokens);
MIRCUDA_API mircuda_status mircuda_fp8_refine(const mircuda_fp8 *fp8,
                                              const struct mircuda_fp8_refine_call *call);

#endif
