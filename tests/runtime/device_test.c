#include <stdlib.h>

#include "mock/fixture.h"
#include "runtime/device.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"

static void queries_create_no_context(void **state)
{
    (void)state;
    int32_t version, count;
    assert_ok(mircuda_driver_version(&version));
    assert_int_equal(version, mock.version);
    assert_ok(mircuda_device_count(&count));
    assert_int_equal(count, 2);
    struct mircuda_device_info info = {sizeof info};
    assert_ok(mircuda_device_query(1, &info));
    assert_int_equal(mock.live[MOCK_CONTEXT], 0);

    assert_string_equal(info.name, "Mock GPU 1");
    assert_int_equal(info.ordinal, 1);
    assert_int_equal(info.architecture, 90);
    assert_int_equal(info.multiprocessors, 132);
    assert_int_equal(info.shared_bytes, 227 << 10);
    assert_int_equal(info.total_bytes, 80LL << 30);
    assert_int_equal(info.bytes_per_second / 1000000000, 3352); // the H100's data sheet
    assert_true(info.has_pools && !info.integrated);
    assert_refused(mircuda_device_query(2, &info), MIRCUDA_ERROR_NO_DEVICE, "no GPU 2");
    assert_refused(mircuda_device_query(-1, &info), MIRCUDA_ERROR_NO_DEVICE, "no GPU -1");
}

static void a_query_fills_what_struct_size_admits(void **state)
{
    (void)state;
    struct {
        struct mircuda_device_info info;
        int64_t later_field;
    } newer = {{sizeof newer}, .later_field = -1};
    assert_ok(mircuda_device_query(0, &newer.info));
    assert_int_equal(newer.info.struct_size, sizeof newer);
    assert_int_equal(newer.later_field, 0);

    struct mircuda_device_info older = {offsetof(struct mircuda_device_info, name), .name = "mine"};
    assert_ok(mircuda_device_query(0, &older));
    assert_int_equal(older.multiprocessors, 132);
    assert_string_equal(older.name, "mine");
}

static void *current_context(void)
{
    void *context;
    assert_ok(CU(CtxGetCurrent, &context));
    return context;
}

static void the_callers_context_is_restored(void **state)
{
    (void)state;
    mircuda_device *other;
    assert_ok(mircuda_device_open(mircuda_device_params(.ordinal = 1), &other));
    assert_null(current_context());

    // The mock refuses the stream of GPU 0 in any other context.
    void *const contexts[] = {other->context, device->context}, *popped;
    for (size_t i = 0; i < COUNT_OF(contexts); i++) {
        assert_ok(CU(CtxPushCurrent, contexts[i]));
        assert_ok(mircuda_stream_synchronize(device, stream));
        assert_ptr_equal(current_context(), contexts[i]);
        mock.fail_call = 1;
        assert_refused(mircuda_stream_synchronize(device, stream), MIRCUDA_ERROR_MEMORY,
                       "cuStreamSynchronize failed: out of memory (2)");
        assert_ptr_equal(current_context(), contexts[i]);
        assert_ok(CU(CtxPopCurrent, &popped));
        assert_null(current_context());
    }
    mircuda_device_close(other);
}

static void only_a_lasting_error_asks_for_a_restart(void **state)
{
    (void)state;
    enum { ILLEGAL_ADDRESS = 700, OUT_OF_RESOURCES = 701 };
    assert_refused(mc_driver_status("cuCall", ILLEGAL_ADDRESS), MIRCUDA_ERROR_DRIVER,
                   "must be restarted");
    assert_refused(mc_driver_status("cuCall", OUT_OF_RESOURCES), MIRCUDA_ERROR_DRIVER, "(701)");
    assert_null(strstr(mircuda_last_error(), "restarted"));
}

static mircuda_status synchronize(void *unused, int index)
{
    (void)unused, (void)index;
    return mircuda_stream_synchronize(device, stream);
}

static void new_threads_need_no_context(void **state)
{
    (void)state;
    assert_ok(mc_parallel_for(100, synchronize, NULL));
    assert_int_equal(mock.synchronizations, 100);
}

static void objects_keep_their_device_alive(void **state)
{
    (void)state;
    mircuda_device *other;
    mircuda_buffer *buffer;
    int64_t before, after;
    assert_ok(mircuda_device_open(mircuda_device_params(.ordinal = 1), &other));
    assert_ok(mircuda_device_free_bytes(other, &before));
    assert_ok(mircuda_buffer_create(other, mircuda_buffer_params(MIRCUDA_F32, 1000), &buffer));
    assert_ok(mircuda_device_free_bytes(other, &after));
    assert_int_equal(before - after, 4000);
    mircuda_device_close(other);
    assert_int_equal(mock.live[MOCK_CONTEXT], 2);
    mircuda_buffer_release(buffer);
    assert_int_equal(mock.live[MOCK_CONTEXT], 1);
}

