// Random cases of the operations other than the linear and the MoE layer, against the reference.
//
// MIRCUDA_TEST_CASES is the number of specs and MIRCUDA_TEST_SEED the seed of the first. A case's
// number added to that seed gives the seed that repeats it alone.
#include <math.h>
#include <sys/param.h>

#include "harness/op_harness.h"
#include "harness/random_cases.h"

enum { CALLS = 8 };

// They take turns. The head and the experts come up least, as they have the most to compile.
static const struct exercise_kind *const kinds[] = {
    &dequantize_kind, &select_kind,     &normalize_kind,  &quantize_kind,  &refine_kind,
    &experts_kind,    &dequantize_kind, &select_kind,     &normalize_kind, &quantize_kind,
    &refine_kind,     &head_kind,       &dequantize_kind, &select_kind};

// On a logarithmic scale, and half the time a multiple of 8.
static int64_t draw_size(struct dice *dice, int64_t least, int64_t most)
{
    const int64_t size = least * pow((most + 1.0) / least, random_uniform(throw_bits(dice)));
    return one_in(dice, 2) ? roundup(size, 8) : size;
}

static struct drawn_format draw_any_format(struct dice *dice)
{
    struct drawn_format drawn = draw_format(
        dice, between(dice, MIRCUDA_FORMAT_AWQ, MIRCUDA_FORMAT_BOOSTR_SEQUENTIAL_OFFSETS));
    drawn.recipe.bias_dtype = one_in(dice, 2) ? draw_type(dice) : MIRCUDA_DTYPE_NONE;
    drawn.recipe.fp8_input = MIRCUDA_FP8_INPUT_DEFAULT;
    drawn.recipe.seed = drawn.recipe.order_seed = throw_bits(dice);
    return drawn;
}

static struct random_recipe draw_matrix(struct dice *dice, int64_t most_inputs,
                                        int64_t most_outputs)
{
    struct drawn_format drawn = draw_any_format(dice);
    const int64_t inputs = draw_size(dice, 8, most_inputs);
    const int64_t outputs = draw_size(dice, 8, most_outputs);
    drawn.recipe.inputs = roundup(inputs, drawn.input_multiple);
    drawn.recipe.outputs = roundup(outputs, drawn.output_multiple);
    return drawn.recipe;
}

static void draw_dequantize(struct dice *dice, struct exercise_case *asked)
{
    struct random_recipe *recipe = asked->layer.recipes;
    *recipe = draw_matrix(dice, 3000, 600);
    recipe->extremes = one_in(dice, 4);
    if (one_in(dice, 4))
        asked->layer.first_input = between(dice, 0, recipe->inputs / 2);
    if (one_in(dice, 4))
        recipe->first_row = between(dice, 0, recipe->outputs - 1);
    asked->layer.from_device = one_in(dice, 3);
    asked->wide_ids = one_in(dice, 2);
}

static struct mircuda_routing draw_any_routing(struct dice *dice)
{
    struct mircuda_routing routing = {.experts = draw_size(dice, 2, MIRCUDA_MAX_EXPERTS - 32)};
    const int most_slots = PICK(dice, 8, 8, 8, 48);
    routing.top_k = between(dice, 1, MIN(routing.experts, most_slots));
    routing.scoring = PICK(dice, MIRCUDA_SCORING_SOFTMAX, MIRCUDA_SCORING_SIGMOID);
    routing.renormalize = one_in(dice, 2);
    routing.score_scale = one_in(dice, 3) ? 0.7f : 0;
    routing.weight_scale = one_in(dice, 3) ? 2.5f : 0;
    routing.choice_bias_dtype = one_in(dice, 3) ? draw_type(dice) : MIRCUDA_DTYPE_NONE;
    routing.expert_scale_dtype = one_in(dice, 3) ? draw_type(dice) : MIRCUDA_DTYPE_NONE;
    if (one_in(dice, 3)) {
        draw_groups(dice, &routing);
        routing.groups_by_best_two = routing.experts > routing.groups && one_in(dice, 2);
    }
    return routing;
}

