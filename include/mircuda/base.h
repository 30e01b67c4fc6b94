// Statuses, element types and logging: what every other header shares.
#ifndef MIRCUDA_BASE_H
#define MIRCUDA_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define MIRCUDA_API extern "C" __attribute__((visibility("default")))
#else
#define MIRCUDA_API __attribute__((visibility("default")))
#endif

// Options travel in structs whose first field is their own size, so that they can grow. A zero
// field means the default. In C, the macro named like the struct sets the size:
//     mircuda_device_open(mircuda_device_params(.ordinal = 1), &device);
// A struct that others hold by value, or that lacks that field, has a fixed size instead and grows
// into its last field, `reserved`. That must be zero, as any initializer leaves it.
#define MIRCUDA_PARAMS(name, ...) (&(struct name){.struct_size = sizeof(struct name), __VA_ARGS__})

// A call that fails launches nothing further and leaves its reason in mircuda_last_error().
typedef int32_t mircuda_status;
enum {
    MIRCUDA_OK = 0,
    MIRCUDA_ERROR_ARGUMENT = 1,    // an argument or tensor is missing, misshapen or out of range
    MIRCUDA_ERROR_UNSUPPORTED = 2, // well formed, but not something that mircuda runs
    MIRCUDA_ERROR_FILE = 3,        // a file is missing, unreadable or damaged
    MIRCUDA_ERROR_MEMORY = 4,      // out of host or GPU memory
    MIRCUDA_ERROR_NO_DEVICE = 5,   // no driver, or no GPU that can be used
    MIRCUDA_ERROR_NO_COMPILER = 6, // a kernel is not cached, and no suitable NVRTC may build it
    MIRCUDA_ERROR_COMPILE = 7,     // NVRTC refused a kernel; the message holds its log
    MIRCUDA_ERROR_DRIVER = 8,      // any other failure of the CUDA driver
};

typedef int32_t mircuda_dtype;
enum {
    MIRCUDA_DTYPE_NONE = 0,
    MIRCUDA_BF16 = 1,
    MIRCUDA_F16 = 2,
    MIRCUDA_F32 = 3,
    MIRCUDA_F64 = 4,
    MIRCUDA_I8 = 5,
    MIRCUDA_U8 = 6,
    MIRCUDA_I16 = 7,
    MIRCUDA_U16 = 8,
    MIRCUDA_I32 = 9,
    MIRCUDA_U32 = 10,
    MIRCUDA_I64 = 11,
    MIRCUDA_U64 = 12,
    MIRCUDA_BOOL = 13,
    MIRCUDA_F8_E4M3 = 14,
    MIRCUDA_F8_E5M2 = 15,
    MIRCUDA_F8_E8M0 = 16,
    MIRCUDA_DTYPE_COUNT
};

// The library's version, such as "0.2.0".
MIRCUDA_API const char *mircuda_version(void);

// Why the calling thread's latest failed call failed. Valid until that thread's next call.
MIRCUDA_API const char *mircuda_last_error(void);

// Bytes per element, or 0 for an unknown type.
MIRCUDA_API size_t mircuda_dtype_size(mircuda_dtype dtype);

// The type's name as safetensors spells it ("BF16"), or "none" for an unknown type.
MIRCUDA_API const char *mircuda_dtype_name(mircuda_dtype dtype);

typedef int32_t mircuda_log_level;
enum { MIRCUDA_LOG_WARNING = 1, MIRCUDA_LOG_INFO = 2 };
typedef void mircuda_log_callback(void *user, mircuda_log_level level, const char *message);

// The library never prints. Warnings (an unusable cache) and notes (a compiled kernel) go to this
// callback, from any thread, one at a time. NULL, the default, drops them.
MIRCUDA_API void mircuda_set_log(mircuda_log_callback *callback, void *user);

#endif
