#include "bench/cold_attention.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "bench/bench_layers.h"

enum { PAGE_POSITIONS = 16, DISTINCT_BYTES = 32 << 20 };

// A short window over a long context reads little of each copy.
static const double most_bytes = 16.0 * (1 << 30);

mircuda_status cold_attention_open(struct cold_attention *layer, const struct bench_gpu *gpu,
                                   struct mircuda_attention_params params)
{
    params.follows_projection = true;
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++)
        RETURN_IF_FAILED(
            attention_open(&layer->trials[mode], gpu->devices[mode], gpu->stream, params));
    return MIRCUDA_OK;
}

static void end(struct cold_attention *layer)
{
    mircuda_buffer_release(layer->caches);
    mircuda_buffer_release(layer->table);
    layer->caches = layer->table = NULL;
    attention_end(&layer->run);
}

void cold_attention_close(struct cold_attention *layer)
{
    end(layer);
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++)
        attention_close(&layer->trials[mode]);
}

static double position_bytes(const struct cold_attention *layer)
{
    const struct mircuda_attention_params *params = &layer->trials[PLAIN].params;
    return 2.0 * params->kv_heads * params->head_size * sizeof(uint16_t);
}

static double positions_read(const struct cold_attention *layer)
{
    const struct attention_run *run = &layer->run;
    const int32_t window = layer->trials[PLAIN].params.window;
    double positions = 0;
    for (int s = 0; s < run->asked.sequences; s++) {
        const int32_t length = attention_integers(run, ATTENTION_LENGTHS, 0)[s];
        positions += window ? MIN(length, window + run->asked.new_tokens - 1) : length;
    }
    return positions;
}

static int64_t run_bytes(const struct attention_run *run)
{
    return run->call.pages * run->call.page_stride * (int64_t)sizeof(uint16_t);
}

static mircuda_status repeat_cache(const struct cold_attention *layer, int index)
{
    const struct guarded *cache = &layer->run.arrays[ATTENTION_CACHE];
    const int64_t bytes = run_bytes(&layer->run);
    mircuda_buffer *from = NULL, *to = NULL;
    mircuda_status status =
        mircuda_buffer_view(cache->buffer, (int64_t)cache->first_byte, MIRCUDA_U8, bytes, &from);
    if (!status)
        status = mircuda_buffer_view(layer->caches, index * bytes, MIRCUDA_U8, bytes, &to);
    if (!status)
        status = mircuda_buffer_copy(to, from);
    mircuda_buffer_release(from);
    mircuda_buffer_release(to);
    return status;
}

static mircuda_status spread_table(struct cold_attention *layer)
{
    const struct attention_run *run = &layer->run;
    const int64_t width = run->call.table_pages, count = run->asked.sequences * width;
    int32_t *table = allocate(count, sizeof *table);
    for (int64_t i = 0; i < count; i++) {
        const int32_t page = attention_integers(run, ATTENTION_TABLE, 0)[i];
        table[i] = page < 0 ? page : page + i / width / run->asked.distinct * run->call.pages;
    }
    const mircuda_status status =
        mircuda_buffer_create(layer->trials[PLAIN].device,
                              mircuda_buffer_params(.dtype = MIRCUDA_I32, .count = count,
                                                    .stream = run->call.stream, .from = table),
                              &layer->table);
    free(table);
    return status;
}

mircuda_status cold_attention_begin(struct cold_attention *layer, struct attention_call asked,
                                    int blocks)
{
    const struct attention_trial *trial = &layer->trials[PLAIN];
    end(layer);
    asked.page_size = PAGE_POSITIONS;
    asked.distinct = (int32_t)ceil(DISTINCT_BYTES / (asked.context * position_bytes(layer)));
    RETURN_IF_FAILED(attention_begin(trial, &asked, &layer->run));

    layer->repeats = howmany(asked.sequences, asked.distinct);
    const int64_t bytes = layer->repeats * run_bytes(&layer->run);
    layer->copy_count = (int)fmin(
        bench_count_copies(blocks, (double)bytes, positions_read(layer) * position_bytes(layer)),
        fmax(most_bytes / (double)bytes, 2));
    RETURN_IF_FAILED(mircuda_buffer_create(trial->device,
                                           mircuda_buffer_params(.dtype = MIRCUDA_U8,
                                                                 .count = layer->copy_count * bytes,
                                                                 .stream = trial->stream),
                                           &layer->caches));
    for (int i = 0; i < layer->copy_count * layer->repeats; i++)
        RETURN_IF_FAILED(repeat_cache(layer, i));
    return spread_table(layer);
}

struct mircuda_attention_call cold_attention_call(const struct cold_attention *layer, int index)
{
    const struct attention_run *run = &layer->run;
    void *at[ATTENTION_ARRAYS];
    for (enum attention_array i = 0; i < ATTENTION_ARRAYS; i++)
        at[i] = run->arrays[i].data;
    at[ATTENTION_TABLE] = mircuda_buffer_data(layer->table);
    at[ATTENTION_CACHE] = (char *)mircuda_buffer_data(layer->caches) +
                          index % layer->copy_count * layer->repeats * run_bytes(run);
    struct mircuda_attention_call call = attention_bind(run, at);
    call.pages *= layer->repeats;
    return call;
}

// The judge finds the appended rows of a plain call on the run's own cache, and the output of the
// call that is timed.
static mircuda_status run_both(const struct cold_attention *layer)
{
    const struct mircuda_attention_call timed = cold_attention_call(layer, layer->copy_count - 1);
    RETURN_IF_FAILED(mircuda_attention_run(layer->trials[PLAIN].attention, &layer->run.call));
    RETURN_IF_FAILED(guarded_upload(&layer->run.arrays[ATTENTION_OUTPUT]));
    return mircuda_attention_run(layer->trials[CHAINED].attention, &timed);
}

struct trial_verdict cold_attention_check(struct cold_attention *layer)
{
    const mircuda_status status = run_both(layer);
    return status ? trial_failure(status) : attention_judge(&layer->trials[PLAIN], &layer->run);
}

double cold_attention_floor_us(const struct cold_attention *layer, const struct bench_gpu *gpu)
{
    const struct mircuda_attention_params *params = &layer->trials[PLAIN].params;
    const double positions = positions_read(layer);
    return bench_floor_us(gpu, positions * position_bytes(layer),
                          4 * positions * layer->run.asked.new_tokens * params->heads *
                              params->head_size);
}
