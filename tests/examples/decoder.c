#include "examples/decoder.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "command/save.h"
#include "reference/attention.h"
#include "support/testing.h"
#include "verify/moe.h"

enum { BLOCKS = 2, HIDDEN = 128, WIDTH = 192, HEADS = 4, KV_HEADS = 2, SIZE = 64, EXPERTS = 2 };
enum { TOKENS = DECODER_POSITIONS, MOST_TENSORS = 128, NAME_BYTES = 80 };

// Every token takes both experts, so that no rounding can change the routing.
static const char *const configs[] = {
    [LLAMA] = "\"model_type\": \"llama\", \"rope_theta\": 100, \"rope_scaling\": {\"rope_type\": "
              "\"llama3\", \"factor\": 8, \"low_freq_factor\": 1, \"high_freq_factor\": 4, "
              "\"original_max_position_embeddings\": 32}",
    [QWEN3_MOE] = "\"model_type\": \"qwen3_moe\", \"rope_parameters\": {\"rope_theta\": 100}, "
                  "\"tie_word_embeddings\": true, \"num_experts\": 2, \"num_experts_per_tok\": 2, "
                  "\"moe_intermediate_size\": 192, \"mlp_only_layers\": [0]",
};
static const float epsilon = 1e-3f;

static struct {
    struct mircuda_tensor tensors[MOST_TENSORS];
    char names[MOST_TENSORS][NAME_BYTES];
    int count;
} file;

#define IN_BLOCK(block, part) in_block((char[NAME_BYTES]){0}, block, part)
static const char *in_block(char *name, int block, const char *part)
{
    snprintf(name, NAME_BYTES, "model.layers.%d.%s", block, part);
    return name;
}

static void add_tensor(const char *module, const char *role, struct mircuda_tensor tensor)
{
    if (!tensor.data)
        return;
    snprintf(file.names[file.count], NAME_BYTES, "%.70s.%s", module, role);
    tensor.name = file.names[file.count];
    file.tensors[file.count++] = tensor;
}

static void add_matrix(const char *module, int inputs, int outputs, bool quantized)
{
    const struct mircuda_matrix matrix = random_matrix(
        &(struct random_recipe){quantized ? MIRCUDA_FORMAT_MLX_AFFINE : MIRCUDA_FORMAT_PLAIN, 4,
                                inputs, outputs, 64, MIRCUDA_F16, .seed = file.count});
    add_tensor(module, "weight", matrix.codes);
    add_tensor(module, "scales", matrix.scales);
    add_tensor(module, "biases", matrix.offsets);
}

static void add_norm(const char *module, int length)
{
    add_tensor(module, "weight", random_vector(MIRCUDA_F16, length, 1, 0.5, file.count));
}

static void add_feed_forward(const char *module)
{
    static const char *const parts[] = {"gate_proj", "up_proj", "down_proj"};
    for (int i = 0; i < 3; i++) {
        char name[NAME_BYTES];
        snprintf(name, sizeof name, "%.60s.%s", module, parts[i]);
        add_matrix(name, i < 2 ? HIDDEN : WIDTH, i < 2 ? WIDTH : HIDDEN, true);
    }
}

static bool has_experts(enum decoder decoder, int block)
{
    return decoder == QWEN3_MOE && block == 1;
}

static void add_block(enum decoder decoder, int block)
{
    add_norm(IN_BLOCK(block, "input_layernorm"), HIDDEN);
    add_matrix(IN_BLOCK(block, "self_attn.q_proj"), HIDDEN, HEADS * SIZE, true);
    add_matrix(IN_BLOCK(block, "self_attn.k_proj"), HIDDEN, KV_HEADS * SIZE, true);
    add_matrix(IN_BLOCK(block, "self_attn.v_proj"), HIDDEN, KV_HEADS * SIZE, true);
    add_matrix(IN_BLOCK(block, "self_attn.o_proj"), HEADS * SIZE, HIDDEN, true);
    add_norm(IN_BLOCK(block, "post_attention_layernorm"), HIDDEN);
    if (decoder == QWEN3_MOE) {
        add_norm(IN_BLOCK(block, "self_attn.q_norm"), SIZE);
        add_norm(IN_BLOCK(block, "self_attn.k_norm"), SIZE);
    }
    if (has_experts(decoder, block)) {
        add_matrix(IN_BLOCK(block, "mlp.gate"), HIDDEN, EXPERTS, false);
        add_feed_forward(IN_BLOCK(block, "mlp.experts.0"));
        add_feed_forward(IN_BLOCK(block, "mlp.experts.1"));
    } else {
        add_feed_forward(IN_BLOCK(block, "mlp"));
    }
}

