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

    // codes F8_E4M3 or U8 [N, K], or U32 [N, K/4]; scales [ceil(N / block_rows), G], which may also
    // be F8_E8M0 or U8 exponents. With G = 1 they may be a vector, and a single one a scalar.
    // MXFP8 is this with exponents for groups of 32. `bits` is ignored.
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

    // E2M1 codes, two to a byte with the even input low: U8 or I8 [N, K/2], or U32 [N, K/8].
    // `bits` is ignored.
    MIRCUDA_FORMAT_MXFP4 = 16,            // scales F8_E8M0 or U8 [N, G]
    MIRCUDA_FORMAT_NVFP4 = 17,            // scales F8_E4M3 or U8 [N, G]
    MIRCUDA_FORMAT_NVFP4_TRANSPOSED = 18, // codes U8 [K/2, N], scales [G, N]

    // compressed-tensors' "int-quantized", 2 to 6 or 8 bits, w = (code - zero) * scale: codes I8
    // [N, K], one to a byte; scales as for FP8, but floats; optionally zeros I8, shaped like them.
    MIRCUDA_FORMAT_INT_QUANTIZED = 19,

    // bitsandbytes' NF4 and FP4, w = table[code] * scale. Codes and groups run through the
    // flattened
    // matrix: codes of any type [n, 1] with ceil(N K / 2) bytes, the even code high; table F32
    // [16];
    // scales F32 [S], with S = ceil(N K / group_size). Or, with double quantization, scales U8 [S],
    // which mean nested_table[byte] * nested_scales[index / nested_group_size] + nested_offset.
    MIRCUDA_FORMAT_BITSANDBYTES_4BIT = 20,

    // Plus ggml's number of a quantized type, such as 12 for Q4_K: codes U8 [N, bytes of a row].
    // `bits` and `group_size` are ignored.
    MIRCUDA_FORMAT_GGUF = 256,
};

// What `global_scale` holds.
typedef int32_t mircuda_global_scale;
enum {
    MIRCUDA_GLOBAL_FACTOR = 0,  // multiplies every weight
    MIRCUDA_GLOBAL_DIVISOR = 1, // divides it, as in compressed-tensors
    MIRCUDA_GLOBAL_MAXIMUM = 2, // 2688 times the factor, as in MLX
};

// What packing makes of a plain matrix. Each scale is searched for the least squared error.
typedef int32_t mircuda_quantize;
enum {
    MIRCUDA_QUANTIZE_NONE = 0,
    MIRCUDA_QUANTIZE_FP8 = 1,   // a scale for each row
    MIRCUDA_QUANTIZE_INT8 = 2,  // a scale for each row
    MIRCUDA_QUANTIZE_INT4 = 3,  // a scale and a zero point for each group, by default of 128
    MIRCUDA_QUANTIZE_NVFP4 = 4, // groups of 16, and a factor for each row
};

// What large batches round their activations to, so that 8-bit tensor cores can multiply them.
// docs/activations.md says which weights, GPUs and batches do so. All others keep 16 bits.
typedef int32_t mircuda_activations;
enum {
    MIRCUDA_ACTIVATIONS_DEFAULT = 0, // in a matrix 16_BITS, and in an operation the matrix's
    MIRCUDA_ACTIVATIONS_16_BITS = 1,

    // Only for FP8 weights: E4M3, with a scale for each token and 128 inputs.
    MIRCUDA_ACTIVATIONS_FP8_BLOCKS = 2, // the largest magnitude over 448
    MIRCUDA_ACTIVATIONS_FP8_UE8M0 = 3,  // that, raised to a power of two

    // With a scale for each token. FP8 weights in blocks take FP8_BLOCKS for either.
    MIRCUDA_ACTIVATIONS_FP8 = 4,
    MIRCUDA_ACTIVATIONS_INT8 = 5,
};

// `fp8_input` is another name of each field `activations`.
typedef mircuda_activations mircuda_fp8_input;
enum {
    MIRCUDA_FP8_INPUT_DEFAULT = MIRCUDA_ACTIVATIONS_DEFAULT,
    MIRCUDA_FP8_INPUT_NEVER = MIRCUDA_ACTIVATIONS_16_BITS,
    MIRCUDA_FP8_INPUT_SCALED = MIRCUDA_ACTIVATIONS_FP8_BLOCKS,
    MIRCUDA_FP8_INPUT_POWERS_OF_TWO = MIRCUDA_ACTIVATIONS_FP8_UE8M0,
};

struct mircuda_matrix {
    uint32_t struct_size;
    mircuda_format format;
    int32_t bits;
    int64_t inputs;     // K, at most 2^24
    int64_t outputs;    // N, at most 2^24
    int64_t group_size; // inputs that share a scale; -1 for all of them (per channel)
    int64_t
        block_rows; // FP8, INT_QUANTIZED: rows that share a scale; 0 means 1, and -1 all of them

    struct mircuda_tensor codes, scales, zeros, offsets;
    struct mircuda_tensor group_index; // I32: the group of each input, in any order
    struct mircuda_tensor bias;        // [N], optional

    // The rows to pack, for a shard. A count of 0 means all from `first_row` on.
    int64_t first_row, row_count;
    int64_t row_step; // from one of them to the next; 0 means 1. 2 parts interleaved gate and up.

    // What the checkpoint asks for.
    union {
        mircuda_activations activations, fp8_input;
    };

    mircuda_global_scale global_scale_kind;
    struct mircuda_tensor global_scale; // one float, optional, for any format; not for the bias

    // bitsandbytes only. Its nested_table is F32 [256], and nested_scales an F32 vector.
    struct mircuda_tensor table, nested_table, nested_scales;
    int64_t nested_group_size;
    float nested_offset;

    mircuda_quantize quantize; // plain formats only. `group_size` may then give INT4's group.
    uint32_t reserved[40];
};
#define mircuda_matrix(...) MIRCUDA_PARAMS(mircuda_matrix, __VA_ARGS__)

// A short name such as "awq", "gptq_v2" or "q4_k", or "none" for an unknown format.
MIRCUDA_API const char *mircuda_format_name(mircuda_format format);

// The format of that name, or 0.
MIRCUDA_API mircuda_format mircuda_format_named(const char *name);

// The weights and the bytes in one block of a GGUF format. Returns false for any other format, and
// for a type that mircuda does not know.
MIRCUDA_API bool mircuda_format_block(mircuda_format format, int32_t *weights, int32_t *bytes);

// Checks the settings and every tensor's type, shape and size, and the values of a `group_index`
// in host memory. Needs no GPU. The message names the tensor, what was expected and what came.
MIRCUDA_API mircuda_status mircuda_matrix_check(const struct mircuda_matrix *matrix);

#endif
