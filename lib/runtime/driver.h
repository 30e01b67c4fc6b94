// The part of the CUDA Driver API that mircuda uses, declared here so that building needs no
// toolkit. Handles and device addresses are plain pointers, which is what they are in the ABI.
#ifndef MC_DRIVER_H
#define MC_DRIVER_H

#include "mircuda/base.h"

typedef int cu_result;
enum {
    CU_SUCCESS = 0,
    CU_OUT_OF_MEMORY = 2,
    CU_NO_DEVICE = 100,
    CU_NOT_SUPPORTED = 801,
};

enum {
    CU_DEVICE_MULTIPROCESSORS = 16,
    CU_DEVICE_INTEGRATED = 18,
    CU_DEVICE_MEMORY_KILOHERTZ = 36,
    CU_DEVICE_MEMORY_BUS_BITS = 37,
    CU_DEVICE_L2_BYTES = 38,
    CU_DEVICE_MAJOR = 75,
    CU_DEVICE_MINOR = 76,
    CU_DEVICE_SHARED_BYTES_OPT_IN = 97,
    CU_DEVICE_HAS_POOLS = 115,
};
enum {
    CU_FUNCTION_STATIC_SHARED_BYTES = 1,
    CU_FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8,
    CU_FUNCTION_SHARED_CARVEOUT = 9,
    CU_FUNCTION_LARGE_CLUSTERS = 14,
};
enum { CU_POOL_RELEASE_THRESHOLD = 4, CU_POOL_RESERVED_BYTES = 5, CU_POOL_USED_BYTES = 7 };
enum { CU_CAPTURE_GLOBAL = 0, CU_CAPTURE_THREAD_LOCAL = 1, CU_CAPTURE_RELAXED = 2 };
enum { CU_STREAM_NON_BLOCKING = 1, CU_EVENT_NO_TIMING = 2 };
enum { CU_LAUNCH_CLUSTER = 4, CU_LAUNCH_PROGRAMMATIC = 6 };
enum { CU_MAP_U8 = 0, CU_MAP_U16 = 1, CU_MAP_SWIZZLE_128B = 3, CU_MAP_PROMOTE_128B = 2 };

struct cu_launch_attribute {
    int id;
    _Alignas(8) unsigned value[16];
};

struct cu_launch_config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    struct cu_launch_attribute *attributes;
    unsigned attribute_count;
};

// Name, the CUDA version whose signature this is, and the parameters.
// clang-format off
#define CU_FUNCTIONS(X) \
    X(Init, 2000, (unsigned flags)) \
    X(GetErrorString, 6000, (cu_result error, const char **text)) \
    X(DeviceGetCount, 2000, (int *count)) \
    X(DeviceGet, 2000, (int *device, int ordinal)) \
    X(DeviceGetName, 2000, (char *name, int bytes, int device)) \
    X(DeviceTotalMem, 3020, (size_t *bytes, int device)) \
    X(DeviceGetAttribute, 2000, (int *value, int attribute, int device)) \
    X(DevicePrimaryCtxRetain, 7000, (void **context, int device)) \
    X(DevicePrimaryCtxRelease, 11000, (int device)) \
    X(CtxGetCurrent, 4000, (void **context)) \
    X(CtxPushCurrent, 4000, (void *context)) \
    X(CtxPopCurrent, 4000, (void **context)) \
    X(StreamCreate, 2000, (void **stream, unsigned flags)) \
    X(StreamDestroy, 4000, (void *stream)) \
    X(StreamGetCtx, 9020, (void *stream, void **context)) \
    X(StreamSynchronize, 2000, (void *stream)) \
    X(StreamWaitEvent, 3020, (void *stream, void *event, unsigned flags)) \
    X(StreamBeginCapture, 10010, (void *stream, int mode)) \
    X(StreamIsCapturing, 10000, (void *stream, int *capturing)) \
    X(StreamEndCapture, 10000, (void *stream, void **graph)) \
    X(ThreadExchangeStreamCaptureMode, 10010, (int *mode)) \
    X(EventCreate, 2000, (void **event, unsigned flags)) \
    X(EventDestroy, 4000, (void *event)) \
    X(EventRecord, 2000, (void *event, void *stream)) \
    X(EventSynchronize, 2000, (void *event)) \
    X(EventElapsedTime, 2000, (float *milliseconds, void *start, void *end)) \
    X(GraphInstantiateWithFlags, 11040, (void **executable, void *graph, unsigned long long flags)) \
    X(GraphLaunch, 10000, (void *executable, void *stream)) \
    X(GraphDestroy, 10000, (void *graph)) \
    X(GraphExecDestroy, 10000, (void *executable)) \
    X(MemGetInfo, 3020, (size_t *free_bytes, size_t *total_bytes)) \
    X(MemAlloc, 3020, (void **address, size_t bytes)) \
    X(MemFree, 3020, (void *address)) \
    X(MemAllocFromPoolAsync, 11020, (void **address, size_t bytes, void *pool, void *stream)) \
    X(MemFreeAsync, 11020, (void *address, void *stream)) \
    X(MemsetD8Async, 3020, (void *address, unsigned char value, size_t bytes, void *stream)) \
    X(MemcpyAsync, 4000, (void *to, const void *from, size_t bytes, void *stream)) \
    X(MemHostAlloc, 2020, (void **address, size_t bytes, unsigned flags)) \
    X(MemFreeHost, 2000, (void *address)) \
    X(DeviceGetDefaultMemPool, 11020, (void **pool, int device)) \
    X(MemPoolSetAttribute, 11020, (void *pool, int attribute, void *value)) \
    X(MemPoolGetAttribute, 11020, (void *pool, int attribute, void *value)) \
    X(MemPoolTrimTo, 11020, (void *pool, size_t bytes_to_keep)) \
    X(ModuleLoadData, 2000, (void **module, const void *image)) \
    X(ModuleUnload, 2000, (void *module)) \
    X(ModuleGetFunction, 2000, (void **function, void *module, const char *name)) \
    X(FuncGetAttribute, 2020, (int *value, int attribute, void *function)) \
    X(FuncSetAttribute, 9000, (void *function, int attribute, int value)) \
    X(OccupancyMaxActiveClusters, 11070, \
      (int *clusters, void *function, const struct cu_launch_config *config)) \
    X(LaunchKernelEx, 11060, \
      (const struct cu_launch_config *config, void *function, void **parameters, void **extra)) \
    X(TensorMapEncodeTiled, 12000, \
      (void *map, int type, uint32_t rank, const void *address, const uint64_t *sizes, \
       const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave, \
       int swizzle, int promotion, int fill))
// clang-format on

struct mc_driver {
    int version;
// NOLINTNEXTLINE(bugprone-macro-parentheses): these are a declarator's parts
#define CU_DECLARE(name, since, parameters) cu_result(*name) parameters;
    CU_FUNCTIONS(CU_DECLARE)
#undef CU_DECLARE
};

// Filled by the first successful mc_driver_start().
extern struct mc_driver mc_cu;

// Opens and initializes the driver, once per process.
mircuda_status mc_driver_start(void);

// The driver's version, or 0 without one. Does not initialize it, so the process may still fork.
int mc_driver_version(void);

mircuda_status mc_driver_status(const char *function, cu_result result);

// A call that needs no context.
#define CU(function, ...) mc_driver_status("cu" #function, mc_cu.function(__VA_ARGS__))

#endif
