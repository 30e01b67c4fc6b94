// The arguments of dequantize.cu.
#ifndef MC_RECORD_DEQUANTIZE_ARGS_H
#define MC_RECORD_DEQUANTIZE_ARGS_H

enum { DEQUANTIZE_THREADS = 128 };

// Writes those of the wanted rows that lie in one part of the weights.
struct dequantize_args {
    const unsigned char *records;
    const float *row_scales;
    const int *columns; // as in pack_args
    int k_tiles, lead, inputs;

    int first_row, rows; // of this part, among all
    int all_rows;        // the part that starts at 0 zeroes the ids outside these
    int interleaved;     // the first half of the rows is packed into the even ones

    const void *ids;
    int wide_ids;
    long long count;
    void *output;
    long long stride;
};

#endif
