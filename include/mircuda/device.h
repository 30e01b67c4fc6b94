// GPUs. mircuda works in a device's primary context, the one that the CUDA runtime and PyTorch use.
// Every call makes that context current and restores the caller's, so any thread may call.
#ifndef MIRCUDA_DEVICE_H
#define MIRCUDA_DEVICE_H

#include "base.h"

typedef struct mircuda_device mircuda_device;

struct mircuda_device_info {
    uint32_t struct_size;
    int32_t ordinal;      // -1 for a described device
    int32_t architecture; // ten times the compute capability: 90 for an H100
    int32_t multiprocessors;
    int64_t shared_bytes; // the most shared memory that one block can have
    int64_t l2_bytes;
    int64_t total_bytes;      // of GPU memory
    int64_t bytes_per_second; // the memory's nominal rate; 273 GB/s if the driver reports none
    bool has_pools;           // supports stream-ordered allocation
    bool integrated;
    char name[256];
};

struct mircuda_device_params {
    uint32_t struct_size;
    int32_t ordinal;

    // Nonzero describes a device instead of opening one: 80, 86, 89, 90, 100, 120 and so on. No
    // driver is needed. Preparing on it reports sizes and compiles, into the disk cache, every
    // kernel that any card of that architecture could choose. It runs nothing.
    int32_t architecture;

    // The disk cache. NULL means $MIRCUDA_CACHE_DIR, else mircuda under the XDG cache folder.
    const char *cache_dir;

    // Setting the environment variable named beside a switch to 1 also turns it on.
    bool cache_only;  // MIRCUDA_CACHE_ONLY: fail instead of compiling
    bool no_chaining; // MIRCUDA_NO_CHAINING: no programmatic dependent launch
    bool portable;    // MIRCUDA_PORTABLE: act as sm_80 (if it is 89, sm_89), with 99 KiB of shared
                      // memory
};
#define mircuda_device_params(...) MIRCUDA_PARAMS(mircuda_device_params, __VA_ARGS__)

// The CUDA version that the driver supports, as 1000 * major + 10 * minor.
MIRCUDA_API mircuda_status mircuda_driver_version(int32_t *version);

// These two create no context. Set `info->struct_size` before the query.
MIRCUDA_API mircuda_status mircuda_device_count(int32_t *count);
MIRCUDA_API mircuda_status mircuda_device_query(int32_t ordinal, struct mircuda_device_info *info);

// NULL params open GPU 0 with the defaults.
MIRCUDA_API mircuda_status mircuda_device_open(const struct mircuda_device_params *params,
                                               mircuda_device **device);

// Objects made on the device keep it alive. Its kernels are unloaded when the last one goes, so
// keep it open for as long as a captured graph may run. NULL is ignored, as in every destructor.
MIRCUDA_API void mircuda_device_close(mircuda_device *device);

MIRCUDA_API const struct mircuda_device_info *mircuda_device_get_info(const mircuda_device *device);
MIRCUDA_API mircuda_status mircuda_device_free_bytes(mircuda_device *device, int64_t *bytes);

#endif
