// Reads the headers of safetensors files into the table of tensors.
#ifndef MC_SAFETENSORS_H
#define MC_SAFETENSORS_H

#include "checkpoint/json_fields.h"
#include "checkpoint/tensors.h"

// `paths` is an array of strings. `tensors` starts as zeros, and is freed after a failure too.
// A name that several files hold gets an entry for each.
mircuda_status mc_safetensors_read(struct mc_tensors *tensors, json_object *paths);
const char *mc_path_at(json_object *paths, size_t index);

#endif
