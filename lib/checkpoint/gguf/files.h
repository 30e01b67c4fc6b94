// Which GGUF files make up a model, and reading them all.
#ifndef MC_GGUF_FILES_H
#define MC_GGUF_FILES_H

#include "checkpoint/json_fields.h"
#include "checkpoint/tensors.h"

// `path` is a file or a folder. `file` becomes one of its model's files, or empty if it is no GGUF
// model. A folder with a safetensors model is none, and one with several models is refused.
mircuda_status mc_gguf_find(const char *path, struct mc_path *file);

// `path` may be any part of a split model. Free `keys` and `tensors` after a failure too.
mircuda_status mc_gguf_read(const char *path, json_object **keys, struct mc_tensors *tensors);

#endif
