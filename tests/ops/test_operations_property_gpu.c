// Random cases of the operations other than the linear and the MoE layer, against the reference.
//
// MIRCUDA_TEST_CASES is the number of specs and MIRCUDA_TEST_SEED the seed of the first. A case's
// number added to that seed gives the seed that repeats it alone.
#include <math.h>
#include <sys/param.h>

#include "harness/random_cases.h"

enum { CALLS = 8 };

// They take turns. The head and the experts come up least, as they have the most to compile.
static const struct op_kind *const kinds[] = {
    &dequantize_op, &select_op,     &normalize_op,  &quantize_op,  &refine_op,
    &experts_op,    &dequantize_op, &select_op,     &normalize_op, &quantize_op,
    &refine_op,     &head_op,       &dequantize_op, &select_op};

// On a logarithmic scale, and half the time a multiple of 8.
static int64_t draw_size(struct rng *rng, int64_t least, int64_t most)
{
    const int64_t size = least * pow((most + 1.0) / least, random_uniform(draw_bits(rng)));
    return one_in(rng, 2) ? roundup(size, 8) : size;
}

static struct drawn_format draw_any_format(struct rng *rng)
{
    struct drawn_format drawn = draw_format(rng, format_in_turn(draw_bits(rng)));
    drawn.recipe.bias_dtype = one_in(rng, 2) ? draw_type(rng) : MIRCUDA_DTYPE_NONE;
    drawn.recipe.activations = MIRCUDA_ACTIVATIONS_DEFAULT;
    drawn.recipe.seed = drawn.recipe.order_seed = draw_bits(rng);
    return drawn;
}

static struct random_recipe draw_matrix(struct rng *rng, int64_t most_inputs, int64_t most_outputs)
{
    struct drawn_format drawn = draw_any_format(rng);
    const int64_t inputs = draw_size(rng, 8, most_inputs);
    const int64_t outputs = draw_size(rng, 8, most_outputs);
    drawn.recipe.inputs = roundup(inputs, drawn.input_multiple);
    drawn.recipe.outputs = roundup(outputs, drawn.output_multiple);
    return drawn.recipe;
}

static void draw_dequantize(struct rng *rng, struct op_case *asked)
{
    struct random_recipe *recipe = asked->layer.recipes;
    *recipe = draw_matrix(rng, 3000, 600);
    recipe->extremes = one_in(rng, 4);
    if (one_in(rng, 4))
        asked->layer.first_input = between(rng, 0, recipe->inputs / 2);
    if (one_in(rng, 4))
        recipe->first_row = between(rng, 0, recipe->outputs - 1);
    asked->layer.from_device = one_in(rng, 3);
    asked->id_dtype = one_in(rng, 2) ? MIRCUDA_I64 : MIRCUDA_I32;
}

static struct mircuda_routing draw_any_routing(struct rng *rng)
{
    struct mircuda_routing routing = {.experts = draw_size(rng, 2, MIRCUDA_MAX_EXPERTS - 32)};
    const int most_slots = PICK(rng, 8, 8, 8, 48);
    routing.top_k = between(rng, 1, MIN(routing.experts, most_slots));
    routing.scoring = between(rng, MIRCUDA_SCORING_SOFTMAX, MIRCUDA_SCORING_SQRT_SOFTPLUS);
    routing.renormalize = one_in(rng, 2);
    routing.score_scale = one_in(rng, 3) ? 0.7f : 0;
    routing.weight_scale = one_in(rng, 3) ? 2.5f : 0;
    routing.choice_bias_dtype = one_in(rng, 3) ? draw_type(rng) : MIRCUDA_DTYPE_NONE;
    routing.expert_scale_dtype = one_in(rng, 3) ? draw_type(rng) : MIRCUDA_DTYPE_NONE;
    if (one_in(rng, 3)) {
        draw_groups(rng, &routing);
        routing.groups_by_best_two = routing.experts > routing.groups && one_in(rng, 2);
    }
    return routing;
}