static void described_devices_need_no_driver_and_run_nothing(void **state)
{
    (void)state;
    static const int shared_kib[][2] = {{80, 163}, {86, 99},   {87, 163}, {89, 99},
                                        {90, 227}, {100, 227}, {120, 99}};
    const int calls = mock.calls;
    mircuda_device *described;
    for (size_t i = 0; i < COUNT_OF(shared_kib); i++) {
        assert_ok(mircuda_device_open(mircuda_device_params(.architecture = shared_kib[i][0]),
                                      &described));
        const struct mircuda_device_info *info = mircuda_device_get_info(described);
        assert_int_equal(info->ordinal, -1);
        assert_int_equal(info->shared_bytes, shared_kib[i][1] << 10);
        void *none;
        assert_refused(mircuda_stream_create(described, &none), MIRCUDA_ERROR_ARGUMENT,
                       "expected a GPU, got a described sm_");
        mircuda_device_close(described);
    }
    assert_refused(mircuda_device_open(mircuda_device_params(.architecture = 75), &described),
                   MIRCUDA_ERROR_ARGUMENT, "expected 80 or later");
    assert_null(described);
    assert_int_equal(mock.calls, calls);
}

static void switches_come_from_params_or_the_environment(void **state)
{
    (void)state;
    static const struct {
        struct mircuda_device_params params;
        const char *variable;
        int features;
        bool chaining, cache_only;
    } cases[] = {
        {{sizeof cases->params, .cache_only = true}, "MIRCUDA_CACHE_ONLY", 90, true, true},
        {{sizeof cases->params, .no_chaining = true}, "MIRCUDA_NO_CHAINING", 90, false, false},
        {{sizeof cases->params, .portable = true}, "MIRCUDA_PORTABLE", 80, false, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mircuda_device *on[2], *off;
        setenv(cases[i].variable, "1", 1);
        assert_ok(mircuda_device_open(NULL, &on[0]));
        setenv(cases[i].variable, "0", 1);
        assert_ok(mircuda_device_open(&cases[i].params, &on[1]));
        assert_ok(mircuda_device_open(NULL, &off));
        assert_true(off->features == 90 && off->chaining && !off->cache_only);
        mircuda_device_close(off);
        for (size_t j = 0; j < COUNT_OF(on); j++) {
            assert_int_equal(on[j]->features, cases[i].features);
            assert_int_equal(on[j]->chaining, cases[i].chaining);
            assert_int_equal(on[j]->cache_only, cases[i].cache_only);
            mircuda_device_close(on[j]);
        }
    }
}

static void missing_arguments_are_named(void **state)
{
    (void)state;
    int64_t bytes;
    void *data;
    float milliseconds;
    mircuda_event *event;
    mircuda_graph *graph;
    mircuda_buffer *buffer;
#define assert_missing(call, name) assert_refused(call, MIRCUDA_ERROR_ARGUMENT, name ": expected")
    assert_missing(mircuda_driver_version(NULL), "version");
    assert_missing(mircuda_device_count(NULL), "count");
    assert_missing(mircuda_device_query(0, NULL), "info");
    assert_missing(mircuda_device_open(NULL, NULL), "device");
    assert_missing(mircuda_device_free_bytes(NULL, &bytes), "device");
    assert_missing(mircuda_stream_create(device, NULL), "stream");
    assert_missing(mircuda_stream_wait(stream, NULL), "event");
    assert_missing(mircuda_event_create(NULL, false, &event), "device");
    assert_missing(mircuda_event_record(NULL, stream), "event");
    assert_missing(mircuda_event_elapsed(NULL, NULL, &milliseconds), "start");
    assert_missing(mircuda_graph_capture(device, NULL, &graph), "params");
    assert_missing(mircuda_graph_launch(NULL), "graph");
    assert_missing(mircuda_buffer_create(device, NULL, &buffer), "params");
    assert_missing(mircuda_buffer_view(NULL, 0, MIRCUDA_U8, 1, &buffer), "buffer");
    assert_missing(mircuda_buffer_upload(NULL, NULL), "buffer");
    assert_missing(mircuda_pinned_access(NULL, &data), "pinned");
    assert_missing(mircuda_pool_usage(device, NULL, NULL), "reserved_bytes");
}

static void destructors_and_getters_accept_null(void **state)
{
    (void)state;
    const int calls = mock.calls;
    mircuda_device_close(NULL);
    mircuda_stream_destroy(device, NULL);
    mircuda_event_destroy(NULL);
    mircuda_graph_destroy(NULL);
    mircuda_buffer_release(mircuda_buffer_retain(NULL));
    mircuda_pinned_destroy(NULL);
    assert_int_equal(mock.calls, calls);
    assert_null(mircuda_device_get_info(NULL));
    assert_null(mircuda_buffer_data(NULL));
    assert_int_equal(mircuda_buffer_count(NULL), 0);
    assert_int_equal(mircuda_buffer_dtype(NULL), MIRCUDA_DTYPE_NONE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(queries_create_no_context),
        cmocka_unit_test(a_query_fills_what_struct_size_admits),
        mock_test(the_callers_context_is_restored),
        mock_test(only_a_lasting_error_asks_for_a_restart),
        mock_test(new_threads_need_no_context),
        mock_test(objects_keep_their_device_alive),
        mock_test(described_devices_need_no_driver_and_run_nothing),
        mock_test(switches_come_from_params_or_the_environment),
        mock_test(missing_arguments_are_named),
        mock_test(destructors_and_getters_accept_null),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
