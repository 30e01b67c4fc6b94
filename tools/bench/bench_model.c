// mircuda bench model.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "bench/bench_text.h"
#include "bench/model_step.h"
#include "command/command.h"

struct request {
    const char *config, *blocks_only, *csv;
    int64_t tokens[MOST_COUNTS], head_bits;
    int token_count;
    struct bench_contexts contexts;
};

struct timed_model {
    struct request request;
    struct model_shape shape;
    struct model_layers layers;
    struct model_head head;
    struct model_step step;
};

static bool output_is_finite(const struct model_step *step)
{
    const struct guarded *hidden = &step->arrays[STEP_HIDDEN];
    bool finite = true;
    for (int64_t i = 0; i < step->tokens * hidden->columns; i++)
        finite &= isfinite(element_load(guarded_row(hidden, 0), hidden->dtype, i)) != 0;
    return finite;
}

static mircuda_status run_once(struct model_step *step, enum bench_mode mode, bool waits)
{
    step->mode = mode;
    step->waits = waits;
    RETURN_IF_FAILED(model_step_enqueue(step, 0));
    step->waits = false;
    return guarded_download(&step->arrays[STEP_HIDDEN]);
}

static int accept(const struct model_step *step, const char *part, struct trial_verdict verdict)
{
    if (verdict.status)
        return exit_status(verdict.status);
    return verdict.passed
               ? EXIT_OK
               : input_error("wrong at %" PRId64 " tokens: %s%s", step->tokens, part, verdict.text);
}

// Each graph has one step, and its replays follow each other without a gap.
static mircuda_status time_step(struct model_step *step, double *us)
{
    const struct model_layers *layers = step->layers;
    struct bench_work work = {model_step_enqueue,
                              step,
                              .copies = 1,
                              .moe = layers->moe.layers[step->mode],
                              .tokens = step->tokens,
                              .blocks = layers->shape->blocks};
    for (enum projection which = 0; which < PROJECTIONS; which++)
        work.linears[which] = layers->projections[which].linears[step->mode];
    RETURN_IF_FAILED(bench_time(layers->gpu, &work, us));
    return guarded_download(&step->arrays[STEP_HIDDEN]);
}

static int measure_mode(struct timed_model *model, enum bench_mode mode,
                        struct bench_result *result)
{
    struct model_step *step = &model->step;
    const struct guarded *hidden = &step->arrays[STEP_HIDDEN];
    RETURN_IF_FAILED(exit_status(run_once(step, mode, true)));
    if (!output_is_finite(step))
        return input_error("wrong at %" PRId64 " tokens: the step's output is not finite",
                           step->tokens);
    if (step->head)
        RETURN_IF_FAILED(accept(
            step, "head: ", model_head_judge(&model->head, step->tokens, &result->recomputed)));
    struct guarded waited = guarded_snapshot(hidden);
    int status =
        exit_status(time_step(step, mode == PLAIN ? &result->plain_us : &result->chained_us));
    // The kernels are the same, so other bits mean that one of them ran too soon.
    if (!status && memcmp(waited.mirror, hidden->mirror, hidden->bytes) != 0)
        status = input_error("the step's output changes when no call waits for the one before");
    guarded_destroy(&waited);
    return status;
}

static void print_header(const struct timed_model *model)
{
    const struct model_shape *shape = &model->shape;
    progress_clear();
    if (model->request.csv)
        puts("op,shape,tokens,plain_us,chained_us,floor_us,error,context,recomputed");
    else
        printf("%s, microseconds a step of %d dense and %d MoE blocks, %s embedding and head\n"
               "%7s %8s %10s %10s %10s %10s %10s\n",
               mircuda_device_get_info(model->layers.gpu->devices[PLAIN])->name,
               shape->blocks - shape->moe_blocks, shape->moe_blocks,
               model->step.head ? "with" : "without", "tokens", "context", "plain", "chained",
               "floor", "error", "recomputed");
}

static void print_row(const struct timed_model *model, int64_t context,
                      const struct bench_result *result)
{
    progress_clear();
    if (model->request.csv)
        printf("model,%dx%d,%" PRId64 ",%.2f,%.2f,%.2f,%.1e,%" PRId64 ",%.0f\n",
               model->shape.hidden, model->shape.blocks, model->step.tokens, result->plain_us,
               result->chained_us, result->floor_us, result->error, context, result->recomputed);
    else
        printf("%7" PRId64 " %8" PRId64 " %10.1f %10.1f %10.1f %10.1e %10.0f\n", model->step.tokens,
               context, result->plain_us, result->chained_us, result->floor_us, result->error,
               result->recomputed);
    fflush(stdout);
}

