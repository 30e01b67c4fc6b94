// Random layers against the reference. A spec settles the format, the types and the fusions, and
// is then tried on every other kind of shape, at several token counts.
//
// MIRCUDA_TEST_CASES is the number of specs and MIRCUDA_TEST_SEED the seed of the first. A case's
// number, modulo the number of specs, added to that seed gives the seed that repeats it alone.
#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "ops/jobs.h"

enum { DEFAULT_SPECS = 13, CALLS = 6 };

struct dice {
    uint64_t seed, throws;
};

static uint64_t throw_bits(struct dice *dice)
{
    return random_bits(dice->seed, dice->throws++);
}

static int64_t between(struct dice *dice, int64_t least, int64_t most)
{
    return least + (int64_t)(throw_bits(dice) % (most - least + 1));
}

static bool one_in(struct dice *dice, int chances)
{
    return throw_bits(dice) % chances == 0;
}

#define PICK(dice, ...)                                                                            \
    ((const int[]){__VA_ARGS__})[between(dice, 0, LENGTH(((const int[]){__VA_ARGS__})) - 1)]

static int64_t setting(const char *name, int64_t otherwise)
{
    const char *text = getenv(name);
    return text && *text ? strtoll(text, NULL, 0) : otherwise;
}

static int spec_count(void)
{
    return (int)MAX(setting("MIRCUDA_TEST_CASES", DEFAULT_SPECS), 1);
}

struct spec {
    struct trial_case layer;
    int members;
    int64_t input_multiple, output_multiple, max_tokens;
    bool column_shard;
};

static void draw_format(struct dice *dice, mircuda_format format, struct spec *spec)
{
    struct random_recipe *recipe = &spec->layer.recipes[0];
    *recipe = (struct random_recipe){format, .bits = 4};
    recipe->group_size = PICK(dice, 16, 32, 64, 128, 128, 128, 256, -1, 48, 37);
    recipe->scale_dtype = PICK(dice, MIRCUDA_BF16, MIRCUDA_F16, MIRCUDA_F32);
    const enum random_order order =
        PICK(dice, ORDER_NONE, ORDER_NONE, ORDER_ASCENDING, ORDER_SHUFFLED, ORDER_UNEVEN);
    spec->input_multiple = spec->output_multiple = 1;
    switch (format) {
    case MIRCUDA_FORMAT_MARLIN:
        recipe->group_size = PICK(dice, 128, -1);
        spec->input_multiple = 128;
        spec->output_multiple = 256;
        break;
    case MIRCUDA_FORMAT_MLX_AFFINE:
        recipe->bits = PICK(dice, 2, 3, 4, 5, 6, 8);
        spec->input_multiple = recipe->group_size = PICK(dice, 32, 64, 128);
        break;
    case MIRCUDA_FORMAT_AWQ:
    case MIRCUDA_FORMAT_BOOSTR_AWQ_FLOAT_ZEROS:
    case MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS:
        spec->input_multiple = MAX(recipe->group_size, 1);
        spec->output_multiple = 8;
        break;
    case MIRCUDA_FORMAT_COMPRESSED_TENSORS:
        recipe->bits = PICK(dice, 2, 3, 4, 4, 5, 6, 8, 8);
        recipe->symmetric = one_in(dice, 2);
        recipe->order = order;
        break;
    case MIRCUDA_FORMAT_PLAIN:
    case MIRCUDA_FORMAT_PLAIN_TRANSPOSED:
        recipe->bits = recipe->group_size = 0;
        break;
    case MIRCUDA_FORMAT_FP8:
        recipe->bits = 0;
        recipe->block_rows = PICK(dice, 128, 128, 1, -1);
        recipe->group_size = recipe->block_rows == 128 ? 128 : -1;
        recipe->fp8_input =
            PICK(dice, 0, MIRCUDA_FP8_INPUT_SCALED, MIRCUDA_FP8_INPUT_POWERS_OF_TWO);
        spec->layer.options.fp8_input =
            PICK(dice, 0, 0, MIRCUDA_FP8_INPUT_NEVER, MIRCUDA_FP8_INPUT_SCALED);
        break;
    default:
        if (format != MIRCUDA_FORMAT_BOOSTR_GPTQ_UNWRAPPED_ZEROS)
            recipe->bits = PICK(dice, 2, 3, 4, 8);
        recipe->order = order;
    }
}

