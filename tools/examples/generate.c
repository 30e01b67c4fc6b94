// Greedy decoding of a Llama or Qwen (2 or 3, dense or MoE) checkpoint with libmircuda alone.
//     generate DIR COUNT ID...
// The ids are the prompt. It prints the COUNT ids that follow, and knows no end of text.
//
// One captured graph takes a token to the next. The token and the length stay on the GPU, so the
// host only replays it. An engine would run the prompt as a batch, with an attention of its own.
#include <err.h>
#include <math.h>
#include <mircuda/mircuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) ((call) ? errx(1, "%s", mircuda_last_error()) : (void)0)
#define NAME(...) name_in((char[128]){0}, __VA_ARGS__)

enum { MOST_BLOCKS = 256, MOST_BUFFERS = 8 * MOST_BLOCKS + 32, MOST_TOKENS = 1 << 17 };

// Ends a step. The next token is the prompt's, or else the one that the head has just chosen.
MIRCUDA_EXPORT(advance, int *ids; int *length; int *token; int prompt;)
static const char advance_source[] = "extern \"C\" __global__ void advance(advance_args args)\n"
                                     "{\n"
                                     "    const int position = (*args.length)++;\n"
                                     "    if (position < args.prompt)\n"
                                     "        *args.token = args.ids[position];\n"
                                     "    else\n"
                                     "        args.ids[position] = *args.token;\n"
                                     "}\n";

struct projection {
    mircuda_weights *weights;
    mircuda_linear *linear;
    const void *norm_weight;
};

struct block {
    struct projection qkv, out, gate_up, down;
    mircuda_moe_layer *experts; // in place of the last two
    const void *query_norm_weight, *key_norm_weight;
    void *keys, *values; // [positions][kv_heads][head_size]
};

struct model {
    mircuda_checkpoint *checkpoint;
    const mircuda_config *config;
    mircuda_dtype dtype;
    int block_count, hidden, heads, kv_heads, head_size, vocabulary, positions;
    float epsilon;
    bool qk_norm;

    mircuda_device *gpu;
    void *stream;
    mircuda_buffer *buffers[MOST_BUFFERS];
    int buffer_count;

    mircuda_weights *embedding, *first_pass;
    mircuda_dequantize *embed;
    mircuda_attention *attention;
    struct block blocks[MOST_BLOCKS];
    mircuda_normalize *normalize;
    mircuda_head *head;
    struct mircuda_head_weights head_weights;
    struct advance_kernel advance;
    struct advance_args progress;

    void *angles, *norm_weight, *state, *qkv, *attended, *inner, *normalized, *logit, *scratch;
    size_t scratch_bytes;
};

static const char *name_in(char *name, int block, const char *part)
{
    snprintf(name, 128, "model.layers.%d.%s", block, part);
    return name;
}

// The key is required if `usual` is NaN.
static double number(const struct model *model, const char *key, double usual)
{
    if (isnan(usual) || mircuda_config_count(model->config, key))
        CHECK(mircuda_config_number(model->config, key, &usual));
    return usual;
}

static int count(const struct model *model, const char *key, double usual, int most)
{
    const double value = number(model, key, usual);
    if (!(value >= 1 && value <= most))
        errx(1, "%s: expected 1 to %d, got %g", key, most, value);
    return (int)value;
}

static bool flag(const struct model *model, const char *key)
{
    bool value = false;
    if (mircuda_config_count(model->config, key))
        CHECK(mircuda_config_bool(model->config, key, &value));
    return value;
}

// The key's value, which must be among the `known` words if it is there.
static const char *word(const struct model *model, const char *key, const char *const *known)
{
    const char *value = "";
    if (!mircuda_config_count(model->config, key))
        return value;
    CHECK(mircuda_config_string(model->config, key, &value));
    while (*known && strcmp(*known, value) != 0)
        known++;
    if (!*known)
        errx(1, "%s: \"%s\" is not supported", key, value);
    return value;
}

static void refuse_if(bool present, const char *key)
{
    if (present)
        errx(1, "%s is not supported", key);
}

