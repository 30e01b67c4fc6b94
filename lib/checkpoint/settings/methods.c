#include "checkpoint/settings/methods.h"

static mircuda_status read_mlx_scheme(json_object *object, struct mc_scheme *scheme)
{
    TRY(mc_json_choice(object, "mode", "affine", NULL));
    TRY(mc_json_int(object, "bits", &scheme->bits));
    return mc_json_int(object, "group_size", &scheme->group_size);
}

static mircuda_status read_mlx(json_object *settings, struct mc_rules *rules)
{
    struct mc_scheme scheme = {MIRCUDA_FORMAT_MLX_AFFINE, MC_REQUIRED, MC_REQUIRED};
    TRY(read_mlx_scheme(settings, &scheme));
    TRY(mc_rules_add(rules, (struct mc_rule){MC_MATCH_ALL, "", MC_RANK_DEFAULT, scheme}));
    json_object_object_foreach(settings, path, entry)
    {
        struct mc_rule rule = {MC_MATCH_PATH, path, MC_RANK_PATH, MC_UNQUANTIZED};
        if (json_object_is_type(entry, json_type_object)) {
            // What an entry leaves out is MLX's own default, not the top-level value.
            rule.scheme = (struct mc_scheme){MIRCUDA_FORMAT_MLX_AFFINE, 4, 64};
            TRY_IN(path, read_mlx_scheme(entry, &rule.scheme));
        } else if (!json_object_is_type(entry, json_type_boolean) ||
                   json_object_get_boolean(entry)) {
            continue;
        }
        TRY_IN(path, mc_rules_add(rules, rule));
    }
    return MIRCUDA_OK;
}

mircuda_status mc_method_find(json_object *settings, enum mc_method *method)
{
    int found = mc_json_has(settings, "w_bit")          ? MC_AWQ
                : mc_json_has(settings, "desc_act|sym") ? MC_GPTQ
                                                        : (int)*method;
    TRY(mc_json_choice(settings, "quant_method|method",
                       "awq|gptq|marlin|fp8|auto-round|compressed-tensors|mxfp4", &found));
    if (found == MC_MLX && !mc_json_has(settings, "bits"))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "expected a quant_method, or MLX's bits; got neither");
    *method = found;
    return MIRCUDA_OK;
}

mircuda_status mc_method_read(json_object *settings, enum mc_method method,
                              const struct mc_tensors *tensors, struct mc_rules *rules)
{
    switch (method) {
    case MC_COMPRESSED_TENSORS:
        return mc_compressed_tensors_read(settings, rules);
    case MC_MXFP4: // only experts are quantized, so the rest can be read
        return mc_rules_add(rules, (struct mc_rule){MC_MATCH_ALL, "quant_method: mxfp4",
                                                    MC_RANK_EXCLUDED, MC_UNQUANTIZED});
    case MC_MLX:
        return read_mlx(settings, rules);
    default:
        return mc_flat_settings_read(settings, method, tensors, rules);
    }
}
