// Tuning on the mock, where the tests decide how long each launch takes and what it writes.
#include "gemm/args.h"
#include "mock/mock.h"
#include "tune/agreement.h"
#include "tune/results.h"

static mircuda_device *device;
static struct trial layer;
static struct mc_gemm planned; // at one token

static int others_write; // the byte that all plans but `planned` write, or 0 if none writes

enum { PLANNED_BYTE = 0x3c };

// NOLINTBEGIN(bugprone-reserved-identifier)
__typeof__(mircuda_kernel_launch) __real_mircuda_kernel_launch, __wrap_mircuda_kernel_launch;
mircuda_status __wrap_mircuda_kernel_launch(const mircuda_kernel *kernel,
                                            const struct mircuda_launch *launch, const void *args)
{
    TRY(__real_mircuda_kernel_launch(kernel, launch, args));
    if (!others_write || !launch->shared_bytes)
        return MIRCUDA_OK;
    const struct gemm_args *gemm = args;
    const struct mc_plan *plan = planned.ranges->launches.plans;
    const bool is_planned = kernel == planned.ranges->kernels->mma.kernel &&
                            (int)launch->shared_bytes == plan->shared_bytes;
    // A fill takes as long as a launch, which makes the planner's choice the slowest.
    for (int i = 0; i < (is_planned ? 2 : 1); i++)
        TRY(CU_ON(device, MemsetD8Async, gemm->output.data,
                  is_planned ? PLANNED_BYTE : others_write, 2 * (size_t)gemm->output.rows,
                  launch->stream));
    return MIRCUDA_OK;
}
// NOLINTEND(bugprone-reserved-identifier)

static int open_layer(void **state)
{
    assert_int_equal(enter_own_cache(state), 0);
    assert_ok(
        mircuda_device_open(mircuda_device_params(.cache_dir = ".", .portable = true), &device));
    struct trial_case asked = common_layer(2048, 4096);
    asked.options.max_tokens = 16;
    assert_ok(trial_open(&layer, device, &asked));
    planned = (struct mc_gemm){layer.linear->gemms->problem};
    assert_ok(mc_gemm_prepare_with(&planned, device, 1, NULL));
    return 0;
}

static int close_layer(void **state)
{
    mock.uneven = false;
    others_write = 0;
    mc_gemm_free(&planned);
    trial_close(&layer);
    mircuda_device_close(device);
    assert_int_equal(mock_live_total(), 0);
    assert_int_equal(mock.misuses, 0);
    return leave_own_cache(state);
}
#define layer_test(name) cmocka_unit_test_setup_teardown(name, open_layer, close_layer)

static mircuda_status tune_layer(const struct mircuda_tune_params *params)
{
    return mircuda_linear_tune(device, &layer.options, layer.weights, params);
}

// On a device of its own, as another process would.
static void expect_later_plans(struct mircuda_device_params params, const struct results *results,
                               bool tuned)
{
    mircuda_device *later;
    mircuda_linear *linear;
    params.struct_size = sizeof params;
    params.cache_dir = ".";
    params.portable = true;
    assert_ok(mircuda_device_open(&params, &later));
    assert_ok(mircuda_linear_create(later, &layer.options, &linear));
    expect_plans(linear, NULL, results, results->count, tuned);
    assert_int_equal(mircuda_linear_scratch_bytes(linear, 16),
                     mircuda_linear_scratch_bytes(layer.linear, 16));
    mircuda_linear_destroy(linear);
    mircuda_device_close(later);
}
static const struct mircuda_device_params usual;

static struct results find_a_winner(void)
{
    struct results results = {0};
    others_write = PLANNED_BYTE;
    assert_ok(tune_layer(AT_COUNTS(&results, 1)));
    others_write = 0;
    assert_int_equal(results.winners, 1);
    assert_true(results.all->winner_us < results.all->planned_us);
    return results;
}

