// The arrays of one call of attention, and what goes into them.
#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "verify/attention.h"

enum { SPARE_PAGES = 2, PADDING_ROWS = 2, PARALLEL_FROM = 1 << 18 };

mircuda_status attention_open(struct attention_trial *trial, mircuda_device *device, void *stream,
                              struct mircuda_attention_params params)
{
    params.struct_size = sizeof params;
    *trial = (struct attention_trial){device, stream, params, .own_stream = !stream};
    trial->params.kv_heads = params.kv_heads ? params.kv_heads : params.heads;
    trial->params.max_new_tokens = MAX(params.max_new_tokens, 1);
    trial->params.angles_dtype = params.angles_dtype ? params.angles_dtype : MIRCUDA_F32;
    if (!stream)
        RETURN_IF_FAILED(mircuda_stream_create(device, &trial->stream));
    return mircuda_attention_create(device, &params, &trial->attention);
}

void attention_close(struct attention_trial *trial)
{
    if (trial->stream)
        mircuda_stream_synchronize(trial->device, trial->stream);
    mircuda_attention_destroy(trial->attention);
    if (trial->own_stream)
        mircuda_stream_destroy(trial->device, trial->stream);
    *trial = (struct attention_trial){0};
}

static int32_t greatest_length(const struct attention_call *asked, int sequence)
{
    const int divisor = asked->lengths == LENGTHS_FALLING ? sequence + 1 : 1;
    return MAX(asked->context / divisor, asked->new_tokens);
}

static int32_t shared_pages(const struct attention_call *asked, int sequence)
{
    if (!asked->distinct || sequence < asked->distinct)
        return 0;
    return (greatest_length(asked, sequence) - asked->new_tokens) / asked->page_size;
}

static int32_t own_pages(const struct attention_call *asked, int sequence)
{
    if (!asked->page_size)
        return 1;
    return howmany(greatest_length(asked, sequence), asked->page_size) -
           shared_pages(asked, sequence);
}

static void lay_out_cache(const struct mircuda_attention_params *params, struct attention_run *run)
{
    const struct attention_call *asked = &run->asked;
    struct mircuda_attention_call *call = &run->call;
    call->page_size = asked->page_size ? asked->page_size : asked->capacity;
    call->table_pages = asked->page_size ? howmany(asked->capacity, asked->page_size) : 0;
    call->pages = asked->page_size ? SPARE_PAGES : 0;
    for (int s = 0; s < asked->sequences; s++)
        call->pages += own_pages(asked, s);
    const int64_t size = params->head_size, position = params->kv_heads * size;
    const int64_t head = call->page_size * size, page = call->page_size * position;
    const int64_t strides[CACHE_LAYOUTS][3] = {
        [CACHE_BY_POSITION] = {2 * page, position, size},
        [CACHE_BY_HEAD] = {page, size, head},
        [CACHE_INTERLEAVED] = {2 * page, 2 * size, 2 * head},
    };
    call->page_stride = strides[asked->layout][0];
    call->position_stride = strides[asked->layout][1];
    call->head_stride = strides[asked->layout][2];
}

// In elements, from a key to its value.
static int64_t value_offset(const struct attention_run *run)
{
    const struct mircuda_attention_call *call = &run->call;
    return run->asked.layout == CACHE_BY_POSITION ? call->page_stride / 2
           : run->asked.layout == CACHE_BY_HEAD   ? call->page_stride * call->pages
                                                  : call->position_stride / 2;
}

