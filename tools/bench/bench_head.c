// mircuda bench head.
//
// The vocabulary repeats a small pool of random rows, so that it is quick to make and to check. A
// token is a multiple of one pool row, whose copies then tie for the top and are all recomputed,
// while the other rows lie far below. Calls rotate through tokens, so those rows are cold too.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "bench/bench_text.h"
#include "command/command.h"
#include "verify/head.h"

enum { POOL_ROWS = 1024, MOST_DIRECTIONS = 64 };

struct request {
    int64_t shapes[MOST_SHAPES][2], tokens[MOST_COUNTS];
    int shape_count, token_count;
    struct random_recipe recipe;
    struct mircuda_head_params options;
    double share;
    bool csv;
};

struct vocabulary {
    int32_t *rows;  // of the pool
    int directions; // the first pool rows, which tokens point along
    struct mircuda_matrix quantized, pool, tokens;
};

struct timed_head {
    const struct bench_gpu *gpu;
    struct vocabulary vocabulary;
    struct trial layer;
    struct head_trial trial;
    mircuda_head *heads[BENCH_MODES];
    mircuda_weights **copies;
    int copy_count;
    struct guarded tokens;

    enum bench_mode mode;
    struct mircuda_head_call call;
};

static int parse_share(const char *text, double *share)
{
    char *end;
    *share = strtod(text, &end);
    if (end == text || *end || !(*share >= 0 && *share <= 1))
        return usage_error("--share: expected a number from 0 to 1, got \"%s\"", text);
    return EXIT_OK;
}

static int parse_request(int argc, char **argv, struct request *request)
{
    const char *operation = NULL, *shapes = NULL, *tokens = "1,16", *bits = "8", *group = NULL;
    const char *dtype = NULL, *top_k = NULL, *share = "0.002", *csv = NULL;
    const struct argument arguments[] = {
        {"the operation", &operation, true},
        {"--shape", &shapes, true},
        {"--tokens", &tokens},
        {"--bits", &bits},
        {"--group", &group},
        {"--dtype", &dtype},
        {"--top-k", &top_k},
        {"--share", &share},
        {"--csv", &csv, .is_switch = true},
        {0},
    };
    struct mircuda_head_params *options = &request->options;
    struct random_recipe *recipe = &request->recipe;
    options->dtype = MIRCUDA_BF16;
    int64_t k = 1;
    if (parse_arguments(argc, argv, arguments) ||
        parse_shapes(shapes, "KxN", request->shapes[0], &request->shape_count) ||
        parse_tokens(tokens, request->tokens, &request->token_count) ||
        parse_dtype(dtype, &options->dtype) || parse_share(share, &request->share) ||
        parse_count("--top-k", top_k, MIRCUDA_HEAD_MAX_TOP_K, &k) ||
        parse_recipe(NULL, bits, group, false, options->dtype, recipe))
        return EXIT_USAGE;
    if (options->dtype == MIRCUDA_F32)
        return usage_error("--dtype: expected bf16 or f16 for the head, got \"%s\"", dtype);
    if (recipe->bits < 2 || recipe->bits == 7 || recipe->bits > 8)
        return usage_error("--bits: expected 2 to 6, or 8 for FP8, got \"%s\"", bits);
    // In these two formats a row of the matrix is a row of each tensor.
    const bool fp8 = recipe->bits == 8;
    recipe->format = fp8 ? MIRCUDA_FORMAT_FP8 : MIRCUDA_FORMAT_COMPRESSED_TENSORS;
    recipe->scale_dtype = fp8 ? MIRCUDA_F32 : options->dtype;
    recipe->symmetric = true;
    options->top_k = (int32_t)k;
    for (int i = 0; i < request->token_count; i++)
        options->max_tokens = MAX(options->max_tokens, request->tokens[i]);
    request->csv = csv;
    return EXIT_OK;
}

static void repeat_rows(struct mircuda_tensor *tensor, const int32_t *rows, int64_t count)
{
    const size_t row_bytes = tensor->bytes / POOL_ROWS;
    char *all = allocate(count, row_bytes);
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++)
        memcpy(all + i * row_bytes, (const char *)tensor->data + rows[i] * row_bytes, row_bytes);
    free((void *)tensor->data);
    tensor->data = all;
    tensor->bytes = count * row_bytes;
    tensor->shape[0] = count;
}

static struct vocabulary make_vocabulary(const struct request *request, int64_t inputs,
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
    // What rounding normally distributed weights to the format costs.
    const double error = recipe.format == MIRCUDA_FORMAT_FP8 ? 0.026 : 1.6 / (1 << recipe.bits);
    made.pool = random_original(&made.quantized, request->options.dtype, error);
    repeat_rows(&made.quantized.codes, made.rows, rows);
    repeat_rows(&made.quantized.scales, made.rows, rows);
    made.quantized.outputs = rows;

    made.tokens =
        plain_matrix(request->options.dtype, request->options.max_tokens + made.directions, inputs);
    for (int64_t token = 0; token < made.tokens.outputs; token++)
        for (int64_t k = 0; k < inputs; k++)
            plain_store(&made.tokens, token, k,
                        plain_load(&made.pool, token % made.directions, k) * sqrt(inputs));
    return made;
}

