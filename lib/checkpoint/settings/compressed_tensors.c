// The settings of compressed-tensors: groups of targets, each with its scheme.
#include <string.h>

#include "checkpoint/settings/methods.h"

#define FORMATS                                                                                    \
    "pack-quantized|int-quantized|float-quantized|mxfp8-quantized|mxfp4-pack-quantized|"           \
    "nvfp4-pack-quantized|naive-quantized"
#define STRATEGIES "group|channel|block|tensor"

enum { PACKED, INT, FLOAT, MXFP8, MXFP4, NVFP4, NAIVE };
enum { GROUP, CHANNEL, BLOCK, TENSOR };

static const struct storage {
    mircuda_format format;
    int float_bits;         // 0 for integers
    const char *strategies; // the first is GROUP
} storages[] = {
    [PACKED] = {MIRCUDA_FORMAT_COMPRESSED_TENSORS, 0, "group|channel"},
    [INT] = {MIRCUDA_FORMAT_INT_QUANTIZED, 0, STRATEGIES},
    [FLOAT] = {MIRCUDA_FORMAT_FP8, 8, STRATEGIES},
    [MXFP8] = {MIRCUDA_FORMAT_FP8, 8, "group"},
    [MXFP4] = {MIRCUDA_FORMAT_MXFP4, 4, "group"},
    [NVFP4] = {MIRCUDA_FORMAT_NVFP4, 4, "tensor_group"},
};

// 0.13.0 is the first release that writes MXFP4, and 0.14.0 the next. Builds around it count too.
static mircuda_status refuse_low_scales(json_object *settings)
{
    json_object *stated = NULL;
    TRY(mc_json_field(settings, "version", json_type_string, &stated));
    const char *version = stated ? json_object_get_string(stated) : "";
    if (!strncmp(version, "0.12.", 5) || !strncmp(version, "0.13.", 5))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "MXFP4 from compressed-tensors %.40s is not supported: 0.13.0 wrote its scales "
                    "at a quarter of their size; quantize again with a later release",
                    version);
    return MIRCUDA_OK;
}

static mircuda_status read_storage(json_object *settings, json_object *group, json_object *weights,
                                   const struct storage **storage)
{
    json_object *owner = mc_json_has(group, "format") ? group : settings;
    int format = 0;
    TRY(mc_json_expect("format", json_object_object_get(owner, "format"), json_type_string));
    TRY(mc_json_choice(owner, "format", FORMATS, &format));
    if (format == NAIVE)
        format = mc_json_is(json_object_object_get(weights, "type"), "int") ? INT : FLOAT;
    *storage = &storages[format];
    return format == MXFP4 ? refuse_low_scales(settings) : MIRCUDA_OK;
}

static mircuda_status read_group_scheme(json_object *settings, json_object *group,
                                        struct mc_scheme *scheme)
{
    json_object *weights = NULL;
    TRY(mc_json_field(group, "weights", json_type_object, &weights));
    *scheme = MC_UNQUANTIZED;
    if (!weights)
        return MIRCUDA_OK;

    const struct storage *storage;
    TRY(read_storage(settings, group, weights, &storage));
    *scheme = (struct mc_scheme){storage->format, MC_REQUIRED, -1, .symmetric = true};
    TRY(mc_json_choice(weights, "type", storage->float_bits ? "float" : "int", NULL));
    TRY(mc_json_int(weights, "num_bits", &scheme->bits));
    TRY(mc_json_bool(weights, "symmetric", &scheme->symmetric));
    if (storage->float_bits && (scheme->bits != storage->float_bits || !scheme->symmetric))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "num_bits: expected %d symmetric bits for float weights, got %d %ssymmetric",
                    storage->float_bits, scheme->bits, scheme->symmetric ? "" : "a");

    int strategy = mc_json_has(weights, "group_size") || storage >= &storages[MXFP8] ? GROUP
                   : storage == &storages[PACKED]                                    ? CHANNEL
                                                                                     : TENSOR;
    TRY(mc_json_choice(weights, "strategy", storage->strategies, &strategy));
    if (strategy == GROUP) {
        scheme->group_size = MC_REQUIRED;
        TRY(mc_json_int(weights, "group_size", &scheme->group_size));
    } else if (strategy == BLOCK) {
        TRY(mc_json_pair(weights, "block_structure", &scheme->block_rows, &scheme->group_size));
        if (!scheme->block_rows)
            return BAD_FILE("block_structure: expected two sizes, got nothing");
    } else if (strategy == TENSOR) {
        scheme->block_rows = -1;
    }

    json_object *inputs = json_object_object_get(group, "input_activations");
    if (json_object_get_int(json_object_object_get(inputs, "num_bits")) == 8)
        scheme->activations = mc_json_is(json_object_object_get(inputs, "type"), "float")
                                  ? mc_fp8_activations(scheme)
                                  : MIRCUDA_ACTIVATIONS_INT8;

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
    if (!strncasecmp(target, "re:", 3))
        return (struct mc_rule){MC_MATCH_PATTERN, target + 3, MC_RANK_PATTERN, scheme};
    if (!strcasecmp(target, "Embedding"))
        return (struct mc_rule){MC_MATCH_PATTERN, ".*embed[^.]*$", MC_RANK_CLASS, scheme};
    if (!strcasecmp(target, "Linear"))
        return (struct mc_rule){MC_MATCH_ALL, target, MC_RANK_DEFAULT, scheme};
    return (struct mc_rule){MC_MATCH_PATH, target, MC_RANK_PATH, scheme};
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
            target_rule(json_object_get_string(target), scheme ? *scheme : MC_UNQUANTIZED);
        if (!scheme)
            rule.rank = MC_RANK_EXCLUDED;
        TRY(mc_rules_add(rules, rule));
    }
    return MIRCUDA_OK;
}

mircuda_status mc_compressed_tensors_read(json_object *settings, struct mc_rules *rules)
{
    // With dense storage, this is only a note on how many weights are zero.
    json_object *sparsity = NULL;
    TRY(mc_json_field(settings, "sparsity_config", json_type_object, &sparsity));
    TRY_IN("sparsity_config", mc_json_choice(sparsity, "format", "dense", NULL));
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
