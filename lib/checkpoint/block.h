// Finds the tensors of a mixture-of-experts block, and checks them against the model's settings.
#ifndef MC_BLOCK_H
#define MC_BLOCK_H

#include "checkpoint/layer.h"
#include "mircuda/checkpoint.h"

// Where the block's path ends in the name of a routed expert's tensor; NULL in any other name.
const char *mc_block_path_end(const char *name);

// Whether the module is a block's router, or part of one of its routed or shared experts.
bool mc_module_in_block(const struct mc_module *module);

// `config` is the whole of config.json, or NULL.
mircuda_status mc_block_read(const struct mc_module *module, json_object *config,
                             struct mircuda_block *block);
mircuda_status mc_block_expert(const struct mc_module *module, json_object *config, int32_t index,
                               struct mircuda_expert *expert);

#endif