static void read_config(struct model *model)
{
    const char *const families[] = {"llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", NULL};
    const char *family = word(model, "model_type", families);
    refuse_if(!*family, "a config without model_type");
    word(model, "hidden_act", (const char *[]){"silu", NULL});
    refuse_if(flag(model, "use_sliding_window"), "use_sliding_window");
    refuse_if(flag(model, "rope_interleaved"), "rope_interleaved");
    refuse_if(number(model, "partial_rotary_factor", 1) != 1 ||
                  number(model, "rope_parameters.partial_rotary_factor", 1) != 1,
              "partial_rotary_factor");
    const char *const unknown[] = {"dual_chunk_attention_config",
                                   "quantization_config.kv_cache_scheme"};
    for (size_t i = 0; i < sizeof unknown / sizeof *unknown; i++)
        refuse_if(mircuda_config_count(model->config, unknown[i]), unknown[i]);

    model->qk_norm = !strncmp(family, "qwen3", 5);
    model->epsilon = (float)number(model, "rms_norm_eps", 1e-6);
    model->block_count = count(model, "num_hidden_layers", NAN, MOST_BLOCKS);
    model->hidden = count(model, "hidden_size", NAN, 1 << 20);
    model->vocabulary = count(model, "vocab_size", NAN, 1 << 20);
    model->heads = count(model, "num_attention_heads", NAN, 256);
    model->kv_heads = count(model, "num_key_value_heads", model->heads, model->heads);
    model->head_size = count(model, "head_dim", (double)model->hidden / model->heads, 256);
    struct mircuda_tensor norm;
    CHECK(mircuda_checkpoint_tensor(model->checkpoint, "model.norm.weight", &norm));
    model->dtype = norm.dtype;
}

// It lives as long as the model. `from` is optional.
static mircuda_buffer *new_buffer(struct model *model, mircuda_dtype dtype, int64_t count,
                                  const void *from)
{
    mircuda_buffer **buffer = &model->buffers[model->buffer_count++];
    CHECK(mircuda_buffer_create(model->gpu,
                                mircuda_buffer_params(.dtype = dtype, .count = count,
                                                      .stream = model->stream, .from = from),
                                buffer));
    return *buffer;
}

static void *new_array(struct model *model, mircuda_dtype dtype, int64_t count, const void *from)
{
    return mircuda_buffer_data(new_buffer(model, dtype, count, from));
}

static void need_scratch(struct model *model, size_t bytes)
{
    model->scratch_bytes = bytes > model->scratch_bytes ? bytes : model->scratch_bytes;
}

static struct mircuda_tensor read_vector(const struct model *model, const char *name, int length)
{
    struct mircuda_tensor vector;
    CHECK(mircuda_checkpoint_tensor(model->checkpoint, name, &vector));
    if (vector.dtype != model->dtype || vector.rank != 1 || vector.shape[0] != length)
        errx(1, "%s: expected %s [%d]", name, mircuda_dtype_name(model->dtype), length);
    return vector;
}

static void *load_vector(struct model *model, const char *name, int length)
{
    return new_array(model, model->dtype, length, read_vector(model, name, length).data);
}

static struct mircuda_matrix read_matrix(const struct model *model, const char *name, int inputs,
                                         int outputs)
{
    struct mircuda_matrix matrix = {.struct_size = sizeof matrix};
    CHECK(mircuda_checkpoint_matrix(model->checkpoint, name, &matrix));
    if (matrix.inputs != inputs || matrix.outputs != outputs)
        errx(1, "%s: expected %d inputs and %d outputs", name, inputs, outputs);
    return matrix;
}

// Llama 3 slows the rotations that turn less than `low` times within its original context, keeps
// those that turn more than `high` times, and blends between them.
static double scale_as_llama3(const struct model *model, bool old_keys, double frequency)
{
#define ROPE(key) number(model, old_keys ? "rope_scaling." key : "rope_parameters." key, NAN)
    const double turns = ROPE("original_max_position_embeddings") * frequency / (2 * M_PI);
    const double low = ROPE("low_freq_factor"), high = ROPE("high_freq_factor");
    const double kept = fmin(fmax((turns - low) / (high - low), 0), 1);
    return frequency * (kept + (1 - kept) / ROPE("factor"));
}

