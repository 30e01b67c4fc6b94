// The settings of compressed-tensors: groups of targets, each with its scheme.
#include <string.h>

#include "checkpoint/settings/methods.h"

static mircuda_status read_group_scheme(json_object *settings, json_object *group,
                                        struct mc_scheme *scheme)
{
    json_object *weights = NULL;
    TRY(mc_json_field(group, "weights", json_type_object, &weights));
    *scheme = MC_UNQUANTIZED;
    if (!weights)
        return MIRCUDA_OK;

    // Early releases call FP8 "naive-quantized".
    json_object *owner = mc_json_has(group, "format") ? group : settings;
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
    int strategy = mc_json_has(weights, "group_size") ? GROUP : packed ? CHANNEL : TENSOR;
    TRY(mc_json_choice(weights, "strategy", packed ? "group|channel" : "group|channel|block|tensor",
                       &strategy));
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
