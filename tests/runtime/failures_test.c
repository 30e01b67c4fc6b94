// Each driver call fails in turn.
#include "jit/scale.h"
#include "mock/fixture.h"
#include "runtime/error.h"
#include "runtime/numbers.h"
#include "runtime/staging.h"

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
    TRY(mircuda_device_open(NULL, &all->device));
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

// Returns whether there was an n-th call.
static bool survives_failure(const char *name, int n)
{
    struct everything all = {0};
    mock.fail_name = name;
    mock.fail_call = n;
    const mircuda_status status = use_everything(&all);
    const bool failed = n && !mock.fail_call;
    mock.fail_call = 0;
    struct mircuda_jit_counters counters;
    if (status) {
        assert_true(failed);
        assert_refused(status, MIRCUDA_ERROR_MEMORY, "out of memory");
    } else {
        // The one failure that is made good: a cached kernel that does not load is built again.
        assert_ok(mircuda_jit_get_counters(all.device, &counters));
        assert_int_equal(counters.disk_errors, failed);
    }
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

static void no_failure_leaks_or_goes_unreported(void **state)
{
    (void)state;
    survives_failure(NULL, 0); // warms the disk cache
    int calls = 0;
    while (survives_failure(NULL, calls + 1))
        calls++;
    assert_true(calls > 60);

    static const char *const spared[] = {"CtxGetCurrent", "CtxPushCurrent",
                                         "ThreadExchangeStreamCaptureMode"};
    for (size_t i = 0; i < COUNT_OF(spared); i++)
        assert_true(survives_failure(spared[i], 1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(no_failure_leaks_or_goes_unreported)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
