#include "checkpoint/json_fields.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "runtime/numbers.h"

mircuda_status mc_json_parse(struct mc_json_text text, json_object **object)
{
    TRY(mc_json_measure(text, &(struct mc_json_totals){0}));
    json_tokener *tokener = json_tokener_new_ex(MC_JSON_MAX_DEPTH + 1); // a number is a level too
    if (!tokener)
        return OUT_OF_MEMORY;
    const char *start = text.file->data + text.start;
    const size_t bytes = text.bytes, most = MIN(bytes, 3);
    const size_t mark = memcmp(start, "\xEF\xBB\xBF", most) ? 0 : most;
    json_object *parsed = json_tokener_parse_ex(tokener, start + mark, (int)(bytes - mark));
    const enum json_tokener_error error = json_tokener_get_error(tokener);
    const size_t end = mark + json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);
    if (end == bytes && json_object_is_type(parsed, json_type_object)) {
        *object = parsed;
        return MIRCUDA_OK;
    }
    json_object_put(parsed);
    if (error == json_tokener_continue)
        return BAD_FILE("the JSON ends early, like a download that was cut off");
    return BAD_FILE("expected one JSON object in UTF-8: %s at byte %zu",
                    error ? json_tokener_error_desc(error) : "got something else", end);
}

mircuda_status mc_json_load(const char *path, enum mc_json_kind kind, json_object **object)
{
    *object = NULL;
    if (!mc_file_exists(path))
        return MIRCUDA_OK;
    struct mc_file file;
    mircuda_status status = mc_file_map(path, &file);
    if (!status)
        status = mc_json_parse((struct mc_json_text){&file, 0, file.bytes, kind}, object);
    mc_file_unmap(&file);
    return status;
}

struct text {
    char chars[96];
};

// json-c's own printer keeps its text in the value, which threads could then not share.
static struct text show(json_object *value)
{
    struct text text;
    const json_type type = json_object_get_type(value);
    if (type == json_type_string)
        snprintf(text.chars, sizeof text.chars, "\"%.90s\"", json_object_get_string(value));
    else if (type == json_type_int || type == json_type_double)
        snprintf(text.chars, sizeof text.chars, "%.15g", json_object_get_double(value));
    else
        snprintf(text.chars, sizeof text.chars, "%s", value ? json_type_to_name(type) : "nothing");
    return text;
}

mircuda_status mc_json_expect(const char *name, json_object *value, json_type type)
{
    // Some writers spell whole numbers as 128.0.
    const bool whole =
        json_object_is_type(value, json_type_double) && fmod(json_object_get_double(value), 1) == 0;
    if (json_object_is_type(value, type) || (type == json_type_int && whole) ||
        (type == json_type_double && json_object_is_type(value, json_type_int)))
        return MIRCUDA_OK;
    return BAD_FILE("%s: expected a JSON %s, got %s", name, json_type_to_name(type),
                    show(value).chars);
}

mircuda_status mc_json_field(json_object *object, const char *keys, json_type type,
                             json_object **value)
{
    json_object *found = NULL;
    for (const char *key = keys; *key;) {
        struct text name;
        const int length = (int)strcspn(key, "|");
        snprintf(name.chars, sizeof name.chars, "%.*s", length, key);
        json_object *field = json_object_object_get(object, name.chars);
        if (found && field && strcasecmp(show(found).chars, show(field).chars) != 0)
            return BAD_FILE("%s: expected one value, got %s and %s", keys, show(found).chars,
                            show(field).chars);
        found = found ? found : field;
        key += length + (key[length] == '|');
    }
    if (!found)
        return MIRCUDA_OK;
    *value = found;
    return mc_json_expect(keys, found, type);
}

mircuda_status mc_json_bool(json_object *object, const char *keys, bool *value)
{
    json_object *field = NULL;
    TRY(mc_json_field(object, keys, json_type_boolean, &field));
    if (field)
        *value = json_object_get_boolean(field);
    return MIRCUDA_OK;
}

mircuda_status mc_json_positive(json_object *object, const char *keys, float *value)
{
    json_object *field = NULL;
    TRY(mc_json_field(object, keys, json_type_double, &field));
    if (!field)
        return MIRCUDA_OK;
    const double number = json_object_get_double(field);
    if (!(number >= FLT_MIN && number <= FLT_MAX))
        return BAD_FILE("%s: expected a positive finite number, got %s", keys, show(field).chars);
    *value = (float)number;
    return MIRCUDA_OK;
}

mircuda_status mc_json_int(json_object *object, const char *keys, int *value)
{
    json_object *field = NULL;
    TRY(mc_json_field(object, keys, json_type_int, &field));
    if (field ? fabs(json_object_get_double(field)) > INT_MAX : *value == MC_REQUIRED)
        return BAD_FILE("%s: expected a 32-bit integer, got %s", keys, show(field).chars);
    if (field)
        *value = json_object_get_int(field);
    return MIRCUDA_OK;
}

mircuda_status mc_json_count(json_object *object, const char *keys, int least, int most, int *count)
{
    TRY(mc_json_int(object, keys, count));
    REQUIRE(*count >= least && *count <= most, "%s: expected %d to %d, got %d", keys, least, most,
            *count);
    return MIRCUDA_OK;
}

mircuda_status mc_json_choice(json_object *object, const char *keys, const char *choices,
                              int *value)
{
    json_object *field = NULL;
    TRY(mc_json_field(object, keys, json_type_string, &field));
    if (!field)
        return MIRCUDA_OK;
    const char *word = json_object_get_string(field), *choice = choices;
    for (int place = 0; *choice; place++) {
        const size_t length = strcspn(choice, "|");
        if (strlen(word) == length && !strncasecmp(word, choice, length)) {
            if (value)
                *value = place;
            return MIRCUDA_OK;
        }
        choice += length + (choice[length] == '|');
    }
    return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s: %s is not supported; expected %s", keys,
                show(field).chars, choices);
}

bool mc_json_is(json_object *value, const char *word)
{
    return json_object_is_type(value, json_type_string) &&
           !strcasecmp(json_object_get_string(value), word);
}
