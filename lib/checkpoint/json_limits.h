// The limits on untrusted JSON, checked in one pass that allocates nothing. json-c spends some 800
// bytes on an object and 100 on another value, so it would find an excess only at a high price.
#ifndef MC_JSON_LIMITS_H
#define MC_JSON_LIMITS_H

#include "checkpoint/file.h"

enum { MC_JSON_MAX_BYTES = 100000000, MC_JSON_MAX_DEPTH = 32 };

// A part of a mapped file.
struct mc_json_text {
    const struct mc_file *file;
    size_t start, bytes;
    bool is_header; // of a safetensors file, whose shapes are limited too
};

// The text holds at most `objects` objects.
mircuda_status mc_json_measure(struct mc_json_text text, size_t *objects);

#endif
