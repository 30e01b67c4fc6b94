// mircuda bench head.
//
// The vocabulary repeats a small pool of random rows, so that it is quick to make and to check. A
// token is a multiple of one pool row, whose copies then tie for the top and are all recomputed,
// while the other rows lie far below. Calls rotate through tokens, so those rows are cold too.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "bench/bench_operation.h"
#include "verify/head.h"

enum { POOL_ROWS = 1024, MOST_DIRECTIONS = 64 };

struct vocabulary {
    int32_t *rows;  // of the pool
    int directions; // the first pool rows, which tokens point along
    struct mircuda_matrix quantized, pool, tokens;
};

struct timed_head {
    struct bench bench;
    struct vocabulary vocabulary;
    struct bench_linear layer; // only its weights
    struct head_trial trial;   // with the plain head
    mircuda_head *chained;
    struct guarded tokens;
    struct head_run run;
};

static int adjust_head(struct bench_request *request)
{
    struct random_recipe *recipe = &request->recipe;
    if (request->dtype == MIRCUDA_F32)
        return usage_error("--dtype: expected bf16 or f16 for the head, got f32");
    if (!recipe->bits) // from --format
        return EXIT_OK;
    RETURN_IF_FAILED(check_first_pass("--bits", recipe->bits));
    *recipe = bench_first_pass(recipe->bits, recipe->group_size, request->dtype);
    return EXIT_OK;
}

static void repeat_rows(struct mircuda_tensor *tensor, const int32_t *rows, int64_t count)
{
    if (!tensor->data)
        return;
    const size_t row_bytes = tensor->bytes / POOL_ROWS;
    char *all = allocate(count, row_bytes);
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++)
        memcpy(all + i * row_bytes, (const char *)tensor->data + rows[i] * row_bytes, row_bytes);
    free((void *)tensor->data);
    tensor->data = all;
    tensor->bytes = count * row_bytes;
    tensor->shape[0] = tensor->shape[0] / POOL_ROWS * count;
}

static struct vocabulary make_vocabulary(const struct bench_request *request, int64_t inputs,
                                         int64_t rows)
{
    const int64_t contenders = MAX(llround(request->share * (double)rows), 1);
    struct vocabulary made = {allocate(rows, sizeof *made.rows),
                              (int)MIN(rows / contenders, MOST_DIRECTIONS)};
    for (int64_t row = 0; row < rows; row++) {
        const int64_t direction = row * 2654435761 % rows / contenders; // a prime shuffles the rows
        made.rows[row] =
            direction < made.directions
                ? direction
                : made.directions + (int64_t)(random_bits(0, row) % (POOL_ROWS - made.directions));
    }

    struct random_recipe recipe = request->recipe;
    recipe.inputs = inputs;
    recipe.outputs = POOL_ROWS;
    made.quantized = random_matrix(&recipe);
    made.pool = bench_original(&made.quantized, request->dtype);
    repeat_rows(&made.quantized.codes, made.rows, rows);
    repeat_rows(&made.quantized.scales, made.rows, rows);
    made.quantized.outputs = rows;

    made.tokens = plain_matrix(request->dtype, request->max_tokens + made.directions, inputs);
    for (int64_t token = 0; token < made.tokens.outputs; token++)
        for (int64_t k = 0; k < inputs; k++)
            plain_store(&made.tokens, token, k,
                        plain_load(&made.pool, token % made.directions, k) * sqrt(inputs));
    return made;
}

static mircuda_status open_head(void *state)
{
    struct timed_head *timed = state;
    const struct bench *bench = &timed->bench;
    const struct vocabulary *vocabulary = &timed->vocabulary;
    const struct trial *layer = &timed->layer.trial;
    timed->vocabulary = make_vocabulary(bench->request, bench->shape[0], bench->shape[1]);
    RETURN_IF_FAILED(bench_linear_open(&timed->layer, bench->gpu,
                                       (struct trial_case){.matrix = &vocabulary->quantized}, 0));
    const struct mircuda_head_params options = {.max_tokens = bench->request->max_tokens,
                                                .top_k = (int32_t)bench->request->top_k};
    RETURN_IF_FAILED(head_open(
        &timed->trial, &(struct head_case){layer, &vocabulary->pool, vocabulary->rows, options}));
    RETURN_IF_FAILED(mircuda_head_create(bench->gpu->devices[CHAINED], &timed->trial.asked.options,
                                         &timed->chained));
    return upload_plain(&timed->tokens, layer->device, layer->stream, &vocabulary->tokens, NULL,
                        vocabulary->tokens.outputs, (struct placement){0});
}

static void close_head(void *state)
{
    struct timed_head *timed = state;
    head_end(&timed->run);
    guarded_destroy(&timed->tokens);
    mircuda_head_destroy(timed->chained);
    head_close(&timed->trial);
    bench_linear_close(&timed->layer);
    free(timed->vocabulary.rows);
    random_matrix_free(&timed->vocabulary.quantized);
    random_matrix_free(&timed->vocabulary.pool);
    random_matrix_free(&timed->vocabulary.tokens);
}

static mircuda_status enqueue(void *state, int call)
{
    const struct timed_head *timed = state;
    const size_t token = call % timed->vocabulary.directions;
    struct mircuda_head_call moved = timed->run.call;
    moved.weights.quantized = timed->layer.copies[call % timed->layer.copy_count];
    moved.input = (const char *)timed->tokens.data + token * guarded_row_bytes(&timed->tokens);
    return mircuda_head_run(timed->bench.mode == PLAIN ? timed->trial.head : timed->chained,
                            &moved);
}

static int measure_head(void *state)
{
    struct timed_head *timed = state;
    struct bench *bench = &timed->bench;
    struct head_run *run = &timed->run;
    const struct vocabulary *vocabulary = &timed->vocabulary;
    bench->mode = CHAINED;
    head_end(run);
    RETURN_IF_FAILED(exit_status(
        head_begin(&timed->trial, &vocabulary->tokens, bench->tokens, (struct placement){0}, run)));
    RETURN_IF_FAILED(exit_status(mircuda_head_run(timed->chained, &run->call)));
    RETURN_IF_FAILED(bench_accept(bench, head_judge(&timed->trial, run)));

    const double tokens = (double)bench->tokens;
    bench->result.recomputed = head_mean_recomputed(run, bench->tokens);
    bench->result.floor_us =
        bench_floor_us(bench->gpu, (double)reference_matrix_bytes(&vocabulary->quantized),
                       2.0 * (double)(bench->shape[0] * bench->shape[1]) * tokens);
    return bench_time_modes(bench, enqueue, MAX(timed->layer.copy_count, vocabulary->directions),
                            NULL, NULL);
}

const struct bench_operation head_bench = {sizeof(struct timed_head), open_head, measure_head,
                                           close_head, adjust_head};