static void winners_serve_later_layers_until_undone(void **state)
{
    (void)state;
    struct results results = {0};
    mock.uneven = true;
    assert_ok(tune_layer(AT_COUNTS(&results, 1, 12, 17)));
    assert_int_equal(results.count, 2);
    assert_true(results.winners > 0);
    expect_later_plans((struct mircuda_device_params){.cache_only = true}, &results, true);
    assert_ok(mircuda_tune_undo("."));
    expect_later_plans((struct mircuda_device_params){.cache_only = true}, &results, false);
}

static void a_plan_that_is_no_faster_takes_no_place(void **state)
{
    (void)state;
    const struct results first = find_a_winner();
    struct results again = {0};
    assert_ok(tune_layer(AT_COUNTS(&again, 1)));
    assert_true(again.all->timed > 0);
    assert_int_equal(again.winners, 0);
    assert_string_equal(again.all->planned, first.all->planned);
    expect_later_plans(usual, &first, false);
}

static void a_faster_plan_with_another_result_is_not_kept(void **state)
{
    (void)state;
    struct results results = {0};
    others_write = PLANNED_BYTE + 1;
    assert_ok(tune_layer(AT_COUNTS(&results, 1)));
    assert_true(results.wrong > 0);
    assert_int_equal(results.winners, 0);
    expect_later_plans(usual, &results, false);
}

static void rounding_is_no_disagreement_but_one_wrong_element_is(void **state)
{
    (void)state;
    enum { OUTPUTS = 1 << 16 };
    static uint16_t expected[OUTPUTS], got[OUTPUTS];
    for (int type = TYPE_BF16; type <= TYPE_F16; type++) {
        const struct mc_workload work = {.tokens = 1, .input_type = type, type, .outputs = OUTPUTS};
        for (int i = 0; i < OUTPUTS; i++) {
            expected[i] = (uint16_t)(0x3f00 + i % 200);
            got[i] = expected[i] + (i % 4 == 0);
        }
        assert_true(mc_outputs_agree(&work, &(struct mc_problem){0}, expected, got));
        assert_false(
            mc_outputs_agree(&work, &(struct mc_problem){.invariant = true}, expected, got));
        static const uint16_t wrong[] = {0, 0xffff};
        for (int i = 0; i < 2; i++) {
            got[77] = wrong[i];
            assert_false(mc_outputs_agree(&work, &(struct mc_problem){0}, expected, got));
        }
    }
}

static void damaged_stale_and_foreign_entries_are_passed_over(void **state)
{
    (void)state;
    const struct results results = find_a_winner();
    expect_later_plans(usual, &results, true);

    struct mc_winners winners;
    struct mc_problem other = planned.problem;
    other.residual = true;
    mc_winners_read(device, &other, &winners);
    assert_int_equal(winners.count, 0);
    device->info.multiprocessors--;
    mc_winners_read(device, &planned.problem, &winners);
    device->info.multiprocessors++;
    assert_int_equal(winners.count, 0);

    assert_int_equal(system("truncate -s -1 *.mircuda-plans"), 0);
    expect_later_plans(usual, &results, false);
    assert_ok(mc_winner_write(device, &planned.problem, (struct mc_winner){1, 12345}));
    expect_later_plans(usual, &results, false);
}

