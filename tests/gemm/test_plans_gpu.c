// Any kernel in a tile table may be chosen for some shape on some card, so each plan must be right.
#include <math.h>

#include "harness/jobs.h"
#include "runtime/device.h"
#include "tune/candidates.h"
#include "tune/cases.h"

struct check {
    struct job *job;
    struct guarded *output;
    struct guarded accepted[MAX_SPLIT_K]; // by split
    int plans;
};

// The reference is slow, and most plans give the bits of one before them.
static bool is_right(struct check *check, struct guarded *accepted)
{
    struct job *job = check->job;
    guarded_poison(check->output);
    if (!job_ok(job, guarded_upload(check->output)) || !job_launch(job) ||
        !job_ok(job, guarded_download(check->output)))
        return false;
    if (accepted->mirror && !memcmp(accepted->mirror, check->output->mirror, accepted->bytes))
        return true;
    if (!job_judge(job))
        return false;
    guarded_destroy(accepted);
    *accepted = guarded_snapshot(check->output);
    return true;
}

static mircuda_status check_candidate(void *user, const struct mc_plan_query *query,
                                      const struct mc_plan *installed)
{
    struct check *check = user;
    check->plans++;
    job_expect(check->job, is_right(check, &check->accepted[installed->config.split_k - 1]),
               "with kind %d, %s", query->problem.kind, mc_plan_name(installed).text);
    return MIRCUDA_OK;
}

static void check_admitted(struct job *job, int tokens, mc_plan_filter *admit)
{
    struct mc_tuning_point points[MC_MAX_TUNING_POINTS];
    const int count = mc_list_tuning_points(job->trial.linear, job->moe.moe, tokens, points);
    if (!count)
        job_fail(job, "there is no product to plan");
    struct check check = {job, job->moe.moe ? &job->moe_run.arrays[MOE_OUTPUT] : &job->run.output};
    for (int i = 0; i < count; i++) {
        points[i].admit = admit;
        check.plans = 0;
        job_ok(job, mc_for_each_candidate(&points[i], INFINITY, check_candidate, &check));
        job_expect(job, check.plans, "product %d has no plan", i);
    }
    for (int i = 0; i < MAX_SPLIT_K; i++)
        guarded_destroy(&check.accepted[i]);
}

static void check_linear(struct job *job, struct trial_case layer, int tokens)
{
    if (job_open(job, layer, tokens) && job_begin(job, (struct trial_call){tokens}))
        check_admitted(job, tokens, NULL);
}

// Eleven K tiles and an odd number of row blocks, with the last one cut short.
enum { INPUTS = 1408, OUTPUTS = 328 };
static const int counts[] = {1, 2, 3, 7, 13, 61, 301};

GPU_TEST(every_integer_plan_is_right, LENGTH(counts))
{
    check_linear(job, common_layer(INPUTS, OUTPUTS), counts[job->index]);
}

static struct random_recipe fp8_matrix(int64_t inputs, int64_t outputs)
{
    return (struct random_recipe){MIRCUDA_FORMAT_FP8,
                                  8,
                                  inputs,
                                  outputs,
                                  128,
                                  MIRCUDA_F32,
                                  .block_rows = 128,
                                  .activations = MIRCUDA_ACTIVATIONS_FP8_BLOCKS};
}

GPU_TEST(every_plan_with_fp8_input_is_right, 5)
{
    enum { SPLIT_K, PERSISTENT, GATED, RESIDUAL, ROW_SCALES };
    struct trial_case layer = {
        .options = {.input_dtype = MIRCUDA_BF16, .residual = job->index == RESIDUAL}};
    layer.recipes[0] = job->index == SPLIT_K ? fp8_matrix(INPUTS, OUTPUTS) : fp8_matrix(256, 2501);
    layer.recipes[0].bias_dtype = MIRCUDA_F16;
    if (job->index == GATED) {
        layer.recipes[1] = layer.recipes[0];
        layer.recipes[1].seed++;
        layer.options.activation = MIRCUDA_ACTIVATION_SILU;
    } else if (job->index == ROW_SCALES) {
        layer.recipes[0].group_size = -1;
        layer.recipes[0].block_rows = 1;
    }
    if (job->device->features == 90)
        check_linear(job, layer, job->index == SPLIT_K ? 301 : 1801);
}

