// The compiler and its caches. mircuda's own kernels go through these calls, and yours can too.
#ifndef MIRCUDA_JIT_H
#define MIRCUDA_JIT_H

#include "device.h"

// A loaded kernel. Its device owns it and keeps it until closed.
typedef struct mircuda_kernel mircuda_kernel;

struct mircuda_source {
    const char *name; // for #include and for messages
    const char *text;
};

struct mircuda_kernel_params {
    uint32_t struct_size;
    int32_t max_registers;        // 0 leaves it to the compiler
    struct mircuda_source source; // CUDA C++ without toolkit headers

    // Everything that the source includes. Headers are given as text so that the cache key covers
    // their contents.
    const struct mircuda_source *headers;
    size_t header_count;

    const char *const *options; // more NVRTC options, in order, such as "-DTILE=64"
    size_t option_count;
};
#define mircuda_kernel_params(...) MIRCUDA_PARAMS(mircuda_kernel_params, __VA_ARGS__)

// An extern "C" kernel that takes one struct by value. MIRCUDA_EXPORT fills this in.
struct mircuda_export {
    const char *symbol;
    const char *args_type;
    const char *declaration; // text put before the source, or NULL if the source declares the type
    size_t args_bytes;
};

struct mircuda_launch {
    uint32_t struct_size;
    uint32_t grid[3], block[3]; // the first of each is required; a later 0 means 1
    uint32_t cluster;           // blocks per cluster, along x; 0 or 1 for none
    uint32_t shared_bytes;      // dynamic, up to the device's limit
    void *stream;

    // May start before the previous kernel ends. Only for a kernel that executes
    // griddepcontrol.wait where the macro MIRCUDA_ARCH is 90 or more.
    bool chained;
};
#define mircuda_launch(...) MIRCUDA_PARAMS(mircuda_launch, __VA_ARGS__)

// Looks in memory, then on disk, then compiles. Threads may call at once: different kernels compile
// in parallel and each only once. The source sees MIRCUDA_ARCH, the architecture to write for.
MIRCUDA_API mircuda_status mircuda_kernel_load(mircuda_device *device,
                                               const struct mircuda_export *entry,
                                               const struct mircuda_kernel_params *params,
                                               const mircuda_kernel **kernel);

// Never compiles, allocates, locks or synchronizes.
MIRCUDA_API mircuda_status mircuda_kernel_launch(const mircuda_kernel *kernel,
                                                 const struct mircuda_launch *launch,
                                                 const void *args);

// Declares a kernel's parameters once, for C and NVRTC alike:
//     MIRCUDA_EXPORT(scale, float *values; float factor; int count;)
// gives `struct scale_args` to both, and to C `struct scale_kernel`, scale_load() and
// scale_launch(). Launching with other arguments fails to compile in C, and a kernel with another
// signature than `extern "C" __global__ void scale(scale_args)` fails to compile in NVRTC.
#define MIRCUDA_EXPORT(name, ...)                                                                  \
    struct name##_args {                                                                           \
        __VA_ARGS__                                                                                \
    };                                                                                             \
    MIRCUDA_EXPORT_STRUCT(name, name##_args, "struct " #name "_args {" #__VA_ARGS__ "};")

// The same for a struct that both sides already get from a header; `declaration` is then NULL.
#define MIRCUDA_EXPORT_STRUCT(name, tag, declaration)                                              \
    struct name##_kernel {                                                                         \
        const mircuda_kernel *kernel;                                                              \
    };                                                                                             \
    __attribute__((unused)) static inline mircuda_status name##_load(                              \
        mircuda_device *device, const struct mircuda_kernel_params *params,                        \
        struct name##_kernel *loaded)                                                              \
    {                                                                                              \
        const struct mircuda_export entry = {#name, #tag, declaration, sizeof(struct tag)};        \
        return mircuda_kernel_load(device, &entry, params, &loaded->kernel);                       \
    }                                                                                              \
    __attribute__((unused)) static inline mircuda_status name##_launch(                            \
        struct name##_kernel loaded, const struct mircuda_launch *launch, struct tag args)         \
    {                                                                                              \
        return mircuda_kernel_launch(loaded.kernel, launch, &args);                                \
    }

struct mircuda_jit_counters {
    int64_t hits; // disk hits included
    int64_t disk_hits;
    int64_t misses;
    int64_t disk_errors; // never fatal
    int64_t entries;     // kernels in memory
    uint64_t reserved[11];
};
MIRCUDA_API mircuda_status mircuda_jit_get_counters(mircuda_device *device,
                                                    struct mircuda_jit_counters *counters);

// Finds NVRTC: $MIRCUDA_NVRTC (a file or a folder), else the folder chosen at build time, the
// loader's path and /usr/local/cuda. `version` is 1000 * major + 10 * minor; `path` is static.
MIRCUDA_API mircuda_status mircuda_compiler_query(int32_t *version, const char **path);

struct mircuda_cache_info {
    int64_t entries, bytes;
    char path[4096];
    uint64_t reserved[14];
};

// The disk cache in `cache_dir`, or the default one for NULL. The query counts kernels.
// Clearing removes those and the winners of tuning, and nothing else.
MIRCUDA_API mircuda_status mircuda_cache_query(const char *cache_dir,
                                               struct mircuda_cache_info *info);
MIRCUDA_API mircuda_status mircuda_cache_clear(const char *cache_dir);

#endif
