#include "bench/model_layers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "command/command.h"

static const char *const projection_names[PROJECTIONS] = {"q, k and v", "o", "gate and up", "down"};

// Blocks have weights of their own until one kind of layer fills this much, and then take turns.
static const double bytes_of_a_kind = 2.0 * (1 << 30);

static int copies_for(int uses, double bytes)
{
    return (int)fmin(uses, fmax(bytes_of_a_kind / bytes, 2));
}

static struct trial_case projection_case(const struct model_layers *layers, enum projection which)
{
    const struct model_shape *shape = layers->shape;
    const int width = shape->heads * shape->head_width;
    const int kv_width = shape->kv_heads * shape->head_width;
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

static mircuda_status open_projection(struct model_layers *layers, enum projection which)
{
    struct model_projection *projection = &layers->projections[which];
    struct trial *trial = &projection->trial;
    projection->uses =
        layers->shape->blocks - (which >= GATE_UP ? layers->shape->mixture_blocks : 0);
    if (!projection->uses)
        return MIRCUDA_OK;
    progress("%s: packing and compiling", projection_names[which]);
    const struct trial_case layer = projection_case(layers, which);
    RETURN_IF_FAILED(trial_open(trial, layers->gpu->devices[PLAIN], &layer));
    projection->linears[PLAIN] = trial->linear;
    RETURN_IF_FAILED(mircuda_linear_create(layers->gpu->devices[CHAINED], &trial->options,
                                           &projection->linears[CHAINED]));
    projection->copy_count = copies_for(projection->uses, bench_source_bytes(&trial->source));
    projection->copies[0] = trial->weights;
    for (int i = 1; i < projection->copy_count; i++)
        RETURN_IF_FAILED(
            mircuda_weights_create(trial->device, &trial->source, &projection->copies[i]));
    return MIRCUDA_OK;
}

static struct moe_case mixture_case(const struct model_layers *layers)
{
    const struct mc_model *model = &layers->shape->mixture;
    const mircuda_dtype bias = model->family->traits & MC_BIASED ? layers->dtype : 0;
    struct moe_case layer = {
        .recipe = {model->hidden, model->width, model->block.routing, model->block.activation,
                   layers->recipe,
                   .router = {MIRCUDA_FORMAT_PLAIN, .inputs = model->hidden,
                              .outputs = model->block.routing.experts, .scale_dtype = layers->dtype,
                              .bias_dtype = bias},
                   .shared_width = model->shared_width,
                   .shared_gate = model->shared_width && model->family->shared_gate,
                   .input_norm = true, .weight_on_input = model->block.weight_on_input,
                   .distinct = BENCH_DISTINCT_EXPERTS},
        .options = {.dtype = layers->dtype, .max_tokens = layers->max_tokens, .residual = true},
        .from_device = true};
    layer.recipe.up.bias_dtype = bias;
    layer.recipe.routing.choice_bias_dtype = model->family->choice_bias ? MIRCUDA_F32 : 0;
    return layer;
}

static mircuda_status pack_router(struct model_mixture *mixture, struct random_recipe recipe,
                                  int block)
{
    struct reference_block own = mixture->trial.block;
    recipe.seed = random_bits(recipe.seed, block);
    own.common.router = random_matrix(&recipe);
    const struct mircuda_weights_params source = reference_router_source(&own);
    const mircuda_status status =
        mircuda_weights_create(mixture->trial.device, &source, &mixture->routers[block]);
    random_matrix_free(&own.common.router);
    return status;
}

static mircuda_status open_mixture(struct model_layers *layers)
{
    const struct model_shape *shape = layers->shape;
    mircuda_device *const *devices = layers->gpu->devices;
    struct model_mixture *mixture = &layers->mixture;
    struct moe_trial *trial = &mixture->trial;
    progress("experts: packing and compiling");
    const struct moe_case layer = mixture_case(layers);
    RETURN_IF_FAILED(moe_open(trial, devices[PLAIN], layers->gpu->stream, &layer));
    mixture->layers[PLAIN] = trial->moe;
    RETURN_IF_FAILED(
        mircuda_moe_create(devices[CHAINED], &trial->plan.params, &mixture->layers[CHAINED]));

    mixture->copy_count =
        copies_for(shape->mixture_blocks,
                   layer.recipe.routing.experts * bench_expert_bytes(trial->block.experts));
    mixture->copies = allocate(mixture->copy_count, sizeof *mixture->copies);
    mixture->copies[0] = trial->packed;
    for (int i = 1; i < mixture->copy_count; i++)
        RETURN_IF_FAILED(block_pack(&mixture->copies[i], trial->device, trial->stream,
                                    &trial->source, &trial->plan));
    for (int block = 0; block < shape->blocks; block++)
        if (shape->is_mixture[block])
            RETURN_IF_FAILED(pack_router(mixture, layer.recipe.router, block));
    return MIRCUDA_OK;
}

mircuda_status model_layers_open(struct model_layers *layers)
{
    for (enum projection which = 0; which < PROJECTIONS; which++)
        RETURN_IF_FAILED(open_projection(layers, which));
    return layers->shape->mixture_blocks ? open_mixture(layers) : MIRCUDA_OK;
}

void model_layers_close(struct model_layers *layers)
{
    for (enum projection which = 0; which < PROJECTIONS; which++) {
        struct model_projection *projection = &layers->projections[which];
        for (int i = 1; i < projection->copy_count; i++)
            mircuda_weights_destroy(projection->copies[i]);
        mircuda_linear_destroy(projection->linears[CHAINED]);
        trial_close(&projection->trial);
    }
    struct model_mixture *mixture = &layers->mixture;
    for (int block = 0; block < MOST_BLOCKS; block++)
        mircuda_weights_destroy(mixture->routers[block]);
    for (int i = 1; i < mixture->copy_count; i++)
        block_destroy(&mixture->copies[i]);
    free(mixture->copies);
    mircuda_moe_destroy(mixture->layers[CHAINED]);
    moe_close(&mixture->trial);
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

struct trial_verdict model_layers_check(const struct model_layers *layers, int64_t tokens)
{
    struct trial_verdict all = {.passed = true};
    for (enum bench_mode mode = 0; mode < BENCH_MODES && all.passed; mode++) {
        for (enum projection which = 0; which < PROJECTIONS; which++) {
            struct trial trial = layers->projections[which].trial;
            trial.linear = layers->projections[which].linears[mode];
            if (trial.linear)
                add_verdict(&all, projection_names[which],
                            trial_check(&trial, &(struct trial_call){tokens, .in_place = true}));
        }
        struct moe_trial trial = layers->mixture.trial;
        trial.moe = layers->mixture.layers[mode];
        if (trial.moe)
            add_verdict(&all, "experts",
                        moe_check(&trial, &(struct moe_call){tokens, .in_place = true,
                                                             .over_input = true}));
    }
    return all;
}

// With uniform routing, on average.
static double mixture_floor_us(const struct model_layers *layers, int64_t tokens)
{
    const struct mc_model *model = &layers->shape->mixture;
    const struct reference_block *block = &layers->mixture.trial.block;
    const double experts = model->block.routing.experts, top_k = model->block.routing.top_k;
    const double touched = experts * (1 - pow(1 - top_k / experts, (double)tokens));
    const double bytes = touched * bench_expert_bytes(block->experts) +
                         bench_expert_bytes(&block->common.shared) +
                         reference_matrix_bytes(&block->common.router);
    const double rows = 3 * (top_k * model->width + model->shared_width) + experts;
    return bench_floor_us(layers->gpu, bytes, 2 * rows * model->hidden * tokens);
}

double model_layers_floor_us(const struct model_layers *layers, int64_t tokens)
{
    const int mixtures = layers->shape->mixture_blocks;
    double us = mixtures ? mixtures * mixture_floor_us(layers, tokens) : 0;
    for (enum projection which = 0; which < PROJECTIONS; which++) {
        const struct model_projection *projection = &layers->projections[which];
        if (projection->uses)
            us += projection->uses * bench_linear_floor_us(layers->gpu, &projection->trial, tokens);
    }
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
        const mircuda_moe *moe = layers->mixture.layers[mode];
        bytes = MAX(bytes, moe ? mircuda_moe_scratch_bytes(moe, layers->max_tokens) : 0);
    }
    return bytes;
}
