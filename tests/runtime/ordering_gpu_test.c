// What mircuda relies on and the CUDA headers do not promise.
#include "jit/scale.h"
#include "jit/sleeper.h"
#include "runtime/device.h"
#include "support/gpu.h"
#include "support/watchdog.h"

// Writing this many takes far longer than starting a kernel. Only the last few are then read.
enum { COUNT = 16 << 20, READ = 256, FILLER = 0x3f };

// Lets the next kernel start at once, and a millisecond later fills its bytes, if it has any.
MIRCUDA_EXPORT(fill_late, char *to; int bytes; int value;)
static struct fill_late_kernel fill_late;
static const char fill_late_source[] =
    "extern \"C\" __global__ void fill_late(fill_late_args args) {\n"
    "#if MIRCUDA_ARCH >= 90\n"
    "    asm volatile(\"griddepcontrol.launch_dependents;\");\n"
    "#endif\n"
    "    for (const long long start = clock64(); args.bytes && clock64() - start < 2000000;)\n"
    "        asm volatile(\"nanosleep.u32 1000;\" ::: \"memory\");\n"
    "    for (int i = threadIdx.x; i < args.bytes; i += blockDim.x) args.to[i] = args.value;\n"
    "}\n";

static mircuda_device *device;
static void *stream, *side_stream;
static mircuda_event *forked, *joined;
static mircuda_buffer *values, *tail, *filled;
static mircuda_pinned *pinned;
static struct scale_kernel scale;

static mircuda_status fill(mircuda_buffer *buffer, int value, void *on)
{
    return CU_ON(device, MemsetD8Async, mircuda_buffer_data(buffer), value,
                 mircuda_buffer_count(buffer) * sizeof(float), on);
}

static void begin(void)
{
    require_gpu();
    void *host;
    assert_ok(mircuda_device_open(NULL, &device));
    assert_ok(mircuda_stream_create(device, &stream));
    assert_ok(mircuda_stream_create(device, &side_stream));
    assert_ok(mircuda_event_create(device, false, &forked));
    assert_ok(mircuda_event_create(device, false, &joined));
    assert_ok(
        mircuda_buffer_create(device, mircuda_buffer_params(MIRCUDA_F32, COUNT, stream), &values));
    assert_ok(mircuda_buffer_view(values, COUNT - READ, MIRCUDA_F32, READ, &tail));
    assert_ok(
        mircuda_buffer_create(device, mircuda_buffer_params(MIRCUDA_F32, COUNT, stream), &filled));
    assert_ok(fill(filled, FILLER, stream));
    assert_ok(mircuda_pinned_create(device, COUNT * sizeof(float), &pinned));
    assert_ok(mircuda_pinned_access(pinned, &host));
    memset(host, FILLER, COUNT * sizeof(float));
    assert_ok(fill_late_load(
        device, mircuda_kernel_params(.source = {"fill_late.cu", fill_late_source}), &fill_late));
}

static void end(void)
{
    mircuda_pinned_destroy(pinned);
    mircuda_buffer_release(filled);
    mircuda_buffer_release(tail);
    mircuda_buffer_release(values);
    mircuda_event_destroy(joined);
    mircuda_event_destroy(forked);
    mircuda_stream_destroy(device, side_stream);
    mircuda_stream_destroy(device, stream);
    mircuda_device_close(device);
}

static mircuda_status double_tail(void)
{
    return scale_launch(scale, mircuda_launch({1}, {READ}, .stream = stream, .chained = true),
                        (struct scale_args){mircuda_buffer_data(tail), 2, READ});
}

static bool is_filled_and_doubled(const char *way, const char *mode)
{
    float got[READ], filler;
    memset(&filler, FILLER, sizeof filler);
    assert_ok(mircuda_buffer_read(tail, got, sizeof got));
    for (int i = 0; i < READ; i++)
        if (got[i] != 2 * filler) {
            print_error("%s, %s: expected %g, got %g\n", way, mode, 2 * filler, got[i]);
            return false;
        }
    return true;
}

static mircuda_status by_memset(void)
{
    return fill(values, FILLER, stream);
}