// With a scale for each token: weights that are operands as they are, and ones that become them.
GPU_TEST(every_plan_with_8_bit_operands_is_right, 6)
{
    enum { CONVERTED, AS_THEY_ARE, GATED };
    const int kind = job->index / 2;
    const bool fp8 = job->index % 2;
    // The wide ones give each block several work tiles.
    struct trial_case layer =
        kind == CONVERTED ? common_layer(INPUTS, OUTPUTS) : common_layer(520, 2501);
    struct random_recipe *recipe = layer.recipes;
    layer.options.activations = fp8 ? MIRCUDA_ACTIVATIONS_FP8 : MIRCUDA_ACTIVATIONS_INT8;
    if (kind == AS_THEY_ARE) {
        recipe->format = fp8 ? MIRCUDA_FORMAT_FP8 : MIRCUDA_FORMAT_INT_QUANTIZED;
        recipe->bits = 8;
        recipe->group_size = -1;
        recipe->symmetric = layer.options.residual = true;
    } else if (kind == GATED) {
        layer.recipes[0] = layer.recipes[1] =
            (struct random_recipe){MIRCUDA_FORMAT_MXFP4, 0, 544, 1251, 32, MIRCUDA_U8};
        layer.options.activation = MIRCUDA_ACTIVATION_SILU;
    }
    if (job_take_device_for(job, layer.options.activations))
        check_linear(job, layer, kind == CONVERTED ? 301 : 1801);
}

GPU_TEST(every_plan_is_right_when_blocks_take_several_work_tiles, 1)
{
    check_linear(job, common_layer(256, 2504), 1801);
}

static bool splits_in_three(void *user, const struct mc_plan_query *query, struct mc_plan *plan)
{
    (void)user, (void)query;
    return plan->config.split_k == 3 && plan->config.kernel.tokens <= 32;
}

// Without clusters, another kernel than the product's applies the epilogue.
GPU_TEST(split_k_over_blocks_is_right_with_each_epilogue, 4)
{
    enum { RESIDUAL, GATED, GATE_APART, SUPER_SCALES, TOKENS = 21 };
    struct trial_case layer = common_layer(1536, OUTPUTS - 1);
    layer.options.residual = job->index == RESIDUAL;
    layer.recipes[0].bias_dtype = MIRCUDA_F16;
    if (job->index == SUPER_SCALES) {
        layer.recipes[0] =
            (struct random_recipe){MIRCUDA_FORMAT_GGUF + GGUF_Q4_K, .inputs = 1536, OUTPUTS};
    } else if (job->index != RESIDUAL) {
        layer.recipes[1] = layer.recipes[0];
        layer.recipes[1].seed++;
        layer.recipes[1].bits = job->index == GATE_APART ? 8 : 4;
        layer.options.activation = MIRCUDA_ACTIVATION_SILU;
        layer.options.rms_norm = true;
    }
    if (job_open(job, layer, TOKENS) && job_begin(job, (struct trial_call){TOKENS}))
        check_admitted(job, TOKENS, splits_in_three);
}

// Rows a little past a whole wave of blocks, with each fusion that is indexed by row.
GPU_TEST(a_product_in_two_launches_is_right, 4)
{
    enum { PLAIN, RESIDUAL, GATED, FP8, TOKENS = 250 };
    if (job->device->features != 90) // only wgmma kernels can start at a later row
        return;
    const int rows = (mircuda_device_get_info(job->device)->multiprocessors + 9) * 128 - 24;
    struct trial_case layer = common_layer(4096, job->index == GATED ? rows / 2 : rows);
    layer.options.residual = job->index == RESIDUAL;
    if (job->index == GATED) {
        layer.recipes[1] = layer.recipes[0];
        layer.options.activation = MIRCUDA_ACTIVATION_SILU;
        layer.options.rms_norm = true;
    } else if (job->index == FP8) {
        layer.recipes[0] = fp8_matrix(4096, rows);
    }
    if (!job_open(job, layer, TOKENS))
        return;
    if (mc_gemm_range(job->trial.linear->gemms, TOKENS)->launches.count != 2)
        job_fail(job, "the plan has one launch");
    job_check(job, (struct trial_call){TOKENS, .in_place = true});
}

GPU_TEST(every_plan_for_experts_is_right, 9)
{
    enum { BLOCK_FP8 = 6, FP8, INT8 };
    const int tokens = (int[]){1, 1, 24, 24, 300, 300, 2000, 400, 400}[job->index];
    struct moe_case layer = common_moe(MIRCUDA_MOE_FROM_SCORES);
    layer.recipe.shared_width = layer.recipe.shared_gate = layer.options.residual = 0;
    layer.recipe.hidden = 576;
    layer.recipe.up.group_size = job->index % 2 ? 64 : 128;
    if (job->index == BLOCK_FP8)
        layer.recipe.up = fp8_matrix(0, 0);
    if (job->index >= FP8) {
        layer.recipe.width = 520;
        layer.options.activations =
            job->index == FP8 ? MIRCUDA_ACTIVATIONS_FP8 : MIRCUDA_ACTIVATIONS_INT8;
    }
    if (job_take_device_for(job, layer.options.activations) && job_open_moe(job, layer, tokens) &&
        job_begin_moe(job, (struct moe_call){tokens, .spread = SPREAD_SKEWED}))
        check_admitted(job, tokens, NULL);
}
