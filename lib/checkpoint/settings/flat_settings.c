// The settings of AWQ, GPTQ, FP8 and auto-round: one scheme, and entries laid over it for some
// layers, in GPTQModel's `dynamic` or auto-round's `extra_config`.
#include <stdlib.h>
#include <string.h>

#include "checkpoint/settings/methods.h"

// What the top level says, and then an entry.
struct draft {
    enum mc_method method;
    struct mc_scheme scheme;
    bool desc_act, static_groups;
    bool old_gptqmodel;
    bool floats;    // auto-round's
    bool exponents; // the activations' scales are powers of two
    int act_bits;
    json_object *act_type; // if NULL, that of the weights
};

static const char *after(const char *text, const char *prefix)
{
    return strncasecmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

// The major version, or -1 for another writer. meta.quantizer is "name:version", or a list of
// those.
static long gptqmodel_version(json_object *settings)
{
    json_object *names =
        json_object_object_get(json_object_object_get(settings, "meta"), "quantizer");
    const bool list = json_object_is_type(names, json_type_array);
    for (size_t i = 0; i < (list ? json_object_array_length(names) : 1); i++) {
        json_object *name = list ? json_object_array_get_idx(names, i) : names;
        const char *version = json_object_is_type(name, json_type_string)
                                  ? after(json_object_get_string(name), "gptqmodel:")
                                  : NULL;
        if (version)
            return strtol(version, NULL, 10);
    }
    return -1;
}

static mircuda_status start_gptq(json_object *settings, struct draft *draft)
{
    static const mircuda_format formats[] = {MIRCUDA_FORMAT_GPTQ_V1, MIRCUDA_FORMAT_GPTQ_V2,
                                             MIRCUDA_FORMAT_MARLIN};
    int choice = 0;
    bool flagged = false;
    TRY(mc_json_choice(settings, "checkpoint_format|format", "gptq|gptq_v2|marlin", &choice));
    TRY(mc_json_bool(settings, "is_marlin_format", &flagged));
    draft->scheme.format =
        draft->method == MC_MARLIN || flagged ? MIRCUDA_FORMAT_MARLIN : formats[choice];
    if (draft->scheme.format == MIRCUDA_FORMAT_MARLIN)
        draft->scheme =
            (struct mc_scheme){MIRCUDA_FORMAT_MARLIN, 4, MC_REQUIRED, .symmetric = true};
    const long version = gptqmodel_version(settings);
    draft->old_gptqmodel = version >= 0 && version < 7;
    return MIRCUDA_OK;
}

// GPTQModel and DeepSeek give the same names to scales that divide and that multiply, so the other
// keys must show the writer. GPTQModel never writes activation_scheme, and its default is by row.
static mircuda_status start_fp8(json_object *settings, struct draft *draft)
{
    const bool divides = mc_json_has(settings, "weight_scale_semantics|weight_scale_method") ||
                         gptqmodel_version(settings) >= 0 ||
                         (mc_json_has(settings, "method|format|checkpoint_format|pack_dtype") &&
                          !mc_json_has(settings, "activation_scheme"));
    draft->scheme = divides ? (struct mc_scheme){MIRCUDA_FORMAT_FP8_DIVIDING, 8, -1}
                            : (struct mc_scheme){MIRCUDA_FORMAT_FP8, 8, -1, -1};
    if (draft->method == MC_MXFP8)
        draft->scheme = (struct mc_scheme){MIRCUDA_FORMAT_FP8, 8, 32, 1};
    draft->method = MC_FP8;
    int exponents = 0, hybrid = -1;
    TRY(mc_json_choice(settings, "expert_dtype", "fp4|fp8", NULL)); // the tensors show which
    TRY(mc_json_choice(settings, "moe_quant_algo", "nvfp4|w4a16_nvfp4", &hybrid));
    draft->scheme.nvfp4_experts = hybrid >= 0;
    TRY(mc_json_choice(settings, "scale_fmt", "float|ue8m0", &exponents));
    draft->exponents = exponents;
    if (mc_json_place(json_object_object_get(settings, "activation_scheme"), "dynamic|static") >= 0)
        draft->act_bits = 8;
    return MIRCUDA_OK;
}

static mircuda_status start_auto_round(json_object *settings, struct draft *draft)
{
    static const mircuda_format formats[] = {
        MIRCUDA_FORMAT_GPTQ_V1,    MIRCUDA_FORMAT_GPTQ_V1, MIRCUDA_FORMAT_GPTQ_V2,
        MIRCUDA_FORMAT_GPTQ_V2,    MIRCUDA_FORMAT_AWQ,     MIRCUDA_FORMAT_AWQ,
        MIRCUDA_FORMAT_MLX_AFFINE, MIRCUDA_FORMAT_FP8,     MIRCUDA_FORMAT_FP8};
    int packing = -1;
    TRY(mc_json_choice(
        settings, "packing_format",
        "auto_round:auto_gptq|auto_round:gptq|auto_round|auto_round:gptqmodel|"
        "auto_round:auto_awq|auto_round:awq|mlx|auto_round:fp8|auto_round:fp8_static",
        &packing));
    // Without a packing, v1 is safe only where symmetric zero points will confirm it.
    bool symmetric = true;
    TRY(mc_json_bool(settings, "sym", &symmetric));
    draft->scheme.format = packing >= 0 ? formats[packing]
                           : symmetric  ? MIRCUDA_FORMAT_GPTQ_V1
                                        : MIRCUDA_FORMAT_FP8;
    draft->scheme.symmetric = packing < 0;
    return MIRCUDA_OK;
}

static mircuda_status read_integers(json_object *level, struct draft *draft)
{
    struct mc_scheme *scheme = &draft->scheme;
    const bool awq = draft->method == MC_AWQ;
    scheme->block_rows = 0;
    TRY(mc_json_choice(level, "pack_dtype", "int32|torch.int32", NULL));
    TRY(mc_json_int(level, "bits|w_bit|wbits", &scheme->bits));
    TRY(mc_json_int(level, "group_size|q_group_size|groupsize", &scheme->group_size));
    if (awq) {
        // Symmetric layers store their zero points too, and none has a group index.
        TRY(mc_json_choice(level, "version", "gemm", NULL));
        TRY(mc_json_choice(level, "checkpoint_format|format", "gemm", NULL));
        return mc_json_is(json_object_object_get(level, "backend"), "llm-awq")
                   ? FAIL(MIRCUDA_ERROR_UNSUPPORTED, "backend: \"llm-awq\" is not supported")
                   : MIRCUDA_OK;
    }
    TRY(mc_json_bool(level, "sym", &scheme->symmetric));
    TRY(mc_json_bool(json_object_object_get(level, "meta"), "static_groups",
                     &draft->static_groups));
    TRY(mc_json_bool(level, "static_groups", &draft->static_groups));
    return mc_json_bool(level, "desc_act", &draft->desc_act);
}

static mircuda_status read_fp8(json_object *level, struct mc_scheme *scheme)
{
    static const char e4m3[] = "e4m3|float8_e4m3fn|float8_e4m3|fp8";
    enum { ROW, TENSOR, BLOCK };
    int method = -1;
    TRY(mc_json_choice(level, "fmt", e4m3, NULL));
    TRY(mc_json_choice(level, "weight_scale_semantics", "inverse", NULL));
    TRY(mc_json_choice(level, "weight_scale_method", "row|tensor|block", &method));
    TRY(mc_json_int(level, "bits", &scheme->bits));
    if (mc_json_has(level, "weight_scale_semantics"))
        scheme->format = MIRCUDA_FORMAT_FP8_DIVIDING;
    if (scheme->format == MIRCUDA_FORMAT_FP8_DIVIDING)
        TRY(mc_json_choice(level, "checkpoint_format|format", e4m3, NULL));
    TRY(mc_json_pair(level, "weight_block_size", &scheme->block_rows, &scheme->group_size));
    if (json_object_is_type(json_object_object_get(level, "group_size"), json_type_array))
        TRY(mc_json_pair(level, "group_size", &scheme->block_rows, &scheme->group_size));
    if (method == BLOCK && scheme->block_rows < 1)
        return BAD_FILE("weight_block_size: expected two sizes for blocks, got nothing");
    if (method == ROW || method == TENSOR) {
        scheme->group_size = -1;
        scheme->block_rows = method == ROW ? 0 : -1;
    }
    return MIRCUDA_OK;
}

static mircuda_status read_auto_round(json_object *level, struct draft *draft)
{
    struct mc_scheme *scheme = &draft->scheme;
    TRY(mc_json_int(level, "bits", &scheme->bits));
    int type = !draft->floats;
    if (scheme->bits < 16)
        TRY(mc_json_choice(level, "data_type", "fp|int|int_sym|int_asym", &type));
    draft->floats = !type;
    TRY(mc_json_int(level, "act_bits", &draft->act_bits));
    TRY(mc_json_field(level, "act_data_type", json_type_string, &draft->act_type));
    if (!draft->floats)
        return read_integers(level, draft);
    // A group_size is a block, -1 for a row or 0 for the whole matrix.
    if (json_object_is_type(json_object_object_get(level, "group_size"), json_type_int)) {
        TRY(mc_json_int(level, "group_size", &scheme->group_size));
        scheme->block_rows = scheme->group_size ? 0 : -1;
        scheme->group_size = scheme->group_size ? scheme->group_size : -1;
    }
    return read_fp8(level, scheme);
}

static mircuda_activations eight_bit_activations(const struct draft *draft,
                                                 const struct mc_scheme *scheme)
{
    if (draft->act_type ? after(json_object_get_string(draft->act_type), "int") != NULL
                        : !draft->floats && draft->method != MC_FP8)
        return MIRCUDA_ACTIVATIONS_INT8;
    const mircuda_activations fp8 = mc_fp8_activations(scheme);
    return fp8 == MIRCUDA_ACTIVATIONS_FP8_BLOCKS && draft->exponents ? MIRCUDA_ACTIVATIONS_FP8_UE8M0
                                                                     : fp8;
}

// Lays `level` over the draft, and adds `rule` with the scheme that results.
static mircuda_status add_rule(json_object *level, struct draft *draft, struct mc_rule rule,
                               struct mc_rules *rules)
{
    TRY(draft->method == MC_AUTO_ROUND ? read_auto_round(level, draft)
        : draft->method == MC_FP8      ? read_fp8(level, &draft->scheme)
                                       : read_integers(level, draft));
    struct mc_scheme *scheme = &rule.scheme;
    *scheme = draft->scheme;
    scheme->shuffled = draft->desc_act && !draft->static_groups && scheme->group_size != -1;
    if (scheme->bits >= 16) {
        *scheme = MC_UNQUANTIZED;
    } else if (draft->floats || draft->method == MC_FP8) {
        if (scheme->bits != 8)
            return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "bits: expected 8 for floats, got %d",
                        scheme->bits);
        if (draft->floats)
            scheme->format = MIRCUDA_FORMAT_FP8;
    } else if (scheme->format == MIRCUDA_FORMAT_FP8) {
        return BAD_FILE("packing_format: expected one for integers, as data_type is int");
    } else if (scheme->format == MIRCUDA_FORMAT_MARLIN &&
               (scheme->shuffled || !scheme->symmetric)) {
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s is not supported with marlin",
                    scheme->shuffled ? "desc_act: true" : "sym: false");
    } else if (scheme->format == MIRCUDA_FORMAT_GPTQ_V1 && scheme->bits == 3 &&
               draft->old_gptqmodel) {
        scheme->format = MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6;
    }
    if (draft->act_bits == 8 && scheme->format != MIRCUDA_FORMAT_PLAIN)
        scheme->activations = eight_bit_activations(draft, scheme);
    rules->mlx |= scheme->format == MIRCUDA_FORMAT_MLX_AFFINE;
    return mc_rules_add(rules, rule);
}

