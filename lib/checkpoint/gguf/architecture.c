#include "checkpoint/gguf/architecture.h"

#include "checkpoint/tensors.h"
#include "runtime/numbers.h"

#define ROUTER .router = {"ffn_gate_inp"}
#define SHARED .shared = "shexp" // no module: experts.c has the names of its matrices
#define QWEN_BLOCK ROUTER, SHARED, .shared_gate = "ffn_gate_inp_shexp"
#define BY_KEYS ROUTER, SHARED, .traits = MC_NORM_TOPK_PROB | MC_SHARED_COUNT
#define V3_BLOCK BY_KEYS, .choice_bias = {MC_GGUF_CHOICE_BIAS}
#define V3_ROUTING .routing.scoring = MIRCUDA_SCORING_SIGMOID, .routing.groups_by_best_two = true
#define SILU .activation = MIRCUDA_ACTIVATION_SILU
#define RENORMALIZED .routing.renormalize = true

// Of an architecture's rows, the one with the file's scoring applies, or else the first.
static const struct mc_family families[] = {
    {"llama|qwen3moe", ROUTER, .defaults = {RENORMALIZED, SILU}},
    {"qwen2moe", QWEN_BLOCK, .defaults = {SILU}},
    {"qwen3next|qwen35moe", QWEN_BLOCK, .defaults = {RENORMALIZED, SILU}},
    {"deepseek2", BY_KEYS, .defaults = {SILU}},
    {"deepseek2|glm4moe", V3_BLOCK, .defaults = {V3_ROUTING, SILU}},
    {"nemotron_h_moe", V3_BLOCK,
     .defaults = {V3_ROUTING, .activation = MIRCUDA_ACTIVATION_RELU_SQUARED}},
    {"llama4", ROUTER, SHARED,
     .defaults = {.routing.scoring = MIRCUDA_SCORING_SIGMOID, SILU, .weight_on_input = true}},
    {"gpt-oss", ROUTER, .traits = MC_BIASED,
     .defaults = {RENORMALIZED, .activation = MIRCUDA_ACTIVATION_CLAMPED_SWIGLU,
                  .activation_limit = 7}},
    {"gemma4", ROUTER, .expert_scale = "ffn_down_exps.scale", .router_norm = "ffn_gate_inp.scale",
     .defaults = {RENORMALIZED, .activation = MIRCUDA_ACTIVATION_GELU_TANH, .norm_epsilon = 1e-6f}},
};

// The values of expert_gating_func. The third is softmax over the chosen experts alone.
enum { UNSTATED, SOFTMAX, SIGMOID, RENORMALIZED_SOFTMAX };

static json_object *architecture_of(json_object *keys)
{
    json_object *name = json_object_object_get(keys, MC_GGUF_ARCHITECTURE);
    return json_object_is_type(name, json_type_string) ? name : NULL;
}

static struct mc_name key(json_object *keys, const char *name)
{
    return mc_name("%s.%s", json_object_get_string(architecture_of(keys)), name);
}

static json_object *find(json_object *keys, const char *name)
{
    return json_object_object_get(keys, key(keys, name).chars);
}

// A count may also be a list with one for each layer, in which 0 marks those without experts.
static mircuda_status read_count(json_object *keys, const char *name, int least, int most,
                                 int *count)
{
    const struct mc_name full = key(keys, name);
    json_object *list = find(keys, name);
    if (!json_object_is_type(list, json_type_array))
        return mc_json_count(keys, full.chars, least, most, count);
    int64_t found = 0;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        json_object *entry = json_object_array_get_idx(list, i);
        TRY(mc_json_expect(full.chars, entry, json_type_int));
        const int64_t each = json_object_get_int64(entry);
        if (each && found && each != found)
            return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                        "%s: layers that differ are not supported; got %" PRId64 " and %" PRId64,
                        full.chars, found, each);
        found = each ? each : found;
    }
    REQUIRE(found >= least && found <= most, "%s: expected %d to %d, got %" PRId64, full.chars,
            least, most, found);
    *count = (int)found;
    return MIRCUDA_OK;
}

static int gating_of(json_object *keys)
{
    const int stated = json_object_get_int(find(keys, "expert_gating_func"));
    // Early files of GLM-4.7-Flash leave it out, and llama.cpp knows them by their vocabulary.
    const bool glm = mc_json_is(architecture_of(keys), "deepseek2") &&
                     json_object_get_int(find(keys, "vocab_size")) == 154880;
    return !stated && glm ? SIGMOID : stated;
}

static bool scores_so(const struct mc_family *family, int gating)
{
    return family->defaults.routing.scoring == MIRCUDA_SCORING_SIGMOID
               ? gating == SIGMOID
               : gating == SOFTMAX || gating == RENORMALIZED_SOFTMAX;
}

const struct mc_family *mc_gguf_family(json_object *keys)
{
    const struct mc_family *found = NULL;
    for (const struct mc_family *each = families; each < families + COUNT_OF(families); each++)
        if (mc_json_place(architecture_of(keys), each->model_types) >= 0 &&
            (!found || scores_so(each, gating_of(keys))))
            found = each;
    return found;
}

