// Finds the tensors of a module by the names that its format gives them, and describes its matrix.
#ifndef MC_LAYER_H
#define MC_LAYER_H

#include "checkpoint/settings/rules.h"
#include "checkpoint/tensors.h"

// One of `count` experts whose tensors are stacked along a leading dimension.
struct mc_slice {
    int32_t count, index; // a count of 0 means that the tensors are not stacked
};

struct mc_module {
    const struct mc_tensors *tensors;
    const struct mc_rules *rules;
    const char *path;
    struct mc_slice slice;
};

// The tensors decide. One of them is enough, so that an incomplete layer is not overlooked.
bool mc_module_is_quantized(const struct mc_module *module);

mircuda_status mc_module_matrix(const struct mc_module *module, struct mircuda_matrix *matrix);

// A plain matrix that is the module's tensor `name` itself, with the optional bias `name`_bias.
mircuda_status mc_module_bare_matrix(const struct mc_module *module, const char *name,
                                     mircuda_format format, struct mircuda_matrix *matrix);

#endif
