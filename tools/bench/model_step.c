#include "bench/model_step.h"

#include "bench/attention_texts.h"

enum norm { ATTENTION_NORM, FEED_FORWARD_NORM, NORMS };

mircuda_status model_step_open(struct model_step *step, const struct model_layers *layers)
{
    *step = (struct model_step){layers};
    const struct bench_gpu *gpu = layers->gpu;
    const struct mircuda_source header = {"attention_args.h", ATTENTION_HEADER};
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++)
        RETURN_IF_FAILED(
            attention_load(gpu->devices[mode],
                           mircuda_kernel_params(.source = {"attention.cu", ATTENTION_SOURCE},
                                                 .headers = &header, .header_count = 1),
                           &step->attention[mode]));

    const struct model_shape *shape = layers->shape;
    const int64_t columns[STEP_ARRAYS] = {
        [STEP_EMBEDDING] = shape->hidden,
        [STEP_NORM_WEIGHTS] = shape->hidden,
        [STEP_HIDDEN] = shape->hidden,
        [STEP_QKV] = (shape->heads + 2 * shape->kv_heads) * shape->head_width,
        [STEP_ATTENDED] = shape->heads * shape->head_width,
        [STEP_INNER] = shape->dense_width,
        [STEP_SCRATCH] = (int64_t)model_layers_scratch_bytes(layers),
    };
    for (enum step_array i = 0; i < STEP_ARRAYS; i++) {
        struct guarded *array = &step->arrays[i];
        const int64_t rows = i == STEP_SCRATCH        ? 1
                             : i == STEP_NORM_WEIGHTS ? NORMS * shape->blocks
                                                      : layers->max_tokens;
        if (!columns[i])
            continue;
        RETURN_IF_FAILED(guarded_create(array, gpu->devices[PLAIN], gpu->stream,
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
    return mircuda_linear_run(step->layers->projections[which].linears[step->mode], call);
}

static mircuda_status attend(const struct model_step *step)
{
    const struct model_layers *layers = step->layers;
    const struct model_shape *shape = layers->shape;
    const uint32_t blocks = mircuda_device_get_info(layers->gpu->devices[PLAIN])->multiprocessors;
    return attention_launch(
        step->attention[step->mode],
        mircuda_launch(.grid = {blocks}, .block = {ATTENTION_THREADS},
                       .stream = layers->gpu->stream, .chained = step->attention_triggers),
        (struct attention_args){step->arrays[STEP_QKV].data, step->arrays[STEP_ATTENDED].data,
                                (int)step->tokens, shape->heads, shape->kv_heads, shape->head_width,
                                (int)mircuda_dtype_size(layers->dtype), step->attention_triggers});
}

static mircuda_status mix_experts(const struct model_step *step, int block)
{
    const struct bench_mixture *mixture = &step->layers->mixture;
    struct mircuda_moe_call call = mixture->copies[block % mixture->copy_count].call;
    call.router = step->layers->routers[block];
    call.tokens = step->tokens;
    call.norm_weight = norm_weight(step, block, FEED_FORWARD_NORM);
    call.input = call.residual = call.output = step->arrays[STEP_HIDDEN].data;
    call.scratch = step->arrays[STEP_SCRATCH].data;
    call.scratch_bytes = step->arrays[STEP_SCRATCH].columns;
    return mircuda_moe_run(mixture->layers[step->mode], &call);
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
    RETURN_IF_FAILED(attend(step));
    // The experts are not known yet.
    const bool is_mixture = step->layers->shape->is_mixture[block];
    const mircuda_weights *later =
        is_mixture ? weights_of(step, block + 1, QKV) : weights_of(step, block, GATE_UP);
    RETURN_IF_FAILED(
        project(step, block, ATTENTION_OUT,
                mircuda_linear_call(.input = arrays[STEP_ATTENDED].data, .output = hidden,
                                    .residual = input,
                                    .prefetch = step->attention_triggers ? later : NULL)));
    if (is_mixture)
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
    for (int block = 0; block < step->layers->shape->blocks; block++)
        RETURN_IF_FAILED(enqueue_block(step, block));
    return MIRCUDA_OK;
}

mircuda_status model_step_enqueue_attention(void *user, int call)
{
    (void)call;
    const struct model_step *step = user;
    for (int block = 0; block < step->layers->shape->blocks; block++)
        RETURN_IF_FAILED(attend(step));
    return MIRCUDA_OK;
}