static struct spec draw_spec(uint64_t seed)
{
    struct dice *dice = &(struct dice){seed};
    struct spec spec = {0};
    // Formats take turns, so that a short run still meets them all.
    draw_format(dice, 1 + seed % MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS, &spec);
    struct mircuda_linear_params *options = &spec.layer.options;
    options->input_dtype =
        PICK(dice, MIRCUDA_BF16, MIRCUDA_BF16, MIRCUDA_F16, MIRCUDA_F16, MIRCUDA_F32);
    options->output_dtype = one_in(dice, 5) ? MIRCUDA_F32 : MIRCUDA_DTYPE_NONE;
    options->residual = one_in(dice, 2);
    options->unaligned_input = one_in(dice, 4);
    options->batch_invariant = one_in(dice, 8);
    spec.column_shard = one_in(dice, 5);
    if (!spec.column_shard) {
        options->rms_norm = one_in(dice, 3);
        options->norm_epsilon = options->rms_norm ? 0.01f : 0;
        if (one_in(dice, 2))
            options->activation = 1 + seed % MIRCUDA_ACTIVATION_RELU_SQUARED;
        if (options->activation == MIRCUDA_ACTIVATION_CLAMPED_SWIGLU)
            options->activation_limit = 1.25f; // cuts a fifth of the values
    }
    spec.members = trial_is_gated(options->activation) ? 2 : PICK(dice, 1, 1, 1, 3);
    spec.max_tokens = PICK(dice, 16, 64, 300, 1100, 1100);
    return spec;
}

static const struct shape_kind {
    int64_t inputs[2], outputs[2], multiple;
} kinds[] = {
    {{1, 600}, {1, 200}, 1},         // less than a tile
    {{300, 2000}, {100, 1500}, 1},   // ragged on both sides
    {{256, 2048}, {64, 2048}, 128},  // whole tiles
    {{4096, 12288}, {16, 300}, 8},   // K is split
    {{264, 512}, {9000, 20000}, 8},  // several waves
    {{2048, 4096}, {2048, 4096}, 64} // the pipelines wrap many times
};

static struct trial_case draw_layer(struct dice *dice, const struct spec *spec,
                                    const struct shape_kind *kind)
{
    struct trial_case layer = spec->layer;
    struct random_recipe recipe = layer.recipes[0];
    recipe.inputs = between(dice, kind->inputs[0], kind->inputs[1]);
    recipe.inputs = roundup(roundup(recipe.inputs, kind->multiple), spec->input_multiple);
    recipe.extremes = one_in(dice, 4);
    recipe.seed = recipe.order_seed = throw_bits(dice);
    for (int i = 0; i < spec->members; i++) {
        if (i == 0 || !trial_is_gated(layer.options.activation)) {
            const int64_t outputs = between(dice, kind->outputs[0], kind->outputs[1]);
            recipe.outputs = roundup(roundup(howmany(outputs, spec->members), kind->multiple),
                                     spec->output_multiple);
            const bool row_shard = one_in(dice, 4);
            recipe.first_row = row_shard ? between(dice, 0, recipe.outputs - 1) : 0;
            recipe.row_step = row_shard ? between(dice, 0, 3) : 0;
            const int64_t left =
                howmany(recipe.outputs - recipe.first_row, MAX(recipe.row_step, 1));
            recipe.row_count = row_shard ? between(dice, 0, left) : 0;
        }
        recipe.bias_dtype = PICK(dice, 0, 0, MIRCUDA_BF16, MIRCUDA_F16, MIRCUDA_F32);
        layer.recipes[i] = recipe;
    }
    if (spec->column_shard) {
        layer.first_input = one_in(dice, 3) ? 0 : between(dice, 0, recipe.inputs / 2);
        const int64_t left = recipe.inputs - layer.first_input;
        layer.input_count = between(dice, left / 2, left);
    }
    layer.from_device = one_in(dice, 3);
    layer.own_memory = one_in(dice, 3);
    return layer;
}

static struct placement draw_placement(struct dice *dice, bool aligned)
{
    if (one_in(dice, 2))
        return (struct placement){0};
    const int64_t unit = aligned || one_in(dice, 2) ? 8 : 1;
    const int64_t padding = unit * between(dice, 0, 9);
    return (struct placement){padding, unit * between(dice, 0, 3)};
}

// Each call takes its token count from the next stretch of a logarithmic scale.
static struct trial_call draw_call(struct dice *dice, const struct trial_case *layer, int number)
{
    struct trial_call call = {.seed = throw_bits(dice)};
    const double place = (number + sqrt(random_uniform(throw_bits(dice)))) / CALLS;
    call.tokens = (int64_t)pow(layer->options.max_tokens + 1, place);
    call.input = draw_placement(dice, !layer->options.unaligned_input);
    call.output = draw_placement(dice, false);
    if (layer->options.residual) {
        call.residual = draw_placement(dice, false);
        call.in_place = one_in(dice, 3);
    }
    call.unit_scale =
        !layer->options.activation && !layer->options.rms_norm && !layer->recipes[0].extremes;
    return call;
}

GPU_TEST(random_layers_match_the_reference, spec_count() * LENGTH(kinds) / 2)
{
    const uint64_t seed = setting("MIRCUDA_TEST_SEED", 0) + job->index % spec_count();
    const int kind = job->index / spec_count() * 2 + (int)(seed % 2);
    const struct spec spec = draw_spec(seed);
    struct dice dice = {random_bits(~seed, kind)};
    if (job_open(job, draw_layer(&dice, &spec, &kinds[kind]), spec.max_tokens))
        for (int i = 0; i < CALLS; i++)
            job_check(job, draw_call(&dice, &job->layer, i));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(random_layers_match_the_reference)};
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
