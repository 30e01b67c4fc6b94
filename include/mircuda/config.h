// The values of a model's config.json, or the keys of its GGUF file. A config is immutable, so
// threads may share it.
#ifndef MIRCUDA_CONFIG_H
#define MIRCUDA_CONFIG_H

#include "moe_layer.h"

typedef struct mircuda_config mircuda_config;

// `path` is the file, or a folder with a config.json. For a model whose weights are not needed: an
// open checkpoint has mircuda_checkpoint_config().
MIRCUDA_API mircuda_status mircuda_config_open(const char *path, mircuda_config **config);
MIRCUDA_API void mircuda_config_close(mircuda_config *config);

// A key is a path such as "rms_norm_eps", "rope_scaling.factor" or "layer_types.0". It is looked up
// in a multimodal model's text_config first, unless it starts with a dot, and then at the top
// level. Null counts as absent, and a NULL config has no keys. A GGUF key goes by its whole name,
// as in "llama.rope.freq_base" or "tokenizer.ggml.tokens.17".

// The keys of the top level, in the file's order. An index out of range gives NULL.
MIRCUDA_API const char *mircuda_config_key(const mircuda_config *config, int64_t index);

// 0 for an absent key, the length of a list, and otherwise 1.
MIRCUDA_API int64_t mircuda_config_count(const mircuda_config *config, const char *key);

// An absent key or another type fails, and leaves `*value` as it was. A string is the config's.
MIRCUDA_API mircuda_status mircuda_config_number(const mircuda_config *config, const char *key,
                                                 double *value);
MIRCUDA_API mircuda_status mircuda_config_integer(const mircuda_config *config, const char *key,
                                                  int64_t *value);
MIRCUDA_API mircuda_status mircuda_config_bool(const mircuda_config *config, const char *key,
                                               bool *value);
MIRCUDA_API mircuda_status mircuda_config_string(const mircuda_config *config, const char *key,
                                                 const char **value);

// What the config alone says of the model's MoE blocks: all settings, the inputs and outputs of the
// matrices, and the shapes of the vectors and of the router's bias. A family with that bias has one
// for every matrix. Without experts all is zero. Set `block->struct_size` first.
MIRCUDA_API mircuda_status mircuda_config_block(const mircuda_config *config,
                                                struct mircuda_block *block);

#endif
