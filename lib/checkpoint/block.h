// Finds the tensors of a mixture-of-experts block, and checks them against the model's settings.
#ifndef MC_BLOCK_H
#define MC_BLOCK_H

#include "checkpoint/experts.h"
#include "checkpoint/model.h"

// Whether the module is part of a block's routed experts or, if there is a `family`, of its router
// or shared expert.
bool mc_module_in_block(const struct mc_module *module, const struct mc_family *family);

// `config` is the whole of config.json, or NULL.
mircuda_status mc_block_read(const struct mc_module *module, json_object *config,
                             struct mircuda_block *block);
mircuda_status mc_block_expert(const struct mc_module *module, json_object *config, int32_t index,
                               struct mircuda_expert *expert);

// The same by the tensors alone, for any routing.
mircuda_status mc_block_count_experts(const struct mc_module *module, int32_t *count);
mircuda_status mc_block_stored_expert(const struct mc_module *module, json_object *config,
                                      int32_t index, mircuda_gate_rows gate_rows,
                                      struct mircuda_expert *expert);

#endif
