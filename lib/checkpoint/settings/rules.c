#include "checkpoint/settings/rules.h"

#include <stdlib.h>
#include <string.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "checkpoint/tensors.h"
#include "runtime/numbers.h"

enum { MAX_PATTERNS = 20000, MAX_PATTERN_BYTES = 32 << 20, MAX_HEAP_KIB = 16 << 10 };

// Backtracking allowed for one module: to one pattern, and to all of them together.
enum { MAX_PATTERN_STEPS = 100000, MAX_STEPS = 20000000 };

// json-c's containers hold the rules, each as the user data of an empty value.
struct stored_rule {
    struct mc_rule rule;
    pcre2_code *pattern;
};

static void free_stored(json_object *holder, void *data)
{
    (void)holder;
    struct stored_rule *stored = data;
    pcre2_code_free(stored->pattern);
    free(stored);
}

mircuda_activations mc_fp8_activations(const struct mc_scheme *scheme)
{
    const bool fp8 =
        scheme->format == MIRCUDA_FORMAT_FP8 || scheme->format == MIRCUDA_FORMAT_FP8_DIVIDING;
    const bool mxfp8 = scheme->group_size == 32 && scheme->block_rows <= 1;
    return fp8 && scheme->group_size != -1 && !mxfp8 ? MIRCUDA_ACTIVATIONS_FP8_BLOCKS
                                                     : MIRCUDA_ACTIVATIONS_FP8;
}

static mircuda_status check_scheme(const struct mc_scheme *scheme)
{
    if (scheme->format == MIRCUDA_FORMAT_PLAIN)
        return MIRCUDA_OK;
    // A matrix without tensors is always refused, but as unsupported only for its bit width.
    if (mircuda_matrix_check(mircuda_matrix(.format = scheme->format, .bits = scheme->bits)) ==
        MIRCUDA_ERROR_UNSUPPORTED)
        return MIRCUDA_ERROR_UNSUPPORTED;
    if (scheme->group_size < 1 && scheme->group_size != -1)
        return BAD_FILE("group_size: expected at least 1, or -1, got %d", scheme->group_size);
    return MIRCUDA_OK;
}

static mircuda_status pattern_failed(const char *text, int error)
{
    PCRE2_UCHAR reason[128];
    pcre2_get_error_message(error, reason, sizeof reason);
    return BAD_FILE("regular expression \"%.200s\": %s", text, reason);
}

static mircuda_status compile(struct mc_rules *rules, struct stored_rule *stored)
{
    int error;
    size_t offset, bytes;
    const bool anchored = stored->rule.match != MC_MATCH_SEARCH;
    const PCRE2_SPTR text = (PCRE2_SPTR)stored->rule.text;
    PCRE2_UCHAR *glob = NULL;
    if (stored->rule.match == MC_MATCH_GLOB &&
        (error = pcre2_pattern_convert(text, PCRE2_ZERO_TERMINATED,
                                       PCRE2_CONVERT_GLOB_NO_WILD_SEPARATOR, &glob, &bytes, NULL)))
        return pattern_failed(stored->rule.text, error);
    // A converted glob brings its own anchors.
    stored->pattern = pcre2_compile(glob ? glob : text, PCRE2_ZERO_TERMINATED,
                                    anchored && !glob ? PCRE2_ANCHORED : 0, &error, &offset, NULL);
    pcre2_converted_pattern_free(glob);
    if (!stored->pattern) {
        const mircuda_status status = pattern_failed(stored->rule.text, error);
        if (anchored)
            return status;
        mc_log(MIRCUDA_LOG_WARNING, "%s; it matches no layer", mircuda_last_error());
        json_object_array_del_idx(rules->others, json_object_array_length(rules->others) - 1, 1);
        return MIRCUDA_OK;
    }
    pcre2_pattern_info(stored->pattern, PCRE2_INFO_SIZE, &bytes);
    rules->pattern_bytes += bytes;
    return MIRCUDA_OK;
}

static const struct mc_rule *path_rule(const struct mc_rules *rules, const char *path)
{
    return json_object_get_userdata(json_object_object_get(rules->paths, path));
}

