// Each driver call, host allocation, thread and compile of each operation fails in turn.
#include <stdio.h>

#include "harness/mock_scenarios.h"
#include "mock/faults.h"
#include "mock/fixture.h"

// The harness's own memory is spared, as it ends the program when there is none.
// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
void *__real_calloc(size_t count, size_t each);
void *__wrap_allocate(size_t count, size_t each)
{
    return __real_calloc(count ? count : 1, each);
}
// NOLINTEND(bugprone-reserved-identifier)

static int failures;
static mircuda_status noted;
static char message[1024];

static bool note(mircuda_status status)
{
    if (status) {
        failures++;
        noted = status;
        snprintf(message, sizeof message, "%s", mircuda_last_error());
    }
    return status;
}

// A step that fails is noted and taken once more, which must then succeed.
#define STEP(call) RETURN_IF_FAILED(note(call) ? (call) : MIRCUDA_OK)

typedef mircuda_status steps_function(struct job *job);

// On a fresh device, so that every kernel is loaded again. Returns whether there was an n-th.
static bool survives(steps_function *steps, int index, enum fault kind, int n)
{
    open_mock(NULL);
    struct job job = {index, .device = device};
    failures = noted = 0;
    fault_arm(kind, n);
    const bool finished = !steps(&job);
    const bool struck = fault_disarm();
    if (!finished || failures > 1)
        stop_test("unusable after fault %d of kind %d: %s", n, kind, mircuda_last_error());
    assert_fault_handled(struck, noted, message, device);
    op_close(&job);
    close_mock(NULL);
    return struck;
}

static void no_failure_leaks_lasts_or_goes_unreported(steps_function *steps, int index)
{
    survives(steps, index, FAULT_DRIVER, 0); // warms the disk cache
    for (enum fault kind = FAULT_DRIVER; kind <= FAULT_COMPILE; kind++) {
        int faults = 0;
        while (survives(steps, index, kind, faults + 1))
            faults++;
        print_message("# %d faults of kind %d\n", faults, kind);
        assert_true(faults || kind == FAULT_THREAD);
    }
}

static mircuda_status open_and_run(struct job *job)
{
    STEP(scenario_open(job));
    STEP(scenario_run(job, job->stream));
    return MIRCUDA_OK;
}

static void an_operation_survives(void **state)
{
    no_failure_leaks_lasts_or_goes_unreported(open_and_run, *(int *)*state);
}

// A scenario that fails to open starts again with new weights. Here the same weights and the same
// bank are packed again.
static mircuda_status pack_in_place(struct job *job)
{
    const struct random_recipe recipe = common_matrix(256, 256, ORDER_SHUFFLED);
    job->original = random_matrix(&recipe);
    job->original.group_index.on_device = true; // the mock's memory is the host's
    const struct mircuda_weights_params *single =
        mircuda_weights_params({&job->original}, .stream = stream);
    STEP(mircuda_weights_create(device, single, &job->trial.weights));
    STEP(mircuda_weights_repack(job->trial.weights, single));

    mircuda_layout *layout;
    mircuda_bank *bank;
    const struct mircuda_weights_params *pair =
        mircuda_weights_params({&job->original, &job->original}, .gated = true, .stream = stream);
    STEP(mircuda_layout_create(device, pair, &layout));
    STEP(mircuda_bank_create(device, mircuda_bank_params(layout, 0, 2, .stream = stream), &bank));
    for (int expert = 0; expert < 2; expert++)
        STEP(mircuda_bank_fill(bank, expert, pair));
    mircuda_bank_destroy(bank);
    mircuda_layout_destroy(layout);
    return MIRCUDA_OK;
}

static void a_failed_packing_can_be_repeated(void **state)
{
    (void)state;
    no_failure_leaks_lasts_or_goes_unreported(pack_in_place, 0);
}

// The weights of the job's operation or, of a bank that it uses, the second expert.
static mircuda_status pack_again(const struct job *job)
{
    if (job->trial.weights)
        return mircuda_weights_repack(job->trial.weights, &job->trial.source);
    const struct mircuda_expert *expert = &job->moe.block.experts[1];
    const struct mircuda_moe_call *banks = &job->moe.packed.call;
    if (job->asked.experts == MIRCUDA_EXPERTS_GATED)
        return mircuda_bank_fill(
            (mircuda_bank *)banks->up, 1,
            mircuda_weights_params(.matrices = {&expert->gate, &expert->up}, .gated = true));
    return mircuda_bank_fill((mircuda_bank *)banks->down, 1,
                             mircuda_weights_params(.matrices = {&expert->down}));
}

// Packing clears its destination first, so a failure after that must not pass for zero weights.
static void weights_are_refused_between_a_failed_packing_and_the_next(void **state)
{
    (void)state;
    for (int i = 0; i < OPERATION_CASES; i++) {
        struct job job = {i, .device = device};
        assert_ok(scenario_open(&job));
        if (job.trial.weights || job.moe.packed.call.down) {
            mock.fail_name = "LaunchKernelEx";
            mock.fail_call = 1;
            assert_refused(pack_again(&job), MIRCUDA_ERROR_MEMORY, "out of memory");
            assert_refused(scenario_run(&job, job.stream), MIRCUDA_ERROR_ARGUMENT,
                           job.trial.weights ? "packing failed" : "have not been filled");
            assert_ok(pack_again(&job));
            assert_ok(scenario_run(&job, job.stream));
        }
        op_close(&job);
    }
}

static void a_failed_creation_waits_for_its_allocation_before_it_frees(void **state)
{
    (void)state;
    const struct random_recipe recipe = common_matrix(256, 256, ORDER_NONE);
    struct mircuda_matrix matrix = random_matrix(&recipe);
    mircuda_weights *weights;
    mock.synchronizations = 0;
    fault_arm(FAULT_COMPILE, 1);
    assert_refused(mircuda_weights_create(
                       device, mircuda_weights_params({&matrix}, .stream = stream), &weights),
                   MIRCUDA_ERROR_COMPILE, "record/pack.cu");
    fault_disarm();
    assert_int_equal(mock.synchronizations, 1);
    random_matrix_free(&matrix);
}

int main(void)
{
    struct CMUnitTest tests[OPERATION_CASES + 3] = {
        [OPERATION_CASES] = cmocka_unit_test(a_failed_packing_can_be_repeated),
        mock_test(weights_are_refused_between_a_failed_packing_and_the_next),
        mock_test(a_failed_creation_waits_for_its_allocation_before_it_frees),
    };
    list_scenarios(tests, (struct CMUnitTest)cmocka_unit_test(an_operation_survives));
    return cmocka_run_group_tests(tests, NULL, NULL);
}
