// Any kernel on the menu may be chosen for some shape on some card, so each plan must be right.
#include <math.h>

#include "ops/jobs.h"
#include "plans/rivals.h"

static mircuda_status check_rival(void *user, const struct mc_hardware *hardware,
                                  const struct mc_token_range *installed)
{
    (void)hardware;
    struct job *job = user;

    const struct moe_call moe_call = job->moe_run.asked;
    const struct trial_call call = job->run.asked;
    if (job->moe.moe ? job_check_moe(job, moe_call) : job_check(job, call))
        return MIRCUDA_OK;
    const struct mc_choice *choice = &installed->plan.choice;
    const struct mc_variant *variant = &choice->variant;
    job_fail(
        job,
        "with kind %d, wgmma %d, %d tokens, %d tiles, %d members, %d teams, split %d, paired %d",
        installed->problem.kind, variant->wgmma, variant->tokens, variant->tiles, variant->members,
        variant->teams, choice->split, variant->paired);
    return MIRCUDA_OK;
}

static void check_rivals(struct job *job, int tokens)
{
    struct contest contests[MC_STAGES + MIRCUDA_MAX_JOINED];
    const int count = list_contests(job->trial.linear, job->moe.moe, tokens, contests);
    if (!count)
        job_fail(job, "there is no product to plan");
    for (int i = 0; i < count; i++)
        job_ok(job, for_each_rival(&contests[i], INFINITY, check_rival, job));
}

static void check_linear(struct job *job, struct trial_case layer, int tokens)
{
    if (job_open(job, layer, tokens) && job_check(job, (struct trial_call){tokens}))
        check_rivals(job, tokens);
}

// Eleven steps and an odd number of row blocks, with the last one cut short.
enum { INPUTS = 1408, OUTPUTS = 328 };
static const int counts[] = {1, 2, 3, 7, 13, 61, 301};

GPU_TEST(every_integer_plan_is_right, LENGTH(counts))
{
    check_linear(job, common_layer(INPUTS, OUTPUTS), counts[job->index]);
}

GPU_TEST(every_plan_with_fp8_input_is_right, 1)
{
    const struct trial_case layer = {
        {{MIRCUDA_FORMAT_FP8, 8, INPUTS, OUTPUTS, 128, MIRCUDA_F32, .block_rows = 128}},
        .options = {.input_dtype = MIRCUDA_BF16, .fp8_input = MIRCUDA_FP8_INPUT_SCALED}};
    if (!job->portable)
        check_linear(job, layer, 301);
}

GPU_TEST(every_plan_is_right_when_blocks_take_several_places, 1)
{
    check_linear(job, common_layer(256, 2120), 2501);
}

GPU_TEST(every_plan_for_experts_is_right, 3)
{
    const int tokens = (int[]){1, 24, 300}[job->index];
    struct moe_case layer = common_mixture(MIRCUDA_MOE_FROM_SCORES);
    layer.recipe.shared_width = layer.recipe.shared_gate = layer.options.residual = 0;
    if (job_open_moe(job, layer, tokens) &&
        job_check_moe(job, (struct moe_call){tokens, .spread = SPREAD_SKEWED}))
        check_rivals(job, tokens);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_integer_plan_is_right),
        cmocka_unit_test(every_plan_with_fp8_input_is_right),
        cmocka_unit_test(every_plan_is_right_when_blocks_take_several_places),
        cmocka_unit_test(every_plan_for_experts_is_right),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
