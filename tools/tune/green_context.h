// A green context: a stream whose kernels run on only some of the multiprocessors. So do those of a
// graph that is captured from it.
#ifndef TUNE_GREEN_CONTEXT_H
#define TUNE_GREEN_CONTEXT_H

#include "mircuda/device.h"

struct green_context {
    mircuda_device *device;
    void *context, *stream;
    int multiprocessors; // as the driver says
};

// They came with CUDA 12.4, and their streams with 12.5.
bool has_green_contexts(void);

// The driver rounds the count up: on Hopper to 8 `with_clusters`, and else to 2. Close the context
// after a failure too.
mircuda_status green_context_open(struct green_context *green, mircuda_device *device,
                                  int multiprocessors, bool with_clusters);
void green_context_close(struct green_context *green);

// Those on which a graph of the stream really runs.
mircuda_status count_multiprocessors(mircuda_device *device, void *stream, int *count);

#endif
