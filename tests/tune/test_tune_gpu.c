// Tuning on real times and results: no plan is taken for wrong, and a tuned layer is right.
#include "support/gpu.h"
#include "tune/agreement.h"
#include "tune/results.h"

static mircuda_device *open_device(void)
{
    mircuda_device *device;
    require_gpu();
    assert_ok(mircuda_device_open(mircuda_device_params(.cache_dir = "."), &device));
    return device;
}

static void expect_passed(struct trial_verdict verdict)
{
    if (!verdict.passed)
        stop_test("%s", verdict.text);
}

static void expect_sound(const struct results *results)
{
    assert_int_equal(results->wrong, 0);
    for (const struct result *result = results->all; result < results->all + results->count;
         result++)
        assert_true(result->winner_us > 0.5 && result->winner_us <= result->planned_us);
}

struct comparison {
    struct mc_workload work;
    void *expected, *got;
    int compared;
};

static mircuda_status compare(void *user, const struct mc_plan_query *query,
                              const struct mc_plan *installed)
{
    struct comparison *with = user;
    TRY(mc_workload_run(&with->work, with->got));
    REQUIRE(mc_outputs_agree(&with->work, &query->problem, with->expected, with->got),
            "%s is taken for wrong", mc_plan_name(installed).text);
    with->compared++;
    return MIRCUDA_OK;
}

// Tuning compares only plans that are faster, of which there may be none.
static void expect_likely_plans_to_agree(struct mc_workload work)
{
    struct comparison with = {work};
    assert_ok(mc_workload_open(&with.work));
    with.expected = allocate(mc_workload_output_bytes(&with.work), 1);
    with.got = allocate(mc_workload_output_bytes(&with.work), 1);
    assert_ok(mc_workload_run(&with.work, with.expected));
    struct mc_tuning_point points[MC_MAX_TUNING_POINTS];
    const int count = mc_list_tuning_points(work.linear, work.moe, work.max_tokens, points);
    for (int i = 0; i < count; i++)
        assert_ok(mc_for_each_candidate(&points[i], MC_LIKELY_MARGIN, compare, &with));
    assert_true(with.compared > 1);
    free(with.expected);
    free(with.got);
    mc_workload_close(&with.work);
}

static void a_tuned_linear_layer_is_right(void **state)
{
    (void)state;
    mircuda_device *device = open_device();
    struct trial_case asked = common_layer(2048, 1024);
    asked.options.max_tokens = 24;
    asked.options.rms_norm = asked.options.residual = true;
    struct trial trial;
    assert_ok(trial_open(&trial, device, &asked));
    struct results results = {0};
    assert_ok(
        mircuda_linear_tune(device, &trial.options, trial.weights, AT_COUNTS(&results, 1, 24)));
    expect_sound(&results);
    struct trial tuned = trial;
    assert_ok(mircuda_linear_create(device, &trial.options, &tuned.linear));
    expect_plans(tuned.linear, NULL, &results, 2, true);
    for (int tokens = 1; tokens <= 24; tokens += 23) {
        expect_passed(trial_check(&tuned, &(struct trial_call){tokens}));
        expect_likely_plans_to_agree(
            (struct mc_workload){device, tokens, tuned.linear, trial.weights});
    }
    mircuda_linear_destroy(tuned.linear);
    trial_close(&trial);
    mircuda_device_close(device);
}

static void a_tuned_moe_layer_is_right(void **state)
{
    (void)state;
    mircuda_device *device = open_device();
    struct moe_case asked = common_moe(MIRCUDA_MOE_FROM_SCORES);
    asked.recipe.shared_width = asked.recipe.shared_gate = 0;
    asked.options.max_tokens = 24;
    struct moe_trial trial;
    assert_ok(moe_open(&trial, device, NULL, &asked));
    struct results results = {0};
    assert_ok(mircuda_moe_tune(device, &trial.plan.params, &trial.packed.call,
                               AT_COUNTS(&results, 1, 24)));
    expect_sound(&results);
    mircuda_moe *moe;
    assert_ok(mircuda_moe_create(device, &trial.plan.params, &moe));
    expect_plans(NULL, moe, &results, 4, true);
    struct moe_trial tuned = trial;
    tuned.moe = moe;
    for (int tokens = 1; tokens <= 24; tokens += 23) {
        expect_passed(moe_check(&tuned, &(struct moe_call){tokens}));
        expect_likely_plans_to_agree(
            (struct mc_workload){device, tokens, .moe = moe, .moe_weights = trial.packed.call});
    }
    mircuda_moe_destroy(moe);
    moe_close(&trial);
    mircuda_device_close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_tuned_linear_layer_is_right, enter_own_cache,
                                        leave_own_cache),
        cmocka_unit_test_setup_teardown(a_tuned_moe_layer_is_right, enter_own_cache,
                                        leave_own_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
