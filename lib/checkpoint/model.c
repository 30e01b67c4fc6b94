#include "checkpoint/model.h"

#include <math.h>
#include <string.h>

#include "checkpoint/gguf/architecture.h"
#include "runtime/numbers.h"

#define EXPERTS_KEYS "num_local_experts|num_experts|n_routed_experts|moe_num_experts"
#define NORM_KEYS "norm_topk_prob|moe_renormalize"

#define SILU .activation = MIRCUDA_ACTIVATION_SILU
#define CLAMPED(kind, limit)                                                                       \
    .activation = MIRCUDA_ACTIVATION_CLAMPED_##kind, .activation_limit = (limit)
#define RENORMALIZED .routing.renormalize = true
#define SCORED(kind, scale)                                                                        \
    .routing.scoring = MIRCUDA_SCORING_##kind, .routing.weight_scale = (scale)
#define BEST_TWO(all, top)                                                                         \
    .routing.groups = (all), .routing.top_groups = (top), .routing.groups_by_best_two = true
#define V3_ROUTING(all, top, scale) SCORED(SIGMOID, scale), BEST_TWO(all, top), RENORMALIZED

#define GATE .router = {"gate"}
#define SHARED .shared = "shared_experts"
#define QWEN_SHARED .shared = "shared_expert", .shared_gate = "shared_expert_gate"
#define CHOICE_BIAS .choice_bias = {"gate.e_score_correction_bias", "e_score_correction_bias"}
#define V3_BLOCK GATE, CHOICE_BIAS, SHARED, .traits = MC_NORM_TOPK_PROB | DEEPSEEK_KEYS
enum { DEEPSEEK_KEYS = MC_SCALED | MC_GROUPS | MC_SHARED_COUNT };

