// Errors, logging, element types, growable structs and the thread pool.
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "runtime/error.h"
#include "runtime/parallel.h"
#include "support/testing.h"

static void unknown_types_have_no_size(void **state)
{
    (void)state;
    assert_int_equal(mircuda_dtype_size(MIRCUDA_BF16), 2);
    assert_string_equal(mircuda_dtype_name(MIRCUDA_F8_E4M3), "F8_E4M3");
    for (mircuda_dtype dtype = -1; dtype <= MIRCUDA_DTYPE_COUNT; dtype++) {
        const bool known = dtype > MIRCUDA_DTYPE_NONE && dtype < MIRCUDA_DTYPE_COUNT;
        assert_int_equal(mircuda_dtype_size(dtype) > 0, known);
        assert_int_equal(strcmp(mircuda_dtype_name(dtype), "none") != 0, known);
    }
}

static void *fail_elsewhere(void *unused)
{
    mc_set_error("another thread's");
    return unused;
}

static void each_thread_keeps_its_own_message(void **state)
{
    (void)state;
    mc_set_error("bits: got %d", 7);
    mc_prefix_error("layer %s", "up");
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, fail_elsewhere, NULL), 0);
    pthread_join(thread, NULL);
    assert_string_equal(mircuda_last_error(), "layer up: bits: got 7");
}

static void keep_line(void *line, mircuda_log_level level, const char *message)
{
    snprintf(line, 32, "%d %s", level, message);
}

static void the_log_goes_to_its_callback_or_nowhere(void **state)
{
    (void)state;
    char line[32] = "";
    mircuda_set_log(keep_line, line);
    mc_log(MIRCUDA_LOG_WARNING, "heard %d", 5);
    mircuda_set_log(NULL, NULL);
    mc_log(MIRCUDA_LOG_INFO, "dropped");
    assert_string_equal(line, "1 heard 5");
}

static void params_of_older_and_newer_headers_are_read(void **state)
{
    (void)state;
    struct {
        struct mircuda_device_params params;
        int64_t later_field;
    } newer = {{sizeof newer, .architecture = 90, .portable = true}};
    mircuda_device *device;
    assert_ok(mircuda_device_open(&newer.params, &device));
    assert_int_equal(mircuda_device_get_info(device)->shared_bytes, 99 << 10);
    mircuda_device_close(device);

    newer.later_field = 1;
    assert_refused(mircuda_device_open(&newer.params, &device), MIRCUDA_ERROR_UNSUPPORTED,
                   "sets a field that mircuda");

    newer.params.struct_size = offsetof(struct mircuda_device_params, cache_dir);
    assert_ok(mircuda_device_open(&newer.params, &device));
    assert_int_equal(mircuda_device_get_info(device)->shared_bytes, 227 << 10);
    mircuda_device_close(device);

    newer.params.struct_size = 0;
    assert_refused(mircuda_device_open(&newer.params, &device), MIRCUDA_ERROR_ARGUMENT,
                   "expected struct_size");
}

enum { JOBS = 1000, FAILING_JOB = 3 };

static mircuda_status count_run(void *runs, int index)
{
    ((atomic_int *)runs)[index]++;
    return MIRCUDA_OK;
}

static mircuda_status fail_one(void *unused, int index)
{
    (void)unused;
    return index == FAILING_JOB ? FAIL(MIRCUDA_ERROR_FILE, "job %d", index) : MIRCUDA_OK;
}

static void parallel_jobs_run_once_and_hand_back_their_failure(void **state)
{
    (void)state;
    static atomic_int runs[JOBS];
    assert_ok(mc_parallel_for(0, count_run, runs));
    assert_ok(mc_parallel_for(JOBS, count_run, runs));
    for (int i = 0; i < JOBS; i++)
        assert_int_equal(runs[i], 1);
    assert_refused(mc_parallel_for(JOBS, fail_one, NULL), MIRCUDA_ERROR_FILE, "job 3");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(unknown_types_have_no_size),
        cmocka_unit_test(each_thread_keeps_its_own_message),
        cmocka_unit_test(the_log_goes_to_its_callback_or_nowhere),
        cmocka_unit_test(params_of_older_and_newer_headers_are_read),
        cmocka_unit_test(parallel_jobs_run_once_and_hand_back_their_failure),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