static mircuda_status by_upload(void)
{
    return mircuda_buffer_upload(values, pinned);
}

static mircuda_status by_copy(void)
{
    return mircuda_buffer_copy(values, filled);
}

static mircuda_status fill_tail_late(void *on, int bytes)
{
    return fill_late_launch(fill_late, mircuda_launch({1}, {READ}, .stream = on),
                            (struct fill_late_args){mircuda_buffer_data(tail), bytes, FILLER});
}

static mircuda_status by_another_stream(void)
{
    TRY(mircuda_event_record(forked, stream));
    TRY(mircuda_stream_wait(side_stream, forked));
    TRY(fill_tail_late(side_stream, READ * sizeof(float)));
    TRY(mircuda_event_record(joined, side_stream));
    TRY(fill_tail_late(stream, 0)); // so that the chained kernel has two predecessors
    return mircuda_stream_wait(stream, joined);
}

static const struct way {
    const char *name;
    mircuda_status (*fill)(void);
} ways[] = {
    {"memset", by_memset}, {"upload", by_upload}, {"copy", by_copy}, {"event", by_another_stream}};

// The first kernel invites the chained one to overtake what comes between them.
static mircuda_status enqueue_way(void *way, void *on)
{
    TRY(fill_tail_late(on, 0));
    TRY(((const struct way *)way)->fill());
    return double_tail();
}

static void replay_once(mircuda_status (*enqueue)(void *, void *), void *user)
{
    mircuda_graph *graph;
    assert_ok(mircuda_graph_capture(
        device, mircuda_graph_params(MIRCUDA_CAPTURE_GLOBAL, stream, enqueue, user), &graph));
    assert_ok(mircuda_graph_launch(graph));
    assert_ok(mircuda_stream_synchronize(device, stream));
    mircuda_graph_destroy(graph);
}

static void a_chained_kernel_follows_memsets_copies_and_events(void **state)
{
    (void)state;
    begin();
    assert_ok(scale_load(device, scale_params(), &scale));
    bool ordered = true;
    for (int captured = 0; captured < 2; captured++)
        for (size_t i = 0; i < sizeof ways / sizeof *ways; i++)
            for (int repeat = 0; repeat < 5; repeat++) {
                assert_ok(fill(values, 0, stream));
                if (captured)
                    replay_once(enqueue_way, (void *)&ways[i]);
                else
                    assert_ok(enqueue_way((void *)&ways[i], stream));
                ordered &= is_filled_and_doubled(ways[i].name, captured ? "captured" : "eager");
            }
    end();
    assert_true(ordered);
}

static mircuda_status load_between_nodes(void *unused, void *on)
{
    (void)unused;
    TRY(fill(tail, FILLER, on));
    TRY(scale_load(device, scale_params(), &scale));
    return double_tail();
}

static void a_kernel_can_be_loaded_during_a_capture(void **state)
{
    (void)state;
    begin();
    assert_ok(fill(tail, 0, stream));
    replay_once(load_between_nodes, NULL);
    assert_true(is_filled_and_doubled("a first use", "captured"));
    end();
}

// The driver loads code lazily, and may then wait for all running kernels.
static void a_first_launch_waits_for_no_other_stream(void **state)
{
    (void)state;
    begin();
    assert_ok(scale_load(device, scale_params(), &scale));
    assert_ok(fill(tail, FILLER, stream));
    assert_ok(mircuda_stream_synchronize(device, stream));
    struct sleeper sleeper;
    assert_ok(sleeper_begin(&sleeper, device));
    assert_ok(double_tail());
    assert_ok(mircuda_stream_synchronize(device, stream));
    const bool overtook = sleeper_sleeps(&sleeper);
    sleeper_end(&sleeper);
    assert_true(overtook);
    assert_true(is_filled_and_doubled("a first launch", "eager"));
    end();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        watched_test(a_chained_kernel_follows_memsets_copies_and_events),
        watched_test(a_kernel_can_be_loaded_during_a_capture),
        watched_test(a_first_launch_waits_for_no_other_stream),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