static const struct mc_family families[] = {
    {"mixtral|minimax", GATE, .defaults = {RENORMALIZED, SILU}},
    {"granitemoe|granitemoeshared|granitemoehybrid|granitemoe_swa",
     .router = {"router.layer", "router"}, .defaults = {RENORMALIZED, SILU}},
    {"qwen3_moe|olmoe|flex_olmo", GATE, .traits = MC_NORM_TOPK_PROB, .defaults = {SILU}},
    {"mellum", GATE, .traits = MC_NORM_TOPK_PROB, .defaults = {RENORMALIZED, SILU}},
    {"qwen3_vl_moe|qwen3_vl_moe_text", GATE, .traits = MC_FIXED_NORM,
     .defaults = {RENORMALIZED, SILU}},
    {"qwen2_moe", GATE, QWEN_SHARED, .traits = MC_NORM_TOPK_PROB, .defaults = {SILU}},
    {"qwen3_next|qwen4_exp|qwen4_exp_text", GATE, QWEN_SHARED, .traits = MC_NORM_TOPK_PROB,
     .defaults = {RENORMALIZED, SILU}},
    {"qwen3_5_moe|qwen3_5_moe_text", GATE, QWEN_SHARED, .traits = MC_FIXED_NORM,
     .defaults = {RENORMALIZED, SILU}},
    {"ernie4_5_moe", GATE,
     .choice_bias = {"moe_statics.e_score_correction_bias",
                     "gate.moe_statics.e_score_correction_bias"},
     SHARED, .traits = MC_SHARED_COUNT | MC_MLX_UNBIASED, .defaults = {RENORMALIZED, SILU}},
    {"mistral4", GATE, SHARED, .traits = MC_NORM_TOPK_PROB | DEEPSEEK_KEYS,
     .defaults = {BEST_TWO(1, 1), RENORMALIZED, SILU}},
    {"deepseek_v2", GATE, SHARED, .traits = MC_FIXED_NORM | DEEPSEEK_KEYS, .defaults = {SILU}},
    {"deepseek_v3|deepseek_v32|kimi_k2", V3_BLOCK, .defaults = {V3_ROUTING(8, 4, 2.5f), SILU}},
    {"deepseek_v4", GATE, .choice_bias = {"gate.e_score_correction_bias", "gate.bias"},
     .token_experts = "gate.tid2eid", SHARED, .traits = MC_FIXED_NORM | MC_SCALED,
     .defaults = {SCORED(SQRT_SOFTPLUS, 1.5f), RENORMALIZED, CLAMPED(SILU, 10)}},
    {"kimi_linear", V3_BLOCK, .defaults = {V3_ROUTING(1, 1, 2.446f), SILU}},
    {"glm4_moe|glm4v_moe|glm4v_moe_text|solar_open", V3_BLOCK,
     .defaults = {V3_ROUTING(1, 1, 1), SILU}},
    {"glm4_moe_lite", V3_BLOCK, .defaults = {V3_ROUTING(1, 1, 1.8f), SILU}},
    {"glm_moe_dsa|exaone_moe", V3_BLOCK, .defaults = {V3_ROUTING(1, 1, 2.5f), SILU}},
    {"glm5_next|glm5_next_text", V3_BLOCK, .defaults = {V3_ROUTING(1, 1, 2.5f), CLAMPED(SILU, 10)}},
    {"dots1", V3_BLOCK, .defaults = {SCORED(SIGMOID, 1), BEST_TWO(1, 1), SILU}},
    {"nemotron_h", V3_BLOCK,
     .defaults = {V3_ROUTING(1, 1, 1), .activation = MIRCUDA_ACTIVATION_RELU_SQUARED}},
    {"minimax_m2", GATE, CHOICE_BIAS, .defaults = {SCORED(SIGMOID, 1), RENORMALIZED, SILU}},
    {"minimax_m3_vl|minimax_m3_vl_text", GATE, CHOICE_BIAS, SHARED, .traits = MC_SCALED,
     .defaults = {SCORED(SIGMOID, 2), RENORMALIZED, CLAMPED(SWIGLU, 7)}},
    {"llama4_text", .router = {"router"}, .shared = "shared_expert",
     .defaults = {.routing.scoring = MIRCUDA_SCORING_SIGMOID, SILU, .weight_on_input = true}},
    {"gpt_oss", .router = {"router"}, .traits = MC_BIASED | MC_INTERLEAVED,
     .defaults = {RENORMALIZED, CLAMPED(SWIGLU, 7)}},
    {"gemma4_text", .router = {"router.proj"}, .expert_scale = "router.per_expert_scale",
     .router_norm = "router.scale", .traits = MC_WHOLE_LAYER,
     .defaults = {RENORMALIZED, .activation = MIRCUDA_ACTIVATION_GELU_TANH, .norm_epsilon = 1e-6f}},
};

static bool same_module(const char *name, const char *other)
{
    const size_t length = strcspn(name, ".");
    return other && strcspn(other, ".") == length && !strncmp(name, other, length);
}

bool mc_is_family_module(const struct mc_family *family, const char *name)
{
    return family && (same_module(name, *family->router) || same_module(name, family->shared) ||
                      same_module(name, family->shared_gate));
}

// A multimodal model's own type comes first, as it decides the class of its text model.
static struct mc_model identify(json_object *config)
{
    json_object *levels[] = {config, json_object_object_get(config, "text_config")};
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        json_object *type = json_object_object_get(levels[i], "model_type");
        for (const struct mc_family *each = families; each < families + COUNT_OF(families); each++)
            if (mc_json_place(type, each->model_types) >= 0)
                return (struct mc_model){each, json_object_get_string(type)};
    }
    return (struct mc_model){0};
}

static bool is_gguf(json_object *config)
{
    return json_object_object_get(config, MC_GGUF_ARCHITECTURE);
}

const struct mc_family *mc_family_of(json_object *config)
{
    return is_gguf(config) ? mc_gguf_family(config) : identify(config).family;
}

