// GGUF's quantized types, and the record that holds each exactly.
#ifndef MC_GGUF_TYPES_H
#define MC_GGUF_TYPES_H

#include "mircuda/matrix.h"
#include "record/format.h"

struct mc_gguf_type {
    const char *name;
    int block_size, block_bytes;
    struct record_format format; // its `group` is the file's
    int divisor;                 // of every weight; 0 for none
};

enum { MC_GGUF_TYPES = 64 }; // more than the largest number

// NULL if the format is no such type.
const struct mc_gguf_type *mc_gguf_type_of(mircuda_format format);

#endif
