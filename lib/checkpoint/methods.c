#include "checkpoint/methods.h"

#include <stdlib.h>
#include <string.h>

enum rank { RANK_EXCLUDED, RANK_PATH, RANK_PATTERN, RANK_CLASS = INT_MAX - 1, RANK_DEFAULT };

static const struct mc_scheme unquantized = {MIRCUDA_FORMAT_PLAIN};

static mircuda_status add_default(struct mc_rules *rules, struct mc_scheme scheme)
{
    return mc_rules_add(rules, (struct mc_rule){MC_MATCH_ALL, "", RANK_DEFAULT, scheme});
}

static bool has(json_object *object, const char *key)
{
    return json_object_object_get(object, key);
}

static const char *after(const char *text, const char *prefix)
{
    return strncasecmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

static mircuda_status read_awq(json_object *settings, struct mc_rules *rules)
{
    struct mc_scheme scheme = {MIRCUDA_FORMAT_AWQ, MC_REQUIRED, MC_REQUIRED};
    bool zero_point = true;
    TRY(mc_json_choice(settings, "version", "gemm", NULL));
    TRY(mc_json_choice(settings, "checkpoint_format|format", "gemm", NULL));
    TRY(mc_json_int(settings, "bits|w_bit", &scheme.bits));
    TRY(mc_json_int(settings, "group_size|q_group_size", &scheme.group_size));
    TRY(mc_json_bool(settings, "zero_point", &zero_point));
    if (!zero_point)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "zero_point: false is not supported");
    if (mc_json_is(json_object_object_get(settings, "backend"), "llm-awq"))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "backend: \"llm-awq\" is not supported");
    return add_default(rules, scheme);
}

// meta.quantizer is "name:version", or a list of those.
static bool from_gptqmodel_before_7(json_object *settings)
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
            return strtol(version, NULL, 10) < 7;
    }
    return false;
}

// Reads the top-level settings, with an entry of `dynamic` (or NULL) laid over them.
// `format_at_3_bits` stands for `format` at that width.
static mircuda_status read_gptq_scheme(json_object *settings, json_object *entry,
                                       mircuda_format format, mircuda_format format_at_3_bits,
                                       struct mc_scheme *scheme)
{
    const bool marlin = format == MIRCUDA_FORMAT_MARLIN;
    *scheme =
        (struct mc_scheme){format, marlin ? 4 : MC_REQUIRED, MC_REQUIRED, .symmetric = marlin};
    bool desc_act = false, static_groups = false;
    json_object *levels[] = {settings, entry};
    for (int i = 0; i < 2; i++) {
        TRY(mc_json_choice(levels[i], "pack_dtype", "int32|torch.int32", NULL));
        TRY(mc_json_int(levels[i], "bits|wbits", &scheme->bits));
        TRY(mc_json_int(levels[i], "group_size|groupsize", &scheme->group_size));
        TRY(mc_json_bool(levels[i], "sym", &scheme->symmetric));
        TRY(mc_json_bool(json_object_object_get(levels[i], "meta"), "static_groups",
                         &static_groups));
        TRY(mc_json_bool(levels[i], "static_groups", &static_groups));
        TRY(mc_json_bool(levels[i], "desc_act", &desc_act));
    }
    scheme->shuffled = desc_act && !static_groups && scheme->group_size != -1;
    if (marlin && (scheme->shuffled || !scheme->symmetric))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s is not supported with marlin",
                    scheme->shuffled ? "desc_act: true" : "sym: false");
    if (scheme->bits == 3)
        scheme->format = format_at_3_bits;
    return MIRCUDA_OK;
}

static mircuda_status read_gptq(json_object *settings, bool marlin, struct mc_rules *rules)
{
    static const mircuda_format formats[] = {MIRCUDA_FORMAT_GPTQ_V1, MIRCUDA_FORMAT_GPTQ_V2,
                                             MIRCUDA_FORMAT_MARLIN};
    int choice = 0;
    bool flagged = false;
    TRY(mc_json_choice(settings, "checkpoint_format|format", "gptq|gptq_v2|marlin", &choice));
    TRY(mc_json_bool(settings, "is_marlin_format", &flagged));
    const mircuda_format format = marlin || flagged ? MIRCUDA_FORMAT_MARLIN : formats[choice];
    const mircuda_format format_at_3_bits =
        format == MIRCUDA_FORMAT_GPTQ_V1 && from_gptqmodel_before_7(settings)
            ? MIRCUDA_FORMAT_GPTQ_V1_GPTQMODEL_6
            : format;
    struct mc_scheme scheme;
    TRY(read_gptq_scheme(settings, NULL, format, format_at_3_bits, &scheme));
    TRY(add_default(rules, scheme));

    json_object *dynamic = NULL;
    TRY(mc_json_field(settings, "dynamic", json_type_object, &dynamic));
    if (!dynamic)
        return MIRCUDA_OK;
    int rank = RANK_PATTERN;
    json_object_object_foreach(dynamic, key, entry)
    {
        struct mc_rule rule = {MC_MATCH_PATTERN, after(key, "-:"), RANK_EXCLUDED, unquantized};
        if (!rule.text) {
            if (!entry)
                continue;
            rule.text = after(key, "+:") ? after(key, "+:") : key;
            rule.rank = rank++;
            TRY(mc_json_expect(key, entry, json_type_object));
            TRY_IN(key, read_gptq_scheme(settings, entry, format, format_at_3_bits, &rule.scheme));
        }
        TRY_IN(key, mc_rules_add(rules, rule));
    }
    return MIRCUDA_OK;
}

