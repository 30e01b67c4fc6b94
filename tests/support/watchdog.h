// For tests whose failure is a hang, which no thread can leave once the GPU holds it.
#ifndef MC_TEST_WATCHDOG_H
#define MC_TEST_WATCHDOG_H

#include <signal.h>
#include <unistd.h>

#include "support/testing.h"

// Enough to compile the test's kernels on a few cores.
enum { WATCHDOG_SECONDS = 120 };

static inline void bail_out(int signal_number)
{
    (void)signal_number;
    static const char line[] = "Bail out! The next test hangs.\n";
    _exit(write(STDOUT_FILENO, line, sizeof line - 1) > 0 ? 1 : 2);
}

static inline int start_watchdog(void **state)
{
    (void)state;
    signal(SIGALRM, bail_out);
    alarm(WATCHDOG_SECONDS);
    return 0;
}

static inline int stop_watchdog(void **state)
{
    (void)state;
    alarm(0);
    return 0;
}

#define watched_test(name) cmocka_unit_test_setup_teardown(name, start_watchdog, stop_watchdog)

#endif