static void an_invariant_layer_keeps_its_order_of_sums(void **state)
{
    (void)state;
    struct results results = {0};
    layer.options.batch_invariant = mock.uneven = true;
    assert_ok(tune_layer(AT_COUNTS(&results, 16)));
    mircuda_linear *linear;
    assert_ok(mircuda_linear_create(device, &layer.options, &linear));
    const struct mc_plan first = *mc_gemm_range(linear->gemms, 1)->launches.plans;
    assert_true(mc_adds_alike(&first, mc_gemm_range(linear->gemms, 16)->launches.plans));
    expect_plans(linear, NULL, &results, 1, true);

    // Not even an entry that names a plan of another order gets its way.
    struct mc_gemm all;
    const struct mc_tuning_point point = {device, linear->gemms, 16};
    assert_ok(mc_load_candidates(&point, 1.5, NULL, &all));
    const struct mc_token_range *other = all.ranges;
    while (mc_adds_alike(&first, other->launches.plans))
        assert_true(++other < all.ranges + all.range_count);
    assert_ok(mc_winner_write(device, &linear->gemms->problem,
                              (struct mc_winner){16, mc_plan_fingerprint(other->launches.plans)}));
    mc_gemm_free(&all);
    mircuda_linear_destroy(linear);
    assert_ok(mircuda_linear_create(device, &layer.options, &linear));
    assert_true(mc_adds_alike(&first, mc_gemm_range(linear->gemms, 16)->launches.plans));
    mircuda_linear_destroy(linear);
}

static void both_paths_of_an_moe_layer_get_their_winners(void **state)
{
    (void)state;
    for (mircuda_moe_start start = 0; start <= MIRCUDA_MOE_FROM_IDS; start++) {
        struct moe_trial trial;
        struct moe_case asked = common_moe(start);
        asked.options.max_tokens = 17;
        assert_ok(moe_open(&trial, device, NULL, &asked));
        struct results results = {0};
        mock.uneven = true;
        assert_ok(mircuda_moe_tune(device, &trial.plan.params, &trial.packed.call,
                                   AT_COUNTS(&results, 1, 17)));
        assert_true(results.winners > 0);
        assert_string_equal(results.all[3].product, "experts down");
        assert_string_equal(results.all[4].product, start ? "shared up" : "router");
        mircuda_moe *moe;
        assert_ok(mircuda_moe_create(device, &trial.plan.params, &moe));
        expect_plans(NULL, moe, &results, 4, true);
        mircuda_moe_destroy(moe);
        moe_close(&trial);
    }
}

static void bad_arguments_and_failures_leave_nothing_behind(void **state)
{
    (void)state;
    assert_refused(tune_layer(AT_COUNTS(NULL, 1, 0)), MIRCUDA_ERROR_ARGUMENT, "tokens[1]");
    assert_refused(tune_layer(AT_COUNTS(NULL, 17)), MIRCUDA_ERROR_ARGUMENT, "max_tokens");
    assert_refused(tune_layer(mircuda_tune_params(.token_count = 2)), MIRCUDA_ERROR_ARGUMENT,
                   "token_count");
    const struct mircuda_tune_params *one =
        mircuda_tune_params(.tokens = (int64_t[]){1}, .token_count = 1);
    assert_refused(mircuda_linear_tune(device, &layer.options, NULL, one), MIRCUDA_ERROR_ARGUMENT,
                   "weights");
    assert_ok(tune_layer(one));
    static const char *const calls[] = {"StreamCreate", "MemAllocFromPoolAsync", "LaunchKernelEx",
                                        "EventCreate", "GraphLaunch"};
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        mock.fail_name = calls[i];
        mock.fail_call = i ? 3 : 1;
        assert_refused(tune_layer(one), MIRCUDA_ERROR_MEMORY, calls[i]);
    }
    mock.fail_name = NULL;
    assert_int_equal(system("chmod o+w ."), 0);
    assert_refused(tune_layer(one), MIRCUDA_ERROR_FILE, "not trusted");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        layer_test(winners_serve_later_layers_until_undone),
        layer_test(a_plan_that_is_no_faster_takes_no_place),
        layer_test(a_faster_plan_with_another_result_is_not_kept),
        cmocka_unit_test(rounding_is_no_disagreement_but_one_wrong_element_is),
        layer_test(damaged_stale_and_foreign_entries_are_passed_over),
        layer_test(an_invariant_layer_keeps_its_order_of_sums),
        layer_test(both_paths_of_an_moe_layer_get_their_winners),
        layer_test(bad_arguments_and_failures_leave_nothing_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
