// The arguments of pack.cu.
#ifndef MC_PACK_ARGS_H
#define MC_PACK_ARGS_H

// Where a tensor keeps the number for (row, column); the column of a scale or zero is its group.
enum {
    ARRAY,                // element row * row_stride + column * column_stride
    STREAM_ALONG_COLUMNS, // a bit stream per row; column_stride leads from word to word
    STREAM_ALONG_ROWS,    // a bit stream per column; row_stride leads from word to word
    AWQ_NIBBLES,          // like the last, with each word's even rows before its odd ones
    MARLIN_CODES,
    MARLIN_GROUP_SCALES,
    MARLIN_CHANNEL_SCALES,
    DIVISORS, // an ARRAY of FP8 scales, each stored as its reciprocal
};

struct pack_field {
    const void *data; // NULL where the format lacks it
    long long row_stride, column_stride;
    int arrangement;
    int type;
};

struct pack_source {
    struct pack_field codes, scales, zeros, offsets, bias;
    int scale_rows; // that share one scale

    // A stored zero becomes the real one by adding to word i of its stream zero_word_addends[i %
    // 3], then to the field zero_addend, and keeping zero_mask.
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
    int steps;         // records along K

    unsigned char *records;
    float *row_scales, *biases; // by packed row; NULL where the layout has none
};

#endif