struct mircuda_block mc_family_block(const struct mc_family *family)
{
    const __typeof__(family->defaults) *own = &family->defaults;
    struct mircuda_block block = {sizeof block,          own->routing,      own->activation,
                                  own->activation_limit, own->norm_epsilon, own->weight_on_input};
    block.routing.struct_size = sizeof block.routing;
    return block;
}

mircuda_status mc_refuse_routing(const char *key, const char *type)
{
    return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                "%s: the routing of \"%.90s\" is not known, so its experts run only from the ids "
                "of another router",
                key, type);
}

static mircuda_status refuse_model_type(json_object *config)
{
    json_object *type = json_object_object_get(config, "model_type");
    TRY(mc_json_expect("model_type", type, json_type_string));
    return mc_refuse_routing("model_type", json_object_get_string(type));
}

mircuda_status mc_routing_set_groups(struct mircuda_routing *routing, int groups, int top)
{
    const int each = routing->experts / groups;
    REQUIRE(routing->experts % groups == 0 && top * each >= routing->top_k,
            "expected equal groups of the %d experts, with at least %d in the best %d, "
            "got %d groups",
            routing->experts, routing->top_k, top, groups);
    REQUIRE(each > routing->groups_by_best_two,
            "expected at least two experts in a group, got one");
    // Where every group competes, there is nothing to rank.
    routing->groups = top < groups ? groups : 0;
    routing->top_groups = top < groups ? top : 0;
    routing->groups_by_best_two &= top < groups;
    return MIRCUDA_OK;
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
    TRY(mc_json_count(config, "n_group|num_expert_group", 1, MIRCUDA_MAX_EXPERT_GROUPS, &groups));
    TRY(mc_json_count(config, "topk_group", 1, groups, &top));
    TRY_IN("n_group", mc_routing_set_groups(routing, groups, top));
    return MIRCUDA_OK;
}

static mircuda_status read_renormalizing(json_object *config, unsigned traits,
                                         struct mircuda_routing *routing)
{
    const bool usual = routing->renormalize;
    if (traits & (MC_NORM_TOPK_PROB | MC_FIXED_NORM))
        TRY(mc_json_bool(config, NORM_KEYS, &routing->renormalize));
    if (traits & MC_FIXED_NORM && routing->renormalize != usual)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "norm_topk_prob: %s is not supported; this model's implementations disagree "
                    "on its meaning",
                    usual ? "false" : "true");
    // ERNIE's floor under the sum, which at its usual size only keeps 0 from being a divisor.
    const float usual_floor = 1e-12f;
    float least_sum = usual_floor;
    TRY(mc_json_positive(config, "moe_norm_min", &least_sum));
    if (least_sum > usual_floor)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "moe_norm_min: %g is not supported; expected at most %g", least_sum,
                    usual_floor);
    return MIRCUDA_OK;
}

static mircuda_status read_routing(json_object *config, unsigned traits,
                                   struct mircuda_routing *routing)
{
    static const char *const scorings[] = {"softmax", "sigmoid", "sqrtsoftplus"};
    routing->experts = routing->top_k = MC_REQUIRED;
    TRY(mc_json_count(config, EXPERTS_KEYS, 1, MIRCUDA_MAX_EXPERTS, &routing->experts));
    TRY(mc_json_count(config, "num_experts_per_tok|top_k_experts|num_experts_per_token|moe_k", 1,
                      routing->experts, &routing->top_k));
    TRY(mc_json_choice(config, "scoring_func|moe_router_activation_func|moe_gate_act",
                       scorings[routing->scoring], NULL));
    TRY(read_renormalizing(config, traits, routing));
    if (traits & MC_SCALED)
        TRY(mc_json_positive(config, "routed_scaling_factor", &routing->weight_scale));
    return traits & MC_GROUPS ? read_groups(config, routing) : MIRCUDA_OK;
}

