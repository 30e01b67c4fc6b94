// Turns the settings of each quantization method into rules.
#ifndef MC_METHODS_H
#define MC_METHODS_H

#include "checkpoint/rules.h"

enum mc_method { MC_AWQ, MC_GPTQ, MC_MARLIN, MC_COMPRESSED_TENSORS, MC_FP8, MC_MXFP4, MC_MLX };

// `usual` is the method that writes to the place where `settings` was found, and is assumed if
// they do not show another. The rules borrow from `settings`.
mircuda_status mc_method_read(json_object *settings, enum mc_method usual, struct mc_rules *rules);

#endif