static mircuda_status add_entry(json_object *entry, struct draft draft, struct mc_rule rule,
                                struct mc_rules *rules)
{
    TRY(mc_json_expect("the entry", entry, json_type_object));
    return add_rule(entry, &draft, rule, rules);
}

static mircuda_status read_dynamic(json_object *dynamic, const struct draft *top,
                                   struct mc_rules *rules)
{
    int rank = MC_RANK_PATTERN;
    json_object_object_foreach(dynamic, key, entry)
    {
        const char *excluded = after(key, "-:"), *text = after(key, "+:") ? after(key, "+:") : key;
        if (excluded)
            TRY_IN(key, mc_rules_add(rules, (struct mc_rule){MC_MATCH_PATTERN, excluded,
                                                             MC_RANK_EXCLUDED, MC_UNQUANTIZED}));
        else if (entry)
            TRY_IN(key,
                   add_entry(entry, *top, (struct mc_rule){MC_MATCH_PATTERN, text, rank++}, rules));
    }
    return MIRCUDA_OK;
}

// A key that is a layer's path is for that layer alone, so "mlp.gate" leaves "mlp.gate_proj" be.
// Any other is an expression to search for, unless its entry is empty.
static mircuda_status read_extra(json_object *extra, const struct draft *top,
                                 const struct mc_tensors *tensors, struct mc_rules *rules)
{
    int rank = MC_RANK_CLASS / 2; // after those of `dynamic`
    json_object_object_foreach(extra, key, entry)
    {
        const bool path = mc_tensors_find(tensors, mc_name("%s.qweight", key).chars) ||
                          mc_tensors_find(tensors, mc_name("%s.weight", key).chars);
        if (!entry || (!path && json_object_is_type(entry, json_type_object) &&
                       !json_object_object_length(entry)))
            continue;
        TRY_IN(key, add_entry(entry, *top,
                              path ? (struct mc_rule){MC_MATCH_PATH, key, MC_RANK_PATH}
                                   : (struct mc_rule){MC_MATCH_SEARCH, key, rank++},
                              rules));
    }
    return MIRCUDA_OK;
}

mircuda_status mc_flat_settings_read(json_object *settings, enum mc_method method,
                                     const struct mc_tensors *tensors, struct mc_rules *rules)
{
    struct draft top = {method, {MIRCUDA_FORMAT_AWQ, MC_REQUIRED, MC_REQUIRED}};
    if (method != MC_AWQ)
        TRY(method == MC_FP8 || method == MC_MXFP8 ? start_fp8(settings, &top)
            : method == MC_AUTO_ROUND              ? start_auto_round(settings, &top)
                                                   : start_gptq(settings, &top));
    TRY(add_rule(settings, &top, (struct mc_rule){MC_MATCH_ALL, "bits", MC_RANK_DEFAULT}, rules));
    json_object *dynamic = NULL, *extra = NULL;
    TRY(mc_json_field(settings, "dynamic", json_type_object, &dynamic));
    TRY(mc_json_field(settings, "extra_config", json_type_object, &extra));
    if (dynamic)
        TRY_IN("dynamic", read_dynamic(dynamic, &top, rules));
    if (extra)
        TRY_IN("extra_config", read_extra(extra, &top, tensors, rules));
    return MIRCUDA_OK;
}
