// mircuda tune: each different layer of a checkpoint, in every form in which a model runs it.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "bench/bench_text.h"
#include "command/command.h"
#include "command/linears.h"
#include "verify/moe.h"

// from_pretrained() runs prompts without norm and residual. Its decode steps, vLLM and
// examples/generate.c fuse them, unless vLLM's own model runs the layers. The form that runs most
// comes last, so that it decides for a product that two forms share.
static const struct form {
    const char *name;
    enum layer_role role;
    bool norm, residual, activates;
} forms[] = {
    {"", ROLE_ALONE},
    {"", ROLE_QKV},
    {", with norm", ROLE_QKV, .norm = true},
    {"", ROLE_GATE_UP},
    {", with activation", ROLE_GATE_UP, .activates = true},
    {", with norm and activation", ROLE_GATE_UP, .norm = true, .activates = true},
    {"", ROLE_RESIDUAL},
    {", with residual", ROLE_RESIDUAL, .residual = true},
};

static const struct block_form {
    const char *name;
    bool from_ids, fused;
} block_forms[] = {
    {", from ids", .from_ids = true}, {""}, {", with norm and residual", .fused = true}};

static const float norm_epsilon = 1e-6F;

struct tuning {
    mircuda_device *device;
    const mircuda_checkpoint *checkpoint;
    struct mircuda_linear_params options; // those that all layers share
    struct mircuda_tune_params params;
    int results, winners, wrong;
};

static void print_result(void *user, const struct mircuda_tune_result *result)
{
    struct tuning *tuning = user;
    tuning->results++;
    tuning->winners += result->winner != NULL;
    tuning->wrong += result->wrong;
    char shape[48];
    snprintf(shape, sizeof shape, "%" PRId64 "x%" PRId64, result->inputs, result->outputs);
    progress_clear();
    printf("  %-12s %-12s %6" PRId64 " %5d %9.2f  ", result->product, shape, result->tokens,
           result->timed, result->planned_us);
    if (result->winner)
        printf("%-26s %9.2f  %s", result->planned, result->winner_us, result->winner);
    else
        fputs(result->planned, stdout);
    if (result->wrong)
        printf("  WRONG: %d", result->wrong);
    putchar('\n');
    fflush(stdout);
}

static void print_heading(const char *layer, const char *form)
{
    progress_clear();
    printf("%s%s\n", layer, form);
    fflush(stdout);
    progress("compiling and timing");
}

static mircuda_status tune_linear(struct tuning *tuning, const struct model_linear *linear,
                                  const struct form *form)
{
    struct mircuda_weights_params source = source_of_linear(linear);
    source.gated = form->activates;
    mircuda_weights *weights;
    RETURN_IF_FAILED(mircuda_weights_create(tuning->device, &source, &weights));
    struct mircuda_linear_params options = tuning->options;
    options.layout = mircuda_weights_layout(weights);
    options.rms_norm = form->norm;
    options.norm_epsilon = norm_epsilon;
    options.residual = form->residual;
    // A winner serves every activation.
    options.activation = form->activates ? MIRCUDA_ACTIVATION_SILU : MIRCUDA_ACTIVATION_NONE;
    print_heading(linear->name, form->name);
    const mircuda_status status =
        mircuda_linear_tune(tuning->device, &options, weights, &tuning->params);
    mircuda_weights_destroy(weights);
    return status;
}

static mircuda_status tune_linears(struct tuning *tuning, bool joined)
{
    struct model_linears linears;
    mircuda_status status = list_linears(tuning->checkpoint, joined, &linears);
    for (int64_t i = 0; i < linears.count; i++)
        for (size_t form = 0; form < sizeof forms / sizeof *forms && !status; form++)
            if (forms[form].role == linears.all[i].role)
                status = tune_linear(tuning, &linears.all[i], &forms[form]);
    free_linears(&linears);
    return status;
}

// Without a device it has only the layouts.
static mircuda_status read_block(const struct tuning *tuning, const char *name,
                                 mircuda_device *device, mircuda_moe_layer **layer)
{
    struct mircuda_block block = {sizeof block};
    RETURN_IF_FAILED(mircuda_checkpoint_block(tuning->checkpoint, name, &block));
    const struct mircuda_moe_params *options =
        mircuda_moe_params(.start = block_start(&block), .dtype = tuning->options.input_dtype,
                           .max_tokens = tuning->options.max_tokens,
                           .activations = tuning->options.activations,
                           .batch_invariant = tuning->options.batch_invariant);
    return mircuda_checkpoint_moe_layer(
        tuning->checkpoint, name, device,
        mircuda_moe_layer_params(.options = options, .pack_only = true), layer);
}

static mircuda_status tune_block(struct tuning *tuning, const char *name,
                                 const mircuda_moe_layer *layer, const struct block_form *form)
{
    struct mircuda_moe_params options = {sizeof options};
    struct mircuda_moe_call weights = {sizeof weights};
    RETURN_IF_FAILED(mircuda_moe_layer_get_params(layer, &options));
    RETURN_IF_FAILED(mircuda_moe_layer_get_call(layer, &weights));
    if (form->from_ids) { // as vLLM has them: only the routed experts
        if (options.start == MIRCUDA_MOE_FROM_IDS)
            return MIRCUDA_OK;
        options.start = MIRCUDA_MOE_FROM_IDS;
        options.router = options.shared_up = options.shared_down = NULL;
        options.router_norm = options.shared_gate = false;
        weights.shared_up = weights.shared_down = NULL;
    }
    options.rms_norm = options.residual = form->fused;
    options.norm_epsilon = norm_epsilon;
    print_heading(name, form->name);
    return mircuda_moe_tune(tuning->device, &options, &weights, &tuning->params);
}

