// Fused work, joined matrices and shards.
#include <stdlib.h>

#include "harness/jobs.h"

enum { MAX_TOKENS = 30 };
static const int64_t token_counts[] = {1, 7, 16, MAX_TOKENS};

static void check_placements(struct job *job, struct trial_case layer)
{
    if (!job_open(job, layer, MAX_TOKENS))
        return;
    for (int i = 0; i < LENGTH(token_counts); i++) {
        const int64_t tokens = token_counts[i];
        job_check(job, (struct trial_call){tokens});
        job_check(job, (struct trial_call){tokens, .input = {64, 8}, .output = {1, 1},
                                           .residual = {3, 1}});
        if (layer.options.residual)
            job_check(job, (struct trial_call){tokens, .output = {8}, .in_place = true});
    }
}

static const struct fusion {
    mircuda_dtype input_dtype, output_dtype;
    mircuda_activation activation;
    bool residual, rms_norm, norm_adds_one;
} fusions[] = {
    {MIRCUDA_BF16, .residual = true},
    {MIRCUDA_BF16, MIRCUDA_F32, .residual = true},
    {MIRCUDA_BF16, .activation = MIRCUDA_ACTIVATION_SILU},
    {MIRCUDA_BF16, .activation = MIRCUDA_ACTIVATION_CLAMPED_SWIGLU},
    {MIRCUDA_F16, .activation = MIRCUDA_ACTIVATION_RELU_SQUARED, .residual = true},
    {MIRCUDA_BF16, .rms_norm = true},
    {MIRCUDA_F16, .activation = MIRCUDA_ACTIVATION_GELU_TANH, .residual = true, .rms_norm = true,
     .norm_adds_one = true},
    {MIRCUDA_F32, .activation = MIRCUDA_ACTIVATION_SILU, .residual = true, .rms_norm = true},
    {MIRCUDA_BF16, .activation = MIRCUDA_ACTIVATION_CLAMPED_SILU},
};

GPU_TEST(each_fusion_matches_the_reference, LENGTH(fusions))
{
    static const int64_t shapes[][2] = {{4096, 256}, {328, 75}, {512, 9000}};
    const struct fusion *fusion = &fusions[job->index];
    for (int i = 0; i < LENGTH(shapes); i++) {
        struct trial_case layer = common_layer(shapes[i][0], shapes[i][1]);
        layer.options =
            *mircuda_linear_params(.input_dtype = fusion->input_dtype,
                                   .output_dtype = fusion->output_dtype,
                                   .activation = fusion->activation, .residual = fusion->residual,
                                   .rms_norm = fusion->rms_norm, .norm_epsilon = 0.25f * i,
                                   .norm_adds_one = fusion->norm_adds_one);
        if (is_clamped(fusion->activation))
            layer.options.activation_limit = 1.25f;
        if (trial_is_gated(fusion->activation))
            layer.recipes[1] = layer.recipes[0];
        check_placements(job, layer);
    }
}

enum difference { NOTHING, SHARED_ORDER, ORDER, FORMAT, DIFFERENCES };

// The first member, and a second that differs from it. Only the first has a bias.
static struct trial_case pair(enum difference difference, int64_t outputs)
{
    enum { K = 640 };
    struct trial_case layer = common_layer(K, outputs);
    struct random_recipe *first = &layer.recipes[0], *second = &layer.recipes[1];
    first->order = difference == SHARED_ORDER || difference == ORDER ? ORDER_SHUFFLED : ORDER_NONE;
    *second = *first;
    second->bias_dtype = MIRCUDA_DTYPE_NONE;
    second->order_seed = difference == ORDER;
    if (difference == FORMAT)
        *second =
            (struct random_recipe){MIRCUDA_FORMAT_MLX_AFFINE, 4, K, outputs, 64, MIRCUDA_BF16};
    return layer;
}

GPU_TEST(joined_members_may_differ, DIFFERENCES)
{
    struct trial_case layer = pair(job->index, 200);
    layer.recipes[1].outputs = 43;
    layer.recipes[2] = layer.recipes[1];
    layer.recipes[2].first_row = 5;
    layer.recipes[2].row_count = 18;
    layer.recipes[3] = layer.recipes[0];
    layer.options.residual = true;
    check_placements(job, layer);
}

GPU_TEST(gate_and_up_may_differ, DIFFERENCES)
{
    struct trial_case layer = pair(job->index, 300);
    // The two parts of one fused matrix are taken as row ranges: its halves, then alternate rows.
    layer.recipes[0].row_count = layer.recipes[1].first_row = 150;
    layer.options.activation = MIRCUDA_ACTIVATION_SILU;
    check_placements(job, layer);
    layer.recipes[0].row_step = layer.recipes[1].row_step = 2;
    layer.recipes[1].first_row = 1;
    check_placements(job, layer);
}

enum { MOST_SHARDS = 3 };

static const struct split {
    struct random_recipe recipe;
    int64_t starts[MOST_SHARDS]; // of the shards; a later 0 ends the list
} splits[] = {
    {{MIRCUDA_FORMAT_AWQ, 4, 1024, 136, 128, MIRCUDA_F16, MIRCUDA_F16}, {0, 512}},
    {{MIRCUDA_FORMAT_GPTQ_V1, 4, 448, 72, 128, MIRCUDA_F16, MIRCUDA_F16}, {0, 224}},
    {{MIRCUDA_FORMAT_GPTQ_V2, 4, 700, 50, 128, MIRCUDA_F16, MIRCUDA_BF16}, {0, 1, 333}},
    {{MIRCUDA_FORMAT_GPTQ_V1, 4, 256, 64, 32, MIRCUDA_F16, MIRCUDA_F32, ORDER_SHUFFLED}, {0, 128}},
    {{MIRCUDA_FORMAT_FP8, 0, 384, 192, 128, MIRCUDA_F32, .block_rows = 128, .first_row = 64},
     {0, 192}},
};

static void check_split(struct job *job, int64_t tokens)
{
    const int64_t *starts = splits[job->index].starts;
    struct trial_case layer = {
        .recipes = {splits[job->index].recipe},
        .options = {.input_dtype = MIRCUDA_BF16, .output_dtype = MIRCUDA_F32, .residual = true}};
    const struct trial_call call = {tokens};
    if (!job_open(job, layer, tokens) || !job_begin(job, call))
        return;
    const int64_t outputs = job->run.output.columns;
    const struct mircuda_linear_call host_call = trial_host_call(&job->run);
    struct reference_value *whole =
        reference_linear(&job->trial.source, &layer.options, &host_call, NULL, outputs);
    bool right = true;
    for (int i = 0; right && i < MOST_SHARDS && (i == 0 || starts[i]); i++) {
        layer.first_input = starts[i];
        layer.input_count = i + 1 < MOST_SHARDS && starts[i + 1] ? starts[i + 1] - starts[i] : 0;
        struct job *shard = op_spawn(job, false);
        right = job_open(shard, layer, tokens) && job_check(shard, call);
    }
    if (right)
        job_judge_shards(job, whole, 1, reference_l2_limit(&layer.options, whole, tokens, outputs));
    free(whole);
}

GPU_TEST(column_shards_add_up_with_bias_and_residual, LENGTH(splits))
{
    _Static_assert(MAX_TOKENS <= (int)TRIAL_DISTINCT_TOKENS, "the reference must cover each token");
    check_split(job, MAX_TOKENS);
    check_split(job, 1);
}
