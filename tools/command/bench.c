// mircuda bench: the arguments and the table.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "command/bench.h"
#include "command/command.h"

enum { MOST_SHAPES = 64, MOST_COUNTS = 1024, LARGEST_DIMENSION = 1 << 24, MOST_TOKENS = 1 << 20 };

struct request {
    int64_t shapes[MOST_SHAPES][2], tokens[MOST_COUNTS];
    int shape_count, token_count;
    struct random_recipe recipe;
    struct mircuda_linear_params options;
    bool csv;
};

// Items are separated by commas, and the `rank` numbers of an item by x.
static int parse_list(const char *name, const char *text, int rank, int64_t most, int room,
                      int64_t *numbers, int *count)
{
    const char *at = text;
    for (int i = 0; i < rank * room; i++) {
        char *end;
        numbers[i] = strtoll(at, &end, 10);
        const bool last = (i + 1) % rank == 0;
        if (numbers[i] < 1 || numbers[i] > most || !(last ? !*end || *end == ',' : *end == 'x'))
            break;
        *count = (i + 1) / rank;
        if (!*end)
            return EXIT_OK;
        at = end + 1;
    }
    return usage_error("%s: expected up to %d of %s with numbers from 1 to %" PRId64 ", got \"%s\"",
                       name, room, rank > 1 ? "KxN" : "1,16", most, text);
}

static int parse_format(const char *text, mircuda_format *format)
{
    for (*format = MIRCUDA_FORMAT_AWQ; strcmp(mircuda_format_name(*format), "none") != 0; ++*format)
        if (!strcmp(text, mircuda_format_name(*format)))
            return EXIT_OK;
    return usage_error("--format: expected a name such as awq, gptq or mlx, got \"%s\"", text);
}

// Each format gets the type of scale that its checkpoints have.
static int parse_recipe(const char *format, const char *bits, const char *group, bool act_order,
                        struct request *request)
{
    struct random_recipe *recipe = &request->recipe;
    int64_t width = 4;
    recipe->group_size = group && !strcmp(group, "-1") ? -1 : 128;
    if (parse_count("--bits", bits, 16, &width) ||
        (recipe->group_size > 0 &&
         parse_count("--group", group, LARGEST_DIMENSION, &recipe->group_size)))
        return EXIT_USAGE;
    recipe->bits = (int32_t)width;
    recipe->order = act_order ? ORDER_SHUFFLED : ORDER_NONE;
    recipe->format = width == 16                ? MIRCUDA_FORMAT_PLAIN
                     : width == 5 || width == 6 ? MIRCUDA_FORMAT_COMPRESSED_TENSORS
                                                : MIRCUDA_FORMAT_GPTQ_V2;
    if (format && parse_format(format, &recipe->format))
        return EXIT_USAGE;
    recipe->scale_dtype = recipe->format <= MIRCUDA_FORMAT_MARLIN ? MIRCUDA_F16
                          : recipe->format >= MIRCUDA_FORMAT_FP8  ? MIRCUDA_F32
                                                                  : request->options.input_dtype;
    recipe->block_rows = recipe->format == MIRCUDA_FORMAT_FP8 ? 128 : 0;
    return EXIT_OK;
}

