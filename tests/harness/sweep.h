// Compares and fills GPU memory on the GPU, where the host would be too slow.
#ifndef TEST_SWEEP_H
#define TEST_SWEEP_H

#include "mircuda/jit.h"
#include "verify/trial.h"

// Byte i of `data` is compared with byte i % period of `expected`, and then replaced by that of
// `refill`. Either may be NULL. The last two fields count over all launches.
#define SPAN_FIELDS                                                                                \
    char *data;                                                                                    \
    const char *expected;                                                                          \
    const char *refill;                                                                            \
    unsigned long long bytes;                                                                      \
    unsigned long long period;                                                                     \
    unsigned long long differences;                                                                \
    unsigned long long visits;

struct span {
    SPAN_FIELDS
};

struct sweep {
    const mircuda_kernel *kernel;
    mircuda_buffer *table;
    struct mircuda_launch launch;
};

// Close the sweep after a failure too.
mircuda_status sweep_open(struct sweep *sweep, mircuda_device *device, void *stream,
                          const struct span *spans, int count);
mircuda_status sweep_launch(const struct sweep *sweep);
mircuda_status sweep_read(const struct sweep *sweep, struct span *spans); // waits for the stream
void sweep_close(struct sweep *sweep);

// All four, for one span.
mircuda_status sweep_once(mircuda_device *device, void *stream, struct span *span);

#endif
