// mircuda bench: the arguments.
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "bench/bench_text.h"
#include "command/command.h"

struct request {
    const char *operation;
    int64_t shapes[MOST_SHAPES][2], tokens[MOST_COUNTS];
    int shape_count, token_count;
    struct random_recipe recipe;
    struct mircuda_linear_params options;
    bool csv;
};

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
    const bool fp8 = operation && !strcmp(operation, "fp8");
    if (!fp8 && !(operation && !strcmp(operation, "linear")))
        return usage_error("bench: expected linear, fp8, head, moe, router or model, got \"%s\"",
                           operation);
    if (fp8 && (format || bits || act_order))
        return usage_error("bench fp8: --format, --bits and --act-order do not apply");
    request->operation = operation;
    request->csv = csv;
    request->options = (struct mircuda_linear_params){
        .input_dtype = MIRCUDA_BF16,
        .activation = gated ? MIRCUDA_ACTIVATION_SILU : MIRCUDA_ACTIVATION_NONE,
        .residual = residual,
        .rms_norm = norm,
        .norm_epsilon = 1e-6F,
        .batch_invariant = invariant,
        .fp8_input = fp8 ? MIRCUDA_FP8_INPUT_SCALED : MIRCUDA_FP8_INPUT_DEFAULT,
    };
    if (parse_shapes(shapes, "KxN", request->shapes[0], &request->shape_count) ||
        parse_tokens(tokens, request->tokens, &request->token_count) ||
        parse_dtype(dtype, &request->options.input_dtype))
        return EXIT_USAGE;
    return parse_recipe(fp8 ? mircuda_format_name(MIRCUDA_FORMAT_FP8) : format, bits, group,
                        act_order, request->options.input_dtype, &request->recipe);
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
    for (int i = 0; i < request->token_count && !status; i++)
        status = bench_print_row(request->csv, request->operation, name, request->tokens[i],
                                 &results[i]);
    return status;
}

int command_bench(int argc, char **argv)
{
    if (argc > 1 && !strcmp(argv[1], "head"))
        return bench_head_command(argc, argv);
    if (argc > 1 && (!strcmp(argv[1], "moe") || !strcmp(argv[1], "router")))
        return bench_moe_command(argc, argv);
    if (argc > 1 && !strcmp(argv[1], "model"))
        return bench_model_command(argc, argv);
    struct request request = {0};
    if (parse_request(argc, argv, &request))
        return EXIT_USAGE;
    struct bench_gpu gpu;
    int status = exit_status(bench_gpu_open(&gpu));
    if (!status)
        bench_print_header(request.csv, &gpu);
    for (int i = 0; i < request.shape_count && !status; i++)
        status = run_shape(&request, &gpu, request.shapes[i]);
    bench_gpu_close(&gpu);
    return status;
}
