// The arguments of the output head's kernels. head.cuh says how they work together.
#ifndef MC_HEAD_ARGS_H
#define MC_HEAD_ARGS_H

#include "head/exact_args.h"

enum {
    HEAD_LEADERS = 128,
    HEAD_RUN_ROWS = 8,     // their first-pass logits fill one sector
    HEAD_SCAN_ROWS = 4096, // the most that one block of head_candidates takes
    HEAD_MEASURE_THREADS = 128,
};

struct head_counts {
    int survivors, recomputed;
};

// The grid's x is the token, so that tokens which want the same row read it at about the same time.
struct head_args {
    struct exact_operands exact;
    const float *biases; // or NULL
    const float *error_norms;
    float rounding; // the most that both sums err together, as a share of their terms' magnitudes
    int top_k, vocabulary_offset;
    int exhaustive;

    // In scratch, by token.
    const float *first_pass;
    long long first_pass_stride;
    float *input_norms;
    struct head_counts *counts;
    unsigned long long *leaders;   // HEAD_LEADERS keys each
    unsigned long long *survivors; // room for N keys each

    int *ids;
    float *logits;
    int *recomputed; // or NULL
};

struct head_measure_args {
    const unsigned char *records;
    const float *row_scales;
    const int *columns; // as in pack_args
    int k_tiles, lead, inputs, rows;
    const void *original;
    float *error_norms;
    float rounding;
};

#endif
