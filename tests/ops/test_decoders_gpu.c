// Every kind of code and scale beyond plain integers, through every operation.
// Compiling takes nearly all the time, so most cases run on only one of the two devices.
// MIRCUDA_TEST_FORMAT=q4_k runs just the cases whose first matrix has that format, and on both.
// MIRCUDA_TEST_FORMAT=all does that for every format.
#include <stdlib.h>

#include "harness/kernel_cases.h"
#include "harness/random_cases.h"

#define BF16 MIRCUDA_BF16
#define F16 MIRCUDA_F16

enum device { NATIVE, PORTABLE, NEITHER };

// `usual` is the device that the case has without the variable.
static bool is_chosen(const struct job *job, struct random_recipe recipe, enum device usual)
{
    const char *name = getenv("MIRCUDA_TEST_FORMAT");
    return name ? !strcmp(name, "all") || !strcmp(name, mircuda_format_name(recipe.format))
                : usual == (job->portable ? PORTABLE : NATIVE);
}

// A third of the cases are portable. Tests that differ in `turn` give a format different devices.
static enum device in_turn(const struct job *job, int turn)
{
    return (job->index + turn) % 3 ? NATIVE : PORTABLE;
}

static struct random_recipe shaped(struct random_recipe recipe, int64_t inputs, int64_t outputs)
{
    recipe.inputs = inputs;
    recipe.outputs = outputs;
    return recipe;
}

// K ends inside a tile, if the format allows that.
static struct trial_case ragged_layer(int index, mircuda_dtype dtype)
{
    const struct drawn_format format = decoder_format(index);
    struct trial_case layer = {
        .recipes = {shaped(format.recipe, roundup(1061, format.input_multiple), 200)},
        .options.input_dtype = dtype};
    layer.recipes[0].seed = index;
    return layer;
}

static void check_dequantize(struct job *job, struct trial_case layer, mircuda_dtype dtype)
{
    const struct op_case asked = {&dequantize_op, .dtype = dtype, layer,
                                  .l2_limit = element_precision(dtype) + 1e-6};
    if (job_open_op(job, asked))
        job_check(job, (struct trial_call){reference_outputs(&job->trial.source) *
                                           (job->trial.source.gated ? 2 : 1)});
}

static void check_linear(struct job *job, struct trial_case layer, int64_t max_tokens)
{
    static const int64_t token_counts[] = {1, 16, 100, 1000};
    if (job_open(job, layer, max_tokens))
        for (int i = 0; i < LENGTH(token_counts) && token_counts[i] <= max_tokens; i++)
            job_check(job, (struct trial_call){token_counts[i], .seed = i});
}

GPU_TEST(weights_come_back_exactly, DECODER_FORMATS)
{
    struct trial_case layer = ragged_layer(job->index, BF16);
    struct random_recipe *recipe = layer.recipes;
    if (!is_chosen(job, *recipe, in_turn(job, 0)))
        return;
    check_dequantize(job, layer, MIRCUDA_F32);
    recipe->first_row = 3;
    recipe->row_step = 2;
    recipe->extremes = layer.from_device = layer.own_memory = true;
    layer.first_input = 296;
    layer.input_count = 531;
    check_dequantize(job, layer, MIRCUDA_F32);
}

GPU_TEST(products_match_the_reference, 2 * DECODER_FORMATS)
{
    // Each format has one type natively, and each kind the other on the portable device.
    const int format = job->index / 2;
    const bool half = job->index % 2, is_kind = format < DECODER_KINDS;
    struct trial_case layer = ragged_layer(format, half ? F16 : BF16);
    if (!is_chosen(job, layer.recipes[0],
                   half == (format % 3 == 2) ? NATIVE
                   : is_kind                 ? PORTABLE
                                             : NEITHER))
        return;
    const int64_t max_tokens = is_kind || getenv("MIRCUDA_TEST_FORMAT") ? 1000 : 100;
    check_linear(job, layer, max_tokens);
    layer.recipes[0].extremes = layer.from_device = layer.own_memory = true;
    check_linear(job, layer, max_tokens);
}

GPU_TEST(f32_products_match_the_reference, DECODER_KINDS)
{
    const struct trial_case layer = ragged_layer(job->index, MIRCUDA_F32);
    if (is_chosen(job, layer.recipes[0], in_turn(job, 0)))
        check_linear(job, layer, 100);
}

// One shard keeps whole tiles, and the other cuts groups at both ends.
GPU_TEST(column_shards_match_the_reference, DECODER_KINDS)
{
    struct trial_case layer = ragged_layer(job->index, BF16);
    if (!is_chosen(job, layer.recipes[0], in_turn(job, 1)))
        return;
    layer.first_input = 384;
    layer.input_count = 640;
    check_linear(job, layer, 100);
    layer.first_input = 296;
    layer.input_count = 531;
    check_linear(job, layer, 16);
}

#define GGUF(name)                                                                                 \
    {                                                                                              \
        GGUF_FORMAT(name)                                                                          \
    }
#define NVFP4(kind)                                                                                \
    {                                                                                              \
        MIRCUDA_FORMAT_NVFP4, .group_size = 16, MIRCUDA_F8_E4M3, BF16, .global = GLOBAL_##kind     \
    }