struct mircuda_attention_call attention_bind(const struct attention_run *run,
                                             void *const at[ATTENTION_ARRAYS])
{
    struct mircuda_attention_call call = run->call;
    const uint16_t *norm_weights = at[ATTENTION_NORM_WEIGHTS];
    call.query = at[ATTENTION_QUERY];
    call.key = at[ATTENTION_KEY];
    call.value = at[ATTENTION_VALUE];
    call.output = at[ATTENTION_OUTPUT];
    call.lengths = at[ATTENTION_LENGTHS];
    call.token_starts = at[ATTENTION_STARTS];
    call.key_cache = at[ATTENTION_CACHE];
    call.value_cache = (uint16_t *)call.key_cache + value_offset(run);
    call.page_table = at[ATTENTION_TABLE];
    call.angles = at[ATTENTION_ANGLES];
    call.angle_ids = at[ATTENTION_ANGLE_IDS];
    call.query_norm_weight = norm_weights;
    call.key_norm_weight =
        norm_weights ? norm_weights + run->arrays[ATTENTION_NORM_WEIGHTS].stride : NULL;
    call.sinks = at[ATTENTION_SINKS];
    call.scratch = at[ATTENTION_SCRATCH];
    return call;
}

static void draw_bell(void *array, mircuda_dtype dtype, int64_t count, uint64_t seed, double mean,
                      double deviation)
{
    for (int64_t i = 0; i < count; i++)
        element_store(array, dtype, i, mean + deviation * random_bell(random_bits(seed, i)));
}

// Tokens differ in size, so that one's norm does not fit another.
static void draw_tokens(const struct guarded *rows, uint64_t seed)
{
    for (int64_t row = 0; row < rows->rows; row++) {
        const uint64_t own = random_bits(seed, row);
        draw_bell(guarded_row(rows, row), rows->dtype, rows->columns, own, 0,
                  exp2(2 * random_uniform(own) - 1));
    }
}

// No position has angles like its neighbour's.
static void draw_angles(const struct attention_run *run, uint64_t seed)
{
    const struct guarded *angles = &run->arrays[ATTENTION_ANGLES];
    const struct guarded *ids = &run->arrays[ATTENTION_ANGLE_IDS];
    const int64_t half = angles->columns / 2;
#pragma omp parallel for if (angles->rows * half > PARALLEL_FROM)
    for (int64_t row = 0; row < angles->rows; row++)
        for (int64_t i = 0; i < half; i++) {
            const float angle = 2 * M_PI * random_uniform(random_bits(seed, row * half + i));
            element_store(guarded_row(angles, row), angles->dtype, i, cosf(angle));
            element_store(guarded_row(angles, row), angles->dtype, half + i, sinf(angle));
        }
    for (int64_t token = 0; token < ids->rows; token++) {
        const int64_t row = (int64_t)(random_bits(~seed, token) % angles->rows);
        if (ids->dtype == MIRCUDA_I64)
            *(int64_t *)guarded_row(ids, token) = row;
        else
            *(int32_t *)guarded_row(ids, token) = (int32_t)row;
    }
}

// The entries past a sequence's pages stay -1.
static void draw_table(const struct attention_run *run, uint64_t seed)
{
    const struct attention_call *asked = &run->asked;
    int32_t *order = allocate(run->call.pages, sizeof *order);
    for (int32_t page = 0; page < run->call.pages; page++) {
        const uint64_t place = random_bits(seed, page) % (page + 1);
        order[page] = order[place];
        order[place] = page;
    }
    for (int s = 0, used = 0; s < asked->sequences; s++) {
        const int32_t shared = shared_pages(asked, s), count = shared + own_pages(asked, s);
        for (int32_t i = 0; i < count; i++)
            attention_integers(run, ATTENTION_TABLE, s)[i] =
                i < shared ? attention_integers(run, ATTENTION_TABLE, s % asked->distinct)[i]
                           : order[used++];
    }
    free(order);
}