static bool beats(const struct mc_rule *rule, const struct mc_rule *other)
{
    return !other || (rule->rank != other->rank ? rule->rank < other->rank
                                                : strcmp(rule->text, other->text) <= 0);
}

mircuda_status mc_rules_add(struct mc_rules *rules, struct mc_rule rule)
{
    TRY(check_scheme(&rule.scheme));
    rules->formats |= 1u << rule.scheme.format;
    rules->trees |= rule.match == MC_MATCH_TREE;
    const bool by_path = rule.match == MC_MATCH_PATH || rule.match == MC_MATCH_TREE;
    if (by_path && !beats(&rule, path_rule(rules, rule.text)))
        return MIRCUDA_OK;
    if (!rules->paths) {
        rules->paths = json_object_new_object();
        rules->others = json_object_new_array();
    }
    struct stored_rule *stored = malloc(sizeof *stored);
    json_object *holder = json_object_new_boolean(true);
    if (!rules->paths || !rules->others || !stored || !holder ||
        (by_path ? json_object_object_add(rules->paths, rule.text, holder)
                 : json_object_array_add(rules->others, holder))) {
        json_object_put(holder);
        free(stored);
        return OUT_OF_MEMORY;
    }
    *stored = (struct stored_rule){rule};
    json_object_set_userdata(holder, stored, free_stored);
    if (!by_path && rule.match != MC_MATCH_ALL)
        TRY(compile(rules, stored));
    if (json_object_array_length(rules->others) > MAX_PATTERNS ||
        rules->pattern_bytes > MAX_PATTERN_BYTES)
        return BAD_FILE("expected at most %d regular expressions and classes, of %d compiled "
                        "bytes, got more",
                        MAX_PATTERNS, MAX_PATTERN_BYTES);
    return MIRCUDA_OK;
}

void mc_rules_free(struct mc_rules *rules)
{
    json_object_put(rules->paths);
    json_object_put(rules->others);
}

bool mc_rules_use(const struct mc_rules *rules, mircuda_format format)
{
    return format < 32 && rules->formats >> format & 1;
}

bool mc_rules_block_vector(const struct mc_rules *rules, const char *name)
{
    for (const char *dot = name; (dot = strchr(dot, '.')); dot++)
        for (size_t i = 0; i < COUNT_OF(rules->block_vectors); i++)
            if (rules->block_vectors[i] && !strcmp(dot + 1, rules->block_vectors[i]))
                return true;
    return false;
}

static const struct mc_rule *tree_rule(const struct mc_rules *rules, const char *path)
{
    struct mc_name parent = mc_name("%s", path);
    for (char *dot; (dot = strrchr(parent.chars, '.'));) {
        *dot = 0;
        const struct mc_rule *rule = path_rule(rules, parent.chars);
        if (rule && rule->match == MC_MATCH_TREE)
            return rule;
    }
    return NULL;
}

static mircuda_status search(json_object *list, const char *path, pcre2_match_data *match,
                             pcre2_match_context *limits, const struct mc_rule **best)
{
    const size_t count = json_object_array_length(list);
    pcre2_set_match_limit(limits, MIN(MAX_PATTERN_STEPS, MAX_STEPS / MAX(count, 1)));
    pcre2_set_heap_limit(limits, MAX_HEAP_KIB);
    for (size_t i = 0; i < count; i++) {
        const struct stored_rule *stored =
            json_object_get_userdata(json_object_array_get_idx(list, i));
        if (!beats(&stored->rule, *best))
            continue;
        const int result = stored->pattern ? pcre2_match(stored->pattern, (PCRE2_SPTR)path,
                                                         strlen(path), 0, 0, match, limits)
                                           : 0;
        if (result >= 0)
            *best = &stored->rule;
        else if (result != PCRE2_ERROR_NOMATCH)
            return pattern_failed(stored->rule.text, result);
    }
    return MIRCUDA_OK;
}

mircuda_status mc_rules_find(const struct mc_rules *rules, const char *path,
                             const struct mc_rule **found)
{
    *found = path_rule(rules, path);
    if (!*found && rules->trees)
        *found = tree_rule(rules, path);
    if (!rules->others)
        return MIRCUDA_OK;
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    const mircuda_status status =
        match && limits ? search(rules->others, path, match, limits, found) : OUT_OF_MEMORY;
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    return status;
}
