// The lists follow GPTQModel 7.7, AutoAWQ 0.2.9, auto-round 0.16, compressed-tensors 0.21, mlx-lm
// 0.32 and transformers 5.17, with the keys that their earlier releases and AutoGPTQ wrote.
#include "checkpoint/settings/keys.h"

#include <string.h>

#include "runtime/numbers.h"

static const struct {
    const char *keys, *meaning;
} refused[] = {
    {"rotation|rotation_config|spinquant_config|hadamard_config|transform_config",
     "it transforms the layers' inputs or outputs"},
    {"adapter", "it adds a low-rank product to the layers"},
    {"super_bits|super_group_size|sub_block_structure|scale_block_structure|global_scale",
     "it gives the scales a second level"},
    {"moe_sparsity_config", "it removes or replaces experts"},
};

// GPTQModel, AutoAWQ, auto-round and transformers write one another's formats, and so share keys.
static const char flat_keys[] =
    // Read.
    "bits|group_size|sym|data_type|act_bits|desc_act|static_groups|quant_method|method|format|"
    "checkpoint_format|version|backend|packing_format|pack_dtype|is_marlin_format|w_bit|wbits|"
    "q_group_size|groupsize|fmt|scale_fmt|activation_scheme|weight_block_size|weight_scale_method|"
    "weight_scale_semantics|dynamic|extra_config|meta|quantizer|model_file_base_name|"
    // What the tensors show.
    "zero_point|scale_dtype|lm_head|modules_to_not_convert|modules_to_convert|ignored_layers|"
    "modules_in_block_to_quantize|block_name_to_quantize|to_quant_block_names|quant_block_list|"
    // How activations or the attention's cache may be rounded.
    "act_data_type|act_dynamic|act_group_size|act_sym|activation|static_kv_dtype|"
    "static_kv_granularity|static_attention_dtype|static_attention_granularity|"
    // How the codes were found.
    "damp_percent|damp_auto_increment|true_sequential|mse|act_group_aware|gptaq|foem|v2|v2_alpha|"
    "hessian|fallback|failsafe|smooth|smoother|preprocessors|weight_only|moe|mock_quantization|"
    "scale_search_chunked_activations|amp|batch_size|dataset|iters|lr|minmax_lr|nsamples|seqlen|"
    "enable_minmax_tuning|enable_norm_bias_tuning|enable_quanted_input|gradient_accumulate_steps|"
    "model_free|tokenizer|pad_token_id|model_seqlen|module_name_preceding_first_block|"
    // By what, and on which machine.
    "uri|provider|autoround_version|model_name_or_path|telemetry|pack_impl|gc_mode|"
    "offload_to_disk|offload_to_disk_path|wait_for_submodule_finalizers|low_gpu_mem_usage|"
    "auto_forward_data_parallel|vram_strategy|dense_vram_strategy|dense_vram_strategy_devices|"
    "moe_vram_strategy|moe_vram_strategy_devices|cache_block_outputs|"
    // For other libraries' kernels.
    "dequantize|max_input_length|use_cuda_fp16|use_exllama|disable_exllama|exllama_config|do_fuse|"
    "fuse_max_seq_len|modules_to_fuse";

enum level { FLAT, MLX, MLX_LAYER, CT, CT_GROUP, CT_NUMBERS, CT_SPARSITY };

static const char *const known[] = {
    [FLAT] = flat_keys,
    [MLX] = "bits|group_size|mode|lm_head",
    [MLX_LAYER] = "bits|group_size|mode",
    [CT] = "quant_method|format|config_groups|ignore|sparsity_config|version|quantization_status|"
           "global_compression_ratio|kv_cache_scheme|attention_input_activations|provider",
    [CT_GROUP] = "targets|format|weights|input_activations|output_activations",
    [CT_NUMBERS] = "num_bits|type|symmetric|strategy|group_size|block_structure|actorder|dynamic|"
                   "scale_dtype|zp_dtype|observer|observer_kwargs",
    [CT_SPARSITY] = "format|targets|ignore|global_sparsity|sparsity_structure|"
                    "registry_requires_subclass",
};

