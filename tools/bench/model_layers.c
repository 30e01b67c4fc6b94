#include "bench/model_layers.h"

#include <math.h>
#include <stdio.h>
#include <sys/param.h>

#include "command/command.h"

static const char *const projection_names[PROJECTIONS] = {"q, k and v", "o", "gate and up", "down"};

static int blocks_with(const struct model_layers *layers, enum projection which)
{
    return layers->shape->blocks - (which >= GATE_UP ? layers->shape->moe_blocks : 0);
}

static struct trial_case projection_case(const struct model_layers *layers, enum projection which)
{
    const struct model_shape *shape = layers->shape;
    const int width = shape->attention.heads * shape->attention.head_size;
    const int kv_width = shape->attention.kv_heads * shape->attention.head_size;
    const struct {
        int inputs, outputs[MIRCUDA_MAX_JOINED];
    } sizes[PROJECTIONS] = {
        [QKV] = {shape->hidden, {width, kv_width, kv_width}},
        [ATTENTION_OUT] = {width, {shape->hidden}},
        [GATE_UP] = {shape->hidden, {shape->dense_width, shape->dense_width}},
        [DOWN] = {shape->dense_width, {shape->hidden}},
    };
    const bool normalizes = which == QKV || which == GATE_UP;
    struct trial_case layer = {
        .options = {.input_dtype = layers->dtype,
                    .max_tokens = layers->max_tokens,
                    .activation = which == GATE_UP ? shape->dense_activation : 0,
                    .residual = !normalizes,
                    .rms_norm = normalizes,
                    .norm_epsilon = shape->norm_epsilon}};
    for (int i = 0; sizes[which].outputs[i]; i++) {
        struct random_recipe *recipe = &layer.recipes[i];
        *recipe = layers->recipe;
        recipe->inputs = sizes[which].inputs;
        recipe->outputs = sizes[which].outputs[i];
        recipe->bias_dtype = which == QKV && shape->attention_bias ? layers->dtype : 0;
        recipe->seed = which;
    }
    return layer;
}

static struct moe_case moe_case_of(const struct model_layers *layers)
{
    const struct mircuda_block *model = &layers->shape->moe;
    const mircuda_dtype bias = model->router.bias.rank ? layers->dtype : 0;
    struct moe_case layer = {
        .recipe = {model->router.inputs, model->width, model->routing, model->activation,
                   layers->recipe,
                   .router = {MIRCUDA_FORMAT_PLAIN, .inputs = model->router.inputs,
                              .outputs = model->router.outputs, .scale_dtype = layers->dtype,
                              .bias_dtype = bias},
                   .shared_width = model->shared.down.inputs,
                   .shared_gate = model->shared_gate.outputs, .input_norm = true,
                   .weight_on_input = model->weight_on_input},
        .options = {.dtype = layers->dtype, .max_tokens = layers->max_tokens, .residual = true}};
    layer.recipe.up.bias_dtype = bias;
    layer.recipe.routing.choice_bias_dtype = model->choice_bias.rank ? MIRCUDA_F32 : 0;
    return layer;
}

static mircuda_status pack_router(struct model_layers *layers, struct random_recipe recipe,
                                  int block)
{
    struct reference_block own = layers->moe.trial.block;
    recipe.seed = random_bits(recipe.seed, block);
    own.common.router = random_matrix(&recipe);
    const struct mircuda_weights_params source = reference_router_source(&own);
    const mircuda_status status =
        mircuda_weights_create(layers->gpu->devices[PLAIN], &source, &layers->routers[block]);
    random_matrix_free(&own.common.router);
    return status;
}

static mircuda_status open_attention(struct model_layers *layers)
{
    const struct model_shape *shape = layers->shape;
    progress("attention: compiling");
    for (int block = 0; block < shape->blocks; block++) {
        struct cold_attention *layer = &layers->attentions[shape->has_window[block]];
        struct mircuda_attention_params params = shape->attention;
        params.dtype = layers->dtype;
        params.window *= shape->has_window[block];
        if (!layer->trials[PLAIN].attention)
            RETURN_IF_FAILED(cold_attention_open(layer, layers->gpu, params));
    }
    return MIRCUDA_OK;
}

mircuda_status model_layers_open(struct model_layers *layers)
{
    const struct model_shape *shape = layers->shape;
    RETURN_IF_FAILED(open_attention(layers));
    for (enum projection which = 0; which < PROJECTIONS && blocks_with(layers, which); which++) {
        progress("%s: packing and compiling", projection_names[which]);
        RETURN_IF_FAILED(bench_linear_open(&layers->projections[which], layers->gpu,
                                           projection_case(layers, which),
                                           blocks_with(layers, which)));
    }
    if (!shape->moe_blocks)
        return MIRCUDA_OK;
    progress("experts: packing and compiling");
    const struct moe_case layer = moe_case_of(layers);
    RETURN_IF_FAILED(cold_moe_open(&layers->moe, layers->gpu, layer, shape->moe_blocks));
    for (int block = 0; block < shape->blocks; block++)
        if (shape->is_moe[block])
            RETURN_IF_FAILED(pack_router(layers, layer.recipe.router, block));
    return MIRCUDA_OK;
}

