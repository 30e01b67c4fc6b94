// mircuda bench: the arguments, the loop over shapes and token counts, and the table.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "bench/bench_operation.h"

#define COMMON "--shape --tokens --dtype --csv "
#define FORMATS "--format --bits --group --act-order "
#define FUSIONS "--gated --norm --residual --invariant "
#define MOE_SHAPE "HIDDENxINTERMEDIATExEXPERTSxTOPK"

static const struct kind {
    const char *name;
    const struct bench_operation *operation;
    const char *shape, *options;
    const char *format, *bits; // defaults
} kinds[] = {
    {"linear", &linear_bench, "KxN", COMMON FORMATS FUSIONS "--activations"},
    {"fp8", &linear_bench, "KxN", COMMON FUSIONS "--group --activations", .format = "fp8"},
    {"head", &head_bench, "KxN", COMMON "--format --bits --group --top-k --share", .bits = "8"},
    {"moe", &moe_bench, MOE_SHAPE, COMMON FORMATS "--with-router --skewed --norm --activations"},
    {"router", &router_bench, MOE_SHAPE, COMMON FORMATS "--with-router --skewed"},
    {"attention", &attention_bench, "HEADSxKV_HEADSxHEAD_SIZE",
     COMMON "--context --capacity --new-tokens --window --ragged --norm"},
    {0},
};

static int parse_share(const char *text, double *share)
{
    char *end;
    *share = strtod(text, &end);
    if (end == text || *end || !(*share >= 0 && *share <= 1))
        return usage_error("--share: expected a number from 0 to 1, got \"%s\"", text);
    return EXIT_OK;
}

static int parse_request(int argc, char **argv, const struct kind **found,
                         struct bench_request *request)
{
    const char *name = "", *shapes = NULL, *tokens = NULL, *format = NULL, *bits = NULL;
    const char *group = NULL, *dtype = NULL, *act_order = NULL, *top_k = NULL, *share = NULL;
    const char *context = NULL, *capacity = NULL, *new_tokens = NULL, *window = NULL;
    const char *activations = NULL;
    const struct argument arguments[] = {
        {"the operation", &name},
        {"--shape", &shapes, true},
        {"--tokens", &tokens},
        {"--format", &format},
        {"--bits", &bits},
        {"--group", &group},
        {"--dtype", &dtype},
        {"--activations", &activations},
        {"--top-k", &top_k},
        {"--share", &share},
        {"--context", &context},
        {"--capacity", &capacity},
        {"--new-tokens", &new_tokens},
        {"--window", &window},
        {"--ragged", &request->ragged, .is_switch = true},
        {"--act-order", &act_order, .is_switch = true},
        {"--gated", &request->gated, .is_switch = true},
        {"--norm", &request->norm, .is_switch = true},
        {"--residual", &request->residual, .is_switch = true},
        {"--invariant", &request->invariant, .is_switch = true},
        {"--with-router", &request->with_router, .is_switch = true},
        {"--skewed", &request->skewed, .is_switch = true},
        {"--csv", &request->csv, .is_switch = true},
        {0},
    };
    RETURN_IF_FAILED(parse_arguments(argc, argv, arguments));
    const struct kind *kind = kinds;
    while (kind->name && strcmp(name, kind->name) != 0)
        kind++;
    if (!kind->name)
        return usage_error(
            "bench: expected linear, fp8, head, moe, router, attention or model, got \"%s\"", name);
    *found = kind;
    for (const struct argument *option = arguments + 1; option->name; option++)
        if (*option->value && !strstr(kind->options, option->name))
            return usage_error("bench %s: %s does not apply", name, option->name);
    if (parse_shapes(shapes, kind->shape, request->shapes, &request->shape_count) ||
        parse_tokens(tokens ? tokens : "1,16", request->tokens, &request->token_count) ||
        parse_dtype(dtype, &request->dtype) ||
        parse_share(share ? share : "0.002", &request->share) ||
        parse_count("--top-k", top_k, MIRCUDA_HEAD_MAX_TOP_K, &request->top_k) ||
        parse_contexts(context, capacity, &request->contexts) ||
        parse_count("--new-tokens", new_tokens, MIRCUDA_ATTENTION_MAX_NEW_TOKENS,
                    &request->new_tokens) ||
        parse_count("--window", window, MIRCUDA_ATTENTION_MAX_POSITIONS, &request->window) ||
        parse_recipe(format ? format : kind->format, bits || format ? bits : kind->bits, group,
                     act_order, request->dtype, &request->recipe))
        return EXIT_USAGE;
    if (kind->operation == &head_bench && format && request->recipe.bits)
        return usage_error(
            "bench head: --format: expected mxfp4, nvfp4, mxfp8, nf4 or a GGUF type, got \"%s\"",
            format);
    request->activations =
        kind->format ? MIRCUDA_ACTIVATIONS_FP8_BLOCKS : MIRCUDA_ACTIVATIONS_DEFAULT;
    if (activations)
        RETURN_IF_FAILED(parse_activations(activations, &request->activations));
    for (int i = 0; i < request->token_count; i++)
        request->max_tokens = MAX(request->max_tokens, request->tokens[i]);
    return kind->operation->adjust ? kind->operation->adjust(request) : EXIT_OK;
}

