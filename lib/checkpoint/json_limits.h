// The limits on untrusted JSON, checked in one pass and little memory. json-c spends some 800
// bytes on an object and 100 on another value, so it would find an excess only at a high price.
#ifndef MC_JSON_LIMITS_H
#define MC_JSON_LIMITS_H

#include "checkpoint/file.h"

enum { MC_JSON_MAX_BYTES = 100000000, MC_JSON_MAX_DEPTH = 32, MC_MAX_FILES = 10000 };
#define TOO_MANY_FILES BAD_FILE("expected at most %d safetensors files, got more", MC_MAX_FILES)

// A safetensors header is also limited in its shapes, and an index in the files that it names.
enum mc_json_kind { MC_JSON_SETTINGS, MC_JSON_HEADER, MC_JSON_INDEX };

// A part of a mapped file.
struct mc_json_text {
    const struct mc_file *file;
    size_t start, bytes;
    enum mc_json_kind kind;
};

// Starts as zeros, and adds up the texts that share the limit on punctuation.
struct mc_json_totals {
    size_t objects; // they hold no more than this
    size_t marks;
};
mircuda_status mc_json_measure(struct mc_json_text text, struct mc_json_totals *totals);

#endif
