// What the keys of a GGUF file say of its mixture-of-experts blocks.
#ifndef MC_GGUF_ARCHITECTURE_H
#define MC_GGUF_ARCHITECTURE_H

#include "checkpoint/model.h"

#define MC_GGUF_ARCHITECTURE "general.architecture"
#define MC_GGUF_CHOICE_BIAS "exp_probs_b.bias"

// NULL if the architecture is not known.
const struct mc_family *mc_gguf_family(json_object *keys);

// As mc_model_read().
mircuda_status mc_gguf_model_read(json_object *keys, bool may_be_dense, struct mc_model *model);

#endif
