// The gate of the gpu suite.
#ifndef MC_TEST_GPU_H
#define MC_TEST_GPU_H

#include <stdlib.h>

#include "support/testing.h"

// Call it first in every test. Without a GPU the test skips, or fails if MIRCUDA_REQUIRE_GPU=1.
static inline void require_gpu(void)
{
    int32_t count = 0;
    const mircuda_status status = mircuda_device_count(&count);
    if (!status && count > 0)
        return;
    const char *required = getenv("MIRCUDA_REQUIRE_GPU");
    if (required && !strcmp(required, "1"))
        stop_test("MIRCUDA_REQUIRE_GPU=1, but: %s", status ? mircuda_last_error() : "no GPU found");
    skip();
    __builtin_unreachable();
}

#endif