void write_decoder(enum decoder decoder, const char *settings)
{
    mkdir("decoder", 0777);
    FILE *config = fopen("decoder/config.json", "w");
    if (!config)
        stop_test("cannot write decoder/config.json");
    fprintf(config,
            "{\"num_hidden_layers\": %d, \"hidden_size\": %d, \"intermediate_size\": %d, "
            "\"num_attention_heads\": %d, \"num_key_value_heads\": %d, \"head_dim\": %d, "
            "\"vocab_size\": %d, \"rms_norm_eps\": %g, "
            "\"quantization\": {\"bits\": 4, \"group_size\": 64}, %s%s}",
            BLOCKS, HIDDEN, WIDTH, HEADS, KV_HEADS, SIZE, DECODER_VOCABULARY, epsilon,
            configs[decoder], settings);
    assert_int_equal(fclose(config), 0);

    add_matrix("model.embed_tokens", HIDDEN, DECODER_VOCABULARY, decoder == QWEN3_MOE);
    for (int block = 0; block < BLOCKS; block++)
        add_block(decoder, block);
    add_norm("model.norm", HIDDEN);
    if (decoder == LLAMA)
        add_matrix("lm_head", HIDDEN, DECODER_VOCABULARY, false);
    assert_int_equal(save_tensors("decoder/model.safetensors", file.tensors, file.count), 0);
    while (file.count)
        free((void *)file.tensors[--file.count].data);
}

static mircuda_checkpoint *checkpoint;

static struct mircuda_tensor tensor_of(const char *name)
{
    struct mircuda_tensor tensor;
    assert_ok(mircuda_checkpoint_tensor(checkpoint, name, &tensor));
    return tensor;
}

static struct mircuda_matrix matrix_of(const char *name)
{
    struct mircuda_matrix matrix = {sizeof matrix};
    assert_ok(mircuda_checkpoint_matrix(checkpoint, name, &matrix));
    return matrix;
}

// Frees the values.
static void round_into(void *array, struct reference_value *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        element_store(array, MIRCUDA_F16, i, values[i].exact);
    free(values);
}

// With `up` it is a gated pair. Without a norm it adds to the output.
static void project(const char *name, const char *up, const char *norm, const void *input,
                    void *output)
{
    const struct mircuda_matrix matrices[] = {matrix_of(name), matrix_of(up ? up : name)};
    round_into(
        output,
        reference_linear(
            mircuda_weights_params({matrices, up ? matrices + 1 : NULL}, .gated = up),
            mircuda_linear_params(.input_dtype = MIRCUDA_F16,
                                  .activation = up ? MIRCUDA_ACTIVATION_SILU : 0, .residual = !norm,
                                  .rms_norm = norm, .norm_epsilon = epsilon),
            mircuda_linear_call(.tokens = TOKENS, .input = input, .residual = norm ? NULL : output,
                                .norm_weight = norm ? tensor_of(norm).data : NULL),
            NULL, matrices->outputs),
        TOKENS * matrices->outputs);
}

static double frequency_of(enum decoder decoder, int pair)
{
    const double frequency = pow(100, -2.0 * pair / SIZE), wavelength = 2 * M_PI / frequency;
    if (decoder != LLAMA || wavelength < 32.0 / 4)
        return frequency;
    const double smooth = wavelength > 32 ? 0 : (32 / wavelength - 1) / (4 - 1);
    return (1 - smooth) * frequency / 8 + smooth * frequency;
}