// An FP8 block is [rows, inputs]. Leaves the scheme as it was if there is no such field.
static mircuda_status read_block(json_object *object, const char *key, struct mc_scheme *scheme)
{
    json_object *block = NULL;
    TRY(mc_json_field(object, key, json_type_array, &block));
    int *sizes[] = {&scheme->block_rows, &scheme->group_size};
    for (int i = 0; block && i < 2; i++) {
        json_object *size = json_object_array_get_idx(block, i);
        TRY(mc_json_expect(key, size, json_type_int));
        *sizes[i] = json_object_get_int(size);
        if (*sizes[i] < 1 || json_object_array_length(block) != 2)
            return BAD_FILE("%s: expected two positive sizes, got %.64s", key,
                            json_object_to_json_string(block));
    }
    return MIRCUDA_OK;
}

static mircuda_status read_fp8(json_object *settings, struct mc_rules *rules)
{
    struct mc_scheme scheme = {MIRCUDA_FORMAT_FP8, 8, -1, -1};
    TRY(mc_json_choice(settings, "fmt", "e4m3", NULL));
    TRY(read_block(settings, "weight_block_size", &scheme));
    if (mc_json_is(json_object_object_get(settings, "activation_scheme"), "dynamic"))
        scheme.fp8_input = mc_json_is(json_object_object_get(settings, "scale_fmt"), "ue8m0")
                               ? MIRCUDA_FP8_INPUT_POWERS_OF_TWO
                               : MIRCUDA_FP8_INPUT_SCALED;
    return add_default(rules, scheme);
}

static mircuda_status read_group_scheme(json_object *settings, json_object *group,
                                        struct mc_scheme *scheme)
{
    json_object *weights = NULL;
    TRY(mc_json_field(group, "weights", json_type_object, &weights));
    *scheme = unquantized;
    if (!weights)
        return MIRCUDA_OK;

    // Early releases call FP8 "naive-quantized".
    json_object *owner = has(group, "format") ? group : settings;
    int format = 0;
    TRY(mc_json_expect("format", json_object_object_get(owner, "format"), json_type_string));
    TRY(mc_json_choice(owner, "format", "pack-quantized|float-quantized|naive-quantized", &format));
    const bool packed = format == 0;
    *scheme = (struct mc_scheme){packed ? MIRCUDA_FORMAT_COMPRESSED_TENSORS : MIRCUDA_FORMAT_FP8,
                                 MC_REQUIRED, -1, .symmetric = true};
    TRY(mc_json_choice(weights, "type", packed ? "int" : "float", NULL));
    TRY(mc_json_int(weights, "num_bits", &scheme->bits));
    TRY(mc_json_bool(weights, "symmetric", &scheme->symmetric));
    if (!packed && (scheme->bits != 8 || !scheme->symmetric))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "num_bits: expected 8 symmetric bits for float weights, got %d %ssymmetric",
                    scheme->bits, scheme->symmetric ? "" : "a");

    // Static input scales count too: one for each token and 128 inputs is at least as precise.
    json_object *inputs = json_object_object_get(group, "input_activations");
    if (!packed && mc_json_is(json_object_object_get(inputs, "type"), "float") &&
        json_object_get_int(json_object_object_get(inputs, "num_bits")) == 8)
        scheme->fp8_input = MIRCUDA_FP8_INPUT_SCALED;

    enum { GROUP, CHANNEL, BLOCK, TENSOR };
    int strategy = has(weights, "group_size") ? GROUP : packed ? CHANNEL : TENSOR;
    TRY(mc_json_choice(weights, "strategy", packed ? "group|channel" : "group|channel|block|tensor",
                       &strategy));
    if (strategy == GROUP) {
        scheme->group_size = MC_REQUIRED;
        TRY(mc_json_int(weights, "group_size", &scheme->group_size));
    } else if (strategy == BLOCK) {
        TRY(read_block(weights, "block_structure", scheme));
        if (!scheme->block_rows)
            return BAD_FILE("block_structure: expected two sizes, got nothing");
    } else if (strategy == TENSOR) {
        scheme->block_rows = -1;
    }

    if (json_object_is_type(json_object_object_get(weights, "actorder"), json_type_boolean))
        return mc_json_bool(weights, "actorder", &scheme->shuffled);
    int order = 0;
    TRY(mc_json_choice(weights, "actorder", "weight|static|group|dynamic", &order));
    scheme->shuffled = order >= 2;
    return MIRCUDA_OK;
}

