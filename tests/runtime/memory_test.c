// Buffers, views, pinned memory and the pool.
#include "buffers.h"
#include "runtime/numbers.h"

static void buffers_are_zeroed_written_and_read(void **state)
{
    (void)state;
    mircuda_buffer *buffer;
    int16_t values[3] = {1, 1, 1};
    assert_ok(mircuda_buffer_create(
        device, mircuda_buffer_params(MIRCUDA_I16, 3, stream, .zeroed = true), &buffer));
    assert_int_equal(mircuda_buffer_count(buffer), 3);
    assert_int_equal(mircuda_buffer_dtype(buffer), MIRCUDA_I16);
    assert_ok(mircuda_buffer_read(buffer, values, sizeof values));
    assert_false(values[0] || values[1] || values[2]);
    const int16_t written[] = {7, -8, 9};
    assert_ok(mircuda_buffer_write(buffer, written, sizeof written));
    assert_ok(mircuda_buffer_read(buffer, values, sizeof values));
    assert_memory_equal(values, written, sizeof written);
    assert_refused(mircuda_buffer_read(buffer, values, 4), MIRCUDA_ERROR_ARGUMENT, "6 and 4 bytes");
    assert_refused(mircuda_buffer_write(buffer, NULL, 6), MIRCUDA_ERROR_ARGUMENT, "from: expected");
    mircuda_buffer_release(buffer);
}

