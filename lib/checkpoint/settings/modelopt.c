// The settings of NVIDIA's ModelOpt: one algorithm, or one for each path. Its config_groups only
// repeat those in another form.
#include "checkpoint/settings/methods.h"

// The algorithms that are left out scale the layer's input, or add a low-rank product.
static mircuda_status add_rule(json_object *level, struct mc_rule rule, struct mc_rules *rules)
{
    const struct mc_scheme schemes[] = {
        MC_NVFP4_SCHEME,
        MC_NVFP4_SCHEME,
        {MIRCUDA_FORMAT_NVFP4, 4, 32, .activations = MIRCUDA_ACTIVATIONS_FP8},
        MC_MXFP4_SCHEME,
        MC_MXFP4_SCHEME,
        {MIRCUDA_FORMAT_MXFP4, 4, 32, .activations = MIRCUDA_ACTIVATIONS_FP8},
        {MIRCUDA_FORMAT_FP8, 8, 32, .activations = MIRCUDA_ACTIVATIONS_FP8},
        {MIRCUDA_FORMAT_FP8, 8, -1, -1, .activations = MIRCUDA_ACTIVATIONS_FP8},
        {MIRCUDA_FORMAT_FP8, 8, -1, .activations = MIRCUDA_ACTIVATIONS_FP8},
        {MIRCUDA_FORMAT_FP8, 8, 128, 128},
    };
    int algorithm = -1;
    TRY(mc_json_choice(level, "quant_algo",
                       "NVFP4|W4A16_NVFP4|W4A8_NVFP4_FP8|MXFP4|W4A16_MXFP4|W4A8_MXFP4_FP8|MXFP8|"
                       "FP8|FP8_PER_CHANNEL_PER_TOKEN|FP8_PB_WO",
                       &algorithm));
    rule.scheme = algorithm < 0 ? MC_UNQUANTIZED : schemes[algorithm];
    if (rule.scheme.format == MIRCUDA_FORMAT_NVFP4)
        TRY(mc_json_int(level, "group_size", &rule.scheme.group_size));
    return mc_rules_add(rules, rule);
}

mircuda_status mc_modelopt_read(json_object *settings, struct mc_rules *rules)
{
    TRY(mc_json_field(settings, "quantization", json_type_object, &settings));
    if (!mc_json_is(json_object_object_get(settings, "quant_algo"), "MIXED_PRECISION"))
        return add_rule(settings, (struct mc_rule){MC_MATCH_ALL, "quant_algo", MC_RANK_DEFAULT},
                        rules);
    json_object *layers = json_object_object_get(settings, "quantized_layers");
    TRY(mc_json_expect("quantized_layers", layers, json_type_object));
    json_object_object_foreach(layers, path, entry)
    {
        TRY(mc_json_expect(path, entry, json_type_object));
        TRY_IN(path, add_rule(entry, (struct mc_rule){MC_MATCH_TREE, path, MC_RANK_PATH}, rules));
    }
    return MIRCUDA_OK;
}
