// The arguments of fp8_quantize.cu, fp8_shortlist.cu and fp8_refine.cu.
#ifndef MC_HEAD_FP8_ARGS_H
#define MC_HEAD_FP8_ARGS_H

#include "head/exact_args.h"

// 16 lanes take a piece: the same block of QUANTIZE_ROWS neighbouring rows.
enum { QUANTIZE_THREADS = 256, QUANTIZE_ROWS = 4, FP8_BLOCK = 128 };

struct fp8_quantize_args {
    const void *source;
    unsigned char *codes;
    float *scales;
    int inputs, outputs;
    int blocks; // of a row
};

enum { REFINED_LOGITS = 128 };

// The grid's x is the token.
struct fp8_refine_args {
    struct exact_operands exact;
    void *logits;
    unsigned long long *shortlists; // [tokens][ranges][REFINED_LOGITS]
    int ranges, range_rows;
};

#endif
