// The operations with two GPUs. The mock counts any use of a handle in another context as a misuse.
#include "harness/mock_scenarios.h"
#include "mock/fixture.h"
#include "runtime/device.h"

static struct tour on_second_gpu(void)
{
    struct tour tour = {0};
    assert_ok(mircuda_device_open(mircuda_device_params(.ordinal = 1), &tour.device));
    assert_ok(mircuda_stream_create(tour.device, &tour.stream));
    return tour;
}

static void close_gpu(struct tour *tour)
{
    mircuda_stream_destroy(tour->device, tour->stream);
    mircuda_device_close(tour->device);
}

static void each_operation_keeps_to_its_gpu_and_restores_a_foreign_context(void **state)
{
    (void)state;
    struct tour tours[] = {{device, stream}, on_second_gpu()};
    for (int i = 0; i < 2 * ROUTES; i++) {
        const int gpu = i % 2;
        void *foreign = tours[!gpu].device->context, *current;
        assert_int_equal(mc_cu.CtxPushCurrent(foreign), CU_SUCCESS);
        assert_ok(routes[i / 2].prepare(&tours[gpu]));
        mock.last_launch.gpu = -1;
        assert_ok(routes[i / 2].run(&tours[gpu]));
        assert_int_equal(mock.last_launch.gpu, gpu);
        assert_int_equal(tours[gpu].failures, 0);
        tour_end(&tours[gpu]);
        assert_int_equal(mc_cu.CtxPopCurrent(&current), CU_SUCCESS);
        assert_ptr_equal(current, foreign);
        assert_int_equal(mc_cu.CtxGetCurrent(&current), CU_SUCCESS);
        assert_null(current);
    }
    close_gpu(&tours[1]);
}

// Runs a copy of `near` in which one object is that of `far`, if the route has such an object.
#define REFUSES_FAR(object)                                                                        \
    do {                                                                                           \
        struct tour mixed = near;                                                                  \
        mixed.object = far.object;                                                                 \
        if (mixed.object)                                                                          \
            assert_refused(routes[i].run(&mixed), MIRCUDA_ERROR_ARGUMENT, "on GPU 0, got GPU 1");  \
    } while (0)

static void weights_of_another_gpu_are_refused(void **state)
{
    (void)state;
    struct tour near = {device, stream}, far = on_second_gpu();
    for (int i = 0; i < ROUTES; i++) {
        assert_ok(routes[i].prepare(&near));
        assert_ok(routes[i].prepare(&far));
        REFUSES_FAR(weights);
        REFUSES_FAR(up);
        REFUSES_FAR(down);
        REFUSES_FAR(shared_up);
        REFUSES_FAR(shared_down);
        if (near.linear)
            assert_refused(
                mircuda_linear_run(near.linear,
                                   mircuda_linear_call(.weights = near.weights, .tokens = 1,
                                                       .prefetch = far.weights)),
                MIRCUDA_ERROR_ARGUMENT, "prefetch: expected weights on GPU 0");
        tour_end(&near);
        tour_end(&far);
    }
    close_gpu(&far);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(each_operation_keeps_to_its_gpu_and_restores_a_foreign_context),
        mock_test(weights_of_another_gpu_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