void model_layers_close(struct model_layers *layers)
{
    for (enum projection which = 0; which < PROJECTIONS; which++)
        bench_linear_close(&layers->projections[which]);
    for (int block = 0; block < MOST_BLOCKS; block++)
        mircuda_weights_destroy(layers->routers[block]);
    cold_moe_close(&layers->moe);
    for (int windowed = 0; windowed < 2; windowed++)
        cold_attention_close(&layers->attentions[windowed]);
}

mircuda_status model_layers_begin(struct model_layers *layers, struct attention_call sequences)
{
    for (struct cold_attention *layer = layers->attentions; layer < layers->attentions + 2; layer++)
        if (layer->trials[PLAIN].attention)
            RETURN_IF_FAILED(cold_attention_begin(layer, sequences, layers->shape->blocks));
    return MIRCUDA_OK;
}

// The first failure stays.
static void add_verdict(struct trial_verdict *all, const char *layer, struct trial_verdict one)
{
    all->error = fmax(all->error, one.error);
    if (!all->passed || one.passed)
        return;
    *all = one;
    snprintf(all->text, sizeof all->text, "%s: %.480s", layer, one.text);
}

struct trial_verdict model_layers_check(struct model_layers *layers, int64_t tokens)
{
    struct trial_verdict all = {.passed = true};
    for (enum bench_mode mode = 0; mode < BENCH_MODES && all.passed; mode++) {
        for (enum projection which = 0; which < PROJECTIONS; which++) {
            const struct trial trial = bench_linear_trial(&layers->projections[which], mode);
            if (trial.linear)
                add_verdict(&all, projection_names[which],
                            trial_check(&trial, &(struct trial_call){tokens, .in_place = true}));
        }
        struct moe_trial trial = layers->moe.trial;
        trial.moe = layers->moe.layers[mode];
        if (trial.moe)
            add_verdict(&all, "experts",
                        moe_check(&trial, &(struct moe_call){tokens, .in_place = true,
                                                             .over_input = true}));
    }
    for (struct cold_attention *layer = layers->attentions; layer < layers->attentions + 2; layer++)
        if (layer->trials[PLAIN].attention)
            add_verdict(&all, "attention", cold_attention_check(layer));
    return all;
}

// With uniform routing, on average.
static double experts_floor_us(const struct model_layers *layers, int64_t tokens)
{
    const struct mircuda_block *model = &layers->shape->moe;
    const struct reference_block *block = &layers->moe.trial.block;
    const double experts = model->routing.experts, top_k = model->routing.top_k;
    const double touched = experts * (1 - pow(1 - top_k / experts, (double)tokens));
    const double bytes = touched * bench_expert_bytes(block->experts) +
                         bench_expert_bytes(&block->common.shared) +
                         reference_matrix_bytes(&block->common.router);
    const double rows = 3 * (top_k * model->width + model->shared.down.inputs) + experts;
    return bench_floor_us(layers->gpu, bytes, 2 * rows * model->router.inputs * tokens);
}

double model_layers_floor_us(const struct model_layers *layers, int64_t tokens)
{
    const int moe_blocks = layers->shape->moe_blocks;
    double us = moe_blocks ? moe_blocks * experts_floor_us(layers, tokens) : 0;
    for (enum projection which = 0; which < PROJECTIONS && blocks_with(layers, which); which++)
        us += blocks_with(layers, which) *
              bench_linear_floor_us(layers->gpu, &layers->projections[which].trial, tokens);
    for (int block = 0; block < layers->shape->blocks; block++)
        us += cold_attention_floor_us(model_layers_attention(layers, block), layers->gpu);
    return us;
}

size_t model_layers_scratch_bytes(const struct model_layers *layers)
{
    size_t bytes = 0;
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++) {
        for (enum projection which = 0; which < PROJECTIONS; which++) {
            const mircuda_linear *linear = layers->projections[which].linears[mode];
            bytes =
                MAX(bytes, linear ? mircuda_linear_scratch_bytes(linear, layers->max_tokens) : 0);
        }
        const mircuda_moe *moe = layers->moe.layers[mode];
        bytes = MAX(bytes, moe ? mircuda_moe_scratch_bytes(moe, layers->max_tokens) : 0);
    }
    return bytes;
}
