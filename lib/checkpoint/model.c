#include "checkpoint/model.h"

#include <math.h>
#include <string.h>

#include "runtime/numbers.h"

#define EXPERTS_KEYS "num_local_experts|num_experts|n_routed_experts"
#define SILU .activation = MIRCUDA_ACTIVATION_SILU
#define QWEN_SHARED .shared = "shared_expert", .shared_gate = "shared_expert_gate"
#define V3_NAMES                                                                                   \
    .router = "gate", .choice_bias = "gate.e_score_correction_bias", .shared = "shared_experts"
#define V3_ROUTING(all, top, scale)                                                                \
    {                                                                                              \
        .scoring = MIRCUDA_SCORING_SIGMOID, .groups = (all), .top_groups = (top),                  \
        .weight_scale = (scale), .renormalize = true, .groups_by_best_two = true                   \
    }
enum { V3_TRAITS = MC_NORM_TOPK_PROB | MC_DEEPSEEK_KEYS };

static const struct mc_family families[] = {
    {"mixtral", "gate", .defaults = {.routing.renormalize = true, SILU}},
    {"granitemoe", "router.layer", .defaults = {.routing.renormalize = true, SILU}},
    {"qwen2_moe", "gate", QWEN_SHARED, .traits = MC_NORM_TOPK_PROB, .defaults = {SILU}},
    {"qwen3_moe", "gate", .traits = MC_NORM_TOPK_PROB, .defaults = {SILU}},
    {"qwen3_next", "gate", QWEN_SHARED, .traits = MC_NORM_TOPK_PROB,
     .defaults = {.routing.renormalize = true, SILU}},
    {"deepseek_v2", "gate", .shared = "shared_experts", .traits = MC_DEEPSEEK_KEYS,
     .defaults = {SILU}},
    {"deepseek_v3", V3_NAMES, .traits = V3_TRAITS,
     .defaults = {.routing = V3_ROUTING(8, 4, 2.5f), SILU}},
    {"glm4_moe", V3_NAMES, .traits = V3_TRAITS, .defaults = {.routing = V3_ROUTING(1, 1, 1), SILU}},
    {"nemotron_h", V3_NAMES, .traits = V3_TRAITS,
     .defaults = {.routing = V3_ROUTING(1, 1, 1), .activation = MIRCUDA_ACTIVATION_RELU_SQUARED}},
    {"llama4_text", "router", .shared = "shared_expert",
     .defaults = {.routing.scoring = MIRCUDA_SCORING_SIGMOID, SILU, .weight_on_input = true}},
    {"gpt_oss", "router", .traits = MC_BIASED | MC_INTERLEAVED,
     .defaults = {.routing.renormalize = true,
                  .activation = MIRCUDA_ACTIVATION_CLAMPED_SWIGLU,
                  .activation_limit = 7}},
    {"gemma4_text", "router.proj", .expert_scale = "router.per_expert_scale",
     .router_norm = "router.scale", .traits = MC_WHOLE_LAYER,
     .defaults = {.routing.renormalize = true,
                  .activation = MIRCUDA_ACTIVATION_GELU_TANH,
                  .norm_epsilon = 1e-6f}},
};

static bool same_module(const char *name, const char *other)
{
    const size_t length = strcspn(name, ".");
    return other && strcspn(other, ".") == length && !strncmp(name, other, length);
}

bool mc_is_family_module(const struct mc_family *family, const char *name)
{
    return family && (same_module(name, family->router) || same_module(name, family->shared) ||
                      same_module(name, family->shared_gate));
}

const struct mc_family *mc_family_of(json_object *config)
{
    json_object *text = json_object_object_get(config, "text_config");
    json_object *type = json_object_object_get(text ? text : config, "model_type");
    for (const struct mc_family *each = families; each < families + COUNT_OF(families); each++)
        if (mc_json_is(type, each->model_type))
            return each;
    return NULL;
}

static mircuda_status refuse_model_type(json_object *config)
{
    json_object *type = json_object_object_get(config, "model_type");
    TRY(mc_json_expect("model_type", type, json_type_string));
    return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                "model_type: the routing of \"%.90s\" is not known, so its experts run only from "
                "the ids of another router",
                json_object_get_string(type));
}

static mircuda_status read_groups(json_object *config, struct mircuda_routing *routing)
{
    int limited = routing->groups_by_best_two;
    if (limited)
        TRY(mc_json_choice(config, "topk_method", "noaux_tc", NULL));
    else
        TRY(mc_json_choice(config, "topk_method", "greedy|group_limited_greedy", &limited));
    if (!limited)
        return MIRCUDA_OK;

    int groups = routing->groups ? routing->groups : MC_REQUIRED;
    int top = routing->groups ? routing->top_groups : MC_REQUIRED;
    TRY(mc_json_count(config, "n_group", 1, MIRCUDA_MAX_EXPERT_GROUPS, &groups));
    TRY(mc_json_count(config, "topk_group", 1, groups, &top));
    const int each = routing->experts / groups;
    REQUIRE(routing->experts % groups == 0 && top * each >= routing->top_k,
            "n_group: expected equal groups of the %d experts, with at least %d in the best %d, "
            "got %d groups",
            routing->experts, routing->top_k, top, groups);
    REQUIRE(each > routing->groups_by_best_two,
            "n_group: expected at least two experts in a group, got one");
    // Where every group competes, there is nothing to rank.
    routing->groups = top < groups ? groups : 0;
    routing->top_groups = top < groups ? top : 0;
    routing->groups_by_best_two &= top < groups;
    return MIRCUDA_OK;
}