static void draw_experts(struct rng *rng, struct op_case *asked)
{
    struct drawn_format drawn;
    int64_t multiple;
    do {
        drawn = draw_any_format(rng);
        multiple = common_multiple(drawn.input_multiple, drawn.output_multiple);
    } while (multiple > 256);
    struct random_block_recipe *recipe = &asked->moe.recipe;
    *recipe = (struct random_block_recipe){.up = drawn.recipe, .seed = drawn.recipe.seed};
    const int64_t hidden = draw_size(rng, 130, 500), width = draw_size(rng, 130, 500);
    recipe->hidden = roundup(hidden, multiple);
    recipe->width = roundup(width, multiple);
    recipe->routing.experts = between(rng, 2, 12);
    recipe->routing.top_k = between(rng, 1, MIN(recipe->routing.experts, 6));
    recipe->activation = PICK(rng, MIRCUDA_ACTIVATION_SILU, MIRCUDA_ACTIVATION_GELU_TANH,
                              MIRCUDA_ACTIVATION_CLAMPED_SWIGLU, MIRCUDA_ACTIVATION_CLAMPED_SILU);
    asked->experts = between(rng, MIRCUDA_EXPERTS_PAIR, MIRCUDA_EXPERTS_REDUCE);
    asked->max_tokens = 64;
}

static struct op_case draw_case(struct rng *rng, const struct op_kind *kind)
{
    struct op_case asked = {kind, 200, PICK(rng, MIRCUDA_BF16, MIRCUDA_F16)};
    struct random_recipe *recipe = asked.layer.recipes;
    if (kind == &dequantize_op || kind == &select_op || kind == &normalize_op)
        asked.dtype = draw_type(rng);
    if (kind == &dequantize_op) {
        draw_dequantize(rng, &asked);
    } else if (kind == &select_op) {
        asked.moe.recipe.routing = draw_any_routing(rng);
    } else if (kind == &experts_op) {
        draw_experts(rng, &asked);
    } else if (kind == &head_op) {
        *recipe = draw_matrix(rng, 1000, 6000);
        asked.top_k = between(rng, 1, MIN(recipe->outputs, MIRCUDA_HEAD_MAX_TOP_K));
        asked.max_tokens = 24;
    } else {
        asked.max_tokens = kind == &refine_op ? 12 : asked.max_tokens;
        asked.layer.options.norm_epsilon = one_in(rng, 2) ? 1e-6f : 0.25f;
        asked.multiplier = (float)(0.25 + random_uniform(draw_bits(rng)));
    }
    return asked;
}

// These have no format, and so few kernels that each call can have a shape of its own.
static bool draw_shape(struct rng *rng, struct op_case *asked)
{
    const struct op_kind *kind = asked->kind;
    if (kind != &normalize_op && kind != &quantize_op && kind != &refine_op)
        return false;
    struct random_recipe *recipe = asked->layer.recipes;
    recipe->inputs = draw_size(rng, 1, kind == &refine_op ? 1200 : 5000);
    recipe->outputs = draw_size(rng, 1, 6000);
    return true;
}

GPU_TEST(random_operations_match_the_reference,
         (int)MAX(test_setting("MIRCUDA_TEST_CASES", LENGTH(kinds)), 1))
{
    const uint64_t seed = test_setting("MIRCUDA_TEST_SEED", 0) + job->index;
    struct rng *rng = &(struct rng){seed};
    const struct op_case spec = draw_case(rng, kinds[seed % LENGTH(kinds)]);
    for (int i = 0; i < CALLS; i++) {
        const int64_t tokens = draw_tokens(rng, spec.max_tokens, i, CALLS);
        struct op_case asked = spec;
        const bool reshaped = draw_shape(rng, &asked);
        if (reshaped)
            asked.max_tokens = tokens;
        if ((reshaped || i == 0) && !job_open_op(job, asked))
            return;
        job_check(job, (struct trial_call){tokens, draw_bits(rng)});
    }
}
