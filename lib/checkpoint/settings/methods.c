#include "checkpoint/settings/methods.h"

static mircuda_status add_default(struct mc_rules *rules, struct mc_scheme scheme)
{
    return mc_rules_add(rules, (struct mc_rule){MC_MATCH_ALL, "", MC_RANK_DEFAULT, scheme});
}

// `scheme` starts as the affine one, for what `object` leaves out.
static mircuda_status read_mlx_scheme(json_object *object, struct mc_scheme *scheme)
{
    const struct mc_scheme modes[] = {
        *scheme, MC_MXFP4_SCHEME, MC_NVFP4_SCHEME, {MIRCUDA_FORMAT_FP8, 8, 32}};
    int mode = 0;
    TRY(mc_json_choice(object, "mode", "affine|mxfp4|nvfp4|mxfp8", &mode));
    *scheme = modes[mode];
    TRY(mc_json_int(object, "bits", &scheme->bits));
    TRY(mc_json_int(object, "group_size", &scheme->group_size));
    if (mode && (scheme->bits != modes[mode].bits || scheme->group_size != modes[mode].group_size))
        return BAD_FILE("mode: expected %d bits and a group_size of %d with it, got %d and %d",
                        modes[mode].bits, modes[mode].group_size, scheme->bits, scheme->group_size);
    TRY(mc_json_bool(object, "global_scale", &scheme->global_scale));
    if (scheme->global_scale && scheme->format != MIRCUDA_FORMAT_NVFP4)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "global_scale is not supported but with nvfp4");
    return MIRCUDA_OK;
}

static mircuda_status read_mlx(json_object *settings, struct mc_rules *rules)
{
    struct mc_scheme scheme = {MIRCUDA_FORMAT_MLX_AFFINE, MC_REQUIRED, MC_REQUIRED};
    TRY(read_mlx_scheme(settings, &scheme));
    rules->mlx = true;
    TRY(add_default(rules, scheme));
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

// Each layer's tensors say the rest.
static mircuda_status read_bitsandbytes(json_object *settings, struct mc_rules *rules)
{
    bool eight = false;
    TRY(mc_json_bool(settings, "load_in_8bit|_load_in_8bit", &eight));
    if (eight)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "load_in_8bit is not supported; expected bitsandbytes' NF4 or FP4");
    return add_default(rules, (struct mc_scheme){MIRCUDA_FORMAT_BITSANDBYTES_4BIT, 4, 64});
}

mircuda_status mc_method_find(json_object *settings, enum mc_method *method)
{
    int found = mc_json_has(settings, "w_bit")                       ? MC_AWQ
                : mc_json_has(settings, "desc_act|sym")              ? MC_GPTQ
                : mc_json_has(settings, "quant_algo|quantization")   ? MC_MODELOPT
                : mc_json_has(settings, "load_in_4bit|load_in_8bit") ? MC_BITSANDBYTES
                                                                     : (int)*method;
    TRY(mc_json_choice(settings, "quant_method|method",
                       "awq|gptq|marlin|fp8|auto-round|compressed-tensors|mxfp4|mxfp8|modelopt|"
                       "quark|bitsandbytes|modelopt_fp4|modelopt_mxfp8|modelopt_mixed",
                       &found));
    if (found > MC_BITSANDBYTES && mc_json_has(settings, "quant_method|method")) // vLLM's names
        found = MC_MODELOPT;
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
    case MC_MXFP4:
        return add_default(rules, MC_MXFP4_SCHEME);
    case MC_MODELOPT:
        return mc_modelopt_read(settings, rules);
    case MC_QUARK:
        return mc_quark_read(settings, rules);
    case MC_BITSANDBYTES:
        return read_bitsandbytes(settings, rules);
    case MC_MLX:
        return read_mlx(settings, rules);
    default:
        return mc_flat_settings_read(settings, method, tensors, rules);
    }
}