static mircuda_status read_activation(json_object *config, struct mircuda_block *block)
{
    if (block->activation == MIRCUDA_ACTIVATION_GELU_TANH)
        return mc_json_choice(config, "hidden_activation", "gelu_pytorch_tanh", NULL);
    if (block->activation == MIRCUDA_ACTIVATION_RELU_SQUARED)
        return mc_json_choice(config, "mlp_hidden_act", "relu2", NULL);
    if (block->activation_limit > 0)
        TRY(mc_json_positive(config, "swiglu_limit", &block->activation_limit));
    if (block->activation != MIRCUDA_ACTIVATION_CLAMPED_SWIGLU)
        return mc_json_choice(config, "hidden_act", "silu|swish", NULL);
    const float usual_alpha = 1.702f;
    float alpha = usual_alpha;
    TRY(mc_json_positive(config, "swiglu_alpha", &alpha));
    if (alpha != usual_alpha)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "swiglu_alpha: %g is not supported; expected %g",
                    alpha, usual_alpha);
    return MIRCUDA_OK;
}

static struct mircuda_matrix matrix_of(int64_t inputs, int64_t outputs)
{
    return *mircuda_matrix(.inputs = inputs, .outputs = outputs);
}

static struct mircuda_tensor vector_if(bool present, int64_t length)
{
    return (struct mircuda_tensor){.rank = present, .shape = {present ? length : 0}};
}

void mc_block_set_shapes(struct mircuda_block *block, const struct mc_family *family, int hidden,
                         int width, int64_t shared_width)
{
    const int experts = block->routing.experts;
    block->width = width;
    block->router = matrix_of(hidden, experts);
    block->router.bias = vector_if(family->traits & MC_BIASED, experts);
    block->choice_bias = vector_if(*family->choice_bias, experts);
    block->expert_scale = vector_if(family->expert_scale, experts);
    block->router_norm_weight = vector_if(family->router_norm, hidden);
    if (family->router_norm)
        block->routing.score_scale = (float)(1 / sqrt(hidden));
    if (!family->shared || !shared_width)
        return;
    block->shared.up = matrix_of(hidden, shared_width);
    block->shared.down = matrix_of(shared_width, hidden);
    if (block->activation != MIRCUDA_ACTIVATION_RELU_SQUARED)
        block->shared.gate = block->shared.up;
    if (family->shared_gate)
        block->shared_gate = matrix_of(hidden, 1);
}

static mircuda_status read_shared_width(json_object *config, const struct mc_family *family,
                                        int width, int64_t *shared_width)
{
    int count = !(family->traits & MC_SHARED_COUNT), stated = -1;
    TRY(mc_json_count(config, "n_shared_experts|num_shared_experts|moe_num_shared_experts", 0,
                      INT_MAX, &count));
    TRY(mc_json_int(config,
                    "shared_expert_intermediate_size|moe_shared_expert_intermediate_size|"
                    "shared_intermediate_size",
                    &stated));
    *shared_width = stated == -1 ? (int64_t)count * width : stated;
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
    int64_t shared_width = 0;
    if (family->shared)
        TRY(read_shared_width(config, family, width, &shared_width));
    mc_block_set_shapes(block, family, hidden, width, shared_width);
    return MIRCUDA_OK;
}

mircuda_status mc_model_read(json_object *config, bool may_be_dense, struct mc_model *model)
{
    if (is_gguf(config))
        return mc_gguf_model_read(config, may_be_dense, model);
    *model = identify(config);
    TRY(mc_json_field(config, "text_config", json_type_object, &config));
    int experts = 0;
    if (may_be_dense && !mc_json_int(config, EXPERTS_KEYS, &experts) && !experts)
        return MIRCUDA_OK;
    if (!model->family)
        return refuse_model_type(config);
    struct mircuda_block *block = &model->block;
    *block = mc_family_block(model->family);
    TRY(read_routing(config, model->family->traits, &block->routing));
    TRY(read_activation(config, block));
    TRY(read_shapes(config, model->family, block));
    return model->family->router_norm
               ? mc_json_positive(config, "rms_norm_eps", &block->norm_epsilon)
               : MIRCUDA_OK;
}
