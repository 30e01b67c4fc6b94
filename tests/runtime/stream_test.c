// Streams, events and graphs.
#include "buffers.h"
#include "runtime/driver.h"
#include "runtime/error.h"
#include "runtime/numbers.h"

struct copy {
    mircuda_buffer *to, *from;
};

static struct copy begin_copy(void)
{
    return (struct copy){text_buffer(stream, "earlier"), text_buffer(stream, "copied!")};
}

static mircuda_status enqueue_copy(void *user, void *on)
{
    const struct copy *copy = user;
    assert_ptr_equal(on, stream);
    return mircuda_buffer_copy(copy->to, copy->from);
}

static void end_copy(struct copy copy)
{
    mircuda_buffer_release(copy.to);
    mircuda_buffer_release(copy.from);
}

static void a_stream_waits_for_an_event_without_blocking_the_host(void **state)
{
    (void)state;
    void *other;
    mircuda_event *event;
    struct copy copy = begin_copy();
    assert_ok(mircuda_stream_create(device, &other));
    assert_ok(mircuda_event_create(device, false, &event));
    assert_ok(enqueue_copy(&copy, stream));
    assert_ok(mircuda_event_record(event, stream));
    assert_ok(mircuda_stream_synchronize(device, other));
    assert_ok(mircuda_stream_wait(other, event));
    assert_holds(copy.to, "earlier");
    assert_ok(mircuda_stream_synchronize(device, other));
    assert_holds(copy.to, "copied!");
    mircuda_event_destroy(event);
    mircuda_stream_destroy(device, other);
    end_copy(copy);
}

static void elapsed_time_needs_timing_and_completion(void **state)
{
    (void)state;
    mircuda_event *events[3]; // the last has no timing
    for (int i = 0; i < 3; i++) {
        assert_ok(mircuda_event_create(device, i < 2, &events[i]));
        assert_ok(mircuda_event_record(events[i], stream));
    }
    float milliseconds = 0;
    assert_refused(mircuda_event_elapsed(events[0], events[1], &milliseconds), MIRCUDA_ERROR_DRIVER,
                   "(600)");
    assert_ok(mircuda_event_synchronize(events[2]));
    assert_ok(mircuda_event_elapsed(events[0], events[1], &milliseconds));
    assert_true(milliseconds > 0);
    assert_refused(mircuda_event_elapsed(events[0], events[2], &milliseconds), MIRCUDA_ERROR_DRIVER,
                   "cuEventElapsedTime");
    for (int i = 0; i < 3; i++)
        mircuda_event_destroy(events[i]);
}

static void a_graph_runs_only_when_launched_in_every_mode(void **state)
{
    (void)state;
    static const int modes[][2] = {{MIRCUDA_CAPTURE_THREAD_LOCAL, CU_CAPTURE_THREAD_LOCAL},
                                   {MIRCUDA_CAPTURE_GLOBAL, CU_CAPTURE_GLOBAL},
                                   {MIRCUDA_CAPTURE_RELAXED, CU_CAPTURE_RELAXED}};
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        struct copy copy = begin_copy();
        mircuda_graph *graph;
        assert_ok(mircuda_graph_capture(
            device, mircuda_graph_params(modes[i][0], stream, enqueue_copy, &copy), &graph));
        assert_int_equal(mock.capture_mode, modes[i][1]);
        assert_ok(mircuda_buffer_write(copy.from, "changed", TEXT_BYTES));
        assert_holds(copy.to, "earlier");
        assert_ok(mircuda_graph_launch(graph));
        assert_ok(mircuda_stream_synchronize(device, stream));
        assert_holds(copy.to, "changed");
        float milliseconds;
        assert_refused(mircuda_graph_time(graph, 0, &milliseconds), MIRCUDA_ERROR_ARGUMENT,
                       "replays");
        assert_ok(mircuda_graph_time(graph, 3, &milliseconds));
        assert_true(milliseconds == 2e-3F); // the copy and the event
        mircuda_graph_destroy(graph);
        end_copy(copy);
    }
}

