// The lists follow GPTQModel 7.7, AutoAWQ 0.2.9, auto-round 0.16, compressed-tensors 0.21, mlx-lm
// 0.32, ModelOpt 0.49, Quark 0.13 and transformers 5.17, with the keys that their earlier releases
// and AutoGPTQ wrote.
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
    "expert_dtype|moe_quant_algo|"
    // What the tensors show.
    "zero_point|scale_dtype|lm_head|modules_to_not_convert|modules_to_convert|ignored_layers|"
    "modules_in_block_to_quantize|block_name_to_quantize|to_quant_block_names|quant_block_list|"
    "quant_algo|quantized_layers|config_groups|ignore|exclude_modules|"
    // How activations or the attention's cache may be rounded.
    "act_data_type|act_dynamic|act_group_size|act_sym|activation|static_kv_dtype|"
    "static_kv_granularity|static_attention_dtype|static_attention_granularity|kv_cache_quant_algo|"
    "kv_cache_scheme|"
    // How the codes were found.
    "damp_percent|damp_auto_increment|true_sequential|mse|act_group_aware|gptaq|foem|v2|v2_alpha|"
    "hessian|fallback|failsafe|smooth|smoother|preprocessors|weight_only|moe|mock_quantization|"
    "scale_search_chunked_activations|amp|batch_size|dataset|iters|lr|minmax_lr|nsamples|seqlen|"
    "enable_minmax_tuning|enable_norm_bias_tuning|enable_quanted_input|gradient_accumulate_steps|"
    "model_free|tokenizer|pad_token_id|model_seqlen|module_name_preceding_first_block|"
    // By what, and on which machine.
    "uri|provider|producer|autoround_version|model_name_or_path|telemetry|pack_impl|gc_mode|"
    "offload_to_disk|offload_to_disk_path|wait_for_submodule_finalizers|low_gpu_mem_usage|"
    "auto_forward_data_parallel|vram_strategy|dense_vram_strategy|dense_vram_strategy_devices|"
    "moe_vram_strategy|moe_vram_strategy_devices|cache_block_outputs|"
    // For other libraries' kernels.
    "dequantize|max_input_length|use_cuda_fp16|use_exllama|disable_exllama|exllama_config|do_fuse|"
    "fuse_max_seq_len|modules_to_fuse";

enum level {
    FLAT,
    MLX,
    MLX_LAYER,
    CT,
    CT_GROUP,
    CT_NUMBERS,
    CT_SPARSITY,
    MODELOPT,
    QUARK,
    QUARK_EXPORT,
    QUARK_LAYER,
    QUARK_NUMBERS,
    BITSANDBYTES
};

static const enum level tops[] = {[MC_COMPRESSED_TENSORS] = CT,
                                  [MC_MODELOPT] = MODELOPT,
                                  [MC_QUARK] = QUARK,
                                  [MC_BITSANDBYTES] = BITSANDBYTES,
                                  [MC_MLX] = MLX};

static const char *const known[] = {
    [FLAT] = flat_keys,
    [MLX] = "bits|group_size|mode|lm_head",
    [MLX_LAYER] = "bits|group_size|mode|global_scale",
    [CT] = "quant_method|format|config_groups|ignore|sparsity_config|version|quantization_status|"
           "global_compression_ratio|kv_cache_scheme|attention_input_activations|provider",
    [CT_GROUP] = "targets|format|weights|input_activations|output_activations",
    [CT_NUMBERS] = "num_bits|type|symmetric|strategy|group_size|block_structure|actorder|dynamic|"
                   "scale_dtype|zp_dtype|observer|observer_kwargs",
    [CT_SPARSITY] = "format|targets|ignore|global_sparsity|sparsity_structure|"
                    "registry_requires_subclass",
    [MODELOPT] = "quant_method|quant_library|producer|quantization|quant_algo|group_size|"
                 "quantized_layers|config_groups|ignore|exclude_modules|has_zero_point|"
                 "pre_quant_scale|lora_rank|kv_cache_quant_algo|kv_cache_scheme|"
                 "kv_cache_quantized_layers|kv_cache_schema_version|kv_cache_deployment_supported",
    [QUARK] = "quant_method|global_quant_config|layer_quant_config|layer_type_quant_config|exclude|"
              "export|algo_config|quant_mode|version|kv_cache_quant_config|kv_cache_post_rope|"
              "softmax_quant_spec",
    [QUARK_EXPORT] = "weight_format|pack_method|weight_merge_groups|kv_cache_group|min_kv_scale",
    [QUARK_LAYER] = "weight|bias|input_tensors|output_tensors|target_device",
    [QUARK_NUMBERS] = "dtype|qscheme|group_size|block_size|ch_axis|symmetric|is_dynamic|"
                      "is_scale_quant|scale_format|scale_type|scale_calculation_mode|round_method|"
                      "zero_point_type|mx_element_dtype|observer_cls|enable_buffer_reuse|"
                      "max_input_numel",
    [BITSANDBYTES] = "quant_method|load_in_4bit|load_in_8bit|_load_in_4bit|_load_in_8bit|"
                     "bnb_4bit_compute_dtype|bnb_4bit_quant_storage|bnb_4bit_quant_type|"
                     "bnb_4bit_use_double_quant|llm_int8_enable_fp32_cpu_offload|"
                     "llm_int8_has_fp16_weight|llm_int8_skip_modules|llm_int8_threshold",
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
    {MODELOPT, MODELOPT, "quantization"},
    {MODELOPT, MODELOPT, "quantized_layers", true},
    {QUARK, QUARK_EXPORT, "export"},
    {QUARK, QUARK_LAYER, "global_quant_config"},
    {QUARK, QUARK_LAYER, "layer_quant_config|layer_type_quant_config", true},
    {QUARK_LAYER, QUARK_NUMBERS, "weight"},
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
    const mircuda_status status = walk(settings, tops[method], false, unknown);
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