static void load_attention(struct model *model)
{
    const char *const types[] = {"default", "llama3", NULL};
    const bool old_keys = mircuda_config_count(model->config, "rope_scaling");
    const char *type =
        word(model, old_keys ? "rope_scaling.rope_type" : "rope_parameters.rope_type", types);
    if (!*type)
        type = word(model, old_keys ? "rope_scaling.type" : "rope_parameters.type", types);
    const double theta =
        number(model, "rope_parameters.rope_theta", number(model, "rope_theta", 10000));
    const int size = model->head_size, half = size / 2;
    float(*angles)[size] = calloc(model->positions, sizeof *angles);
    if (!angles)
        err(1, "the angles");
    for (int i = 0; i < half; i++) {
        double frequency = pow(theta, -(double)i / half);
        if (!strcmp(type, "llama3"))
            frequency = scale_as_llama3(model, old_keys, frequency);
        for (int position = 0; position < model->positions; position++) {
            angles[position][i] = (float)cos(position * frequency);
            angles[position][half + i] = (float)sin(position * frequency);
        }
    }
    model->angles = new_array(model, MIRCUDA_F32, model->positions * size, angles);
    free(angles);
    CHECK(mircuda_attention_create(
        model->gpu,
        mircuda_attention_params(.dtype = model->dtype, .heads = model->heads,
                                 .kv_heads = model->kv_heads, .head_size = size,
                                 .qk_norm = model->qk_norm, .norm_epsilon = model->epsilon,
                                 .rotary_size = size, .follows_projection = true),
        &model->attention));
    need_scratch(model, mircuda_attention_scratch_bytes(model->attention));
}

// A projection either starts with a norm, or ends by adding the residual. Blocks could share their
// operations, as they do their kernels.
static struct projection
load_projection(struct model *model, const struct mircuda_weights_params *source, const char *norm)
{
    struct projection made = {.norm_weight = norm ? load_vector(model, norm, model->hidden) : NULL};
    CHECK(mircuda_weights_create(model->gpu, source, &made.weights));
    CHECK(mircuda_linear_create(
        model->gpu,
        mircuda_linear_params(.layout = mircuda_weights_layout(made.weights),
                              .input_dtype = model->dtype, .max_tokens = 1,
                              .activation = source->gated ? MIRCUDA_ACTIVATION_SILU : 0,
                              .residual = !norm, .rms_norm = norm, .norm_epsilon = model->epsilon),
        &made.linear));
    need_scratch(model, mircuda_linear_scratch_bytes(made.linear, 1));
    return made;
}

static bool has_experts(const struct model *model, int index)
{
    for (int64_t i = 0; i < mircuda_checkpoint_block_count(model->checkpoint); i++)
        if (!strcmp(mircuda_checkpoint_block_name(model->checkpoint, i), NAME(index, "mlp")))
            return true;
    return false;
}

static void load_feed_forward(struct model *model, int index)
{
    struct block *block = &model->blocks[index];
    const char *norm = NAME(index, "post_attention_layernorm.weight");
    if (has_experts(model, index)) {
        const struct mircuda_tensor norm_weight = read_vector(model, norm, model->hidden);
        const struct mircuda_moe_params *options =
            mircuda_moe_params(.dtype = model->dtype, .max_tokens = 1, .residual = true,
                               .norm_epsilon = model->epsilon);
        CHECK(mircuda_checkpoint_moe_layer(
            model->checkpoint, NAME(index, "mlp"), model->gpu,
            mircuda_moe_layer_params(.options = options, .norm_weight = &norm_weight),
            &block->experts));
        need_scratch(model,
                     mircuda_moe_scratch_bytes(mircuda_moe_layer_operation(block->experts), 1));
        return;
    }
    const int hidden = model->hidden, width = count(model, "intermediate_size", NAN, 1 << 20);
    const struct mircuda_matrix gate =
        read_matrix(model, NAME(index, "mlp.gate_proj"), hidden, width);
    const struct mircuda_matrix up = read_matrix(model, NAME(index, "mlp.up_proj"), hidden, width);
    const struct mircuda_matrix down =
        read_matrix(model, NAME(index, "mlp.down_proj"), width, hidden);
    block->gate_up = load_projection(
        model, mircuda_weights_params(.matrices = {&gate, &up}, .gated = true), norm);
    block->down = load_projection(model, mircuda_weights_params(.matrices = {&down}), NULL);
    if (!model->inner)
        model->inner = new_array(model, model->dtype, width, NULL);
}