int bench_accept(struct bench *bench, struct trial_verdict verdict)
{
    bench->result.error = fmax(bench->result.error, verdict.error);
    if (verdict.status)
        return exit_status(verdict.status);
    return verdict.passed ? EXIT_OK
                          : input_error("wrong at %" PRId64 " tokens, %s: %s", bench->tokens,
                                        bench->mode == PLAIN ? "plain" : "chained", verdict.text);
}

int bench_time_modes(struct bench *bench, mircuda_status (*enqueue)(void *state, int call),
                     int copies, mircuda_linear *const *linears, const mircuda_moe *const *moes)
{
    struct bench_work work = {enqueue, bench, copies, bench->result.floor_us,
                              .tokens = bench->tokens};
    double *times[BENCH_MODES] = {&bench->result.plain_us, &bench->result.chained_us};
    for (bench->mode = 0; bench->mode < BENCH_MODES; bench->mode++) {
        work.linears[0] = linears ? linears[bench->mode] : NULL;
        work.moe = moes ? moes[bench->mode] : NULL;
        RETURN_IF_FAILED(exit_status(bench_time(bench->gpu, &work, times[bench->mode])));
    }
    return EXIT_OK;
}

// The head is exact, so its last column is the rows recomputed for a token.
static void print_header(const struct kind *kind, bool csv, const struct bench_gpu *gpu)
{
    const char *last = kind->operation == &head_bench ? "recomputed" : "error";
    if (csv)
        printf("op,shape,tokens,plain_us,chained_us,floor_us,%s", last);
    else
        printf("%s, microseconds a call\n%-16s %7s %10s %10s %10s %10s",
               mircuda_device_get_info(gpu->devices[PLAIN])->name, "shape", "tokens", "plain",
               "chained", "floor", last);
    if (kind->operation == &attention_bench)
        printf(csv ? ",%s" : " %8s", "context");
    putchar('\n');
}

static void print_row(const struct kind *kind, const char *shape, const struct bench *bench)
{
    const struct bench_result *result = &bench->result;
    const bool csv = bench->request->csv, head = kind->operation == &head_bench;
    progress_clear();
    if (csv)
        printf("%s,", kind->name);
    printf(csv ? "%s,%" PRId64 ",%.2f,%.2f,%.2f," : "%-16s %7" PRId64 " %10.2f %10.2f %10.2f ",
           shape, bench->tokens, result->plain_us, result->chained_us, result->floor_us);
    printf(head ? "%*.0f" : "%*.1e", csv ? 0 : 10, head ? result->recomputed : result->error);
    if (kind->operation == &attention_bench)
        printf(csv ? ",%" PRId64 : " %8" PRId64, bench->context);
    putchar('\n');
    fflush(stdout);
}

static int run_shape(const struct kind *kind, const struct bench_request *request,
                     const struct bench_gpu *gpu, int index)
{
    const int axes = count_axes(kind->shape);
    const int64_t *shape = request->shapes + index * axes;
    char name[64];
    for (int axis = 0, used = 0; axis < axes; axis++)
        used += sprintf(name + used, "%s%" PRId64, axis ? "x" : "", shape[axis]);
    progress("%s: packing and compiling", name);
    struct bench *bench = allocate(1, kind->operation->bytes);
    *bench = (struct bench){request, gpu, shape};
    int status = exit_status(kind->operation->open(bench));
    const struct bench_contexts *contexts = &request->contexts; // one, except for attention
    for (int i = 0; i < request->token_count * contexts->count && !status; i++) {
        *bench = (struct bench){request, gpu, shape, request->tokens[i / contexts->count],
                                contexts->positions[i % contexts->count]};
        progress("%s: checking and timing %" PRId64 " tokens", name, bench->tokens);
        if (!(status = kind->operation->measure(bench)))
            print_row(kind, name, bench);
    }
    kind->operation->close(bench);
    free(bench);
    return status;
}

int command_bench(int argc, char **argv)
{
    if (argc > 1 && !strcmp(argv[1], "model"))
        return bench_model_command(argc, argv);
    const struct kind *kind;
    struct bench_request request = {.dtype = MIRCUDA_BF16, .top_k = 1};
    RETURN_IF_FAILED(parse_request(argc, argv, &kind, &request));
    struct bench_gpu gpu;
    int status = exit_status(bench_gpu_open(&gpu));
    if (!status)
        print_header(kind, request.csv, &gpu);
    for (int i = 0; i < request.shape_count && !status; i++)
        status = run_shape(kind, &request, &gpu, i);
    bench_gpu_close(&gpu);
    return status;
}
