// GGUF's quantized types, in which a row is a run of blocks.
#ifndef REFERENCE_GGUF_H
#define REFERENCE_GGUF_H

#include "mircuda/matrix.h"

// ggml's numbers.
enum gguf_id {
    GGUF_Q4_0 = 2,
    GGUF_Q4_1 = 3,
    GGUF_Q5_0 = 6,
    GGUF_Q5_1 = 7,
    GGUF_Q8_0 = 8,
    GGUF_Q2_K = 10,
    GGUF_Q3_K = 11,
    GGUF_Q4_K = 12,
    GGUF_Q5_K = 13,
    GGUF_Q6_K = 14,
    GGUF_IQ2_XXS = 16,
    GGUF_IQ2_XS = 17,
    GGUF_IQ3_XXS = 18,
    GGUF_IQ1_S = 19,
    GGUF_IQ4_NL = 20,
    GGUF_IQ3_S = 21,
    GGUF_IQ2_S = 22,
    GGUF_IQ4_XS = 23,
    GGUF_IQ1_M = 29,
    GGUF_TQ1_0 = 34,
    GGUF_TQ2_0 = 35,
    GGUF_MXFP4 = 39,
    GGUF_NVFP4 = 40,
    GGUF_Q1_0 = 41,
    GGUF_Q2_0 = 42,
};
#define GGUF_FORMAT(name) (MIRCUDA_FORMAT_GGUF + GGUF_##name)

// A weight is factor * integer + minimum * another integer.
struct gguf_type {
    enum gguf_id id;
    int weights, bytes; // of a block
    int factor_at;  // the byte where its F16 starts; IQ1_M and the FP4 types have their own ways
    int minimum_at; // likewise, or 0 for none
    bool any_sign;  // real files have negative factors too
    bool codebook;
};
enum { GGUF_TYPES = 25, GGUF_MOST_BYTES = 210 };
extern const struct gguf_type gguf_types[GGUF_TYPES];

// NULL for any other format.
const struct gguf_type *gguf_type_of(mircuda_format format);

// Weight `i` of a block is the sum of the two.
struct gguf_terms {
    double product, offset;
};
struct gguf_terms gguf_decode(const struct gguf_type *type, const uint8_t *block, int i);

// The largest magnitude that a block's codes can stand for, in the types that have nothing but
// scales and then codes of 4 or 8 bits. Otherwise 0.
double gguf_peak(const struct gguf_type *type, const uint8_t *block);

// Rounds them to what the block holds.
void gguf_store_factors(const struct gguf_type *type, uint8_t *block, float factor, float minimum);

#endif
