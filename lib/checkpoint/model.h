// What config.json says of a model's mixture-of-experts blocks.
#ifndef MC_MODEL_H
#define MC_MODEL_H

#include "checkpoint/json_fields.h"
#include "mircuda/checkpoint.h"

// What a model_type fixes. Names follow the block's path, and are NULL for what it lacks.
struct mc_family {
    const char *model_type;
    const char *router, *choice_bias, *expert_scale, *router_norm, *shared, *shared_gate;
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
    MC_NORM_TOPK_PROB = 1, // that setting says whether weights are renormalized
    MC_DEEPSEEK_KEYS = 2,  // groups, routed_scaling_factor and n_shared_experts are settings
    MC_BIASED = 4,         // every matrix has a bias
    MC_INTERLEAVED = 8,    // fused gate and up rows alternate
    MC_WHOLE_LAYER = 16,   // the block's path is the decoder layer's, with its attention and norms
};

struct mc_model {
    const struct mc_family *family;
    struct mircuda_block block; // as mircuda_config_block() gives it
};

// `config` may be NULL. With `may_be_dense`, a model without experts gives zeros.
mircuda_status mc_model_read(json_object *config, bool may_be_dense, struct mc_model *model);

// NULL if the model_type is not known.
const struct mc_family *mc_family_of(json_object *config);

// Whether `name` starts with the family's router or one of its shared modules. It may be NULL.
bool mc_is_family_module(const struct mc_family *family, const char *name);

#endif
