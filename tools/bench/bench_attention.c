// mircuda bench attention.
#include "bench/bench_operation.h"
#include "bench/cold_attention.h"

struct timed_attention {
    struct bench bench;
    struct cold_attention layer;
};

static int adjust_attention(struct bench_request *request)
{
    return check_sequences(request->max_tokens, request->dtype);
}

static mircuda_status open_attention(void *state)
{
    struct timed_attention *timed = state;
    const struct bench_request *request = timed->bench.request;
    const int64_t *shape = timed->bench.shape;
    return cold_attention_open(&timed->layer, timed->bench.gpu,
                               (struct mircuda_attention_params){
                                   .dtype = request->dtype,
                                   .heads = (int32_t)shape[0],
                                   .kv_heads = (int32_t)shape[1],
                                   .head_size = (int32_t)shape[2],
                                   .max_new_tokens = (int32_t)request->new_tokens,
                                   .qk_norm = request->norm,
                                   .norm_epsilon = 1e-6F,
                                   .rotary_size = (int32_t)(shape[2] / 16 * 16),
                                   .window = (int32_t)request->window,
                               });
}

static void close_attention(void *state)
{
    cold_attention_close(&((struct timed_attention *)state)->layer);
}

static mircuda_status enqueue(void *state, int index)
{
    const struct timed_attention *timed = state;
    const struct mircuda_attention_call call = cold_attention_call(&timed->layer, index);
    return mircuda_attention_run(timed->layer.trials[timed->bench.mode].attention, &call);
}

static int measure_attention(void *state)
{
    struct timed_attention *timed = state;
    struct bench *bench = &timed->bench;
    const struct bench_request *request = bench->request;
    const struct attention_call asked = {.sequences = (int32_t)bench->tokens,
                                         .context = (int32_t)bench->context,
                                         .new_tokens = (int32_t)request->new_tokens,
                                         .lengths = request->ragged ? LENGTHS_FALLING : 0,
                                         .capacity = (int32_t)request->contexts.capacity};
    RETURN_IF_FAILED(exit_status(cold_attention_begin(&timed->layer, asked, 0)));
    bench->mode = CHAINED;
    RETURN_IF_FAILED(bench_accept(bench, cold_attention_check(&timed->layer)));
    bench->result.floor_us = cold_attention_floor_us(&timed->layer, bench->gpu);
    return bench_time_modes(bench, enqueue, timed->layer.copy_count, NULL, NULL);
}

const struct bench_operation attention_bench = {sizeof(struct timed_attention), open_attention,
                                                measure_attention, close_attention,
                                                adjust_attention};