static void draw_earlier_positions(const struct attention_run *run, int sequence, int32_t end,
                                   uint64_t seed)
{
    const struct mircuda_attention_call *call = &run->call;
    const struct guarded *cache = &run->arrays[ATTENTION_CACHE];
    const int32_t *table = attention_integers(run, ATTENTION_TABLE, sequence);
    const int64_t width = run->arrays[ATTENTION_KEY].columns, size = cache->columns;
    const int32_t first = shared_pages(&run->asked, sequence) * call->page_size;
#pragma omp parallel for if ((end - first) * width > PARALLEL_FROM)
    for (int32_t p = first; p < end; p++)
        for (int64_t i = 0; i < 2 * width / size; i++) {
            const int64_t at = (table ? table[p / call->page_size] : sequence) * call->page_stride +
                               p % call->page_size * call->position_stride +
                               i / 2 * call->head_stride + i % 2 * value_offset(run);
            draw_bell(guarded_row(cache, at / size), cache->dtype, size, random_bits(seed, at), 0,
                      1);
        }
}

static void draw_sequences(const struct attention_run *run, uint64_t seed)
{
    const struct attention_call *asked = &run->asked;
    int32_t *starts = attention_integers(run, ATTENTION_STARTS, 0);
    if (starts)
        starts[0] = PADDING_ROWS / 2;
    for (int s = 0; s < asked->sequences; s++) {
        const uint64_t bits = random_bits(seed, s);
        const bool longest = (uint64_t)s == seed % asked->sequences;
        int32_t count = asked->new_tokens, length = greatest_length(asked, s);
        if (starts && !longest)
            count = (int32_t)((bits >> 8) % (count + 1));
        if (starts)
            starts[s + 1] = starts[s] + count;
        if (asked->lengths == LENGTHS_RANDOM && !longest)
            length =
                bits % 8 ? count + (int32_t)((length - count) * pow(random_uniform(bits), 2)) : 0;
        attention_integers(run, ATTENTION_LENGTHS, 0)[s] = length;
        draw_earlier_positions(run, s, length - count, bits);
    }
}

void attention_draw(struct attention_run *run)
{
    struct guarded *arrays = run->arrays;
    const uint64_t seed = run->asked.seed;
    for (enum attention_array i = ATTENTION_QUERY; i <= ATTENTION_VALUE; i++)
        draw_tokens(&arrays[i], random_bits(seed, i));
    // Sinks large enough to count beside a long context.
    for (enum attention_array i = ATTENTION_NORM_WEIGHTS; i <= ATTENTION_SINKS; i++)
        draw_bell(guarded_row(&arrays[i], 0), arrays[i].dtype, arrays[i].rows * arrays[i].columns,
                  random_bits(seed, i), i == ATTENTION_SINKS ? 3 : 0.75,
                  i == ATTENTION_SINKS ? 3 : 0.25);
    draw_angles(run, random_bits(seed, ATTENTION_ANGLES));
    guarded_poison(&arrays[ATTENTION_TABLE]);
    guarded_poison(&arrays[ATTENTION_CACHE]);
    if (run->asked.page_size)
        draw_table(run, random_bits(seed, ATTENTION_TABLE));
    draw_sequences(run, random_bits(seed, ATTENTION_LENGTHS));
}

mircuda_status attention_upload(struct attention_run *run)
{
    guarded_poison(&run->arrays[ATTENTION_OUTPUT]);
    guarded_poison(&run->arrays[ATTENTION_SCRATCH]);
    guarded_destroy(&run->cache_before);
    run->cache_before = guarded_snapshot(&run->arrays[ATTENTION_CACHE]);
    for (enum attention_array i = 0; i < ATTENTION_ARRAYS; i++)
        RETURN_IF_FAILED(guarded_upload(&run->arrays[i]));
    return MIRCUDA_OK;
}

