#include "checkpoint/settings.h"

#include "checkpoint/methods.h"
#include "runtime/numbers.h"

// Where quantization settings may be, in order: a key of config.json, or a file beside it.
static const struct place {
    const char *key, *file;
    enum mc_method usual;
} places[] = {
    {"quantization", NULL, MC_MLX},
    {"quantization_config", NULL, MC_MLX},
    {"compression_config", NULL, MC_COMPRESSED_TENSORS},
    {NULL, "quantize_config.json", MC_GPTQ},
    {NULL, "quant_config.json", MC_AWQ},
};

// The top level of config.json if it has `key`, or else a multimodal model's text_config, or NULL.
static json_object *section_with(const struct mc_settings *settings, const char *key)
{
    return json_object_object_get(settings->config, key)
               ? settings->config
               : json_object_object_get(settings->config, "text_config");
}

static mircuda_status read_place(struct mc_settings *settings, const struct place *place,
                                 const char *path)
{
    if (place->file) {
        TRY(mc_json_load(path, MC_JSON_SETTINGS, &settings->side_file));
        settings->quantization = settings->side_file;
    } else {
        json_object *found = NULL;
        TRY(mc_json_field(section_with(settings, place->key), place->key, json_type_object,
                          &found));
        settings->quantization = found && json_object_object_length(found) ? found : NULL;
    }
    return settings->quantization
               ? mc_method_read(settings->quantization, place->usual, &settings->rules)
               : MIRCUDA_OK;
}

mircuda_status mc_settings_read(struct mc_settings *settings, const char *folder)
{
    const struct mc_path config = mc_path(folder, "config.json");
    TRY_IN(config.chars, mc_json_load(config.chars, MC_JSON_SETTINGS, &settings->config));
    for (size_t i = 0; i < COUNT_OF(places) && !settings->quantization; i++) {
        const struct mc_path path = places[i].file ? mc_path(folder, places[i].file) : config;
        TRY_IN(path.chars, read_place(settings, &places[i], path.chars));
    }
    return MIRCUDA_OK;
}

void mc_settings_free(struct mc_settings *settings)
{
    mc_rules_free(&settings->rules);
    json_object_put(settings->config);
    json_object_put(settings->side_file);
}

mircuda_dtype mc_settings_dtype(const struct mc_settings *settings)
{
    static const char *const keys[] = {"dtype", "torch_dtype"};
    static const char *const names[] = {
        [MIRCUDA_BF16] = "bfloat16", [MIRCUDA_F16] = "float16", [MIRCUDA_F32] = "float32"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        json_object *name = json_object_object_get(section_with(settings, keys[i]), keys[i]);
        for (mircuda_dtype dtype = MIRCUDA_BF16; dtype <= MIRCUDA_F32; dtype++)
            if (mc_json_is(name, names[dtype]))
                return dtype;
    }
    return MIRCUDA_DTYPE_NONE;
}

const char *mc_settings_base_name(const struct mc_settings *settings)
{
    json_object *name = json_object_object_get(settings->quantization, "model_file_base_name");
    return json_object_is_type(name, json_type_string) ? json_object_get_string(name) : NULL;
}