static void load_block(struct model *model, int index)
{
    struct block *block = &model->blocks[index];
    const int hidden = model->hidden, size = model->head_size;
    const int width = model->heads * size, kv_width = model->kv_heads * size;
    const struct mircuda_matrix q = read_matrix(model, NAME(index, "self_attn.q_proj"), hidden,
                                                width),
                                k = read_matrix(model, NAME(index, "self_attn.k_proj"), hidden,
                                                kv_width),
                                v = read_matrix(model, NAME(index, "self_attn.v_proj"), hidden,
                                                kv_width),
                                o = read_matrix(model, NAME(index, "self_attn.o_proj"), width,
                                                hidden);
    block->qkv = load_projection(model, mircuda_weights_params(.matrices = {&q, &k, &v}),
                                 NAME(index, "input_layernorm.weight"));
    block->out = load_projection(model, mircuda_weights_params(.matrices = {&o}), NULL);
    if (model->qk_norm) {
        block->query_norm_weight = load_vector(model, NAME(index, "self_attn.q_norm.weight"), size);
        block->key_norm_weight = load_vector(model, NAME(index, "self_attn.k_norm.weight"), size);
    }
    block->keys = new_array(model, model->dtype, (int64_t)model->positions * kv_width, NULL);
    block->values = new_array(model, model->dtype, (int64_t)model->positions * kv_width, NULL);
    load_feed_forward(model, index);
}

// A matrix with a row for each token, quantized or not, and the operation that reads its rows.
static void load_table(const struct model *model, const char *name, mircuda_weights **weights,
                       mircuda_dequantize **dequantize)
{
    const struct mircuda_matrix matrix = read_matrix(model, name, model->hidden, model->vocabulary);
    refuse_if(matrix.bias.data, "a bias in the embedding or the head");
    CHECK(
        mircuda_weights_create(model->gpu, mircuda_weights_params(.matrices = {&matrix}), weights));
    CHECK(mircuda_dequantize_create(
        model->gpu,
        mircuda_dequantize_params(.layout = mircuda_weights_layout(*weights),
                                  .output_dtype = model->dtype),
        dequantize));
}

// The exact head reads an FP8 copy of these weights, and of themselves only the rows that could
// win.
static void *load_head_weights(struct model *model)
{
    const int64_t rows = model->vocabulary, columns = model->hidden;
    const int64_t groups = (columns + MIRCUDA_FP8_BLOCK - 1) / MIRCUDA_FP8_BLOCK;
    void *original = new_array(model, model->dtype, rows * columns, NULL);
    void *codes = new_array(model, MIRCUDA_F8_E4M3, rows * columns, NULL);
    void *scales = new_array(model, MIRCUDA_F32, rows * groups, NULL);
    mircuda_weights *weights;
    mircuda_dequantize *dequantize;
    mircuda_fp8 *fp8;
    load_table(model, flag(model, "tie_word_embeddings") ? "model.embed_tokens" : "lm_head",
               &weights, &dequantize);
    CHECK(mircuda_dequantize_run(
        dequantize, mircuda_dequantize_call(.weights = weights, .rows = rows, .output = original,
                                            .stream = model->stream)));
    CHECK(mircuda_fp8_create(
        model->gpu, mircuda_fp8_params(.dtype = model->dtype, .inputs = columns, .outputs = rows),
        &fp8));
    CHECK(mircuda_fp8_quantize(fp8, mircuda_fp8_quantize_call(.source = original, .codes = codes,
                                                              .scales = scales,
                                                              .stream = model->stream)));
    const struct mircuda_matrix *quantized =
        mircuda_matrix(.format = MIRCUDA_FORMAT_FP8, .inputs = columns, .outputs = rows,
                       .group_size = MIRCUDA_FP8_BLOCK,
                       .codes = {.data = codes,
                                 .bytes = rows * columns,
                                 .dtype = MIRCUDA_F8_E4M3,
                                 .rank = 2,
                                 .shape = {rows, columns},
                                 .on_device = true},
                       .scales = {.data = scales,
                                  .bytes = rows * groups * sizeof(float),
                                  .dtype = MIRCUDA_F32,
                                  .rank = 2,
                                  .shape = {rows, groups},
                                  .on_device = true});
    // This waits for the work above, so all that it used can go: the last two buffers as well.
    CHECK(mircuda_weights_create(
        model->gpu, mircuda_weights_params(.matrices = {quantized}, .stream = model->stream),
        &model->first_pass));
    mircuda_buffer_release(model->buffers[--model->buffer_count]);
    mircuda_buffer_release(model->buffers[--model->buffer_count]);
    mircuda_fp8_destroy(fp8);
    mircuda_dequantize_destroy(dequantize);
    mircuda_weights_destroy(weights);
    return original;
}

