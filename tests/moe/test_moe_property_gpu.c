// Random mixtures of experts against the reference. Each is tried on both kernel paths, with
// uniform routing, skewed routing and all tokens on the same experts.
//
// MIRCUDA_TEST_CASES is the number of layers and MIRCUDA_TEST_SEED the seed of the first. A case's
// number added to that seed gives the seed that repeats it alone.
//
// Seeds take the themes below in turn, so that a short run meets every feature. After the first
// round the experts' format is drawn too.
#include <sys/param.h>

#include "harness/random_cases.h"

enum { MAX_TOKENS = 300, DISTINCT_EXPERTS = 61, LARGEST_MULTIPLE = 512 };

#define SIGMOID MIRCUDA_SCORING_SIGMOID
#define THEME(start, format, activation)                                                           \
    MIRCUDA_MOE_FROM_##start, MIRCUDA_FORMAT_##format, MIRCUDA_ACTIVATION_##activation

enum trait {
    NORM = 1 << 0,
    WEIGHT_ON_INPUT = 1 << 1,
    SHARED = 1 << 2,
    SHARED_GATE = 1 << 3,
    OWN_SHARED = 1 << 4, // these three have formats of their own
    OWN_GATE = 1 << 5,
    OWN_DOWN = 1 << 6,
    ACT_ORDER = 1 << 7,
    BIASES = 1 << 8,
    MIXED = 1 << 9,
    ODD = 1 << 10,
    LARGE = 1 << 11,
    HALF = 1 << 12,
    PACKED_ROUTER = 1 << 13,
    INPUT_NORM = 1 << 14,
};

static const struct theme {
    mircuda_moe_start start;
    mircuda_format format;
    mircuda_activation activation;
    int experts[2], top_k[2]; // least and most
    unsigned traits;
    struct mircuda_routing routing; // any `groups` stands for a drawn number
} themes[] = {
    {THEME(INPUT, GPTQ_V1, GELU_TANH),
     {8, 16},
     {2, 4},
     NORM | INPUT_NORM | ACT_ORDER | BIASES | MIXED | PACKED_ROUTER,
     {.score_scale = 0.7f, .expert_scale_dtype = MIRCUDA_BF16, .renormalize = true}},
    {THEME(SCORES, FP8, SILU),
     {64, 300},
     {5, 12},
     SHARED,
     {.scoring = SIGMOID,
      .groups = 1,
      .weight_scale = 2.5f,
      MIRCUDA_F32,
      .renormalize = true,
      .groups_by_best_two = true}},
    {THEME(IDS, MLX_AFFINE, CLAMPED_SWIGLU), {4, 8}, {2, 8}, WEIGHT_ON_INPUT | BIASES | LARGE},
    {THEME(INPUT, AWQ, RELU_SQUARED),
     {1024, 1024},
     {17, 32},
     HALF,
     {.groups = 1, .weight_scale = 16}},
    {THEME(SCORES, PLAIN_TRANSPOSED, SILU),
     {50, 100},
     {33, 48},
     ODD | BIASES,
     {.renormalize = true}},
    {THEME(INPUT, COMPRESSED_TENSORS, SILU),
     {17, 60},
     {3, 6},
     ODD | INPUT_NORM | OWN_GATE | OWN_DOWN | SHARED | SHARED_GATE | OWN_SHARED,
     {.choice_bias_dtype = MIRCUDA_F16}},
    {THEME(SCORES, GPTQ_V2, SILU),
     {4, 16},
     {1, 2},
     WEIGHT_ON_INPUT | INPUT_NORM | ACT_ORDER | SHARED | SHARED_GATE,
     {.scoring = SIGMOID}},
    {THEME(INPUT, GPTQ_V2, CLAMPED_SILU),
     {32, 96},
     {4, 8},
     SHARED,
     {.scoring = MIRCUDA_SCORING_SQRT_SOFTPLUS,
      .weight_scale = 1.5f,
      MIRCUDA_F32,
      .renormalize = true}},
};

static struct mircuda_routing draw_routing(struct rng *rng, const struct theme *theme)
{
    struct mircuda_routing routing = theme->routing;
    routing.experts = between(rng, theme->experts[0], theme->experts[1]);
    routing.top_k = between(rng, theme->top_k[0], MIN(theme->top_k[1], routing.experts));
    if (routing.groups)
        draw_groups(rng, &routing);
    return routing;
}