static void impossible_buffers_are_refused(void **state)
{
    (void)state;
    static const struct {
        int64_t count;
        mircuda_dtype dtype;
        mircuda_status status;
        const char *words;
    } cases[] = {
        {1, MIRCUDA_DTYPE_NONE, MIRCUDA_ERROR_ARGUMENT, "dtype: expected an element type, got 0"},
        {1, MIRCUDA_DTYPE_COUNT, MIRCUDA_ERROR_ARGUMENT, "dtype: expected"},
        {0, MIRCUDA_F32, MIRCUDA_ERROR_ARGUMENT, "count: expected at least 1, got 0"},
        {-1, MIRCUDA_F32, MIRCUDA_ERROR_ARGUMENT, "count: expected at least 1, got -1"},
        {1LL << 61, MIRCUDA_F32, MIRCUDA_ERROR_ARGUMENT, "overflows"},
        {1LL << 61, MIRCUDA_F64, MIRCUDA_ERROR_ARGUMENT, "overflows"},
        {1LL << 40, MIRCUDA_U8, MIRCUDA_ERROR_MEMORY, "allocating 1099511627776 bytes on GPU 0"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mircuda_buffer *buffer;
        assert_refused(mircuda_buffer_create(
                           device, mircuda_buffer_params(cases[i].dtype, cases[i].count), &buffer),
                       cases[i].status, cases[i].words);
        assert_null(buffer);
    }
}

static void views_share_and_keep_the_allocation(void **state)
{
    (void)state;
    mircuda_buffer *whole = text_buffer(stream, "abcdefg"), *pairs, *tail;
    assert_ok(mircuda_buffer_view(whole, 2, MIRCUDA_U16, 3, &pairs));
    assert_ok(mircuda_buffer_view(pairs, 1, MIRCUDA_U8, 4, &tail));
    assert_ptr_equal(mircuda_buffer_data(tail), (char *)mircuda_buffer_data(whole) + 4);
    assert_int_equal(mircuda_buffer_count(pairs), 3);
    assert_ptr_equal(mircuda_buffer_retain(tail), tail);
    mircuda_buffer_release(whole);
    mircuda_buffer_release(pairs);
    mircuda_buffer_release(tail);
    assert_int_equal(mock.live[MOCK_MEMORY], 1);
    assert_holds(tail, "efg");
    mircuda_buffer_release(tail);
    assert_int_equal(mock.live[MOCK_MEMORY], 0);
}

static void a_view_must_fit_and_be_aligned(void **state)
{
    (void)state;
    static const struct {
        int64_t first, count;
        const char *words;
    } cases[] = {
        {-1, 1, "first: expected 0 to 7, got -1"},  {8, 1, "first: expected 0 to 7, got 8"},
        {0, 0, "count: expected at least 1"},       {4, 2, "needs 8 bytes and 4 are left"},
        {2, 1, "element 2 is not aligned for F32"}, {0, INT64_MAX, "overflows"},
    };
    mircuda_buffer *whole = text_buffer(stream, "abcdefg"), *view;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refused(
            mircuda_buffer_view(whole, cases[i].first, MIRCUDA_F32, cases[i].count, &view),
            MIRCUDA_ERROR_ARGUMENT, cases[i].words);
    mircuda_buffer_release(whole);
}

static void copies_need_one_stream_equal_lengths_and_no_overlap(void **state)
{
    (void)state;
    mircuda_buffer *whole = text_buffer(stream, "abcdefg"), *foreign = text_buffer(NULL, "ABCDEFG");
    mircuda_buffer *from[4]; // three bytes from each of the first four
    for (int i = 0; i < 4; i++)
        assert_ok(mircuda_buffer_view(whole, i, MIRCUDA_U8, 3, &from[i]));
    assert_refused(mircuda_buffer_copy(whole, foreign), MIRCUDA_ERROR_ARGUMENT, "streams");
    assert_refused(mircuda_buffer_copy(from[0], from[2]), MIRCUDA_ERROR_ARGUMENT, "overlapping");
    assert_refused(mircuda_buffer_copy(from[2], from[0]), MIRCUDA_ERROR_ARGUMENT, "overlapping");
    mircuda_buffer *longer = text_buffer(stream, "1234567");
    assert_refused(mircuda_buffer_copy(from[0], longer), MIRCUDA_ERROR_ARGUMENT, "3 and 8 bytes");
    assert_ok(mircuda_buffer_copy(from[0], from[3]));
    assert_ok(mircuda_stream_synchronize(device, stream));
    assert_holds(whole, "defdefg");
    mircuda_buffer *const all[] = {whole, foreign, longer, from[0], from[1], from[2], from[3]};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        mircuda_buffer_release(all[i]);
}

static void pinned_memory_starts_zeroed_and_must_match(void **state)
{
    (void)state;
    mircuda_device *other;
    mircuda_pinned *pinned, *foreign;
    mircuda_buffer *buffer = text_buffer(stream, "abcdefg");
    assert_refused(mircuda_pinned_create(device, 0, &pinned), MIRCUDA_ERROR_ARGUMENT, "at least 1");
    assert_ok(mircuda_pinned_create(device, 4, &pinned));
    assert_memory_equal(pinned_data(pinned), "\0\0\0", 4);
    assert_refused(mircuda_buffer_upload(buffer, pinned), MIRCUDA_ERROR_ARGUMENT, "8 and 4 bytes");

    assert_ok(mircuda_device_open(mircuda_device_params(.ordinal = 1), &other));
    assert_ok(mircuda_pinned_create(other, TEXT_BYTES, &foreign));
    assert_refused(mircuda_buffer_download(buffer, foreign), MIRCUDA_ERROR_ARGUMENT,
                   "expected memory of GPU 0, got that of GPU 1");
    mircuda_device_close(other);
    mircuda_pinned_destroy(foreign);
    mircuda_pinned_destroy(pinned);
    mircuda_buffer_release(buffer);
}

static void access_waits_for_transfers_on_every_stream(void **state)
{
    (void)state;
    mircuda_buffer *first = text_buffer(stream, "earlier"), *second = text_buffer(NULL, "fetched");
    mircuda_pinned *pinned = pinned_text("shipped");
    assert_ok(mircuda_buffer_upload(first, pinned));
    assert_ok(mircuda_buffer_download(second, pinned));
    assert_holds(first, "earlier");
    assert_string_equal(pinned_data(pinned), "fetched");
    assert_holds(first, "shipped");
    mircuda_pinned_destroy(pinned);
    mircuda_buffer_release(first);
    mircuda_buffer_release(second);
}

struct upload {
    mircuda_buffer *to;
    mircuda_pinned *from;
};

static mircuda_status enqueue_upload(void *user, void *on)
{
    (void)on;
    const struct upload *upload = user;
    return mircuda_buffer_upload(upload->to, upload->from);
}

static void a_transfer_can_be_captured(void **state)
{
    (void)state;
    struct upload upload = {text_buffer(stream, "earlier"), pinned_text("capture")};
    mircuda_graph *graph;
    assert_ok(mircuda_graph_capture(
        device, mircuda_graph_params(0, stream, enqueue_upload, &upload), &graph));
    memcpy(pinned_data(upload.from), "replay!", TEXT_BYTES);
    assert_ok(mircuda_graph_launch(graph));
    assert_ok(mircuda_stream_synchronize(device, stream));
    assert_holds(upload.to, "replay!");
    mircuda_graph_destroy(graph);
    mircuda_pinned_destroy(upload.from);
    mircuda_buffer_release(upload.to);
}

static void assert_pool(uint64_t expected_reserved, uint64_t expected_used)
{
    uint64_t reserved, used;
    assert_ok(mircuda_pool_usage(device, &reserved, &used));
    assert_int_equal(reserved, expected_reserved);
    assert_int_equal(used, expected_used);
}

static void the_pool_keeps_its_threshold_until_trimmed(void **state)
{
    (void)state;
    mircuda_buffer *buffer;
    assert_ok(mircuda_pool_set_threshold(device, 3000));
    assert_ok(mircuda_buffer_create(device, mircuda_buffer_params(MIRCUDA_F32, 1000), &buffer));
    assert_pool(4000, 4000);
    mircuda_buffer_release(buffer);
    assert_pool(3000, 0);
    assert_ok(mircuda_pool_trim(device, 1000));
    assert_pool(1000, 0);
}

static void buffers_work_without_pools(void **state)
{
    (void)state;
    mircuda_device *plain;
    mircuda_buffer *buffer;
    mock.no_pools = true;
    assert_ok(mircuda_device_open(NULL, &plain));
    assert_ok(mircuda_buffer_create(
        plain, mircuda_buffer_params(MIRCUDA_U8, TEXT_BYTES, .from = "no pool"), &buffer));
    assert_holds(buffer, "no pool");
    assert_refused(mircuda_pool_set_threshold(plain, 1), MIRCUDA_ERROR_UNSUPPORTED,
                   "no memory pool");
    assert_ok(mircuda_pool_trim(plain, 0));
    mircuda_buffer_release(buffer);
    mircuda_device_close(plain);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(buffers_are_zeroed_written_and_read),
        mock_test(impossible_buffers_are_refused),
        mock_test(views_share_and_keep_the_allocation),
        mock_test(a_view_must_fit_and_be_aligned),
        mock_test(copies_need_one_stream_equal_lengths_and_no_overlap),
        mock_test(pinned_memory_starts_zeroed_and_must_match),
        mock_test(access_waits_for_transfers_on_every_stream),
        mock_test(a_transfer_can_be_captured),
        mock_test(the_pool_keeps_its_threshold_until_trimmed),
        mock_test(buffers_work_without_pools),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