static void load_head(struct model *model)
{
    model->norm_weight = load_vector(model, "model.norm.weight", model->hidden);
    CHECK(mircuda_normalize_create(
        model->gpu,
        mircuda_normalize_params(.dtype = model->dtype, .width = model->hidden,
                                 .epsilon = model->epsilon, .multiplier = 1),
        &model->normalize));
    model->head_weights.original = load_head_weights(model);
    model->head_weights.quantized = model->first_pass;
    model->head_weights.error_norms = new_array(model, MIRCUDA_F32, model->vocabulary, NULL);
    CHECK(mircuda_head_create(
        model->gpu,
        mircuda_head_params(.dtype = model->dtype, .max_tokens = 1,
                            .layout = mircuda_weights_layout(model->first_pass)),
        &model->head));
    CHECK(mircuda_head_measure(model->head, &model->head_weights, model->stream));
    need_scratch(model, mircuda_head_scratch_bytes(model->head, 1));
}

// All compiling and allocating happens here, before the capture.
static void load(struct model *model)
{
    CHECK(mircuda_device_open(NULL, &model->gpu));
    CHECK(mircuda_stream_create(model->gpu, &model->stream));
    load_attention(model);
    load_table(model, "model.embed_tokens", &model->embedding, &model->embed);
    for (int i = 0; i < model->block_count; i++)
        load_block(model, i);
    load_head(model);
    CHECK(advance_load(model->gpu, mircuda_kernel_params(.source = {"advance.cu", advance_source}),
                       &model->advance));
    const int size = model->head_size;
    model->state = new_array(model, model->dtype, model->hidden, NULL);
    model->qkv = new_array(model, model->dtype, (model->heads + 2 * model->kv_heads) * size, NULL);
    model->attended = new_array(model, model->dtype, model->heads * size, NULL);
    model->normalized = new_array(model, model->dtype, model->hidden, NULL);
    model->logit = new_array(model, MIRCUDA_F32, 1, NULL);
    model->scratch = new_array(model, MIRCUDA_U8, (int64_t)model->scratch_bytes, NULL);
}

static void unload(struct model *model)
{
    for (struct block *block = model->blocks; block < model->blocks + model->block_count; block++) {
        const struct projection *all[] = {&block->qkv, &block->out, &block->gate_up, &block->down};
        for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
            mircuda_linear_destroy(all[i]->linear);
            mircuda_weights_destroy(all[i]->weights);
        }
        mircuda_moe_layer_destroy(block->experts);
    }
    mircuda_head_destroy(model->head);
    mircuda_normalize_destroy(model->normalize);
    mircuda_attention_destroy(model->attention);
    mircuda_dequantize_destroy(model->embed);
    mircuda_weights_destroy(model->first_pass);
    mircuda_weights_destroy(model->embedding);
    while (model->buffer_count)
        mircuda_buffer_release(model->buffers[--model->buffer_count]);
    mircuda_stream_destroy(model->gpu, model->stream);
    mircuda_device_close(model->gpu);
}

static void project(const struct model *model, const struct projection *projection,
                    const void *input, void *output, const mircuda_weights *prefetch)
{
    CHECK(mircuda_linear_run(
        projection->linear,
        mircuda_linear_call(.weights = projection->weights, .tokens = 1, .input = input,
                            .output = output, .norm_weight = projection->norm_weight,
                            .residual = projection->norm_weight ? NULL : output,
                            .scratch = model->scratch, .scratch_bytes = model->scratch_bytes,
                            .stream = model->stream, .prefetch = prefetch)));
}

// Without a page table, the one sequence has the one page.
static void attend(const struct model *model, const struct block *block)
{
    const int size = model->head_size;
    const uint16_t *query = model->qkv, *key = query + model->heads * size;
    CHECK(mircuda_attention_run(
        model->attention,
        mircuda_attention_call(.sequences = 1, .tokens = 1, .query = query, .key = key,
                               .value = key + model->kv_heads * size, .output = model->attended,
                               .lengths = model->progress.length, .key_cache = block->keys,
                               .value_cache = block->values, .pages = 1,
                               .page_size = model->positions,
                               .position_stride = model->kv_heads * size, .head_stride = size,
                               .angles = model->angles, .angle_rows = model->positions,
                               .query_norm_weight = block->query_norm_weight,
                               .key_norm_weight = block->key_norm_weight, .scratch = model->scratch,
                               .scratch_bytes = model->scratch_bytes, .stream = model->stream)));
}

