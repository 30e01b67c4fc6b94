// The runtime and a user's kernel on a real GPU.
#include "jit/kernel.h"
#include "jit/scale.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"
#include "runtime/staging.h"
#include "support/gpu.h"

// The kernel scales the first COUNT of these, and the rest are canaries.
enum { COUNT = 100000, LENGTH = COUNT + 100, THREADS = 256, BLOCKS = 400 };

static mircuda_device *device;
static void *stream;
static struct scale_kernel kernel;
static mircuda_buffer *buffer;
static mircuda_pinned *pinned;

static float *pinned_values(void)
{
    void *values;
    assert_ok(mircuda_pinned_access(pinned, &values));
    return values;
}

// Leaves 0, 1, 2 and so on in the pinned memory, and zeros in the buffer.
static void begin(void)
{
    require_gpu();
    assert_ok(mircuda_device_open(NULL, &device));
    assert_ok(mircuda_stream_create(device, &stream));
    assert_ok(scale_load(device, scale_params(), &kernel));
    assert_ok(mircuda_buffer_create(
        device, mircuda_buffer_params(MIRCUDA_F32, LENGTH, stream, .zeroed = true), &buffer));
    assert_ok(mircuda_pinned_create(device, LENGTH * sizeof(float), &pinned));
    float *values = pinned_values();
    for (int i = 0; i < LENGTH; i++)
        values[i] = (float)i;
}

static void end_with_factor(float factor)
{
    const float *values = pinned_values();
    for (int i = 0; i < LENGTH; i++)
        if (values[i] != (float)i * (i < COUNT ? factor : 1))
            stop_test("element %d is %g after scaling by %g", i, values[i], factor);
    mircuda_pinned_destroy(pinned);
    mircuda_buffer_release(buffer);
    mircuda_stream_destroy(device, stream);
    mircuda_device_close(device);
}

static mircuda_status double_values(const struct mircuda_launch *launch)
{
    return scale_launch(kernel, launch, (struct scale_args){mircuda_buffer_data(buffer), 2, COUNT});
}

static mircuda_status double_chained(void *unused, int index)
{
    (void)unused, (void)index;
    return double_values(mircuda_launch({BLOCKS}, {THREADS}, .stream = stream, .chained = true));
}

static void chained_kernels_run_from_new_threads_between_timed_events(void **state)
{
    (void)state;
    begin();
    mircuda_event *start, *end;
    assert_ok(mircuda_event_create(device, true, &start));
    assert_ok(mircuda_event_create(device, true, &end));
    assert_ok(mircuda_buffer_upload(buffer, pinned));
    assert_ok(mircuda_event_record(start, stream));
    assert_ok(mc_parallel_for(10, double_chained, NULL));
    assert_ok(mircuda_event_record(end, stream));
    assert_ok(mircuda_buffer_download(buffer, pinned));
    assert_ok(mircuda_event_synchronize(end));
    float milliseconds = 0;
    assert_ok(mircuda_event_elapsed(start, end, &milliseconds));
    assert_true(milliseconds > 0);
    mircuda_event_destroy(start);
    mircuda_event_destroy(end);
    end_with_factor(1024);
}

static void a_launch_may_take_all_shared_memory_and_form_clusters(void **state)
{
    (void)state;
    begin();
    const struct mircuda_device_info *info = mircuda_device_get_info(device);
    struct mircuda_launch *launch =
        mircuda_launch({BLOCKS}, {THREADS}, .shared_bytes = info->shared_bytes, .stream = stream);
    for (unsigned cluster = 1; cluster <= 2 && device->features >= 90; cluster++) {
        int resident = 0;
        launch->cluster = cluster;
        assert_ok(mc_resident_clusters(kernel.kernel, launch, &resident));
        assert_in_range(resident, 1, info->multiprocessors / cluster);
    }
    assert_ok(mircuda_buffer_upload(buffer, pinned));
    assert_ok(double_values(launch));
    assert_ok(mircuda_buffer_download(buffer, pinned));
    end_with_factor(2);
}

static mircuda_status enqueue_round_trip(void *unused, void *on)
{
    (void)on;
    assert_ok(mircuda_buffer_upload(buffer, pinned));
    assert_ok(double_chained(unused, 0));
    assert_ok(double_chained(unused, 1));
    return mircuda_buffer_download(buffer, pinned);
}

static void a_graph_replays_transfers_and_kernels(void **state)
{
    (void)state;
    begin();
    mircuda_graph *graph;
    assert_ok(
        mircuda_graph_capture(device, mircuda_graph_params(0, stream, enqueue_round_trip), &graph));
    for (int i = 0; i < 3; i++)
        assert_ok(mircuda_graph_launch(graph));
    assert_ok(mircuda_stream_synchronize(device, stream));
    mircuda_graph_destroy(graph);
    end_with_factor(64);
}

static void staged_memory_arrives_and_the_pool_accounts_for_buffers(void **state)
{
    (void)state;
    begin();
    // Enough copies to keep every lane busy; the last one is checked.
    struct mc_upload uploads[100];
    for (size_t i = 0; i < COUNT_OF(uploads); i++)
        uploads[i] = (struct mc_upload){pinned_values(), LENGTH * sizeof(float)};
    const struct mc_upload *last = &uploads[COUNT_OF(uploads) - 1];
    assert_ok(mc_staging_begin(device, uploads, COUNT_OF(uploads), stream));
    assert_ok(
        CU_ON(device, MemcpyAsync, mircuda_buffer_data(buffer), last->to, last->bytes, stream));
    assert_ok(mc_staging_end(device, stream));
    assert_ok(double_chained(NULL, 0));
    assert_ok(mircuda_buffer_read(buffer, pinned_values(), last->bytes));
    if (device->pool) {
        uint64_t reserved, used;
        assert_ok(mircuda_pool_trim(device, 0));
        assert_ok(mircuda_pool_usage(device, &reserved, &used));
        assert_in_range(used, last->bytes, reserved);
    }
    end_with_factor(2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chained_kernels_run_from_new_threads_between_timed_events),
        cmocka_unit_test(a_launch_may_take_all_shared_memory_and_form_clusters),
        cmocka_unit_test(a_graph_replays_transfers_and_kernels),
        cmocka_unit_test(staged_memory_arrives_and_the_pool_accounts_for_buffers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
