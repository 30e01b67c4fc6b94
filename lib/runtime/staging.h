// Brings ordinary host memory, such as a mapped checkpoint, to the GPU at close to the bus's rate.
#ifndef MC_STAGING_H
#define MC_STAGING_H

#include "runtime/device.h"

struct mc_upload {
    const void *from; // NULL only reserves the room
    size_t bytes;
    void *to; // set by mc_staging_begin()
};

// Copies the uploads into the device's staging memory, in order on `stream`. On success that memory
// is the caller's until mc_staging_end(), which first waits for the stream.
mircuda_status mc_staging_begin(mircuda_device *device, struct mc_upload *uploads, int count,
                                void *stream);
mircuda_status mc_staging_end(mircuda_device *device, void *stream);

// Frees the GPU memory, and ends the threads, that are kept for the next upload.
void mc_staging_trim(mircuda_device *device);

#endif