static mircuda_status create_arrays(const struct attention_trial *trial, struct attention_run *run)
{
    const struct mircuda_attention_params *params = &trial->params;
    const struct attention_call *asked = &run->asked;
    const struct mircuda_attention_call *call = &run->call;
    const mircuda_dtype dtype = params->dtype;
    const int64_t tokens = call->tokens, size = params->head_size, rotated = params->rotary_size;
    const struct {
        mircuda_dtype dtype;
        int64_t rows, columns, padding;
    } shapes[ATTENTION_ARRAYS] = {
        [ATTENTION_QUERY] = {dtype, tokens, params->heads * size, 8},
        [ATTENTION_KEY] = {dtype, tokens, params->kv_heads * size, 16},
        [ATTENTION_VALUE] = {dtype, tokens, params->kv_heads * size, 24},
        [ATTENTION_ANGLES] = {params->angles_dtype, call->angle_rows, rotated},
        [ATTENTION_ANGLE_IDS] = {asked->angle_id_dtype, tokens, rotated > 0},
        [ATTENTION_NORM_WEIGHTS] = {dtype, 2, params->qk_norm * size},
        [ATTENTION_SINKS] = {params->sinks_dtype, 1, params->heads},
        [ATTENTION_LENGTHS] = {MIRCUDA_I32, 1, asked->sequences},
        [ATTENTION_STARTS] = {MIRCUDA_I32, 1, asked->ragged * (asked->sequences + 1)},
        [ATTENTION_TABLE] = {MIRCUDA_I32, asked->sequences, call->table_pages, 3},
        [ATTENTION_CACHE] = {dtype, 2LL * call->pages * call->page_size * params->kv_heads, size},
        [ATTENTION_OUTPUT] = {dtype, tokens, params->heads * size, 40},
        [ATTENTION_SCRATCH] = {MIRCUDA_U8, 1, (int64_t)call->scratch_bytes},
    };
    for (enum attention_array i = 0; i < ATTENTION_ARRAYS; i++)
        if (shapes[i].dtype && shapes[i].columns)
            RETURN_IF_FAILED(guarded_create(&run->arrays[i], trial->device, trial->stream,
                                            shapes[i].dtype, shapes[i].rows, shapes[i].columns,
                                            (struct placement){asked->padded * shapes[i].padding}));
    return MIRCUDA_OK;
}

mircuda_status attention_begin(const struct attention_trial *trial,
                               const struct attention_call *call, struct attention_run *run)
{
    *run = (struct attention_run){.asked = *call};
    struct attention_call *asked = &run->asked;
    asked->new_tokens = MAX(asked->new_tokens, 1);
    asked->context = MAX(asked->context, asked->new_tokens);
    asked->capacity = MAX(asked->capacity, asked->context);
    run->call =
        *mircuda_attention_call(.sequences = asked->sequences,
                                .tokens = asked->sequences * asked->new_tokens +
                                          asked->ragged * PADDING_ROWS,
                                .angle_rows = asked->context,
                                .angle_id_dtype = asked->angle_id_dtype,
                                .scratch_bytes = mircuda_attention_scratch_bytes(trial->attention),
                                .stream = trial->stream);
    lay_out_cache(&trial->params, run);
    RETURN_IF_FAILED(create_arrays(trial, run));
    void *at[ATTENTION_ARRAYS];
    for (enum attention_array i = 0; i < ATTENTION_ARRAYS; i++)
        at[i] = run->arrays[i].data;
    run->call = attention_bind(run, at);
    run->call.query_stride = guarded_stride_argument(&run->arrays[ATTENTION_QUERY]);
    run->call.key_stride = guarded_stride_argument(&run->arrays[ATTENTION_KEY]);
    run->call.value_stride = guarded_stride_argument(&run->arrays[ATTENTION_VALUE]);
    run->call.output_stride = guarded_stride_argument(&run->arrays[ATTENTION_OUTPUT]);
    run->call.table_stride = guarded_stride_argument(&run->arrays[ATTENTION_TABLE]);
    attention_draw(run);
    return attention_upload(run);
}

void attention_end(struct attention_run *run)
{
    for (enum attention_array i = 0; i < ATTENTION_ARRAYS; i++)
        guarded_destroy(&run->arrays[i]);
    guarded_destroy(&run->cache_before);
}
