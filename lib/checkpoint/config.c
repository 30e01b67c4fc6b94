// A mircuda_config is the file's JSON object, or one of GGUF keys, under another name.
#include "mircuda/config.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/model.h"
#include "checkpoint/tensors.h"

mircuda_status mircuda_config_open(const char *path, mircuda_config **config)
{
    REQUIRE_GIVEN(config);
    *config = NULL;
    REQUIRE_GIVEN(path);
    const struct mc_path inside = mc_path(path, "config.json");
    const char *file = mc_is_folder(path) ? inside.chars : path;
    json_object *root;
    TRY_IN(file, mc_json_load(file, MC_JSON_SETTINGS, &root));
    *config = (mircuda_config *)root;
    return root ? MIRCUDA_OK : BAD_FILE("%s: no such file", file);
}

void mircuda_config_close(mircuda_config *config)
{
    json_object_put((json_object *)config);
}

static json_object *step_into(json_object *value, const char *step)
{
    char *end;
    const size_t index = strtoul(step, &end, 10);
    return json_object_is_type(value, json_type_array) && isdigit(*step) && !*end
               ? json_object_array_get_idx(value, index)
               : json_object_object_get(value, step);
}

// GGUF's keys have dots of their own, so the first step is the longest that there is.
static json_object *follow(json_object *object, const char *key)
{
    struct mc_name path = mc_name("%s", key);
    json_object *value;
    char *dot = NULL;
    while (!(value = json_object_object_get(object, path.chars)) &&
           (dot = strrchr(path.chars, '.')))
        *dot = 0;
    if (!value || !dot)
        return value;
    path = mc_name("%s", key + (dot - path.chars) + 1);
    for (char *rest = path.chars; rest && value;)
        value = step_into(value, strsep(&rest, "."));
    return value;
}

static json_object *find(const mircuda_config *config, const char *key)
{
    json_object *root = (json_object *)config;
    json_object *own = follow(json_object_object_get(root, "text_config"), key);
    return own ? own : follow(root, key + (*key == '.'));
}

const char *mircuda_config_key(const mircuda_config *config, int64_t index)
{
    if (!config)
        return NULL;
    json_object_object_foreach((json_object *)config, key, value)
    {
        (void)value;
        if (!index--)
            return key;
    }
    return NULL;
}

int64_t mircuda_config_count(const mircuda_config *config, const char *key)
{
    json_object *found = key ? find(config, key) : NULL;
    return json_object_is_type(found, json_type_array) ? (int64_t)json_object_array_length(found)
                                                       : found != NULL;
}

static mircuda_status expect(const mircuda_config *config, const char *key, json_type type,
                             const void *value, json_object **found)
{
    REQUIRE_GIVEN(key);
    REQUIRE_GIVEN(value);
    *found = find(config, key);
    return mc_json_expect(key, *found, type);
}

mircuda_status mircuda_config_number(const mircuda_config *config, const char *key, double *value)
{
    json_object *found;
    TRY(expect(config, key, json_type_double, value, &found));
    *value = json_object_get_double(found);
    return MIRCUDA_OK;
}

mircuda_status mircuda_config_integer(const mircuda_config *config, const char *key, int64_t *value)
{
    json_object *found;
    TRY(expect(config, key, json_type_int, value, &found));
    if (fabs(json_object_get_double(found)) >= 0x1p63) // json-c would clamp it
        return BAD_FILE("%s: expected a 64-bit integer, got %g", key,
                        json_object_get_double(found));
    *value = json_object_get_int64(found);
    return MIRCUDA_OK;
}

mircuda_status mircuda_config_bool(const mircuda_config *config, const char *key, bool *value)
{
    json_object *found;
    TRY(expect(config, key, json_type_boolean, value, &found));
    *value = json_object_get_boolean(found);
    return MIRCUDA_OK;
}

mircuda_status mircuda_config_string(const mircuda_config *config, const char *key,
                                     const char **value)
{
    json_object *found;
    TRY(expect(config, key, json_type_string, value, &found));
    *value = json_object_get_string(found);
    return MIRCUDA_OK;
}

mircuda_status mircuda_config_block(const mircuda_config *config, struct mircuda_block *block)
{
    struct mc_model model;
    TRY(mc_model_read((json_object *)config, true, &model));
    return WRITE_PARAMS(block, model.block);
}
