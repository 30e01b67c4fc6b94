#include "bench/model_shape.h"

#include <sys/stat.h>

#include "command/command.h"
#include "runtime/numbers.h"

enum { MOST_HEADS = 512, WIDEST_HEAD = 512, WIDEST_LAYER = 1 << 18 };

static mircuda_status refuse_other_blocks(json_object *config)
{
    static const struct {
        const char *key, *meaning;
    } signs[] = {
        {"kv_lora_rank", "latent attention"},
        {"linear_num_key_heads", "linear attention"},
        {"hybrid_override_pattern", "state-space layers"},
        {"mamba_d_state", "state-space layers"},
        {"global_head_dim", "heads that differ between blocks"},
    };
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (json_object_object_get(config, signs[i].key))
            return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s: a model with %s is not supported",
                        signs[i].key, signs[i].meaning);
    if (!json_object_object_get(config, "rms_norm_eps"))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "rms_norm_eps is missing: a model without RMS norms is not supported");
    return MIRCUDA_OK;
}

static mircuda_status read_attention(json_object *config, struct model_shape *shape)
{
    shape->heads = MC_REQUIRED;
    TRY(mc_json_count(config, "num_attention_heads", 1, MOST_HEADS, &shape->heads));
    shape->kv_heads = shape->heads;
    shape->head_width = shape->hidden / shape->heads;
    TRY(mc_json_count(config, "num_key_value_heads", 1, shape->heads, &shape->kv_heads));
    REQUIRE(shape->heads % shape->kv_heads == 0,
            "num_key_value_heads: expected a divisor of the %d heads, got %d", shape->heads,
            shape->kv_heads);
    TRY(mc_json_count(config, "head_dim", 1, WIDEST_HEAD, &shape->head_width));
    json_object *type = json_object_object_get(config, "model_type");
    shape->attention_bias = mc_json_is(type, "qwen2") || mc_json_is(type, "qwen2_moe");
    return mc_json_bool(config, "attention_bias|qkv_bias", &shape->attention_bias);
}

static mircuda_status read_mixture(json_object *config, struct model_shape *shape)
{
    int experts = 0, first = 0, step = 1;
    TRY(mc_json_int(config, MC_EXPERTS_KEYS, &experts));
    if (!experts)
        return MIRCUDA_OK;
    TRY(mc_model_read(config, &shape->mixture));
    REQUIRE(shape->mixture.width <= WIDEST_LAYER && shape->mixture.shared_width >= 0 &&
                shape->mixture.shared_width <= WIDEST_LAYER,
            "expected experts of a width up to %d, got %d and a shared one of %" PRId64,
            WIDEST_LAYER, shape->mixture.width, shape->mixture.shared_width);
    TRY(mc_json_count(config, "first_k_dense_replace", 0, MOST_BLOCKS, &first));
    TRY(mc_json_count(config, "decoder_sparse_step|interleave_moe_layer_step", 1, MOST_BLOCKS,
                      &step));
    for (int i = first; i < shape->blocks; i++)
        shape->is_mixture[i] = (i + 1) % step == 0;

    json_object *dense = NULL;
    TRY(mc_json_field(config, "mlp_only_layers", json_type_array, &dense));
    for (size_t i = 0; dense && i < json_object_array_length(dense); i++) {
        json_object *item = json_object_array_get_idx(dense, i);
        TRY(mc_json_expect("mlp_only_layers", item, json_type_int));
        const int block = json_object_get_int(item);
        REQUIRE(block >= 0 && block < shape->blocks, "mlp_only_layers: expected 0 to %d, got %d",
                shape->blocks - 1, block);
        shape->is_mixture[block] = false;
    }
    for (int i = 0; i < shape->blocks; i++)
        shape->mixture_blocks += shape->is_mixture[i];
    return MIRCUDA_OK;
}

static mircuda_status read_dense(json_object *config, struct model_shape *shape)
{
    // Where Llama 4 has the first key, the second is the width of its experts.
    const char *width = json_object_object_get(config, "intermediate_size_mlp")
                            ? "intermediate_size_mlp"
                            : "intermediate_size";
    shape->dense_width = MC_REQUIRED;
    TRY(mc_json_count(config, width, 1, WIDEST_LAYER, &shape->dense_width));
    const char *activation =
        json_object_object_get(config, "hidden_activation") ? "hidden_activation" : "hidden_act";
    int choice = 0;
    TRY(mc_json_choice(config, activation, "silu|swish|gelu_pytorch_tanh", &choice));
    shape->dense_activation = choice < 2 ? MIRCUDA_ACTIVATION_SILU : MIRCUDA_ACTIVATION_GELU_TANH;
    return MIRCUDA_OK;
}

static mircuda_status read_config(json_object *config, struct model_shape *shape)
{
    if (!config)
        return BAD_FILE("no such file");
    TRY(mc_json_field(config, "text_config", json_type_object, &config));
    TRY(refuse_other_blocks(config));
    shape->blocks = shape->hidden = MC_REQUIRED;
    TRY(mc_json_count(config, "num_hidden_layers", 1, MOST_BLOCKS, &shape->blocks));
    TRY(mc_json_count(config, "hidden_size", 1, WIDEST_LAYER, &shape->hidden));
    REQUIRE(shape->hidden % 8 == 0, "hidden_size: expected a multiple of 8, got %d", shape->hidden);
    TRY(mc_json_positive(config, "rms_norm_eps", &shape->norm_epsilon));
    TRY(read_attention(config, shape));
    TRY(read_mixture(config, shape));
    return shape->mixture_blocks < shape->blocks ? read_dense(config, shape) : MIRCUDA_OK;
}

int model_shape_read(const char *path, struct model_shape *shape)
{
    *shape = (struct model_shape){0};
    struct stat entry;
    const struct mc_path inside = mc_path(path, "config.json");
    const char *file = !stat(path, &entry) && S_ISDIR(entry.st_mode) ? inside.chars : path;
    json_object *config;
    mircuda_status status = mc_json_load(file, MC_JSON_SETTINGS, &config);
    if (!status)
        status = read_config(config, shape);
    json_object_put(config);
    return status ? input_error("%s: %s", file, model_reader_error()) : EXIT_OK;
}
