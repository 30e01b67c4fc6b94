// The operations with two GPUs. The mock counts any use of a handle in another context as a misuse.
#include "harness/mock_scenarios.h"
#include "mock/fixture.h"
#include "runtime/device.h"

static mircuda_device *open_second_gpu(void)
{
    mircuda_device *second;
    assert_ok(mircuda_device_open(mircuda_device_params(.ordinal = 1), &second));
    return second;
}

static void each_operation_keeps_to_its_gpu_and_restores_a_foreign_context(void **state)
{
    (void)state;
    mircuda_device *gpus[] = {device, open_second_gpu()};
    for (int i = 0; i < 2 * OPERATION_CASES; i++) {
        const int gpu = i % 2;
        struct job job = {i / 2, .device = gpus[gpu]};
        void *foreign = gpus[!gpu]->context, *current;
        assert_int_equal(mc_cu.CtxPushCurrent(foreign), CU_SUCCESS);
        assert_ok(scenario_open(&job));
        mock.last_launch.gpu = -1;
        assert_ok(scenario_run(&job, job.stream));
        assert_int_equal(mock.last_launch.gpu, gpu);
        op_close(&job);
        assert_int_equal(mc_cu.CtxPopCurrent(&current), CU_SUCCESS);
        assert_ptr_equal(current, foreign);
        assert_int_equal(mc_cu.CtxGetCurrent(&current), CU_SUCCESS);
        assert_null(current);
    }
    mircuda_device_close(gpus[1]);
}

// Runs a copy of `near` in which one object is that of `far`.
#define REFUSES_FAR(object, words)                                                                 \
    do {                                                                                           \
        struct job mixed = near;                                                                   \
        mixed.object = far.object;                                                                 \
        assert_refused(scenario_run(&mixed, near.stream), MIRCUDA_ERROR_ARGUMENT, words);          \
    } while (0)

static void weights_of_another_gpu_are_refused(void **state)
{
    (void)state;
    static const char wrong_gpu[] = "on GPU 0, got GPU 1";
    mircuda_device *second = open_second_gpu();
    for (int i = 0; i < OPERATION_CASES; i++) {
        struct job near = {i, .device = device}, far = {i, .device = second};
        assert_ok(scenario_open(&near));
        assert_ok(scenario_open(&far));
        const struct op_kind *kind = near.asked.kind;
        if (kind == &linear_op) {
            REFUSES_FAR(run.call.weights, wrong_gpu);
            far.run.call.prefetch = far.trial.weights;
            REFUSES_FAR(run.call.prefetch, "prefetch: expected weights on GPU 0");
        } else if (kind == &head_op) {
            REFUSES_FAR(head.weights.quantized, wrong_gpu);
        } else if (near.trial.weights) {
            REFUSES_FAR(trial.weights, wrong_gpu);
        } else if (kind == &experts_op) {
            REFUSES_FAR(moe.packed.call, wrong_gpu);
        } else if (kind == &moe_op) {
            REFUSES_FAR(moe.packed.call.up, wrong_gpu);
            REFUSES_FAR(moe.packed.call.down, wrong_gpu);
            REFUSES_FAR(moe.packed.call.shared_up, wrong_gpu);
            REFUSES_FAR(moe.packed.call.shared_down, wrong_gpu);
            if (near.moe.packed.call.router)
                REFUSES_FAR(moe.packed.call.router, wrong_gpu);
        }
        op_close(&near);
        op_close(&far);
    }
    mircuda_device_close(second);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(each_operation_keeps_to_its_gpu_and_restores_a_foreign_context),
        mock_test(weights_of_another_gpu_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
