// cmocka, and the assertions that every suite needs.
#ifndef MC_TESTING_H
#define MC_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "mircuda/mircuda.h"

// cmocka does not mark its failure as final, and the static analyzer would go on past it.
#define stop_test(...)                                                                             \
    do {                                                                                           \
        fail_msg(__VA_ARGS__);                                                                     \
        __builtin_unreachable();                                                                   \
    } while (0)

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if (call)                                                                                  \
            stop_test("%s: %s", #call, mircuda_last_error());                                      \
    } while (0)

// The call fails with `status`, and its message contains `words`.
#define assert_refused(call, status, words)                                                        \
    do {                                                                                           \
        const mircuda_status refusal = (call);                                                     \
        if (refusal != (status) || !strstr(mircuda_last_error(), words))                           \
            stop_test("%s: expected status %d and \"%s\", got %d and \"%s\"", #call, status,       \
                      words, refusal, refusal ? mircuda_last_error() : "");                        \
    } while (0)

#endif
