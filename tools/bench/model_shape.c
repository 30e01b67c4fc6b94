#include "bench/model_shape.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "command/command.h"
#include "verify/trial.h"

enum { MOST_HEADS = 256, WIDEST_LAYER = 1 << 18, MOST_WORDS = 1 << 20 };

struct reader {
    const char *path;
    mircuda_config *config;
};

#define EXPECT(condition, format, ...)                                                             \
    RETURN_IF_FAILED((condition) ? EXIT_OK : input_error("%s: " format, reader->path, __VA_ARGS__))
#define READ(call) EXPECT(!(call), "%s", mircuda_last_error())

static bool has(const struct reader *reader, const char *key)
{
    return mircuda_config_count(reader->config, key);
}

// The key may be absent if `*count` starts within the range.
static int read_count(const struct reader *reader, const char *key, int least, int most, int *count)
{
    int64_t value = *count;
    if (has(reader, key) || value < least)
        READ(mircuda_config_integer(reader->config, key, &value));
    EXPECT(value >= least && value <= most, "%s: expected %d to %d, got %" PRId64, key, least, most,
           value);
    *count = (int)value;
    return EXIT_OK;
}

static bool is_word(const struct reader *reader, const char *key, const char *word)
{
    const char *text;
    return !mircuda_config_string(reader->config, key, &text) && !strcasecmp(text, word);
}

// "qwen3" covers qwen3_moe too.
static bool is_family(const struct reader *reader, const char *family)
{
    const char *type;
    return !mircuda_config_string(reader->config, "model_type", &type) &&
           !strncmp(type, family, strlen(family));
}

// These two leave the value as it is if the key is absent.
static int read_flag(const struct reader *reader, const char *key, bool *flag)
{
    if (has(reader, key))
        READ(mircuda_config_bool(reader->config, key, flag));
    return EXIT_OK;
}

static int read_number(const struct reader *reader, const char *key, double most, double *number)
{
    if (has(reader, key))
        READ(mircuda_config_number(reader->config, key, number));
    EXPECT(*number >= 0 && *number <= most, "%s: expected 0 to %g, got %g", key, most, *number);
    return EXIT_OK;
}

static int refuse_other_blocks(const struct reader *reader)
{
    static const struct {
        const char *key, *meaning;
    } signs[] = {
        {"kv_lora_rank", "latent attention"},
        {"linear_num_key_heads", "linear attention"},
        {"linear_attn_alpha_factor", "linear attention"},
        {"o_lora_rank", "compressed attention"},
        {"index_topk_blocks", "sparse attention"},
        {"hybrid_override_pattern", "state-space layers"},
        {"mamba_d_state", "state-space layers"},
        {"global_head_dim", "heads that differ between blocks"},
    };
    for (size_t i = 0; i < sizeof signs / sizeof *signs; i++)
        EXPECT(!has(reader, signs[i].key), "%s: a model with %s is not supported", signs[i].key,
               signs[i].meaning);
    EXPECT(has(reader, "rms_norm_eps"), "%s is missing: a model without RMS norms is not supported",
           "rms_norm_eps");
    return EXIT_OK;
}

static int read_heads(const struct reader *reader, struct model_shape *shape)
{
    struct mircuda_attention_params *attention = &shape->attention;
    RETURN_IF_FAILED(read_count(reader, "num_attention_heads", 1, MOST_HEADS, &attention->heads));
    attention->kv_heads = attention->heads;
    attention->head_size = shape->hidden / attention->heads;
    RETURN_IF_FAILED(
        read_count(reader, "num_key_value_heads", 1, attention->heads, &attention->kv_heads));
    EXPECT(attention->heads % attention->kv_heads == 0,
           "num_key_value_heads: expected a divisor of the %d heads, got %d", attention->heads,
           attention->kv_heads);
    RETURN_IF_FAILED(read_count(reader, "head_dim", 1, WIDEST_LAYER, &attention->head_size));
    shape->attention_bias = is_family(reader, "qwen2");
    return read_flag(reader, has(reader, "qkv_bias") ? "qkv_bias" : "attention_bias",
                     &shape->attention_bias);
}

// Only what has a bearing on the time, so not the scale or the angles.
static int read_attention(const struct reader *reader, struct model_shape *shape)
{
    struct mircuda_attention_params *attention = &shape->attention;
    attention->qk_norm = is_family(reader, "qwen3") || is_family(reader, "gemma3");
    RETURN_IF_FAILED(read_flag(reader, "use_qk_norm", &attention->qk_norm));
    attention->norm_epsilon = (float)shape->norm_epsilon;
    attention->sinks_dtype = is_family(reader, "gpt_oss") ? MIRCUDA_BF16 : MIRCUDA_DTYPE_NONE;
    double rotated = 1, soft_cap = 0;
    RETURN_IF_FAILED(read_number(reader, "partial_rotary_factor", 1, &rotated));
    RETURN_IF_FAILED(read_number(reader, "rope_parameters.partial_rotary_factor", 1, &rotated));
    RETURN_IF_FAILED(read_number(reader, "attn_logit_softcapping", FLT_MAX, &soft_cap));
    attention->rotary_size = (int32_t)(rotated * attention->head_size);
    attention->soft_cap = (float)soft_cap;
    return EXIT_OK;
}

