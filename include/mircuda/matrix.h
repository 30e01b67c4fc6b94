// A layer's weights as a checkpoint stores them: W has N outputs (rows) and K inputs (columns).
// docs/formats.md gives each layout bit by bit.
#ifndef MIRCUDA_MATRIX_H
#define MIRCUDA_MATRIX_H

#include "base.h"

enum { MIRCUDA_MAX_RANK = 8 };

// A dense row-major tensor. It is absent when `data` is NULL.
struct mircuda_tensor {
    const void *data;
    size_t bytes;     // readable at `data`; at least what the shape needs
    const char *name; // for messages; may be NULL
    mircuda_dtype dtype;
    int32_t rank;
    int64_t shape[MIRCUDA_MAX_RANK];
    bool on_device; // `data` is a device pointer, aligned for its type
    uint64_t reserved[3];
};

// Below, b is `bits`, G the number of groups, ceil(K / group_size), and words(n) = ceil(n * b /
// 32). Packed tensors are I32 or U32; scales, offsets and bias are BF16, F16 or F32. There is no
// default: a wrong zero convention would shift every weight without any other sign.
typedef int32_t mircuda_format;
enum {
    // AutoAWQ "gemm", 4 bits: codes [K, N/8], zeros [G, N/8], scales [G, N].
    MIRCUDA_FORMAT_AWQ = 1,

    // 2, 3, 4 or 8 bits: codes [words(K), N], zeros [G, words(N)], scales [G, N], and optionally
    // group_index [K]. V1 stores each zero point minus one, V2 the zero point itself.
    MIRCUDA_FORMAT_GPTQ_V1 = 2,
    MIRCUDA_FORMAT_GPTQ_V2 = 3,
    // V1 as GPTQModel before 7.0.0 wrote it, which differs only at 3 bits.
    MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6 = 4,

    // The original Marlin checkpoint, 4 bits, symmetric: codes [K/16, 2N], scales [G, N].
    MIRCUDA_FORMAT_MARLIN = 5,

    // "pack-quantized", 2 to 6 or 8 bits: codes [N, words(K)], scales [N, G], and optionally zeros
    // [words(N), G] and group_index [K] (all -1 counts as absent).
    MIRCUDA_FORMAT_COMPRESSED_TENSORS = 6,

    // 2 to 6 or 8 bits, w = code * scale + offset: codes [N, words(K)], scales and offsets [N, G].
    MIRCUDA_FORMAT_MLX_AFFINE = 7,

    // Unquantized BF16, F16 or F32: codes [N, K], or [K, N] when transposed. `bits` is ignored.
    MIRCUDA_FORMAT_PLAIN = 8,
    MIRCUDA_FORMAT_PLAIN_TRANSPOSED = 9,

    // codes F8_E4M3 or U8 [N, K]; scales [ceil(N / block_rows), G], which may also be F8_E8M0 or U8
    // exponents. With G = 1 they may be a vector, and a single one a scalar. `bits` is ignored.
    MIRCUDA_FORMAT_FP8 = 10,

    // The 4-bit layouts of the boostr library, which no checkpoint uses.
    // AWQ's codes and scales, with zeros F32 [G, N] in code units.
    MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS = 11,
    // GPTQ's tensors, but each stored zero gains one without carry or wrap: 15 means 16.
    MIRCUDA_FORMAT_BOOSTR_GPTQ_UNWRAPPED_ZEROS = 12,
    // What boostr calls "Marlin", and is not: GPTQ's codes, with w = (code - 8) * scale + offset,
    // scales and offsets [G, N].
    MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS = 13,

    // GPTQModel's FP8: the tensors of FP8, with w = code / scale.
    MIRCUDA_FORMAT_FP8_DIVIDING = 14,

    // FP8 with codes [K, N] and scales [G, ceil(N / block_rows)], as in Qwen3-VL's experts.
    MIRCUDA_FORMAT_FP8_TRANSPOSED = 15,
};

// Whether calls of more than 64 tokens round their activations to E4M3, with a scale for each token
// and 128 inputs. That moves the output by about 2.5%. Only for FP8 weights.
typedef int32_t mircuda_fp8_input;
enum {
    MIRCUDA_FP8_INPUT_DEFAULT = 0, // in a matrix NEVER, and in an operation what the matrix says
    MIRCUDA_FP8_INPUT_NEVER = 1,
    MIRCUDA_FP8_INPUT_SCALED = 2,        // by the largest magnitude over 448
    MIRCUDA_FP8_INPUT_POWERS_OF_TWO = 3, // by that, raised to a power of two ("ue8m0")
};

struct mircuda_matrix {
    uint32_t struct_size;
    mircuda_format format;
    int32_t bits;
    int64_t inputs;     // K, at most 2^24
    int64_t outputs;    // N, at most 2^24
    int64_t group_size; // inputs that share a scale; -1 for all of them (per channel)
    int64_t block_rows; // FP8 only: rows that share a scale; 0 means 1, and -1 all of them

    struct mircuda_tensor codes, scales, zeros, offsets;
    struct mircuda_tensor group_index; // I32: the group of each input, in any order
    struct mircuda_tensor bias;        // [N], optional

    // The rows to pack, for a shard. A count of 0 means all from `first_row` on.
    int64_t first_row, row_count;
    int64_t row_step; // from one of them to the next; 0 means 1. 2 parts interleaved gate and up.

    mircuda_fp8_input fp8_input; // what the checkpoint asks for
    uint32_t reserved[173];
};
#define mircuda_matrix(...) MIRCUDA_PARAMS(mircuda_matrix, __VA_ARGS__)

// A short name such as "awq" or "gptq_v2", or "none" for an unknown format.
MIRCUDA_API const char *mircuda_format_name(mircuda_format format);

// Checks the settings and every tensor's type, shape and size, and the values of a `group_index`
// in host memory. Needs no GPU. The message names the tensor, what was expected and what came.
MIRCUDA_API mircuda_status mircuda_matrix_check(const struct mircuda_matrix *matrix);

#endif
