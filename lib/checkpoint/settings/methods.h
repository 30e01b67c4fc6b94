// Turns the settings of each quantization method into rules.
#ifndef MC_METHODS_H
#define MC_METHODS_H

#include "checkpoint/settings/rules.h"
#include "checkpoint/tensors.h"

enum mc_method {
    MC_AWQ,
    MC_GPTQ,
    MC_MARLIN,
    MC_FP8,
    MC_AUTO_ROUND,
    MC_COMPRESSED_TENSORS,
    MC_MXFP4,
    MC_MXFP8,
    MC_MODELOPT,
    MC_QUARK,
    MC_BITSANDBYTES,
    MC_MLX
};

// `method` starts as the one that writes to the place where `settings` was found, and stays if they
// do not show another.
mircuda_status mc_method_find(json_object *settings, enum mc_method *method);

// The rules borrow from `settings`.
mircuda_status mc_method_read(json_object *settings, enum mc_method method,
                              const struct mc_tensors *tensors, struct mc_rules *rules);

// Its parts: the methods up to MC_AUTO_ROUND with MC_MXFP8, and those with files of their own.
mircuda_status mc_flat_settings_read(json_object *settings, enum mc_method method,
                                     const struct mc_tensors *tensors, struct mc_rules *rules);
mircuda_status mc_compressed_tensors_read(json_object *settings, struct mc_rules *rules);
mircuda_status mc_modelopt_read(json_object *settings, struct mc_rules *rules);
mircuda_status mc_quark_read(json_object *settings, struct mc_rules *rules);

#endif