// All tokens are new ones of one sequence, so no cache is read.
static void attend(enum decoder decoder, int block, const void *state, uint16_t *output)
{
    static uint16_t q[TOKENS * HEADS * SIZE], k[TOKENS * KV_HEADS * SIZE],
        v[TOKENS * KV_HEADS * SIZE];
    const char *norm = IN_BLOCK(block, "input_layernorm.weight");
    project(IN_BLOCK(block, "self_attn.q_proj"), NULL, norm, state, q);
    project(IN_BLOCK(block, "self_attn.k_proj"), NULL, norm, state, k);
    project(IN_BLOCK(block, "self_attn.v_proj"), NULL, norm, state, v);
    float angles[TOKENS][2][SIZE / 2];
    for (int token = 0; token < TOKENS; token++)
        for (int pair = 0; pair < SIZE / 2; pair++) {
            angles[token][0][pair] = cos(token * frequency_of(decoder, pair));
            angles[token][1][pair] = sin(token * frequency_of(decoder, pair));
        }
    const bool normed = decoder == QWEN3_MOE;
    const struct reference_attention attention = {
        mircuda_attention_params(MIRCUDA_F16, HEADS, KV_HEADS, SIZE, TOKENS, .qk_norm = normed,
                                 .norm_epsilon = epsilon, .rotary_size = SIZE),
        mircuda_attention_call(
            1, TOKENS, q, k, v, .lengths = &(int32_t){TOKENS}, .page_size = TOKENS,
            .angles = angles, .angle_rows = TOKENS,
            .query_norm_weight =
                normed ? tensor_of(IN_BLOCK(block, "self_attn.q_norm.weight")).data : NULL,
            .key_norm_weight =
                normed ? tensor_of(IN_BLOCK(block, "self_attn.k_norm.weight")).data : NULL)};
    struct reference_value *values = allocate(TOKENS * HEADS * SIZE, sizeof *values);
    for (int i = 0; i < TOKENS * HEADS; i++)
        reference_attend(&attention, i / HEADS, i % HEADS, values + i * SIZE);
    round_into(output, values, TOKENS * HEADS * SIZE);
}

static void mix_experts(int index, const char *norm, void *state)
{
    struct reference_block block;
    assert_ok(block_read(checkpoint, IN_BLOCK(index, "mlp"), &block));
    block.norm_weight = tensor_of(norm);
    block.common.norm_epsilon = epsilon;
    struct reference_moe result =
        reference_moe(&block, mircuda_moe_params(.dtype = MIRCUDA_F16, .residual = true),
                      mircuda_moe_call(TOKENS, .input = state, .residual = state));
    round_into(state, result.output, TOKENS * HIDDEN);
    reference_route_free(&result.route);
    free(block.experts);
}

void decoder_logits(enum decoder decoder, const int32_t ids[TOKENS],
                    double logits[TOKENS][DECODER_VOCABULARY])
{
    static uint16_t state[TOKENS][HIDDEN], inner[TOKENS * DECODER_VOCABULARY];
    assert_ok(mircuda_checkpoint_open("decoder", &checkpoint));
    const struct mircuda_matrix embedding = matrix_of("model.embed_tokens");
    for (int token = 0; token < TOKENS; token++) {
        double row[HIDDEN], sizes[HIDDEN];
        reference_decode_row(&embedding, ids[token], row, sizes);
        for (int i = 0; i < HIDDEN; i++)
            element_store(state[token], MIRCUDA_F16, i, row[i]);
    }
    for (int block = 0; block < BLOCKS; block++) {
        attend(decoder, block, state, inner);
        project(IN_BLOCK(block, "self_attn.o_proj"), NULL, NULL, inner, state);
        const char *norm = IN_BLOCK(block, "post_attention_layernorm.weight");
        if (has_experts(decoder, block)) {
            mix_experts(block, norm, state);
            continue;
        }
        project(IN_BLOCK(block, "mlp.gate_proj"), IN_BLOCK(block, "mlp.up_proj"), norm, state,
                inner);
        project(IN_BLOCK(block, "mlp.down_proj"), NULL, NULL, inner, state);
    }
    project(decoder == LLAMA ? "lm_head" : "model.embed_tokens", NULL, "model.norm.weight", state,
            inner);
    for (int i = 0; i < TOKENS * DECODER_VOCABULARY; i++)
        logits[i / DECODER_VOCABULARY][i % DECODER_VOCABULARY] =
            element_load(inner, MIRCUDA_F16, i);
    mircuda_checkpoint_close(checkpoint);
}
