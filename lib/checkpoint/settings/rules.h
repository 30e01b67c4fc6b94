// Which module is quantized how. Every method's overrides, targets and exclusions become rules.
#ifndef MC_RULES_H
#define MC_RULES_H

#include "checkpoint/json_fields.h"
#include "mircuda/matrix.h"

struct mc_scheme {
    mircuda_format format;
    int bits, group_size, block_rows;
    bool symmetric;     // the settings say so outright
    bool shuffled;      // the inputs of a group are not neighbours
    bool global_scale;  // the settings promise one
    bool nvfp4_experts; // FP8, but for the layers whose tensors are NVFP4's
    mircuda_activations activations;
};

#define MC_UNQUANTIZED ((struct mc_scheme){MIRCUDA_FORMAT_PLAIN, .group_size = -1})
#define MC_MXFP4_SCHEME ((struct mc_scheme){MIRCUDA_FORMAT_MXFP4, 4, 32})
#define MC_NVFP4_SCHEME ((struct mc_scheme){MIRCUDA_FORMAT_NVFP4, 4, 16})

// Where settings ask for FP8 activations: in blocks beside weights in blocks, and otherwise with a
// scale for each token. That also stands in for static scales, and for those of MXFP8.
mircuda_activations mc_fp8_activations(const struct mc_scheme *scheme);

// A PATTERN is anchored at the start of a path. A SEARCH is not, and is dropped if it is malformed.
// A TREE is a path and all below it, of which the longest wins. A GLOB has a shell's wildcards.
enum mc_match {
    MC_MATCH_PATH,
    MC_MATCH_TREE,
    MC_MATCH_PATTERN,
    MC_MATCH_SEARCH,
    MC_MATCH_GLOB,
    MC_MATCH_ALL
};

enum {
    MC_RANK_EXCLUDED,
    MC_RANK_PATH,
    MC_RANK_PATTERN,
    MC_RANK_CLASS = INT_MAX - 1,
    MC_RANK_DEFAULT
};

// Of the rules that match a module, the lowest rank wins, then the first text in byte order, then
// the last added.
struct mc_rule {
    enum mc_match match;
    const char *text; // borrowed
    int rank;
    struct mc_scheme scheme;
};

// Starts as zeros.
struct mc_rules {
    json_object *paths;  // rules for one path each, so that long lists cost nothing to search
    json_object *others; // an array of the rest
    size_t pattern_bytes;
    unsigned formats; // a bit for each format that some rule uses
    bool trees;
    bool mlx, gguf; // the writer

    // How the names end that are a block's vectors, though they look like a GGUF layer's `scale`.
    const char *block_vectors[2];
};

// Refuses a scheme or a pattern that could serve no layer.
mircuda_status mc_rules_add(struct mc_rules *rules, struct mc_rule rule);
void mc_rules_free(struct mc_rules *rules);

bool mc_rules_use(const struct mc_rules *rules, mircuda_format format);
bool mc_rules_block_vector(const struct mc_rules *rules, const char *name);

// Gives NULL if no rule matches.
mircuda_status mc_rules_find(const struct mc_rules *rules, const char *path,
                             const struct mc_rule **found);

#endif
