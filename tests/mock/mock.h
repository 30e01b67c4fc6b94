// Controls and records of the mock libcuda.so.1, which has two GPUs like the H100.
//
// Device memory is host memory. Copies and fills wait in their stream's queue until something
// synchronizes with them, so a missing wait shows as stale data. Kernels are checked and recorded,
// and never run. A program that does not link the mock can set MOCK_CUDA_VERSION, MOCK_CUDA_GPUS,
// MOCK_CUDA_ARCH and MOCK_CUDA_UNEVEN instead of the fields of those names.
#ifndef MC_MOCK_H
#define MC_MOCK_H

#include <stdbool.h>
#include <stddef.h>

enum mock_kind {
    MOCK_STREAM,
    MOCK_EVENT,
    MOCK_GRAPH,
    MOCK_EXECUTABLE,
    MOCK_MEMORY,
    MOCK_PINNED,
    MOCK_MODULE,
    MOCK_CONTEXT, // references to primary contexts
    MOCK_KINDS
};

struct mock_launch {
    char symbol[64];
    unsigned grid[3], block[3], shared_bytes;
    unsigned cluster; // 1 for none
    bool chained, captured;
    void *stream;
    int gpu;
};

struct mock_driver {
    int version, gpus, arch; // the version is read once per process; 0 is the toolkit's stub
    bool no_pools, no_memory_rate, streams_are_green;
    bool uneven; // the time of a kernel follows, in no sensible way, from the shape of its launch

    // Nonzero fails the n-th call from now, as out of memory. With a name ("CtxPushCurrent") only
    // that function counts. Without, releases and the thread's context and capture mode are spared,
    // as nothing can be cleaned up without them.
    int fail_call;
    const char *fail_name;

    // Runs under the mock's lock: it may copy what it sees, but not assert or call the driver.
    void (*on_launch)(const struct mock_launch *launch, const void *args);

    int live[MOCK_KINDS];
    int calls, synchronizations, launches;
    struct mock_launch last_launch;
    int capture_mode; // of the latest capture
    bool initialized;

    // Calls that broke a rule of the driver, each also described on standard error. Clean-up code
    // drops the error that they return.
    int misuses;
};
extern struct mock_driver mock;

// Live objects of all kinds.
int mock_live_total(void);

#endif
