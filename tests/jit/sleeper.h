// A kernel that holds a few multiprocessors until the host wakes it, or until it gives up.
#ifndef MC_TEST_SLEEPER_H
#define MC_TEST_SLEEPER_H

#include <unistd.h>

#include "mircuda/mircuda.h"
#include "runtime/error.h"

enum { SLEEPER_BLOCKS = 4, SLEEPER_SECONDS = 3 };

// The flags are in host memory. `sleeping` has one for each block.
MIRCUDA_EXPORT(doze, volatile int *woken; volatile int *sleeping; long long nanoseconds;)

#define SLEEPER_SOURCE                                                                             \
    "__device__ long long now() {\n"                                                               \
    "    long long time;\n"                                                                        \
    "    asm volatile(\"mov.u64 %0, %%globaltimer;\" : \"=l\"(time));\n"                           \
    "    return time;\n"                                                                           \
    "}\n"                                                                                          \
    "extern \"C\" __global__ void doze(doze_args args) {\n"                                        \
    "    if (threadIdx.x == 0) {\n"                                                                \
    "        args.sleeping[blockIdx.x] = 1;\n"                                                     \
    "        __threadfence_system();\n"                                                            \
    "        for (const long long start = now(); !*args.woken && now() - start < "                 \
    "args.nanoseconds;)\n"                                                                         \
    "            asm volatile(\"nanosleep.u32 10000;\");\n"                                        \
    "        args.sleeping[blockIdx.x] = 0;\n"                                                     \
    "        __threadfence_system();\n"                                                            \
    "    }\n"                                                                                      \
    "    __syncthreads();\n"                                                                       \
    "}\n"

struct sleeper {
    mircuda_device *device;
    void *stream;
    mircuda_pinned *pinned;
    volatile int *flags; // one for each block, then the host's
};

static inline bool sleeper_sleeps(const struct sleeper *sleeper)
{
    for (int i = 0; i < SLEEPER_BLOCKS; i++)
        if (!sleeper->flags[i])
            return false;
    return true;
}

// Waits up to a second for the blocks to start. End the sleeper after a failure too.
static inline mircuda_status sleeper_begin(struct sleeper *sleeper, mircuda_device *device)
{
    *sleeper = (struct sleeper){device};
    struct doze_kernel kernel;
    void *flags;
    TRY(doze_load(device, mircuda_kernel_params(.source = {"doze.cu", SLEEPER_SOURCE}), &kernel));
    TRY(mircuda_stream_create(device, &sleeper->stream));
    TRY(mircuda_pinned_create(device, (SLEEPER_BLOCKS + 1) * sizeof(int), &sleeper->pinned));
    TRY(mircuda_pinned_access(sleeper->pinned, &flags));
    sleeper->flags = flags;
    TRY(doze_launch(kernel,
                    mircuda_launch({SLEEPER_BLOCKS}, {1024},
                                   .shared_bytes = mircuda_device_get_info(device)->shared_bytes,
                                   .stream = sleeper->stream),
                    (struct doze_args){sleeper->flags + SLEEPER_BLOCKS, sleeper->flags,
                                       SLEEPER_SECONDS * 1000000000LL}));
    for (int i = 0; i < 1000 && !sleeper_sleeps(sleeper); i++)
        usleep(1000);
    return MIRCUDA_OK;
}

static inline void sleeper_end(struct sleeper *sleeper)
{
    if (sleeper->flags) {
        sleeper->flags[SLEEPER_BLOCKS] = 1;
        mircuda_stream_synchronize(sleeper->device, sleeper->stream);
    }
    mircuda_pinned_destroy(sleeper->pinned);
    mircuda_stream_destroy(sleeper->device, sleeper->stream);
}

#endif