static void a_graph_keeps_buffers_until_its_work_is_done(void **state)
{
    (void)state;
    struct copy copy = begin_copy();
    mircuda_graph *graph;
    assert_ok(mircuda_graph_capture(device, mircuda_graph_params(0, stream, enqueue_copy, &copy),
                                    &graph));
    // Freeing this one, on the default stream, would not wait for the graph's.
    mircuda_buffer *kept = text_buffer(NULL, "ignored");
    assert_ok(mircuda_graph_keep(graph, kept));
    mircuda_buffer_release(kept);
    assert_int_equal(mock.live[MOCK_MEMORY], 3);
    assert_ok(mircuda_graph_launch(graph));
    mircuda_graph_destroy(graph);
    assert_int_equal(mock.live[MOCK_MEMORY], 2);
    assert_holds(copy.to, "copied!");
    end_copy(copy);
}

static mircuda_status give_up(void *unused, void *on)
{
    (void)unused, (void)on;
    return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "the callback's own reason");
}

static mircuda_status spoil(void *unused, void *on)
{
    (void)unused;
    assert_int_equal(mircuda_stream_synchronize(device, on), MIRCUDA_ERROR_DRIVER);
    return MIRCUDA_OK;
}

static void a_failed_capture_is_ended(void **state)
{
    (void)state;
    const struct {
        const struct mircuda_graph_params *params;
        mircuda_status status;
        const char *words;
    } cases[] = {
        {mircuda_graph_params(0, stream, give_up), MIRCUDA_ERROR_UNSUPPORTED, "callback's own"},
        {mircuda_graph_params(0, stream, spoil), MIRCUDA_ERROR_DRIVER, "cuStreamEndCapture"},
        {mircuda_graph_params(0, NULL, spoil), MIRCUDA_ERROR_ARGUMENT, "default stream"},
        {mircuda_graph_params(0, stream, NULL), MIRCUDA_ERROR_ARGUMENT, "enqueue: expected"},
        {mircuda_graph_params(3, stream, spoil), MIRCUDA_ERROR_ARGUMENT, "mode: expected"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mircuda_graph *graph;
        assert_refused(mircuda_graph_capture(device, cases[i].params, &graph), cases[i].status,
                       cases[i].words);
        assert_null(graph);
        assert_ok(mircuda_stream_synchronize(device, stream));
    }
}

static mircuda_status allocate_and_wait(void *buffer, void *on)
{
    char byte = 0;
    mircuda_buffer *made;
    assert_refused(mircuda_buffer_create(device, mircuda_buffer_params(MIRCUDA_U8, 1, on), &made),
                   MIRCUDA_ERROR_ARGUMENT, "not under capture");
    assert_refused(mircuda_buffer_write(buffer, &byte, 1), MIRCUDA_ERROR_ARGUMENT,
                   "not under capture");
    assert_refused(mircuda_buffer_read(buffer, &byte, 1), MIRCUDA_ERROR_ARGUMENT,
                   "not under capture");
    return MIRCUDA_OK;
}

static void what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on(void **state)
{
    (void)state;
    mircuda_buffer *buffer;
    mircuda_graph *graph;
    assert_ok(mircuda_buffer_create(device, mircuda_buffer_params(MIRCUDA_U8, 1, stream), &buffer));
    assert_ok(mircuda_graph_capture(
        device, mircuda_graph_params(0, stream, allocate_and_wait, buffer), &graph));
    mircuda_graph_destroy(graph);
    mircuda_buffer_release(buffer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(a_stream_waits_for_an_event_without_blocking_the_host),
        mock_test(elapsed_time_needs_timing_and_completion),
        mock_test(a_graph_runs_only_when_launched_in_every_mode),
        mock_test(a_graph_keeps_buffers_until_its_work_is_done),
        mock_test(a_failed_capture_is_ended),
        mock_test(what_a_graph_cannot_hold_is_refused_and_the_capture_goes_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