static mircuda_status pack_and_tune_block(struct tuning *tuning, const char *name, bool joined)
{
    mircuda_moe_layer *layer = NULL;
    progress("%s: packing", name);
    mircuda_status status = read_block(tuning, name, tuning->device, &layer);
    for (size_t i = 0; i < sizeof block_forms / sizeof *block_forms && !status; i++)
        if (joined || !*block_forms[i].name)
            status = tune_block(tuning, name, layer, &block_forms[i]);
    mircuda_moe_layer_destroy(layer);
    return status;
}

static bool same_layout(const mircuda_layout *a, const mircuda_layout *b)
{
    return a == b || mircuda_layout_equal(a, b);
}

static bool blocks_are_alike(const mircuda_moe_layer *first, const mircuda_moe_layer *second)
{
    struct mircuda_moe_params a = {sizeof a}, b = {sizeof b};
    return !mircuda_moe_layer_get_params(first, &a) && !mircuda_moe_layer_get_params(second, &b) &&
           a.start == b.start && same_layout(a.up, b.up) && same_layout(a.down, b.down) &&
           same_layout(a.router, b.router) && same_layout(a.shared_up, b.shared_up) &&
           same_layout(a.shared_down, b.shared_down);
}

static mircuda_status tune_blocks(struct tuning *tuning, bool joined)
{
    const int64_t count = mircuda_checkpoint_block_count(tuning->checkpoint);
    mircuda_moe_layer **described = allocate(count, sizeof *described);
    mircuda_status status = MIRCUDA_OK;
    for (int64_t i = 0; i < count && !status; i++) {
        const char *name = mircuda_checkpoint_block_name(tuning->checkpoint, i);
        status = read_block(tuning, name, NULL, &described[i]);
        bool is_new = !status;
        for (int64_t earlier = 0; earlier < i && is_new; earlier++)
            is_new = !blocks_are_alike(described[earlier], described[i]);
        if (is_new)
            status = pack_and_tune_block(tuning, name, joined);
    }
    for (int64_t i = 0; i < count; i++)
        mircuda_moe_layer_destroy(described[i]);
    free(described);
    return status;
}

static int tune_model(struct tuning *tuning, bool joined)
{
    RETURN_IF_FAILED(exit_status(mircuda_device_open(NULL, &tuning->device)));
    print_machine();
    printf("\nMicroseconds a call on GPU 0, in %s\n  %-12s %-12s %6s %5s %9s  %-26s %9s  %s\n",
           mircuda_dtype_name(tuning->options.input_dtype), "product", "shape", "tokens", "timed",
           "planned", "plan", "winner", "plan");
    RETURN_IF_FAILED(exit_status(tune_linears(tuning, joined)));
    RETURN_IF_FAILED(exit_status(tune_blocks(tuning, joined)));
    progress_clear();
    printf("%d of %d plans were beaten; the winners are in the cache\n", tuning->winners,
           tuning->results);
    return tuning->wrong ? input_error("%d plans gave wrong results and were not kept; please send "
                                       "us this report",
                                       tuning->wrong)
                         : EXIT_OK;
}

static int undo(void)
{
    RETURN_IF_FAILED(exit_status(mircuda_tune_undo(NULL)));
    puts("the cache has no winners now");
    return EXIT_OK;
}

int command_tune(int argc, char **argv)
{
    const char *path = NULL, *tokens = NULL, *dtype = NULL, *activations = NULL;
    const char *invariant = NULL, *layers = NULL, *undoes = NULL;
    const struct argument arguments[] = {{"DIR", &path},
                                         {"--tokens", &tokens},
                                         {"--dtype", &dtype},
                                         {"--activations", &activations},
                                         {"--invariant", &invariant, .is_switch = true},
                                         {"--layers", &layers, .is_switch = true},
                                         {"--undo", &undoes, .is_switch = true},
                                         {0}};
    RETURN_IF_FAILED(parse_arguments(argc, argv, arguments));
    if (undoes)
        return argc == 2 ? undo() : usage_error("--undo is for all models, and takes nothing else");
    if (!path)
        return usage_error("DIR is missing");
    int64_t counts[MOST_COUNTS];
    struct tuning tuning = {.options = *mircuda_linear_params(.batch_invariant = invariant != NULL),
                            .params =
                                *mircuda_tune_params(.tokens = tokens ? counts : NULL,
                                                     .report = print_result, .user = &tuning)};
    if (parse_dtype(dtype, &tuning.options.input_dtype) ||
        (tokens && parse_tokens(tokens, counts, &tuning.params.token_count)) ||
        (activations && parse_activations(activations, &tuning.options.activations)))
        return EXIT_USAGE;
    for (int i = 0; tokens && i < tuning.params.token_count; i++)
        if (counts[i] > MIRCUDA_TUNE_MAX_TOKENS)
            return usage_error("--tokens: expected at most %d, got %" PRId64,
                               MIRCUDA_TUNE_MAX_TOKENS, counts[i]);
    mircuda_checkpoint *checkpoint;
    RETURN_IF_FAILED(open_model(path, &checkpoint, &tuning.options.input_dtype));
    tuning.checkpoint = checkpoint;
    const int status = tune_model(&tuning, !layers);
    mircuda_device_close(tuning.device);
    mircuda_checkpoint_close(checkpoint);
    return status;
}
