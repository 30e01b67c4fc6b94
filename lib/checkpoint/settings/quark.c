// The settings of AMD's Quark: one scheme, and others for patterns of paths and for classes.
#include <string.h>

#include "checkpoint/settings/methods.h"

static mircuda_status read_scheme(json_object *weight, struct mc_scheme *scheme)
{
    if (json_object_is_type(weight, json_type_array))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "a list of stages is not supported");
    TRY(mc_json_expect("dtype", json_object_object_get(weight, "dtype"), json_type_string));
    TRY(mc_json_choice(weight, "dtype", "fp4", NULL));
    TRY(mc_json_choice(weight, "qscheme", "per_group", NULL));
    TRY(mc_json_choice(weight, "scale_format", "e8m0", NULL));
    *scheme = MC_MXFP4_SCHEME;
    return mc_json_int(weight, "group_size", &scheme->group_size);
}

static mircuda_status add_rule(json_object *entry, struct mc_rule rule, struct mc_rules *rules)
{
    TRY(mc_json_expect("the entry", entry, json_type_object));
    json_object *weight = json_object_object_get(entry, "weight");
    rule.scheme = MC_UNQUANTIZED;
    if (weight)
        TRY_IN("weight", read_scheme(weight, &rule.scheme));
    json_object *inputs =
        json_object_object_get(json_object_object_get(entry, "input_tensors"), "dtype");
    if (mc_json_is(inputs, "fp8_e4m3"))
        rule.scheme.activations = MIRCUDA_ACTIVATIONS_FP8;
    return mc_rules_add(rules, rule);
}

// These only find the codes, or leave their factors in other weights. A rotation may not.
static mircuda_status check_algorithms(json_object *settings)
{
    json_object *list = json_object_object_get(settings, "algo_config");
    const bool several = json_object_is_type(list, json_type_array);
    for (size_t i = 0; i < (several ? json_object_array_length(list) : 1); i++)
        TRY(mc_json_choice(several ? json_object_array_get_idx(list, i) : list, "name",
                           "awq|gptq|gptaq|qronos|autoround|smooth|autosmoothquant", NULL));
    return MIRCUDA_OK;
}

static mircuda_status add_patterns(json_object *patterns, struct mc_rules *rules)
{
    int rank = MC_RANK_PATTERN;
    json_object_object_foreach(patterns, key, entry)
    {
        const enum mc_match match = strpbrk(key, "*?[") ? MC_MATCH_GLOB : MC_MATCH_PATH;
        TRY_IN(key, add_rule(entry, (struct mc_rule){match, key, rank++}, rules));
    }
    return MIRCUDA_OK;
}

mircuda_status mc_quark_read(json_object *settings, struct mc_rules *rules)
{
    json_object *export = NULL, *patterns = NULL, *classes = NULL, *linear = NULL;
    TRY(mc_json_field(settings, "export", json_type_object, &export));
    TRY_IN("export", mc_json_choice(export, "weight_format", "real_quantized", NULL));
    TRY_IN("algo_config", check_algorithms(settings));
    TRY(mc_json_field(settings, "layer_quant_config", json_type_object, &patterns));
    if (patterns)
        TRY_IN("layer_quant_config", add_patterns(patterns, rules));

    // Files do not record a module's class, so every layer counts as Linear.
    TRY(mc_json_field(settings, "layer_type_quant_config", json_type_object, &classes));
    TRY(mc_json_field(classes, "Linear", json_type_object, &linear));
    const char *key = linear ? "layer_type_quant_config" : "global_quant_config";
    TRY_IN(key, add_rule(linear ? linear : json_object_object_get(settings, key),
                         (struct mc_rule){MC_MATCH_ALL, key, MC_RANK_DEFAULT}, rules));
    return MIRCUDA_OK;
}
