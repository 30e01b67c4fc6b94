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

// Takes the first word off a list such as "a|b".
static struct text next_word(const char **list)
{
    struct text word;
    const size_t length = strcspn(*list, "|");
    *(char *)mempcpy(word.chars, *list, MIN(length, sizeof word.chars - 1)) = 0;
    *list += length + ((*list)[length] == '|');
    return word;
}

bool mc_listed(const char *list, const char *word)
{
    while (*list)
        if (!strcmp(next_word(&list).chars, word))
            return true;
    return false;
}

bool mc_json_has(json_object *object, const char *keys)
{
    while (*keys)
        if (json_object_object_get(object, next_word(&keys).chars))
            return true;
    return false;
}

mircuda_status mc_json_field(json_object *object, const char *keys, json_type type,
                             json_object **value)
{
    json_object *found = NULL;
    for (const char *rest = keys; *rest;) {
        json_object *field = json_object_object_get(object, next_word(&rest).chars);
        if (found && field && strcasecmp(show(found).chars, show(field).chars) != 0)
            return BAD_FILE("%s: expected one value, got %s and %s", keys, show(found).chars,
                            show(field).chars);
        found = found ? found : field;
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

mircuda_status mc_json_pair(json_object *object, const char *keys, int *first, int *second)
{
    json_object *pair = NULL;
    TRY(mc_json_field(object, keys, json_type_array, &pair));
    int *sizes[] = {first, second};
    for (int i = 0; pair && i < 2; i++) {
        json_object *size = json_object_array_get_idx(pair, i);
        TRY(mc_json_expect(keys, size, json_type_int));
        *sizes[i] = json_object_get_int(size);
        if (*sizes[i] < 1 || json_object_array_length(pair) != 2)
            return BAD_FILE("%s: expected two positive sizes, got %zu with %s", keys,
                            json_object_array_length(pair), show(size).chars);
    }
    return MIRCUDA_OK;
}

mircuda_status mc_json_choice(json_object *object, const char *keys, const char *choices,
                              int *value)
{
    json_object *field = NULL;
    TRY(mc_json_field(object, keys, json_type_string, &field));
    if (!field)
        return MIRCUDA_OK;
    const int place = mc_json_place(field, choices);
    if (place < 0)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s: %s is not supported; expected %s", keys,
                    show(field).chars, choices);
    if (value)
        *value = place;
    return MIRCUDA_OK;
}

int mc_json_place(json_object *value, const char *list)
{
    for (int place = 0; *list; place++)
        if (mc_json_is(value, next_word(&list).chars))
            return place;
    return -1;
}

bool mc_json_is(json_object *value, const char *word)
{
    return json_object_is_type(value, json_type_string) &&
           !strcasecmp(json_object_get_string(value), word);
}