static void mix_experts(const struct model *model, const mircuda_moe_layer *experts)
{
    struct mircuda_moe_call call = {.struct_size = sizeof call};
    CHECK(mircuda_moe_layer_get_call(experts, &call));
    call.tokens = 1;
    call.input = call.residual = call.output = model->state;
    call.scratch = model->scratch;
    call.scratch_bytes = model->scratch_bytes;
    call.stream = model->stream;
    CHECK(mircuda_moe_run(mircuda_moe_layer_operation(experts), &call));
}

static mircuda_status enqueue_step(void *user, void *stream)
{
    const struct model *model = user;
    CHECK(mircuda_dequantize_run(
        model->embed, mircuda_dequantize_call(.weights = model->embedding, .rows = 1,
                                              .ids = model->progress.token, .id_dtype = MIRCUDA_I32,
                                              .output = model->state, .stream = stream)));
    for (int i = 0; i < model->block_count; i++) {
        const struct block *block = &model->blocks[i];
        project(model, &block->qkv, model->state, model->qkv, NULL);
        attend(model, block);
        project(model, &block->out, model->attended, model->state, block->gate_up.weights);
        if (block->experts) {
            mix_experts(model, block->experts);
        } else {
            project(model, &block->gate_up, model->state, model->inner, NULL);
            project(model, &block->down, model->inner, model->state, NULL);
        }
    }
    CHECK(mircuda_normalize_run(
        model->normalize,
        mircuda_normalize_call(.tokens = 1, .input = model->state, .scale = model->norm_weight,
                               .output = model->normalized, .stream = stream)));
    CHECK(mircuda_head_run(
        model->head, mircuda_head_call(.weights = model->head_weights, .tokens = 1,
                                       .input = model->normalized, .ids = model->progress.token,
                                       .logits = model->logit, .scratch = model->scratch,
                                       .scratch_bytes = model->scratch_bytes, .stream = stream)));
    return advance_launch(model->advance,
                          mircuda_launch(.grid = {1}, .block = {1}, .stream = stream),
                          model->progress);
}

static int parse(const char *what, const char *text, int least, int most)
{
    char *end;
    const long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        errx(2, "%s: expected %d to %d, got \"%s\"", what, least, most, text);
    return (int)value;
}

int main(int argc, char **argv)
{
    if (argc < 4)
        errx(2, "usage: generate DIR COUNT ID...");
    static struct model model;
    static int32_t ids[MOST_TOKENS];
    const int prompt = argc - 3;
    model.positions = prompt + parse("COUNT", argv[2], 1, MOST_TOKENS - prompt);
    CHECK(mircuda_checkpoint_open(argv[1], &model.checkpoint));
    model.config = mircuda_checkpoint_config(model.checkpoint);
    read_config(&model);
    for (int i = 0; i < prompt; i++)
        ids[i] = parse("ID", argv[3 + i], 0, model.vocabulary - 1);
    load(&model);
    mircuda_checkpoint_close(model.checkpoint);

    mircuda_buffer *all_ids = new_buffer(&model, MIRCUDA_I32, model.positions, ids);
    model.progress = (struct advance_args){.ids = mircuda_buffer_data(all_ids),
                                           .length = new_array(&model, MIRCUDA_I32, 1, &(int){1}),
                                           .token = new_array(&model, MIRCUDA_I32, 1, ids),
                                           .prompt = prompt};
    mircuda_graph *graph;
    CHECK(mircuda_graph_capture(
        model.gpu,
        mircuda_graph_params(.stream = model.stream, .enqueue = enqueue_step, .user = &model),
        &graph));
    for (int length = 1; length < model.positions; length++)
        CHECK(mircuda_graph_launch(graph));
    CHECK(mircuda_buffer_read(all_ids, ids, model.positions * sizeof *ids));
    for (int i = prompt; i < model.positions; i++)
        printf("%d%c", ids[i], i + 1 < model.positions ? ' ' : '\n');

    mircuda_graph_destroy(graph);
    unload(&model);
}
