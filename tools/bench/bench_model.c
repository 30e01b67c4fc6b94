// mircuda bench model.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/bench_text.h"
#include "bench/model_step.h"
#include "command/command.h"

enum { MOST_STEP_TOKENS = 4096 };

enum variant { UNCHAINED, LATE, EARLY, VARIANTS };
static const struct {
    const char *name;
    enum bench_mode mode;
} variants[VARIANTS] = {
    [UNCHAINED] = {"plain", PLAIN},
    [LATE] = {"chained, attention does not trigger", CHAINED},
    [EARLY] = {"chained, attention triggers early", CHAINED},
};

struct request {
    const char *config;
    int64_t tokens[MOST_COUNTS];
    int token_count;
    bool csv;
};

struct figures {
    double step_us[VARIANTS], attention_us[VARIANTS], floor_us, error;
};

static mircuda_status time_variant(struct model_step *step, enum variant variant,
                                   struct figures *figures)
{
    step->mode = variants[variant].mode;
    step->attention_triggers = variant == EARLY;
    // Each graph has one step, so the time of its launch drops out of the difference.
    const struct model_layers *layers = step->layers;
    struct bench_work work = {model_step_enqueue_attention,
                              step,
                              .copies = 1,
                              .tokens = step->tokens,
                              .blocks = layers->shape->blocks,
                              .untriggered = variant == LATE};
    RETURN_IF_FAILED(bench_time(layers->gpu, &work, &figures->attention_us[variant]));
    work.enqueue = model_step_enqueue;
    work.moe = layers->mixture.layers[step->mode];
    for (enum projection which = 0; which < PROJECTIONS; which++)
        work.linears[which] = layers->projections[which].linears[step->mode];
    RETURN_IF_FAILED(bench_time(layers->gpu, &work, &figures->step_us[variant]));
    return guarded_download(&step->arrays[STEP_HIDDEN]);
}

static bool output_is_finite(const struct model_step *step)
{
    const struct guarded *hidden = &step->arrays[STEP_HIDDEN];
    bool finite = true;
    for (int64_t i = 0; i < step->tokens * hidden->columns; i++)
        finite &= isfinite(element_load(guarded_row(hidden, 0), hidden->dtype, i)) != 0;
    return finite;
}

static int time_variants(struct model_step *step, struct figures *figures)
{
    const struct guarded *hidden = &step->arrays[STEP_HIDDEN];
    void *before = allocate(hidden->bytes, 1);
    int status = EXIT_OK;
    for (enum variant variant = 0; variant < VARIANTS && !status; variant++) {
        memcpy(before, hidden->mirror, hidden->bytes);
        status = exit_status(time_variant(step, variant, figures));
        if (!status && !output_is_finite(step))
            status = input_error("%s: the step's output is not finite", variants[variant].name);
        // The last two run the same kernels, so other bits mean that one of them ran too soon.
        if (!status && variant == EARLY && memcmp(before, hidden->mirror, hidden->bytes) != 0)
            status = input_error("the step's output changes when attention triggers early");
    }
    free(before);
    return status;
}

static void print_header(const struct request *request, const struct model_layers *layers)
{
    const struct model_shape *shape = layers->shape;
    progress_clear();
    if (request->csv)
        puts("op,shape,tokens,plain_us,chained_us,floor_us,error,untriggered_us,plain_step_us,"
             "chained_step_us,untriggered_step_us");
    else
        printf("%s, microseconds a step of %d dense and %d MoE blocks\n"
               "%6s  %-36s %9s %9s %9s %9s %9s\n",
               mircuda_device_get_info(layers->gpu->devices[PLAIN])->name,
               shape->blocks - shape->mixture_blocks, shape->mixture_blocks, "tokens", "launches",
               "step", "attention", "layers", "floor", "error");
}