static int parse_request(int argc, char **argv, struct request *request)
{
    const char *operation = NULL, *shapes = NULL, *tokens = "1,16", *format = NULL, *bits = NULL;
    const char *group = NULL, *dtype = NULL, *csv = NULL, *act_order = NULL, *gated = NULL;
    const char *norm = NULL, *residual = NULL, *invariant = NULL;
    const struct argument arguments[] = {
        {"the operation", &operation, true},
        {"--shape", &shapes, true},
        {"--tokens", &tokens},
        {"--format", &format},
        {"--bits", &bits},
        {"--group", &group},
        {"--dtype", &dtype},
        {"--act-order", &act_order, .is_switch = true},
        {"--gated", &gated, .is_switch = true},
        {"--norm", &norm, .is_switch = true},
        {"--residual", &residual, .is_switch = true},
        {"--invariant", &invariant, .is_switch = true},
        {"--csv", &csv, .is_switch = true},
        {0},
    };
    if (parse_arguments(argc, argv, arguments))
        return EXIT_USAGE;
    if (!operation || strcmp(operation, "linear") != 0)
        return usage_error("bench: expected the operation linear, got \"%s\"", operation);
    request->csv = csv;
    request->options = (struct mircuda_linear_params){
        .input_dtype = MIRCUDA_BF16,
        .activation = gated ? MIRCUDA_ACTIVATION_SILU : MIRCUDA_ACTIVATION_NONE,
        .residual = residual,
        .rms_norm = norm,
        .norm_epsilon = 1e-6F,
        .batch_invariant = invariant,
    };
    if (parse_list("--shape", shapes, 2, LARGEST_DIMENSION, MOST_SHAPES, request->shapes[0],
                   &request->shape_count) ||
        parse_list("--tokens", tokens, 1, MOST_TOKENS, MOST_COUNTS, request->tokens,
                   &request->token_count) ||
        parse_dtype(dtype, &request->options.input_dtype))
        return EXIT_USAGE;
    return parse_recipe(format, bits, group, act_order, request);
}

static void print_header(const struct request *request, const struct bench_gpu *gpu)
{
    if (request->csv)
        puts("op,shape,tokens,plain_us,chained_us,floor_us,error");
    else
        printf("%s, microseconds a call\n%-14s %7s %10s %10s %10s %10s\n",
               mircuda_device_get_info(gpu->devices[PLAIN])->name, "shape", "tokens", "plain",
               "chained", "floor", "error");
}

static int run_shape(const struct request *request, const struct bench_gpu *gpu,
                     const int64_t *shape)
{
    char name[64];
    snprintf(name, sizeof name, "%" PRId64 "x%" PRId64, shape[0], shape[1]);
    progress("%s: packing, compiling, checking and timing", name);
    struct random_recipe recipe = request->recipe;
    recipe.inputs = shape[0];
    recipe.outputs = shape[1];
    const bool gated = request->options.activation;
    struct mircuda_matrix matrices[2] = {0};
    for (recipe.seed = 0; recipe.seed <= gated; recipe.seed++)
        matrices[recipe.seed] = random_matrix(&recipe);
    struct bench_result results[MOST_COUNTS];
    int status = exit_status(
        bench_linear(gpu,
                     mircuda_weights_params(.matrices = {&matrices[0], gated ? &matrices[1] : NULL},
                                            .gated = gated),
                     request->options, request->tokens, request->token_count, results));
    for (int i = 0; i <= gated; i++)
        random_matrix_free(&matrices[i]);
    progress_clear();

    for (int i = 0; i < request->token_count && !status; i++) {
        const struct bench_result *result = &results[i];
        if (isnan(result->error))
            return EXIT_BAD_INPUT;
        printf(request->csv ? "linear,%s,%" PRId64 ",%.2f,%.2f,%.2f,%.1e\n"
                            : "%-14s %7" PRId64 " %10.2f %10.2f %10.2f %10.1e\n",
               name, request->tokens[i], result->plain_us, result->chained_us, result->floor_us,
               result->error);
    }
    fflush(stdout);
    return status;
}

int command_bench(int argc, char **argv)
{
    struct request request = {0};
    if (parse_request(argc, argv, &request))
        return EXIT_USAGE;
    struct bench_gpu gpu;
    int status = exit_status(bench_gpu_open(&gpu));
    if (!status)
        print_header(&request, &gpu);
    for (int i = 0; i < request.shape_count && !status; i++)
        status = run_shape(&request, &gpu, request.shapes[i]);
    bench_gpu_close(&gpu);
    return status;
}
