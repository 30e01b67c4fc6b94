#include "checkpoint/settings/settings.h"

#include "checkpoint/settings/keys.h"
#include "runtime/numbers.h"

// Where quantization settings may be, in order: a key of config.json, or a file beside it.
static const struct location {
    const char *key, *file;
    enum mc_method usual;
} locations[] = {
    {"quantization", NULL, MC_MLX},
    {"quantization_config", NULL, MC_MLX},
    {"compression_config", NULL, MC_COMPRESSED_TENSORS},
    {NULL, "quantize_config.json", MC_GPTQ},
    {NULL, "quant_config.json", MC_AWQ},
    {NULL, "hf_quant_config.json", MC_MODELOPT},
};

// The top level of config.json if it has `key`, or else a multimodal model's text_config, or NULL.
static json_object *section_with(const struct mc_settings *settings, const char *key)
{
    return json_object_object_get(settings->config, key)
               ? settings->config
               : json_object_object_get(settings->config, "text_config");
}

static mircuda_status load_location(struct mc_settings *settings, const struct location *location)
{
    if (location->file) {
        TRY(mc_json_load(settings->path.chars, MC_JSON_SETTINGS, &settings->side_file));
        settings->quantization = settings->side_file;
        return MIRCUDA_OK;
    }
    json_object *found = NULL;
    TRY(mc_json_field(section_with(settings, location->key), location->key, json_type_object,
                      &found));
    settings->quantization = found && json_object_object_length(found) ? found : NULL;
    return MIRCUDA_OK;
}

mircuda_status mc_settings_load(struct mc_settings *settings, const char *folder)
{
    const struct mc_path config = mc_path(folder, "config.json");
    TRY_IN(config.chars, mc_json_load(config.chars, MC_JSON_SETTINGS, &settings->config));
    for (size_t i = 0; i < COUNT_OF(locations) && !settings->quantization; i++) {
        settings->path = locations[i].file ? mc_path(folder, locations[i].file) : config;
        settings->usual = locations[i].usual;
        TRY_IN(settings->path.chars, load_location(settings, &locations[i]));
    }
    if (settings->side_file)
        return MIRCUDA_OK;
    // GPTQModel prefers this file, and transformers drops keys such as rotation from config.json.
    const struct mc_path side = mc_path(folder, "quantize_config.json");
    TRY_IN(side.chars, mc_json_load(side.chars, MC_JSON_SETTINGS, &settings->side_file));
    TRY_IN(side.chars, mc_keys_refuse(settings->side_file));
    return MIRCUDA_OK;
}

mircuda_status mc_settings_read(struct mc_settings *settings, const struct mc_tensors *tensors)
{
    if (!settings->quantization)
        return MIRCUDA_OK;
    const char *path = settings->path.chars;
    enum mc_method method = settings->usual;
    TRY_IN(path, mc_method_find(settings->quantization, &method));
    TRY_IN(path, mc_keys_check(settings->quantization, method, path));
    TRY_IN(path, mc_method_read(settings->quantization, method, tensors, &settings->rules));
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
