// The arguments of pack.cu.
#ifndef MC_RECORD_PACK_ARGS_H
#define MC_RECORD_PACK_ARGS_H

// Where a tensor keeps the number for (row, column); the column of a scale or zero is its group.
enum {
    ARRAY,                // element row * row_stride + column * column_stride
    STREAM_ALONG_COLUMNS, // a bit stream per row; column_stride leads from word to word
    STREAM_ALONG_ROWS,    // a bit stream per column; row_stride leads from word to word
    AWQ_NIBBLES,          // like the last, with each word's even rows before its odd ones
    MARLIN_CODES,
    MARLIN_GROUP_SCALES,
    MARLIN_CHANNEL_SCALES,
    DIVISORS,  // an ARRAY of scales, each stored as its reciprocal
    PAIRS,     // an ARRAY of bytes with two columns each, the even one low
    FLATTENED, // bitsandbytes: the strides give a weight's number in the flattened matrix
};

// What the pack kernel is compiled to read.
enum {
    SOURCE_TENSORS,   // as their arrangements say
    SOURCE_BYTES,     // an ARRAY with a byte for each code, and one for each zero
    SOURCE_QUANTIZED, // the same, written by quantize.cu
    SOURCE_GGUF,      // plus the type's number: an ARRAY of blocks
};

// ggml's numbers of its quantized types.
// clang-format off
enum {
    GGUF_Q4_0 = 2, GGUF_Q4_1, GGUF_Q5_0 = 6, GGUF_Q5_1, GGUF_Q8_0,
    GGUF_Q2_K = 10, GGUF_Q3_K, GGUF_Q4_K, GGUF_Q5_K, GGUF_Q6_K,
    GGUF_IQ2_XXS = 16, GGUF_IQ2_XS, GGUF_IQ3_XXS, GGUF_IQ1_S, GGUF_IQ4_NL, GGUF_IQ3_S, GGUF_IQ2_S,
    GGUF_IQ4_XS, GGUF_IQ1_M = 29, GGUF_TQ1_0 = 34, GGUF_TQ2_0,
    GGUF_MXFP4 = 39, GGUF_NVFP4, GGUF_Q1_0, GGUF_Q2_0,
};
// clang-format on

struct pack_field {
    const void *data; // NULL where the format lacks it
    long long row_stride, column_stride;
    int arrangement;
    int type;
};

struct pack_source {
    struct pack_field codes, scales, zeros, offsets, bias;
    int scale_rows; // that share one scale
    int group_size;
    int block_size; // weights in a GGUF block, or for a scale of bitsandbytes

    // Every weight of a row is multiplied by its element of `factors`, and divided by `divisor`.
    struct pack_field factors;
    float divisor;

    struct pack_field nested_table, nested_scales; // as in mircuda_matrix
    long long nested_group_size;
    float nested_offset;

    // A stored zero becomes the real one in three steps: add zero_word_addends[i % 3] to word i of
    // its stream, add zero_addend to the field, and keep zero_mask.
    unsigned zero_word_addends[3];
    unsigned zero_addend, zero_mask;
};

// Packs one matrix into rows first_packed_row + i * packed_row_step of a zeroed destination.
struct pack_args {
    struct pack_source source;
    int first_row, row_step, rows;
    int first_packed_row, packed_row_step;

    // Packed column c holds the source's column first_column + columns[c]; -1 is padding.
    // Without `columns` that is first_column + c - lead, for `inputs` columns.
    const int *columns;
    int first_column, lead, inputs;
    const int *groups; // the source's group for each group of a record; -1 is padding
    int k_tiles;       // records along K

    unsigned char *records;
    // By packed row; NULL where the layout has none. A peak bounds the row's weights, before its
    // scale.
    float *row_scales, *biases, *peaks;

    // For E8M0 scales, a first launch only raises each row's element of this zeroed array.
    unsigned *largest_exponents;
    int finds_exponents;
};

// A warp quantizes one row. The results are arrays of rows of the whole matrix.
enum { QUANTIZE_THREADS = 128 };
struct quantize_args {
    struct pack_field weights;
    int first_row, row_step, rows;
    int inputs, group_size, groups;
    unsigned char *codes, *zeros;
    float *scales, *factors;
};

#endif
