#ifndef MC_DEVICE_H
#define MC_DEVICE_H

#include <pthread.h>
#include <stdatomic.h>

#include "mircuda/device.h"
#include "runtime/driver.h"

// State that a higher layer keeps per device, and that goes when the device does.
struct mc_attachment {
    void *state;
    void (*destroy)(mircuda_device *device, void *state);
};

struct mircuda_device {
    struct mircuda_device_info info;
    int features;    // the architecture whose instructions kernels use
    int block_bytes; // the shared memory that a block could have, were the card not acting older
    bool chaining, cache_only;
    char *cache_dir; // as given, or NULL

    int handle;
    void *context; // NULL for a described device
    void *pool;    // the default pool, or NULL where there are none
    atomic_int references;

    pthread_mutex_t lock; // guards the attachments and the kernel cache
    struct mc_attachment kernels, staging;
};

mircuda_device *mc_device_retain(mircuda_device *device);

// Fails for NULL and for a described device.
mircuda_status mc_require_gpu(const mircuda_device *device);

// For work that a graph cannot hold. The refusal leaves the capture valid.
mircuda_status mc_require_uncaptured(const mircuda_device *device, void *stream);

// Whether the stream is a green context's, which has only some of the multiprocessors.
mircuda_status mc_is_confined(const mircuda_device *device, void *stream, bool *confined);

// Entering makes the device's context current, and leaving restores the caller's.
// `relax` also lifts, for that long, the ban that a stream capture puts on other work.
bool mc_enter(const mircuda_device *device, bool relax);
mircuda_status mc_leave(const char *function, cu_result result);

// A driver call in the context of a device that has a GPU. It spoils no capture of another stream,
// not even one in global mode, which PyTorch uses and which binds every thread.
#define CU_ON(device, function, ...)                                                               \
    mc_leave("cu" #function, mc_enter(device, true) ? mc_cu.function(__VA_ARGS__) : CU_SUCCESS)

// The same in two calls less, for what no capture bans.
#define CU_CAPTURABLE(device, function, ...)                                                       \
    mc_leave("cu" #function, mc_enter(device, false) ? mc_cu.function(__VA_ARGS__) : CU_SUCCESS)

// As CU_ON for clean-up, which has nobody to tell and must not replace an earlier message.
#define CU_QUIETLY(device, function, ...)                                                          \
    mc_leave(NULL, mc_enter(device, true) ? mc_cu.function(__VA_ARGS__) : CU_SUCCESS)

#endif
