// What each format's tensors are called, and how they give the matrix's sizes.
#ifndef MC_LAYOUTS_H
#define MC_LAYOUTS_H

#include "checkpoint/layer.h"

// A matrix while it is read.
struct mc_layer {
    const struct mc_module *module;
    struct mc_scheme scheme;
    struct mircuda_matrix matrix;
    const char *state; // the name of a tensor that was read, but is no part of the matrix
};

// A format has a layout for each writer that names its tensors differently.
struct mc_layout {
    mircuda_format format;
    mircuda_status (*read)(struct mc_layer *layer); // once the tensors below are taken
    const char *codes, *scales, *zeros, *offsets, *group_index, *global_scale;
    mircuda_global_scale global_scale_kind;
    bool zeros_optional, global_scale_optional;
    bool common_name; // other modules have tensors named as its scales, so those mark no layer
};
extern const struct mc_layout mc_layouts[]; // ends with a format of 0

// Every tensor of a layer is fetched here, and cut to the module's slice.
mircuda_status mc_layer_take(const struct mc_layer *layer, const char *suffix, bool required,
                             struct mircuda_tensor *tensor);

#endif