static int measure(struct timed_model *model, int64_t tokens, int64_t context)
{
    struct model_step *step = &model->step;
    step->tokens = tokens;
    progress("checking and timing %" PRId64 " tokens at %" PRId64 " positions", tokens, context);
    RETURN_IF_FAILED(exit_status(model_layers_begin(
        &model->layers,
        (struct attention_call){(int32_t)tokens, (int32_t)context,
                                .capacity = (int32_t)model->request.contexts.capacity})));
    RETURN_IF_FAILED(exit_status(run_once(step, CHAINED, false)));
    const struct trial_verdict verdict = model_layers_check(&model->layers, tokens);
    RETURN_IF_FAILED(accept(step, "", verdict));
    struct bench_result result = {.floor_us = model_layers_floor_us(&model->layers, tokens),
                                  .error = verdict.error};
    if (step->head)
        result.floor_us += model_head_floor_us(step->head, tokens);
    for (enum bench_mode mode = 0; mode < BENCH_MODES; mode++)
        RETURN_IF_FAILED(measure_mode(model, mode, &result));
    print_row(model, context, &result);
    return EXIT_OK;
}

static int bench_model(struct timed_model *model)
{
    const struct request *request = &model->request;
    RETURN_IF_FAILED(exit_status(model_layers_open(&model->layers)));
    if (!request->blocks_only) {
        model->step.head = &model->head;
        RETURN_IF_FAILED(
            exit_status(model_head_open(&model->head, &model->layers, (int)request->head_bits)));
    }
    RETURN_IF_FAILED(exit_status(model_step_open(&model->step)));
    print_header(model);
    for (int i = 0; i < request->token_count; i++)
        for (int j = 0; j < request->contexts.count; j++)
            RETURN_IF_FAILED(measure(model, request->tokens[i], request->contexts.positions[j]));
    return EXIT_OK;
}

static int parse_prefetch(const char *text, enum prefetch *prefetch)
{
    if (text && strcmp(text, "on") != 0 && strcmp(text, "off") != 0)
        return usage_error("--prefetch: expected on or off, got \"%s\"", text);
    if (text)
        *prefetch = strcmp(text, "on") ? PREFETCH_NEVER : PREFETCH_ALWAYS;
    return EXIT_OK;
}

static int parse_request(int argc, char **argv, struct timed_model *model)
{
    struct request *request = &model->request;
    struct model_layers *layers = &model->layers;
    const char *operation = NULL, *tokens = "1", *format = NULL, *bits = NULL, *group = NULL;
    const char *dtype = NULL, *context = NULL, *capacity = NULL, *prefetch = NULL, *head_bits = "6";
    const struct argument arguments[] = {
        {"the operation", &operation, true},
        {"CONFIG", &request->config, true},
        {"--tokens", &tokens},
        {"--context", &context},
        {"--capacity", &capacity},
        {"--prefetch", &prefetch},
        {"--head-bits", &head_bits},
        {"--format", &format},
        {"--bits", &bits},
        {"--group", &group},
        {"--dtype", &dtype},
        {"--blocks-only", &request->blocks_only, .is_switch = true},
        {"--csv", &request->csv, .is_switch = true},
        {0},
    };
    if (parse_arguments(argc, argv, arguments) ||
        parse_tokens(tokens, request->tokens, &request->token_count) ||
        parse_contexts(context, capacity, &request->contexts) ||
        parse_prefetch(prefetch, &model->step.prefetch) ||
        parse_count("--head-bits", head_bits, 16, &request->head_bits) ||
        check_first_pass("--head-bits", (int)request->head_bits) ||
        parse_dtype(dtype, &layers->dtype))
        return EXIT_USAGE;
    for (int i = 0; i < request->token_count; i++)
        layers->max_tokens = MAX(layers->max_tokens, request->tokens[i]);
    RETURN_IF_FAILED(check_sequences(layers->max_tokens, layers->dtype));
    return parse_recipe(format, bits, group, false, layers->dtype, &layers->recipe);
}

int bench_model_command(int argc, char **argv)
{
    struct bench_gpu gpu;
    struct timed_model model = {.layers = {&gpu, &model.shape, .dtype = MIRCUDA_BF16},
                                .step = {&model.layers}};
    if (parse_request(argc, argv, &model))
        return EXIT_USAGE;
    if (model_shape_read(model.request.config, &model.shape))
        return EXIT_BAD_INPUT;
    int status = exit_status(bench_gpu_open(&gpu));
    if (!status)
        status = bench_model(&model);
    model_step_close(&model.step);
    model_head_close(&model.head);
    model_layers_close(&model.layers);
    bench_gpu_close(&gpu);
    return status;
}