// Every size is both the inputs of one matrix and the outputs of another, so all must be multiples
// of `*multiple`. It draws until the matrix suits the traits, and a format of 0 too.
static struct random_recipe draw_matrix(struct rng *rng, mircuda_format format, unsigned traits,
                                        int64_t *multiple)
{
    for (;;) {
        struct drawn_format drawn =
            draw_format(rng, format ? format : format_in_turn(draw_bits(rng)));
        const struct random_recipe *recipe = &drawn.recipe;
        const int64_t needed = common_multiple(common_multiple(*multiple, drawn.input_multiple),
                                               drawn.output_multiple);
        const bool shuffled =
            recipe->order >= ORDER_SHUFFLED && recipe->group_size > 0 && recipe->group_size <= 64;
        if (needed > (traits & ODD ? 1 : LARGEST_MULTIPLE) || (traits & ACT_ORDER && !shuffled))
            continue;
        *multiple = needed;
        drawn.recipe.bias_dtype =
            traits & BIASES || one_in(rng, 3) ? draw_type(rng) : MIRCUDA_DTYPE_NONE;
        return drawn.recipe;
    }
}

static int64_t draw_size(struct rng *rng, unsigned traits, int64_t multiple)
{
    const int64_t size = traits & LARGE ? between(rng, 700, 1300) : between(rng, 130, 300);
    return traits & ODD ? size | 1 : roundup(size, common_multiple(multiple, 8));
}

static struct moe_case draw_layer(struct rng *rng, uint64_t seed)
{
    const struct theme *theme = &themes[seed % LENGTH(themes)];
    const unsigned traits = theme->traits;
    struct random_block_recipe recipe = {.routing = draw_routing(rng, theme),
                                         theme->activation,
                                         .shared_gate = traits & SHARED_GATE,
                                         .weight_on_input = traits & WEIGHT_ON_INPUT,
                                         .mixed = traits & MIXED,
                                         .distinct = DISTINCT_EXPERTS,
                                         .seed = seed};
    int64_t multiple = 1;
    recipe.up = draw_matrix(rng, seed < LENGTH(themes) ? theme->format : 0, traits, &multiple);
    if (traits & OWN_GATE)
        recipe.gate = draw_matrix(rng, 0, traits, &multiple);
    if (traits & OWN_DOWN)
        recipe.down = draw_matrix(rng, 0, traits, &multiple);
    if (traits & OWN_SHARED)
        recipe.shared = draw_matrix(rng, 0, traits, &multiple);
    if (traits & PACKED_ROUTER)
        recipe.router = common_matrix(0, 0, ORDER_NONE);
    recipe.norm_dtype = traits & NORM ? draw_type(rng) : MIRCUDA_DTYPE_NONE;
    recipe.input_norm = traits & INPUT_NORM;
    recipe.hidden = draw_size(rng, traits, multiple);
    recipe.width = draw_size(rng, traits, multiple);
    if (traits & SHARED)
        recipe.shared_width = draw_size(rng, traits, multiple) * PICK(rng, 1, 3);

    struct moe_case layer = {
        recipe,
        .options = {.start = theme->start, .dtype = traits & HALF ? MIRCUDA_F16 : MIRCUDA_BF16}};
    layer.options.residual = one_in(rng, 2);
    layer.from_device = one_in(rng, 3);
    if (theme->format == MIRCUDA_FORMAT_FP8)
        layer.options.fp8_input =
            PICK(rng, MIRCUDA_FP8_INPUT_SCALED, MIRCUDA_FP8_INPUT_POWERS_OF_TWO);
    return layer;
}

GPU_TEST(random_moe_layers_match_the_reference,
         (int)MAX(test_setting("MIRCUDA_TEST_CASES", LENGTH(themes)), 1))
{
    static const int64_t stretches[][2] = {{1, 1}, {2, 8}, {9, 32}, {33, MAX_TOKENS}};
    const uint64_t seed = test_setting("MIRCUDA_TEST_SEED", 0) + job->index;
    struct rng *rng = &(struct rng){seed};
    if (!job_open_moe(job, draw_layer(rng, seed), MAX_TOKENS))
        return;
    for (int i = 0; i < LENGTH(stretches) * SPREADS; i++) {
        struct moe_call call = {between(rng, stretches[i / SPREADS][0], stretches[i / SPREADS][1]),
                                .spread = i % SPREADS};
        call.seed = draw_bits(rng);
        call.input = draw_placement(rng, job->asked.moe.recipe.hidden % 8 == 0);
        call.output = draw_placement(rng, false);
        if (job->asked.moe.options.residual) {
            call.residual = draw_placement(rng, false);
            call.in_place = one_in(rng, 3);
        }
        call.router_input = one_in(rng, 3);
        call.skips = job->asked.moe.options.start == MIRCUDA_MOE_FROM_IDS && one_in(rng, 2);
        job_check_moe(job, call);
    }
}
