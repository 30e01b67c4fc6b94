// Each driver call, host allocation and thread fails in turn.
#include "jit/scale.h"
#include "mock/faults.h"
#include "mock/fixture.h"
#include "runtime/error.h"
#include "runtime/numbers.h"
#include "runtime/staging.h"
#include "support/folder.h"

struct everything {
    mircuda_device *device;
    void *stream;
    mircuda_event *event;
    mircuda_buffer *zeroed, *filled;
    mircuda_pinned *pinned;
    mircuda_graph *graph;
    struct scale_kernel kernel;
};

static mircuda_status enqueue(void *user, void *on)
{
    const struct everything *all = user;
    return scale_launch(all->kernel, mircuda_launch({1}, {32}, .stream = on),
                        (struct scale_args){0});
}

static mircuda_status use_everything(struct everything *all)
{
    static char bytes[3 << 20]; // enough for several staging threads
    TRY(mircuda_device_open(mircuda_device_params(.cache_dir = "cache"), &all->device));
    mircuda_device *gpu = all->device;
    TRY(mircuda_stream_create(gpu, &all->stream));
    void *on = all->stream;
    TRY(mircuda_event_create(gpu, true, &all->event));
    TRY(mircuda_buffer_create(gpu, mircuda_buffer_params(MIRCUDA_U8, 8, on, .zeroed = true),
                              &all->zeroed));
    TRY(mircuda_buffer_create(gpu, mircuda_buffer_params(MIRCUDA_U8, 8, on, bytes), &all->filled));
    TRY(mircuda_pinned_create(gpu, 8, &all->pinned));
    TRY(mircuda_buffer_upload(all->filled, all->pinned));
    TRY(scale_load(gpu, scale_params(), &all->kernel));
    TRY(mircuda_graph_capture(gpu, mircuda_graph_params(0, on, enqueue, all), &all->graph));
    TRY(mircuda_graph_keep(all->graph, all->zeroed));
    TRY(mircuda_graph_launch(all->graph));
    TRY(mc_staging_begin(gpu, &(struct mc_upload){bytes, sizeof bytes}, 1, on));
    TRY(mc_staging_end(gpu, on));
    return mircuda_pool_trim(gpu, 0);
}

// Returns whether there was an n-th.
static bool survives_failure(enum fault kind, int n)
{
    struct everything all = {0};
    fault_arm(kind, n);
    const mircuda_status status = use_everything(&all);
    const bool failed = fault_disarm();
    assert_fault_handled(failed, status, mircuda_last_error(), all.device);
    mircuda_graph_destroy(all.graph);
    mircuda_pinned_destroy(all.pinned);
    mircuda_buffer_release(all.filled);
    mircuda_buffer_release(all.zeroed);
    mircuda_event_destroy(all.event);
    mircuda_stream_destroy(all.device, all.stream);
    mircuda_device_close(all.device);
    if (mock_live_total() || mock.misuses)
        stop_test("failing call %d left %d objects: %s", n, mock_live_total(),
                  mircuda_last_error());
    return failed;
}

static int count_survived(enum fault kind, bool compiles)
{
    for (int faults = 0;; faults++) {
        if (compiles)
            assert_ok(mircuda_cache_clear("cache"));
        if (!survives_failure(kind, faults + 1))
            return faults;
    }
}

static void no_failure_leaks_or_goes_unreported(void **state)
{
    (void)state;
    assert_true(count_survived(FAULT_ALLOCATION, true) > 12);
    assert_true(count_survived(FAULT_THREAD, true) > 1);
    assert_true(count_survived(FAULT_DRIVER, false) > 40);

    static const char *const spared[] = {"CtxGetCurrent", "CtxPushCurrent",
                                         "ThreadExchangeStreamCaptureMode"};
    for (size_t i = 0; i < COUNT_OF(spared); i++) {
        mock.fail_name = spared[i];
        assert_true(survives_failure(FAULT_DRIVER, 1));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {folder_test(no_failure_leaks_or_goes_unreported)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
