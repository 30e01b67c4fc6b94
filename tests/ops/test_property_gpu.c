// Random layers against the reference. A spec settles the format, the types and the fusions, and
// is then tried on every other kind of shape, at several token counts.
//
// MIRCUDA_TEST_CASES is the number of specs and MIRCUDA_TEST_SEED the seed of the first. A case's
// number, modulo the number of specs, added to that seed gives the seed that repeats it alone.
#include <sys/param.h>

#include "harness/random_cases.h"

enum { DEFAULT_SPECS = FORMAT_TURNS, CALLS = 6 };

static int spec_count(void)
{
    return (int)MAX(test_setting("MIRCUDA_TEST_CASES", DEFAULT_SPECS), 1);
}

struct spec {
    struct trial_case layer;
    int members;
    struct drawn_format format;
    int64_t max_tokens;
    bool column_shard;
};

static struct spec draw_spec(uint64_t seed)
{
    struct rng *rng = &(struct rng){seed};
    struct spec spec = {0};
    // Formats take turns, so that a short run still meets them all.
    spec.format = draw_format(rng, format_in_turn(seed));
    struct mircuda_linear_params *options = &spec.layer.options;
    if (is_fp8(spec.format.recipe.format))
        options->activations =
            PICK(rng, 0, 0, MIRCUDA_ACTIVATIONS_16_BITS, MIRCUDA_ACTIVATIONS_FP8_BLOCKS);
    options->input_dtype =
        PICK(rng, MIRCUDA_BF16, MIRCUDA_BF16, MIRCUDA_F16, MIRCUDA_F16, MIRCUDA_F32);
    options->output_dtype = one_in(rng, 5) ? MIRCUDA_F32 : MIRCUDA_DTYPE_NONE;
    options->residual = one_in(rng, 2);
    options->unaligned_input = one_in(rng, 4);
    options->batch_invariant = one_in(rng, 8);
    spec.column_shard = one_in(rng, 5);
    if (!spec.column_shard) {
        options->rms_norm = one_in(rng, 3);
        options->norm_epsilon = options->rms_norm ? 0.01f : 0;
        if (one_in(rng, 2))
            options->activation = 1 + seed % MIRCUDA_ACTIVATION_RELU_SQUARED;
        if (is_clamped(options->activation) && seed / MIRCUDA_ACTIVATION_RELU_SQUARED % 2)
            options->activation = MIRCUDA_ACTIVATION_CLAMPED_SILU;
        if (is_clamped(options->activation))
            options->activation_limit = 1.25f; // cuts a fifth of the values
    }
    spec.members = trial_is_gated(options->activation) ? 2 : PICK(rng, 1, 1, 1, 3);
    spec.max_tokens = PICK(rng, 16, 64, 300, 1100, 1100);
    if (spec.max_tokens > 64 && one_in(rng, 2))
        options->activations = PICK(rng, MIRCUDA_ACTIVATIONS_FP8, MIRCUDA_ACTIVATIONS_INT8);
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

static struct trial_case draw_layer(struct rng *rng, const struct spec *spec,
                                    const struct shape_kind *kind)
{
    struct trial_case layer = spec->layer;
    struct random_recipe recipe = spec->format.recipe;
    recipe.inputs = between(rng, kind->inputs[0], kind->inputs[1]);
    recipe.inputs = roundup(roundup(recipe.inputs, kind->multiple), spec->format.input_multiple);
    recipe.extremes = one_in(rng, 4);
    recipe.seed = recipe.order_seed = draw_bits(rng);
    for (int i = 0; i < spec->members; i++) {
        if (i == 0 || !trial_is_gated(layer.options.activation)) {
            const int64_t outputs = between(rng, kind->outputs[0], kind->outputs[1]);
            recipe.outputs = roundup(roundup(howmany(outputs, spec->members), kind->multiple),
                                     spec->format.output_multiple);
            const bool row_shard = one_in(rng, 4);
            recipe.first_row = row_shard ? between(rng, 0, recipe.outputs - 1) : 0;
            recipe.row_step = row_shard ? between(rng, 0, 3) : 0;
            const int64_t left =
                howmany(recipe.outputs - recipe.first_row, MAX(recipe.row_step, 1));
            recipe.row_count = row_shard ? between(rng, 0, left) : 0;
        }
        recipe.bias_dtype = PICK(rng, 0, 0, MIRCUDA_BF16, MIRCUDA_F16, MIRCUDA_F32);
        layer.recipes[i] = recipe;
    }
    if (spec->column_shard) {
        layer.first_input = one_in(rng, 3) ? 0 : between(rng, 0, recipe.inputs / 2);
        const int64_t left = recipe.inputs - layer.first_input;
        layer.input_count = between(rng, left / 2, left);
    }
    layer.from_device = one_in(rng, 3);
    layer.own_memory = one_in(rng, 3);
    return layer;
}

static struct trial_call draw_call(struct rng *rng, const struct trial_case *layer, int number)
{
    struct trial_call call = {.seed = draw_bits(rng)};
    call.tokens = draw_tokens(rng, layer->options.max_tokens, number, CALLS);
    call.input = draw_placement(rng, !layer->options.unaligned_input);
    call.output = draw_placement(rng, false);
    if (layer->options.residual) {
        call.residual = draw_placement(rng, false);
        call.in_place = one_in(rng, 3);
    }
    call.unit_scale =
        !layer->options.activation && !layer->options.rms_norm && !layer->recipes[0].extremes;
    return call;
}

GPU_TEST(random_layers_match_the_reference, spec_count() * LENGTH(kinds) / 2)
{
    const uint64_t seed = test_setting("MIRCUDA_TEST_SEED", 0) + job->index % spec_count();
    const int kind = job->index / spec_count() * 2 + (int)(seed % 2);
    const struct spec spec = draw_spec(seed);
    struct rng rng = {random_bits(~seed, kind)};
    if (job_open(job, draw_layer(&rng, &spec, &kinds[kind]), spec.max_tokens))
        for (int i = 0; i < CALLS; i++)
            job_check(job, draw_call(&rng, &job->asked.layer, i));
}
