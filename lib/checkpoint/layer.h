// Finds the tensors of a module by the names that its format gives them, and describes its matrix.
#ifndef MC_LAYER_H
#define MC_LAYER_H

#include "checkpoint/settings/rules.h"
#include "checkpoint/tensors.h"

// What a router may hold beside its matrix. Reading the block uses or refuses them.
#define MC_ROUTER_TENSORS "e_score_correction_bias|moe_statics.e_score_correction_bias|tid2eid"

// gpt-oss's codes, which have an axis for the groups of a row.
#define MC_BLOCKS "blocks"

// One of `count` experts whose tensors are stacked along a leading dimension.
struct mc_slice {
    int32_t count, index; // a count of 0 means that the tensors are not stacked
};

struct mc_module {
    const struct mc_tensors *tensors;
    const struct mc_rules *rules;
    const char *path;
    struct mc_slice slice;
    bool bare;       // `path` is the weight itself, beside path_scale_inv, path_bias and the like
    bool transposed; // the weight is [K, N]
    bool one_row;    // and may be a vector
};

// `suffix` may be NULL, for a tensor that a format does not have.
const struct mc_entry *mc_module_find(const struct mc_module *module, const char *suffix);

// The tensors decide. One of them is enough, so that an incomplete layer is not overlooked.
bool mc_module_is_quantized(const struct mc_module *module);

mircuda_status mc_module_matrix(const struct mc_module *module, struct mircuda_matrix *matrix);

#endif