static void print_figures(const struct request *request, const struct model_step *step,
                          const struct figures *figures)
{
    const double *whole = figures->step_us;
    double layers[VARIANTS];
    progress_clear();
    for (enum variant i = 0; i < VARIANTS; i++) {
        layers[i] = whole[i] - figures->attention_us[i];
        if (!request->csv)
            printf("%6" PRId64 "  %-36s %9.1f %9.1f %9.1f %9.1f %9.1e\n", step->tokens,
                   variants[i].name, whole[i], figures->attention_us[i], layers[i],
                   figures->floor_us, figures->error);
    }
    if (request->csv)
        printf("model,%dx%d,%" PRId64 ",%.2f,%.2f,%.2f,%.1e,%.2f,%.2f,%.2f,%.2f\n",
               step->layers->shape->hidden, step->layers->shape->blocks, step->tokens,
               layers[UNCHAINED], layers[EARLY], figures->floor_us, figures->error, layers[LATE],
               whole[UNCHAINED], whole[EARLY], whole[LATE]);
    fflush(stdout);
}

static int bench_tokens(const struct request *request, struct model_step *step)
{
    progress("checking and timing %" PRId64 " tokens", step->tokens);
    int status = exit_status(model_step_enqueue(step, 0));
    if (!status)
        status = exit_status(guarded_download(&step->arrays[STEP_HIDDEN]));
    if (status)
        return status;
    const struct trial_verdict verdict = model_layers_check(step->layers, step->tokens);
    if (!verdict.passed)
        return input_error("wrong at %" PRId64 " tokens: %s", step->tokens, verdict.text);
    struct figures figures = {.floor_us = model_layers_floor_us(step->layers, step->tokens),
                              .error = verdict.error};
    status = time_variants(step, &figures);
    if (!status)
        print_figures(request, step, &figures);
    return status;
}

static int bench_model(const struct request *request, struct model_layers *layers)
{
    struct model_step step = {0};
    int status = exit_status(model_layers_open(layers));
    if (!status)
        status = exit_status(model_step_open(&step, layers));
    if (!status)
        print_header(request, layers);
    for (int i = 0; i < request->token_count && !status; i++) {
        step.tokens = request->tokens[i];
        status = bench_tokens(request, &step);
    }
    model_step_close(&step);
    model_layers_close(layers);
    return status;
}

static int parse_request(int argc, char **argv, struct request *request,
                         struct model_layers *layers)
{
    const char *operation = NULL, *tokens = "1", *format = NULL, *bits = NULL, *group = NULL;
    const char *dtype = NULL, *csv = NULL;
    const struct argument arguments[] = {
        {"the operation", &operation, true},
        {"CONFIG", &request->config, true},
        {"--tokens", &tokens},
        {"--format", &format},
        {"--bits", &bits},
        {"--group", &group},
        {"--dtype", &dtype},
        {"--csv", &csv, .is_switch = true},
        {0},
    };
    if (parse_arguments(argc, argv, arguments) ||
        parse_tokens(tokens, request->tokens, &request->token_count) ||
        parse_dtype(dtype, &layers->dtype))
        return EXIT_USAGE;
    for (int i = 0; i < request->token_count; i++)
        if (request->tokens[i] > layers->max_tokens)
            layers->max_tokens = request->tokens[i];
    if (layers->max_tokens > MOST_STEP_TOKENS)
        return usage_error("--tokens: expected at most %d in a step, got %" PRId64,
                           MOST_STEP_TOKENS, layers->max_tokens);
    request->csv = csv;
    return parse_recipe(format, bits, group, false, layers->dtype, &layers->recipe);
}

int bench_model_command(int argc, char **argv)
{
    struct request request = {0};
    struct model_shape shape;
    struct bench_gpu gpu;
    struct model_layers layers = {&gpu, &shape, .dtype = MIRCUDA_BF16};
    if (parse_request(argc, argv, &request, &layers))
        return EXIT_USAGE;
    if (model_shape_read(request.config, &shape))
        return EXIT_BAD_INPUT;
    int status = exit_status(bench_gpu_open(&gpu));
    if (!status)
        status = bench_model(&request, &layers);
    bench_gpu_close(&gpu);
    return status;
}