static void draw_experts(struct dice *dice, struct exercise_case *asked)
{
    struct drawn_format drawn;
    int64_t multiple;
    do {
        drawn = draw_any_format(dice);
        multiple = common_multiple(drawn.input_multiple, drawn.output_multiple);
    } while (multiple > 256);
    struct random_block_recipe *recipe = &asked->mixture.recipe;
    *recipe = (struct random_block_recipe){.up = drawn.recipe, .seed = drawn.recipe.seed};
    const int64_t hidden = draw_size(dice, 130, 500), width = draw_size(dice, 130, 500);
    recipe->hidden = roundup(hidden, multiple);
    recipe->width = roundup(width, multiple);
    recipe->routing.experts = between(dice, 2, 12);
    recipe->routing.top_k = between(dice, 1, MIN(recipe->routing.experts, 6));
    recipe->activation = between(dice, MIRCUDA_ACTIVATION_SILU, MIRCUDA_ACTIVATION_CLAMPED_SWIGLU);
    asked->experts = between(dice, MIRCUDA_EXPERTS_PAIR, MIRCUDA_EXPERTS_REDUCE);
    asked->max_tokens = 64;
}

static struct exercise_case draw_case(struct dice *dice, const struct exercise_kind *kind)
{
    struct exercise_case asked = {kind, 200, PICK(dice, MIRCUDA_BF16, MIRCUDA_F16)};
    struct random_recipe *recipe = asked.layer.recipes;
    if (kind == &dequantize_kind || kind == &select_kind || kind == &normalize_kind)
        asked.dtype = draw_type(dice);
    if (kind == &dequantize_kind) {
        draw_dequantize(dice, &asked);
    } else if (kind == &select_kind) {
        asked.mixture.recipe.routing = draw_any_routing(dice);
    } else if (kind == &experts_kind) {
        draw_experts(dice, &asked);
    } else if (kind == &head_kind) {
        *recipe = draw_matrix(dice, 1000, 6000);
        asked.top_k = between(dice, 1, MIN(recipe->outputs, MIRCUDA_HEAD_MAX_TOP_K));
        asked.max_tokens = 24;
    } else {
        asked.max_tokens = kind == &refine_kind ? 12 : asked.max_tokens;
        asked.layer.options.norm_epsilon = one_in(dice, 2) ? 1e-6f : 0.25f;
        asked.multiplier = (float)(0.25 + random_uniform(throw_bits(dice)));
    }
    return asked;
}

// These have no format, and so few kernels that each call can have a shape of its own.
static bool draw_shape(struct dice *dice, struct exercise_case *asked)
{
    const struct exercise_kind *kind = asked->kind;
    if (kind != &normalize_kind && kind != &quantize_kind && kind != &refine_kind)
        return false;
    struct random_recipe *recipe = asked->layer.recipes;
    recipe->inputs = draw_size(dice, 1, kind == &refine_kind ? 1200 : 5000);
    recipe->outputs = draw_size(dice, 1, 6000);
    return true;
}

GPU_TEST(random_operations_match_the_reference,
         (int)MAX(test_setting("MIRCUDA_TEST_CASES", LENGTH(kinds)), 1))
{
    const uint64_t seed = test_setting("MIRCUDA_TEST_SEED", 0) + job->index;
    struct dice *dice = &(struct dice){seed};
    const struct exercise_case spec = draw_case(dice, kinds[seed % LENGTH(kinds)]);
    struct exercise exercise = {0};
    for (int i = 0; i < CALLS; i++) {
        const int64_t tokens = draw_tokens(dice, spec.max_tokens, i, CALLS);
        struct exercise_case asked = spec;
        const bool reshaped = draw_shape(dice, &asked);
        if (reshaped)
            asked.max_tokens = tokens;
        if (reshaped || i == 0) {
            exercise_close(&exercise);
            if (!exercise_open(&exercise, job, asked))
                break;
        }
        if (exercise_begin(&exercise, tokens, throw_bits(dice)))
            exercise_check(&exercise);
    }
    exercise_close(&exercise);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(random_operations_match_the_reference)};
    return cmocka_run_group_tests(tests, NULL, report_and_close_devices);
}