// Two are a gate and an up, and three are q, k and v. Every global scale has a value of its own.
static const struct random_recipe joins[][3] = {
    {NVFP4(FACTOR), NVFP4(FACTOR)},
    {NVFP4(DIVISOR), NVFP4(DIVISOR), NVFP4(NONE)},
    {GGUF(Q4_K), GGUF(Q4_K)},
    {GGUF(Q4_K), GGUF(Q6_K)},
    {GGUF(IQ4_XS), GGUF(IQ3_S)},
    {GGUF(Q4_K), GGUF(Q4_K), GGUF(Q6_K)},
    {GGUF(Q5_0), GGUF(Q5_0), GGUF(Q8_0)},
    {GGUF(IQ2_XS), GGUF(Q5_K), {MIRCUDA_FORMAT_PLAIN, .scale_dtype = F16}},
};

GPU_TEST(joined_matrices_keep_their_own_types_and_global_scales, LENGTH(joins))
{
    static const int64_t widths[] = {264, 72, 40};
    const struct random_recipe *members = joins[job->index];
    const bool gated = !members[2].format;
    if (!is_chosen(job, *members, in_turn(job, 1)))
        return;
    struct trial_case layer = {.options = {.input_dtype = BF16,
                                           .activation = gated ? MIRCUDA_ACTIVATION_SILU : 0,
                                           .rms_norm = true,
                                           .norm_epsilon = 1e-6f}};
    for (int i = 0; i < 3 - gated; i++)
        layer.recipes[i] = shaped(members[i], 768, widths[gated ? 0 : i]);
    check_dequantize(job, layer, MIRCUDA_F32);
    check_linear(job, layer, 100);
}

// The tables of one layout differ, as when a prepared operation serves a second layer.
GPU_TEST(nf4_and_fp4_may_be_joined, 1)
{
    struct trial_case layer = {.options.input_dtype = BF16};
    for (int i = 0; i < 2; i++)
        layer.recipes[i] = (struct random_recipe){
            MIRCUDA_FORMAT_BITSANDBYTES_4BIT, 0, 512, 128, 64, MIRCUDA_F32, .symmetric = i};
    if (!is_chosen(job, layer.recipes[0], NATIVE))
        return;
    check_dequantize(job, layer, MIRCUDA_F32);
    check_linear(job, layer, 16);
}

static struct op_case with_experts(struct op_case asked, struct random_recipe recipe)
{
    asked.moe.recipe.up = recipe;
    return asked;
}

// Few tokens read each expert directly, and many are grouped.
static void check_moe(struct job *job, struct op_case asked)
{
    static const int64_t token_counts[] = {1, 3, 40, 300};
    if (job_open_op(job, asked))
        for (int i = 0; i < LENGTH(token_counts); i++)
            job_check_moe(job, (struct moe_call){token_counts[i], .seed = i, i % SPREADS});
}

GPU_TEST(experts_match_the_reference, DECODER_KINDS)
{
    const struct drawn_format format = decoder_format(job->index);
    const int64_t unit = common_multiple(format.input_multiple, 32);
    struct op_case asked = moe_op_case(&moe_op, 300, roundup(330, unit), roundup(200, unit), 6, 2);
    asked.moe.from_device = job->portable;
    if (is_chosen(job, format.recipe, in_turn(job, 1)))
        check_moe(job, with_experts(asked, format.recipe));
}

// Gate, up, down and the shared expert.
static const struct random_recipe mixtures[][4] = {
    {GGUF(Q4_K), GGUF(Q4_K), GGUF(Q6_K), GGUF(Q8_0)},
    {GGUF(Q4_K), GGUF(Q5_K), GGUF(Q8_0), GGUF(Q4_K)},
    {NVFP4(FACTOR),
     NVFP4(FACTOR),
     NVFP4(FACTOR),
     {MIRCUDA_FORMAT_FP8, .group_size = -1, MIRCUDA_F32, .block_rows = -1}},
};

GPU_TEST(a_block_may_mix_formats, LENGTH(mixtures))
{
    const struct random_recipe *formats = mixtures[job->index];
    struct op_case asked = from_input(moe_op_case(&moe_op, 300, 512, 256, 6, 2));
    asked.moe.recipe.gate = formats[0];
    asked.moe.recipe.down = formats[2];
    asked.moe.recipe.shared = formats[3];
    if (is_chosen(job, formats[1], in_turn(job, 2)))
        check_moe(job, with_experts(asked, formats[1]));
}

GPU_TEST(embeddings_and_heads_take_them, DECODER_KINDS)
{
    const struct drawn_format format = decoder_format(job->index);
    const struct op_kind *const kinds[] = {&dequantize_op, &head_op};
    for (int i = 0; i < LENGTH(kinds) && is_chosen(job, format.recipe, in_turn(job, 0)); i++) {
        struct op_case asked = matrix_op_case(kinds[i], 9, 0, 0);
        asked.layer.recipes[0] = shaped(format.recipe, 512, 1100);
        asked.layer.recipes[0].bias_dtype = MIRCUDA_DTYPE_NONE;
        if (job_open_op(job, asked) && job_check(job, (struct trial_call){1}))
            job_check(job, (struct trial_call){9, .seed = 1});
    }
}
