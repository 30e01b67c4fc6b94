#include "bench/model_step.h"

// The final norm counts as the first of a block past the last.
enum norm { ATTENTION_NORM, FEED_FORWARD_NORM, NORMS };

mircuda_status model_step_open(struct model_step *step)
{
    const struct model_layers *layers = step->layers;
    const struct model_shape *shape = layers->shape;
    const struct mircuda_attention_params *attention = &shape->attention;
    const int64_t columns[STEP_ARRAYS] = {
        [STEP_EMBEDDING] = shape->hidden,
        [STEP_NORM_WEIGHTS] = shape->hidden,
        [STEP_HIDDEN] = shape->hidden,
        [STEP_QKV] = (attention->heads + 2 * attention->kv_heads) * attention->head_size,
        [STEP_ATTENDED] = attention->heads * attention->head_size,
        [STEP_INNER] = shape->dense_width,
        [STEP_SCRATCH] = (int64_t)model_layers_scratch_bytes(layers),
    };
    for (enum step_array i = 0; i < STEP_ARRAYS; i++) {
        struct guarded *array = &step->arrays[i];
        const int64_t rows = i == STEP_SCRATCH        ? 1
                             : i == STEP_NORM_WEIGHTS ? NORMS * shape->blocks + 1
                                                      : layers->max_tokens;
        if (!columns[i])
            continue;
        RETURN_IF_FAILED(guarded_create(array, layers->gpu->devices[PLAIN], layers->gpu->stream,
                                        i == STEP_SCRATCH ? MIRCUDA_U8 : layers->dtype, rows,
                                        columns[i], (struct placement){0}));
        // Norm weights of either sign make blocks differ whose matrices have equal values.
        if (i <= STEP_NORM_WEIGHTS)
            moe_randomize(array, i, SPREAD_UNIFORM);
        RETURN_IF_FAILED(guarded_upload(array));
    }
    return MIRCUDA_OK;
}

void model_step_close(struct model_step *step)
{
    for (enum step_array i = 0; i < STEP_ARRAYS; i++)
        guarded_destroy(&step->arrays[i]);
}

static mircuda_status after(const struct model_step *step, mircuda_status enqueued)
{
    const struct bench_gpu *gpu = step->layers->gpu;
    return enqueued || !step->waits ? enqueued
                                    : mircuda_stream_synchronize(gpu->devices[PLAIN], gpu->stream);
}

static const void *norm_weight(const struct model_step *step, int block, enum norm norm)
{
    const struct guarded *weights = &step->arrays[STEP_NORM_WEIGHTS];
    return (char *)weights->data + (block * NORMS + norm) * guarded_row_bytes(weights);
}

static const mircuda_weights *weights_of(const struct model_step *step, int block,
                                         enum projection which)
{
    const struct bench_linear *projection = &step->layers->projections[which];
    return projection->copies[block % projection->copy_count];
}

// `call` has the activations.
static mircuda_status project(const struct model_step *step, int block, enum projection which,
                              struct mircuda_linear_call *call)
{
    call->weights = weights_of(step, block, which);
    call->tokens = step->tokens;
    call->scratch = step->arrays[STEP_SCRATCH].data;
    call->scratch_bytes = step->arrays[STEP_SCRATCH].columns;
    call->stream = step->layers->gpu->stream;
    return after(step,
                 mircuda_linear_run(step->layers->projections[which].linears[step->mode], call));
}

static mircuda_status attend(const struct model_step *step, int block)
{
    const struct cold_attention *layer = model_layers_attention(step->layers, block);
    const struct guarded *qkv = &step->arrays[STEP_QKV], *attended = &step->arrays[STEP_ATTENDED];
    struct mircuda_attention_call call = cold_attention_call(layer, block);
    call.query = qkv->data;
    call.key = (const uint16_t *)call.query + attended->columns;
    call.value = (const uint16_t *)call.key + (qkv->columns - attended->columns) / 2;
    call.query_stride = call.key_stride = call.value_stride = qkv->columns;
    call.output = attended->data;
    return after(step, mircuda_attention_run(layer->trials[step->mode].attention, &call));
}

static mircuda_status mix_experts(const struct model_step *step, int block)
{
    const struct cold_moe *moe = &step->layers->moe;
    struct mircuda_moe_call call = moe->copies[block % moe->copy_count].call;
    call.router = step->layers->routers[block];
    call.tokens = step->tokens;
    call.norm_weight = norm_weight(step, block, FEED_FORWARD_NORM);
    call.input = call.residual = call.output = step->arrays[STEP_HIDDEN].data;
    call.scratch = step->arrays[STEP_SCRATCH].data;
    call.scratch_bytes = step->arrays[STEP_SCRATCH].columns;
    return after(step, mircuda_moe_run(moe->layers[step->mode], &call));
}

// In an MoE block the experts are not known yet.
static const mircuda_weights *prefetched(const struct model_step *step, int block)
{
    if (step->layers->shape->is_moe[block])
        return step->prefetch == PREFETCH_ALWAYS ? weights_of(step, block + 1, QKV) : NULL;
    return step->prefetch == PREFETCH_NEVER ? NULL : weights_of(step, block, GATE_UP);
}

static mircuda_status enqueue_block(const struct model_step *step, int block)
{
    const struct guarded *arrays = step->arrays;
    const void *input = arrays[block ? STEP_HIDDEN : STEP_EMBEDDING].data;
    void *hidden = arrays[STEP_HIDDEN].data, *inner = arrays[STEP_INNER].data;
    RETURN_IF_FAILED(
        project(step, block, QKV,
                mircuda_linear_call(.input = input, .output = arrays[STEP_QKV].data,
                                    .norm_weight = norm_weight(step, block, ATTENTION_NORM))));
    RETURN_IF_FAILED(attend(step, block));
    RETURN_IF_FAILED(
        project(step, block, ATTENTION_OUT,
                mircuda_linear_call(.input = arrays[STEP_ATTENDED].data, .output = hidden,
                                    .residual = input, .prefetch = prefetched(step, block))));
    if (step->layers->shape->is_moe[block])
        return mix_experts(step, block);
    RETURN_IF_FAILED(
        project(step, block, GATE_UP,
                mircuda_linear_call(.input = hidden, .output = inner,
                                    .norm_weight = norm_weight(step, block, FEED_FORWARD_NORM))));
    return project(step, block, DOWN,
                   mircuda_linear_call(.input = inner, .output = hidden, .residual = hidden));
}

mircuda_status model_step_enqueue(void *user, int call)
{
    (void)call;
    const struct model_step *step = user;
    const int blocks = step->layers->shape->blocks;
    if (step->head)
        RETURN_IF_FAILED(after(step, model_head_embed(step->head, step->mode, step->tokens,
                                                      step->arrays[STEP_EMBEDDING].data)));
    for (int block = 0; block < blocks; block++)
        RETURN_IF_FAILED(enqueue_block(step, block));
    if (!step->head)
        return MIRCUDA_OK;
    return model_head_predict(step->head, step->mode, step->tokens, step->arrays[STEP_HIDDEN].data,
                              norm_weight(step, blocks, ATTENTION_NORM));
}
