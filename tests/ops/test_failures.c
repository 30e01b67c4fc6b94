// Each driver call, host allocation, thread and compile of each operation fails in turn.
#include "harness/mock_scenarios.h"
#include "mock/faults.h"
#include "mock/fixture.h"

// On a fresh device, so that every kernel is loaded again. Returns whether there was an n-th.
static bool survives(const struct route *route, enum fault kind, int n)
{
    open_mock(NULL);
    struct tour tour = {device, stream};
    fault_arm(kind, n);
    const bool finished = !route->prepare(&tour) && !route->run(&tour);
    const bool struck = fault_disarm();
    if (!finished || tour.failures > 1)
        stop_test("unusable after fault %d of kind %d: %s", n, kind, mircuda_last_error());
    assert_fault_handled(struck, tour.failure, tour.message, device);
    tour_end(&tour);
    close_mock(NULL);
    return struck;
}

static void no_failure_leaks_lasts_or_goes_unreported(void **state)
{
    const struct route *route = *state;
    survives(route, FAULT_DRIVER, 0); // warms the disk cache
    for (enum fault kind = FAULT_DRIVER; kind <= FAULT_COMPILE; kind++) {
        int faults = 0;
        while (survives(route, kind, faults + 1))
            faults++;
        print_message("# %s: %d faults of kind %d\n", route->name, faults, kind);
        assert_true(faults || kind == FAULT_THREAD);
    }
}

// Packing clears its destination first, so a failure after that must not pass for zero weights.
static void weights_are_refused_between_a_failed_packing_and_the_next(void **state)
{
    (void)state;
    const struct mircuda_weights_params *source = mircuda_weights_params({tour_matrix()});
    for (int i = 0; i < ROUTES; i++) {
        struct tour tour = {device, stream};
        assert_ok(routes[i].prepare(&tour));
#define PACK_AGAIN                                                                                 \
    (tour.down ? mircuda_bank_fill(tour.down, 1, source)                                           \
               : mircuda_weights_repack(tour.weights, source))
        if (tour.down || tour.dequantize || tour.head) {
            mock.fail_name = "LaunchKernelEx";
            mock.fail_call = 1;
            assert_refused(PACK_AGAIN, MIRCUDA_ERROR_MEMORY, "out of memory");
            assert_refused(routes[i].run(&tour), MIRCUDA_ERROR_ARGUMENT,
                           tour.down ? "have not been filled" : "packing failed");
            assert_ok(PACK_AGAIN);
            assert_ok(routes[i].run(&tour));
        }
        tour_end(&tour);
    }
}

static void a_failed_creation_waits_for_its_allocation_before_it_frees(void **state)
{
    (void)state;
    mircuda_weights *weights;
    mock.synchronizations = 0;
    fault_arm(FAULT_COMPILE, 1);
    assert_refused(mircuda_weights_create(
                       device, mircuda_weights_params({tour_matrix()}, .stream = stream), &weights),
                   MIRCUDA_ERROR_COMPILE, "record/pack.cu");
    fault_disarm();
    assert_int_equal(mock.synchronizations, 1);
}

int main(void)
{
    struct CMUnitTest tests[ROUTES + 2] = {
        [ROUTES] = mock_test(weights_are_refused_between_a_failed_packing_and_the_next),
        mock_test(a_failed_creation_waits_for_its_allocation_before_it_frees),
    };
    for (int i = 0; i < ROUTES; i++)
        tests[i] = (struct CMUnitTest){routes[i].name, no_failure_leaks_lasts_or_goes_unreported,
                                       .initial_state = (void *)&routes[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
