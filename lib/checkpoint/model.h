// What config.json says of a model's mixture-of-experts blocks.
#ifndef MC_MODEL_H
#define MC_MODEL_H

#include "checkpoint/json_fields.h"
#include "mircuda/checkpoint.h"

enum { MC_SPELLINGS = 2 };

// What a model_type fixes. Names follow the block's path, and are NULL for what it lacks. Where
// writers differ on one, the first that a checkpoint has applies.
struct mc_family {
    const char *model_types; // a list, "a|b"
    const char *router[MC_SPELLINGS], *choice_bias[MC_SPELLINGS];
    const char *expert_scale, *router_norm, *token_experts, *shared, *shared_gate;
    unsigned traits;

    // The model's own, for what config.json leaves out. They mean what they do in mircuda_block.
    struct {
        struct mircuda_routing routing;
        mircuda_activation activation;
        float activation_limit, norm_epsilon;
        bool weight_on_input;
    } defaults;
};

enum {
    MC_NORM_TOPK_PROB = 1 << 0, // that setting says whether weights are renormalized
    MC_FIXED_NORM = 1 << 1,     // implementations disagree unless it is the default
    MC_SCALED = 1 << 2,         // routed_scaling_factor is a setting
    MC_GROUPS = 1 << 3,         // and so are groups
    MC_SHARED_COUNT = 1 << 4,   // without a setting for it, there is no shared expert
    MC_BIASED = 1 << 5,         // every matrix has a bias
    MC_INTERLEAVED = 1 << 6,    // fused gate and up rows alternate
    MC_WHOLE_LAYER =
        1 << 7, // the block's path is the decoder layer's, with its attention and norms
    MC_MLX_UNBIASED = 1 << 8, // mlx-lm drops the choice bias, and routes without it
};

struct mc_model {
    const struct mc_family *family;
    const char *type;           // borrowed from the config
    struct mircuda_block block; // as mircuda_config_block() gives it
};

// `config` may be NULL, or a GGUF file's keys. With `may_be_dense`, a model without experts gives
// zeros.
mircuda_status mc_model_read(json_object *config, bool may_be_dense, struct mc_model *model);

// NULL if the model_type is not known.
const struct mc_family *mc_family_of(json_object *config);

// Whether `name` starts with the family's router or one of its shared modules. It may be NULL.
bool mc_is_family_module(const struct mc_family *family, const char *name);

// The steps that reading config.json and GGUF keys have in common.
struct mircuda_block mc_family_block(const struct mc_family *family); // its defaults
mircuda_status mc_refuse_routing(const char *key, const char *type);
mircuda_status mc_routing_set_groups(struct mircuda_routing *routing, int groups, int top);
void mc_block_set_shapes(struct mircuda_block *block, const struct mc_family *family, int hidden,
                         int width, int64_t shared_width);

#endif