static mircuda_status read_weighting(json_object *keys, const struct mc_family *family,
                                     struct mircuda_routing *routing)
{
    int gating = UNSTATED;
    TRY(read_count(keys, "expert_gating_func", 0, INT_MAX, &gating));
    if (gating && !scores_so(family, gating))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s: %d is not supported in this architecture",
                    key(keys, "expert_gating_func").chars, gating);
    const struct mc_name norm = key(keys, "expert_weights_norm");
    TRY(mc_json_bool(keys, norm.chars, &routing->renormalize));
    routing->renormalize |= gating == RENORMALIZED_SOFTMAX;
    if (!(family->traits & MC_NORM_TOPK_PROB) &&
        routing->renormalize != family->defaults.routing.renormalize)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s: %s is not supported in this architecture",
                    norm.chars, routing->renormalize ? "true" : "false");
    json_object *scale = find(keys, "expert_weights_scale");
    return json_object_is_type(scale, json_type_double) && json_object_get_double(scale) == 0
               ? MIRCUDA_OK
               : mc_json_positive(keys, key(keys, "expert_weights_scale").chars,
                                  &routing->weight_scale);
}

static mircuda_status read_routing(json_object *keys, const struct mc_family *family,
                                   struct mircuda_routing *routing)
{
    routing->experts = routing->top_k = MC_REQUIRED;
    TRY(read_count(keys, "expert_count", 1, MIRCUDA_MAX_EXPERTS, &routing->experts));
    TRY(read_count(keys, "expert_used_count", 1, routing->experts, &routing->top_k));
    TRY(read_weighting(keys, family, routing));
    int groups = 0, top = MC_REQUIRED;
    TRY(read_count(keys, "expert_group_count", 0, MIRCUDA_MAX_EXPERT_GROUPS, &groups));
    if (groups < 2) {
        routing->groups_by_best_two = false;
        return MIRCUDA_OK;
    }
    TRY(read_count(keys, "expert_group_used_count", 1, groups, &top));
    TRY_IN(key(keys, "expert_group_count").chars, mc_routing_set_groups(routing, groups, top));
    return MIRCUDA_OK;
}

static mircuda_status read_shapes(json_object *keys, const struct mc_family *family,
                                  struct mircuda_block *block)
{
    int hidden = MC_REQUIRED, width = MC_REQUIRED;
    int shared_count = !(family->traits & MC_SHARED_COUNT), shared_width = 0;
    TRY(read_count(keys, "embedding_length", 1, INT_MAX, &hidden));
    TRY(read_count(keys,
                   find(keys, "expert_feed_forward_length") ? "expert_feed_forward_length"
                                                            : "feed_forward_length",
                   1, INT_MAX, &width));
    TRY(read_count(keys, "expert_shared_count", 0, INT_MAX, &shared_count));
    TRY(read_count(keys, "expert_shared_feed_forward_length", 0, INT_MAX, &shared_width));
    if (family->shared_gate && !shared_width) // as in the first files of Qwen1.5-MoE
        TRY(read_count(keys, "feed_forward_length", 0, INT_MAX, &shared_width));
    mc_block_set_shapes(block, family, hidden, width,
                        shared_width ? shared_width : (int64_t)shared_count * width);
    return MIRCUDA_OK;
}

// Each would change what a block computes.
static mircuda_status refuse_keys(json_object *keys)
{
    static const char *const names[] = {"moe_latent_size", "swiglu_clamp_exp", "swiglu_clamp_shexp",
                                        "expert_group_scale"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        json_object *value = find(keys, names[i]);
        if (json_object_is_type(value, json_type_array) || json_object_get_boolean(value))
            return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s is not supported",
                        key(keys, names[i]).chars);
    }
    return MIRCUDA_OK;
}

mircuda_status mc_gguf_model_read(json_object *keys, bool may_be_dense, struct mc_model *model)
{
    *model = (struct mc_model){mc_gguf_family(keys), json_object_get_string(architecture_of(keys))};
    TRY(mc_json_expect(MC_GGUF_ARCHITECTURE, json_object_object_get(keys, MC_GGUF_ARCHITECTURE),
                       json_type_string));
    json_object *experts = find(keys, "expert_count");
    if (may_be_dense && !json_object_is_type(experts, json_type_array) &&
        !json_object_get_boolean(experts))
        return MIRCUDA_OK;
    if (!model->family)
        return mc_refuse_routing(MC_GGUF_ARCHITECTURE, model->type);
    TRY(refuse_keys(keys));
    model->block = mc_family_block(model->family);
    TRY(read_routing(keys, model->family, &model->block.routing));
    TRY(read_shapes(keys, model->family, &model->block));
    return model->family->router_norm
               ? mc_json_positive(keys, key(keys, "attention.layer_norm_rms_epsilon").chars,
                                  &model->block.norm_epsilon)
               : MIRCUDA_OK;
}