// Files do not record a module's class: embeddings are known by name, and the rest is Linear.
static struct mc_rule target_rule(const char *target, struct mc_scheme scheme)
{
    if (after(target, "re:"))
        return (struct mc_rule){MC_MATCH_PATTERN, after(target, "re:"), RANK_PATTERN, scheme};
    if (!strcasecmp(target, "Embedding"))
        return (struct mc_rule){MC_MATCH_PATTERN, ".*embed[^.]*$", RANK_CLASS, scheme};
    if (!strcasecmp(target, "Linear"))
        return (struct mc_rule){MC_MATCH_ALL, target, RANK_DEFAULT, scheme};
    return (struct mc_rule){MC_MATCH_PATH, target, RANK_PATH, scheme};
}

// A NULL scheme excludes the targets.
static mircuda_status add_targets(json_object *object, const char *key,
                                  const struct mc_scheme *scheme, struct mc_rules *rules)
{
    json_object *targets = NULL;
    TRY(mc_json_field(object, key, json_type_array, &targets));
    for (size_t i = 0; targets && i < json_object_array_length(targets); i++) {
        json_object *target = json_object_array_get_idx(targets, i);
        TRY(mc_json_expect(key, target, json_type_string));
        struct mc_rule rule =
            target_rule(json_object_get_string(target), scheme ? *scheme : unquantized);
        if (!scheme)
            rule.rank = RANK_EXCLUDED;
        TRY(mc_rules_add(rules, rule));
    }
    return MIRCUDA_OK;
}

static mircuda_status read_compressed_tensors(json_object *settings, struct mc_rules *rules)
{
    const char *extras[] = {"transform_config", "sparsity_config"};
    for (int i = 0; i < 2; i++) {
        json_object *extra = NULL;
        TRY(mc_json_field(settings, extras[i], json_type_object, &extra));
        if (extra && json_object_object_length(extra))
            return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s is not supported; expected it empty",
                        extras[i]);
    }
    TRY(add_targets(settings, "ignore", NULL, rules));
    json_object *groups = NULL;
    TRY(mc_json_field(settings, "config_groups", json_type_object, &groups));
    if (!groups)
        return MIRCUDA_OK;
    json_object_object_foreach(groups, name, group)
    {
        struct mc_scheme scheme;
        TRY(mc_json_expect(name, group, json_type_object));
        TRY_IN(name, read_group_scheme(settings, group, &scheme));
        TRY_IN(name, add_targets(group, "targets", &scheme, rules));
    }
    return MIRCUDA_OK;
}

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
    TRY(add_default(rules, scheme));
    json_object_object_foreach(settings, path, entry)
    {
        struct mc_rule rule = {MC_MATCH_PATH, path, RANK_PATH, unquantized};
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

mircuda_status mc_method_read(json_object *settings, enum mc_method usual, struct mc_rules *rules)
{
    int method = has(settings, "w_bit")                              ? MC_AWQ
                 : has(settings, "desc_act") || has(settings, "sym") ? MC_GPTQ
                                                                     : (int)usual;
    TRY(mc_json_choice(settings, "quant_method|method",
                       "awq|gptq|marlin|compressed-tensors|fp8|mxfp4", &method));
    if (method == MC_MLX && !has(settings, "bits"))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "expected a quant_method, or MLX's bits; got neither");
    switch (method) {
    case MC_AWQ:
        return read_awq(settings, rules);
    case MC_COMPRESSED_TENSORS:
        return read_compressed_tensors(settings, rules);
    case MC_FP8:
        return read_fp8(settings, rules);
    case MC_MXFP4: // only experts are quantized, so the rest can be read
        return mc_rules_add(rules, (struct mc_rule){MC_MATCH_ALL, "quant_method: mxfp4",
                                                    RANK_EXCLUDED, unquantized});
    case MC_MLX:
        return read_mlx(settings, rules);
    default:
        return read_gptq(settings, method == MC_MARLIN, rules);
    }
}