// Configs without `layer_types` say it by a pattern, in which every n-th block has no window, or by
// the first block that has one.
static int read_windows(const struct reader *reader, struct model_shape *shape)
{
    bool slides = !is_family(reader, "qwen");
    RETURN_IF_FAILED(read_flag(reader, "use_sliding_window", &slides));
    if (!slides)
        return EXIT_OK;
    int first = 0, pattern = is_family(reader, "gemma3") ? 6 : is_family(reader, "gemma2") ? 2 : 0;
    RETURN_IF_FAILED(read_count(reader, "sliding_window", 0, INT32_MAX, &shape->attention.window));
    RETURN_IF_FAILED(read_count(reader, "sliding_window_pattern", 0, MOST_BLOCKS, &pattern));
    RETURN_IF_FAILED(read_count(reader, "max_window_layers", 0, MOST_BLOCKS, &first));
    for (int i = 0; i < shape->blocks; i++) {
        char key[32];
        snprintf(key, sizeof key, "layer_types.%d", i);
        shape->has_window[i] = has(reader, key) ? is_word(reader, key, "sliding_attention")
                                                : i >= first && (!pattern || (i + 1) % pattern);
    }
    return EXIT_OK;
}

static int read_moe(const struct reader *reader, struct model_shape *shape)
{
    READ(mircuda_config_block(reader->config, &shape->moe));
    if (!shape->moe.routing.experts)
        return EXIT_OK;
    const int64_t width = shape->moe.width, shared_width = shape->moe.shared.down.inputs;
    EXPECT(width <= WIDEST_LAYER && shared_width >= 0 && shared_width <= WIDEST_LAYER,
           "expected experts of a width up to %d, got %" PRId64 " and a shared one of %" PRId64,
           WIDEST_LAYER, width, shared_width);
    int beside = 0, first = 0, step = 1;
    RETURN_IF_FAILED(read_count(reader, "shared_intermediate_size", 0, WIDEST_LAYER, &beside));
    EXPECT(!beside || shared_width, "%s: a model with an MLP beside its experts is not supported",
           "shared_intermediate_size");
    RETURN_IF_FAILED(read_count(reader, "first_k_dense_replace", 0, MOST_BLOCKS, &first));
    RETURN_IF_FAILED(read_count(reader, "decoder_sparse_step", 1, MOST_BLOCKS, &step));
    RETURN_IF_FAILED(read_count(reader, "interleave_moe_layer_step", 1, MOST_BLOCKS, &step));
    RETURN_IF_FAILED(read_count(reader, "moe_layer_start_index", 0, MOST_BLOCKS, &first));
    RETURN_IF_FAILED(read_count(reader, "moe_layer_interval", 1, MOST_BLOCKS, &step));
    for (int i = first; i < shape->blocks; i++) {
        char key[32];
        snprintf(key, sizeof key, "mlp_layer_types.%d", i);
        shape->is_moe[i] = (i + 1) % step == 0 && !is_word(reader, key, "dense");
    }

    for (int i = 0; i < mircuda_config_count(reader->config, "mlp_only_layers"); i++) {
        char key[32];
        int block = -1;
        snprintf(key, sizeof key, "mlp_only_layers.%d", i);
        RETURN_IF_FAILED(read_count(reader, key, 0, shape->blocks - 1, &block));
        shape->is_moe[block] = false;
    }
    for (int i = 0; i < shape->blocks; i++)
        shape->moe_blocks += shape->is_moe[i];
    return EXIT_OK;
}

static int read_dense(const struct reader *reader, struct model_shape *shape)
{
    const char *key = has(reader, "hidden_activation") ? "hidden_activation" : "hidden_act";
    const bool gelu = is_word(reader, key, "gelu_pytorch_tanh");
    EXPECT(gelu || !has(reader, key) || is_word(reader, key, "silu") ||
               is_word(reader, key, "swish"),
           "%s: expected silu, swish or gelu_pytorch_tanh", key);
    shape->dense_activation = gelu ? MIRCUDA_ACTIVATION_GELU_TANH : MIRCUDA_ACTIVATION_SILU;
    // Where Llama 4 has the first key, the second is the width of its experts.
    key = has(reader, "intermediate_size_mlp") ? "intermediate_size_mlp" : "intermediate_size";
    return read_count(reader, key, 1, WIDEST_LAYER, &shape->dense_width);
}

static int read_config(const struct reader *reader, struct model_shape *shape)
{
    RETURN_IF_FAILED(refuse_other_blocks(reader));
    RETURN_IF_FAILED(read_count(reader, "num_hidden_layers", 1, MOST_BLOCKS, &shape->blocks));
    RETURN_IF_FAILED(read_count(reader, "hidden_size", 1, WIDEST_LAYER, &shape->hidden));
    EXPECT(shape->hidden % 8 == 0, "hidden_size: expected a multiple of 8, got %d", shape->hidden);
    RETURN_IF_FAILED(read_count(reader, "vocab_size", 1, MOST_WORDS, &shape->vocabulary));
    READ(mircuda_config_number(reader->config, "rms_norm_eps", &shape->norm_epsilon));
    EXPECT(shape->norm_epsilon >= FLT_MIN && shape->norm_epsilon <= FLT_MAX,
           "rms_norm_eps: expected a positive finite number, got %g", shape->norm_epsilon);
    RETURN_IF_FAILED(read_heads(reader, shape));
    RETURN_IF_FAILED(read_attention(reader, shape));
    RETURN_IF_FAILED(read_windows(reader, shape));
    RETURN_IF_FAILED(read_moe(reader, shape));
    return shape->moe_blocks < shape->blocks ? read_dense(reader, shape) : EXIT_OK;
}

int model_shape_read(const char *path, struct model_shape *shape)
{
    *shape = (struct model_shape){.moe.struct_size = sizeof shape->moe};
    struct reader reader = {path};
    RETURN_IF_FAILED(exit_status(mircuda_config_open(path, &reader.config)));
    const int status = read_config(&reader, shape);
    mircuda_config_close(reader.config);
    return status;
}