static mircuda_status prepare(struct timed_head *timed, struct mircuda_head_params options)
{
    const struct vocabulary *vocabulary = &timed->vocabulary;
    struct trial *layer = &timed->layer;
    *layer = (struct trial){timed->gpu->devices[PLAIN], timed->gpu->stream,
                            *mircuda_weights_params(.matrices = {&vocabulary->quantized})};
    timed->copy_count = bench_copies(reference_matrix_bytes(&vocabulary->quantized));
    timed->copies = allocate(timed->copy_count, sizeof *timed->copies);
    for (int i = 0; i < timed->copy_count; i++)
        RETURN_IF_FAILED(mircuda_weights_create(layer->device, &layer->source, &timed->copies[i]));
    layer->weights = timed->copies[0];
    RETURN_IF_FAILED(head_open(
        &timed->trial, &(struct head_case){layer, &vocabulary->pool, vocabulary->rows, options}));
    for (int mode = 0; mode < BENCH_MODES; mode++)
        RETURN_IF_FAILED(mircuda_head_create(timed->gpu->devices[mode], &timed->trial.asked.options,
                                             &timed->heads[mode]));
    return upload_plain(&timed->tokens, layer->device, layer->stream, &vocabulary->tokens, NULL,
                        vocabulary->tokens.outputs, (struct placement){0});
}

static void release(struct timed_head *timed)
{
    guarded_destroy(&timed->tokens);
    for (int mode = 0; mode < BENCH_MODES; mode++)
        mircuda_head_destroy(timed->heads[mode]);
    head_close(&timed->trial);
    for (int i = 0; i < timed->copy_count; i++)
        mircuda_weights_destroy(timed->copies[i]);
    free(timed->copies);
    free(timed->vocabulary.rows);
    random_matrix_free(&timed->vocabulary.quantized);
    random_matrix_free(&timed->vocabulary.pool);
    random_matrix_free(&timed->vocabulary.tokens);
}

static mircuda_status enqueue(void *user, int call)
{
    struct timed_head *timed = user;
    const size_t token = call % timed->vocabulary.directions;
    timed->call.weights.quantized = timed->copies[call % timed->copy_count];
    timed->call.input =
        (const char *)timed->tokens.data + token * guarded_row_bytes(&timed->tokens);
    return mircuda_head_run(timed->heads[timed->mode], &timed->call);
}

static int check_and_time(struct timed_head *timed, struct head_run *run,
                          struct bench_result *result)
{
    const int64_t tokens = run->call.tokens;
    RETURN_IF_FAILED(exit_status(mircuda_head_run(timed->heads[CHAINED], &run->call)));
    const struct trial_verdict verdict = head_judge(&timed->trial, run);
    RETURN_IF_FAILED(exit_status(verdict.status));
    if (!verdict.passed)
        return input_error("wrong at %" PRId64 " tokens: %s", tokens, verdict.text);

    const struct mircuda_matrix *matrix = &timed->vocabulary.quantized;
    result->error = verdict.error;
    result->floor_us =
        bench_floor_us(timed->gpu, (double)reference_matrix_bytes(matrix),
                       2.0 * (double)(matrix->inputs * matrix->outputs) * (double)tokens);
    const struct bench_work work = {
        enqueue, timed, MAX(timed->copy_count, timed->vocabulary.directions), result->floor_us};
    timed->call = run->call;
    timed->mode = PLAIN;
    RETURN_IF_FAILED(exit_status(bench_time(timed->gpu, &work, &result->plain_us)));
    timed->mode = CHAINED;
    return exit_status(bench_time(timed->gpu, &work, &result->chained_us));
}

// The shared table, with the rows recomputed for a token in place of the error.
static void print_header(bool csv, const struct bench_gpu *gpu)
{
    if (csv)
        puts("op,shape,tokens,plain_us,chained_us,floor_us,recomputed");
    else
        printf("%s, microseconds a call\n%-16s %7s %10s %10s %10s %10s\n",
               mircuda_device_get_info(gpu->devices[PLAIN])->name, "shape", "tokens", "plain",
               "chained", "floor", "recomputed");
}

static void print_row(bool csv, const char *shape, const struct head_run *run,
                      const struct bench_result *result)
{
    const int64_t tokens = run->call.tokens;
    double recomputed = 0;
    for (int64_t token = 0; token < tokens; token++)
        recomputed += element_load(guarded_row(&run->recomputed, 0), MIRCUDA_I32, token);
    progress_clear();
    printf(csv ? "head,%s,%" PRId64 ",%.2f,%.2f,%.2f,%.0f\n"
               : "%-16s %7" PRId64 " %10.2f %10.2f %10.2f %10.0f\n",
           shape, tokens, result->plain_us, result->chained_us, result->floor_us,
           recomputed / (double)tokens);
    fflush(stdout);
}

static int run_shape(const struct request *request, const struct bench_gpu *gpu,
                     const int64_t *shape)
{
    char name[64];
    snprintf(name, sizeof name, "%" PRId64 "x%" PRId64, shape[0], shape[1]);
    progress("%s: packing, compiling, checking and timing", name);
    struct timed_head timed = {gpu, make_vocabulary(request, shape[0], shape[1])};
    int status = exit_status(prepare(&timed, request->options));
    for (int i = 0; i < request->token_count && !status; i++) {
        struct head_run run;
        struct bench_result result;
        status = exit_status(head_begin(&timed.trial, &timed.vocabulary.tokens, request->tokens[i],
                                        (struct placement){0}, &run));
        if (!status)
            status = check_and_time(&timed, &run, &result);
        if (!status)
            print_row(request->csv, name, &run, &result);
        head_end(&run);
    }
    release(&timed);
    return status;
}

int bench_head_command(int argc, char **argv)
{
    struct request request = {0};
    if (parse_request(argc, argv, &request))
        return EXIT_USAGE;
    struct bench_gpu gpu;
    int status = exit_status(bench_gpu_open(&gpu));
    if (!status)
        print_header(request.csv, &gpu);
    for (int i = 0; i < request.shape_count && !status; i++)
        status = run_shape(&request, &gpu, request.shapes[i]);
    bench_gpu_close(&gpu);
    return status;
}