// Keys that hold further settings: directly, or in entries under names of the writer's choice.
static const struct nesting {
    enum level outer, inner;
    const char *keys;
    bool entries;
} nestings[] = {
    {FLAT, FLAT, "meta"},
    {FLAT, FLAT, "dynamic|extra_config", true},
    {CT, CT_GROUP, "config_groups", true},
    {CT, CT_SPARSITY, "sparsity_config"},
    {CT, CT_NUMBERS, "kv_cache_scheme|attention_input_activations"},
    {CT_GROUP, CT_NUMBERS, "weights|input_activations|output_activations"},
};

static bool is_object(json_object *value)
{
    return json_object_is_type(value, json_type_object);
}

// Writers say "off" with null, false, 0, or an empty string, list or object.
static bool is_on(json_object *value)
{
    if (json_object_is_type(value, json_type_array))
        return json_object_array_length(value);
    return is_object(value) ? json_object_object_length(value) : json_object_get_boolean(value);
}

// NULL unless the key is one to refuse.
static const char *meaning_of(const char *key)
{
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        if (mc_listed(refused[i].keys, key))
            return refused[i].meaning;
    return NULL;
}

static mircuda_status refuse(const char *key, json_object *value)
{
    return is_on(value) && meaning_of(key)
               ? FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s is not supported: %s", key, meaning_of(key))
               : MIRCUDA_OK;
}

mircuda_status mc_keys_refuse(json_object *object)
{
    if (!object)
        return MIRCUDA_OK;
    json_object_object_foreach(object, key, value)
    {
        TRY(refuse(key, value));
    }
    return MIRCUDA_OK;
}

// Among MLX's own keys stand the paths of modules, which may have any name.
static bool is_mlx_path(const char *key, json_object *value)
{
    return mc_json_has(value, known[MLX_LAYER]) ||
           (json_object_is_type(value, json_type_boolean) && (strchr(key, '.') || !is_on(value)));
}

// `unknown` collects the keys to warn of.
// NOLINTNEXTLINE(misc-no-recursion): the parser has limited the depth
static mircuda_status walk(json_object *object, enum level level, bool entries,
                           json_object *unknown)
{
    if (!is_object(object))
        return MIRCUDA_OK;
    json_object_object_foreach(object, key, value)
    {
        if (entries || (level == MLX && is_mlx_path(key, value))) {
            TRY_IN(key, walk(value, entries ? level : MLX_LAYER, false, unknown));
        } else if (value && !mc_listed(known[level], key)) {
            TRY(refuse(key, value));
            if (!meaning_of(key) && json_object_object_add(unknown, key, NULL))
                return OUT_OF_MEMORY;
        } else if (is_object(value)) {
            for (const struct nesting *in = nestings; in < nestings + COUNT_OF(nestings); in++)
                if (in->outer == level && mc_listed(in->keys, key))
                    TRY_IN(key, walk(value, in->inner, in->entries, unknown));
        }
    }
    return MIRCUDA_OK;
}

mircuda_status mc_keys_check(json_object *settings, enum mc_method method, const char *path)
{
    json_object *unknown = json_object_new_object();
    if (!unknown)
        return OUT_OF_MEMORY;
    const enum level top = method == MC_MLX ? MLX : method == MC_COMPRESSED_TENSORS ? CT : FLAT;
    const mircuda_status status = walk(settings, top, false, unknown);
    json_object_object_foreach(unknown, key, nothing)
    {
        (void)nothing;
        mc_log(MIRCUDA_LOG_WARNING,
               "%s: skipping the unknown quantization setting \"%.200s\"; if it changes the "
               "mathematics, results will be wrong",
               path, key);
    }
    json_object_put(unknown);
    return status;
}