static mircuda_status read_routing(json_object *config, unsigned traits,
                                   struct mircuda_routing *routing)
{
    routing->struct_size = sizeof *routing;
    routing->experts = routing->top_k = MC_REQUIRED;
    TRY(mc_json_count(config, EXPERTS_KEYS, 1, MIRCUDA_MAX_EXPERTS, &routing->experts));
    TRY(mc_json_count(config, "num_experts_per_tok|top_k_experts", 1, routing->experts,
                      &routing->top_k));
    TRY(mc_json_choice(config, "scoring_func", routing->scoring ? "sigmoid" : "softmax", NULL));
    if (traits & (MC_NORM_TOPK_PROB | MC_DEEPSEEK_KEYS))
        TRY(mc_json_bool(config, "norm_topk_prob", &routing->renormalize));
    if (!(traits & MC_DEEPSEEK_KEYS))
        return MIRCUDA_OK;
    if (routing->renormalize && !(traits & MC_NORM_TOPK_PROB))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "norm_topk_prob: true is not supported; this model's implementations disagree "
                    "on its meaning");
    TRY(mc_json_positive(config, "routed_scaling_factor", &routing->weight_scale));
    return read_groups(config, routing);
}

static mircuda_status read_activation(json_object *config, struct mircuda_block *block)
{
    if (block->activation == MIRCUDA_ACTIVATION_GELU_TANH)
        return mc_json_choice(config, "hidden_activation", "gelu_pytorch_tanh", NULL);
    if (block->activation == MIRCUDA_ACTIVATION_RELU_SQUARED)
        return mc_json_choice(config, "mlp_hidden_act", "relu2", NULL);
    if (block->activation == MIRCUDA_ACTIVATION_SILU)
        return mc_json_choice(config, "hidden_act", "silu|swish", NULL);
    const float usual_alpha = 1.702f;
    float alpha = usual_alpha;
    TRY(mc_json_positive(config, "swiglu_alpha", &alpha));
    if (alpha != usual_alpha)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "swiglu_alpha: %g is not supported; expected %g",
                    alpha, usual_alpha);
    return mc_json_positive(config, "swiglu_limit", &block->activation_limit);
}

static struct mircuda_matrix matrix_of(int64_t inputs, int64_t outputs)
{
    return *mircuda_matrix(.inputs = inputs, .outputs = outputs);
}

static struct mircuda_tensor vector_if(bool present, int64_t length)
{
    return (struct mircuda_tensor){.rank = present, .shape = {present ? length : 0}};
}

static mircuda_status read_shared(json_object *config, const struct mc_family *family,
                                  struct mircuda_block *block)
{
    int count = !(family->traits & MC_DEEPSEEK_KEYS), stated = -1;
    TRY(mc_json_count(config, "n_shared_experts", 0, INT_MAX, &count));
    TRY(mc_json_int(config, "shared_expert_intermediate_size|moe_shared_expert_intermediate_size",
                    &stated));
    const int64_t hidden = block->router.inputs,
                  width = stated == -1 ? count * block->width : stated;
    if (!width)
        return MIRCUDA_OK;
    block->shared.up = matrix_of(hidden, width);
    block->shared.down = matrix_of(width, hidden);
    if (block->activation != MIRCUDA_ACTIVATION_RELU_SQUARED)
        block->shared.gate = block->shared.up;
    if (family->shared_gate)
        block->shared_gate = matrix_of(hidden, 1);
    return MIRCUDA_OK;
}

static mircuda_status read_shapes(json_object *config, const struct mc_family *family,
                                  struct mircuda_block *block)
{
    if (json_object_object_get(config, "moe_latent_size"))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "moe_latent_size is not supported; expected null");
    const char *key = json_object_object_get(config, "moe_intermediate_size")
                          ? "moe_intermediate_size"
                          : "intermediate_size";
    int hidden = MC_REQUIRED, width = MC_REQUIRED;
    TRY(mc_json_count(config, "hidden_size", 1, INT_MAX, &hidden));
    TRY(mc_json_count(config, key, 1, INT_MAX, &width));
    const int experts = block->routing.experts;
    block->width = width;
    block->router = matrix_of(hidden, experts);
    block->router.bias = vector_if(family->traits & MC_BIASED, experts);
    block->choice_bias = vector_if(family->choice_bias, experts);
    block->expert_scale = vector_if(family->expert_scale, experts);
    block->router_norm_weight = vector_if(family->router_norm, hidden);
    return family->shared ? read_shared(config, family, block) : MIRCUDA_OK;
}

mircuda_status mc_model_read(json_object *config, bool may_be_dense, struct mc_model *model)
{
    *model = (struct mc_model){0};
    model->family = mc_family_of(config);
    TRY(mc_json_field(config, "text_config", json_type_object, &config));
    int experts = 0;
    if (may_be_dense && !mc_json_int(config, EXPERTS_KEYS, &experts) && !experts)
        return MIRCUDA_OK;
    if (!model->family)
        return refuse_model_type(config);
    struct mircuda_block *block = &model->block;
    const __typeof__(model->family->defaults) *own = &model->family->defaults;
    *block = (struct mircuda_block){sizeof *block,         own->routing,      own->activation,
                                    own->activation_limit, own->norm_epsilon, own->weight_on_input};
    TRY(read_routing(config, model->family->traits, &block->routing));
    TRY(read_activation(config, block));
    TRY(read_shapes(config, model->family, block));
    if (!model->family->router_norm)
        return MIRCUDA_OK;
    block->routing.score_scale = (float)(1 / sqrt(block->router.inputs));
    return mc_json_positive(config, "rms_norm_eps", &block->norm_epsilon);
}
