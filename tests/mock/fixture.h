// Set-up and tear-down for tests that run against the mock driver.
#ifndef MC_MOCK_FIXTURE_H
#define MC_MOCK_FIXTURE_H

#include "mock/mock.h"
#include "support/testing.h"

// GPU 0 and a stream on it, open during each mock_test().
static mircuda_device *device;
static void *stream;

static inline int open_mock(void **state)
{
    (void)state;
    assert_ok(mircuda_device_open(NULL, &device));
    assert_ok(mircuda_stream_create(device, &stream));
    return 0;
}

// Also fails the test if it leaked anything or broke a rule of the driver.
static inline int close_mock(void **state)
{
    (void)state;
    mircuda_stream_destroy(device, stream);
    mircuda_device_close(device);
    const int leaked = mock_live_total(), misuses = mock.misuses;
    mock = (struct mock_driver){
        .version = mock.version, .gpus = 2, .arch = 90, .initialized = mock.initialized};
    assert_int_equal(leaked, 0);
    assert_int_equal(misuses, 0);
    return 0;
}

#define mock_test(name) cmocka_unit_test_setup_teardown(name, open_mock, close_mock)

// Makes `change` to a copy of `good`, named `bad`. Then `call` must refuse it, and launch nothing.
#define REFUSED_WITH(call, words, change)                                                          \
    do {                                                                                           \
        __typeof__(good) bad = good;                                                               \
        (change);                                                                                  \
        const int launches = mock.launches;                                                        \
        assert_refused(call, MIRCUDA_ERROR_ARGUMENT, words);                                       \
        assert_int_equal(mock.launches, launches);                                                 \
    } while (0)

#endif
