// Failing with a message, logging, and reading the callers' growable structs.
#ifndef MC_ERROR_H
#define MC_ERROR_H

#include <inttypes.h>

#include "mircuda/base.h"

#define MC_PRINTF(at) __attribute__((format(printf, at, (at) + 1)))

enum { MC_MESSAGE_BYTES = 4096 };

MC_PRINTF(1) void mc_set_error(const char *format, ...);
// Puts context in front of the current message: "<context>: <message>".
MC_PRINTF(1) void mc_prefix_error(const char *format, ...);
MC_PRINTF(2) void mc_log(mircuda_log_level level, const char *format, ...);

#define FAIL(status, ...) (mc_set_error(__VA_ARGS__), (status))
#define OUT_OF_MEMORY FAIL(MIRCUDA_ERROR_MEMORY, "out of host memory")

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const mircuda_status tried = (call);                                                       \
        if (tried)                                                                                 \
            return tried;                                                                          \
    } while (0)

#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return FAIL(MIRCUDA_ERROR_ARGUMENT, __VA_ARGS__);                                      \
    } while (0)

#define REQUIRE_GIVEN(pointer) REQUIRE(pointer, "%s: expected a pointer, got NULL", #pointer)

// A run of at least one within `all`. A `*count` of 0 becomes all from `first` on.
mircuda_status mc_check_range(const char *name, int64_t first, int64_t *count, int64_t all);

// Copies a caller's struct, which may come from an older or newer header, into `local`.
#define READ_PARAMS(local, given) mc_read_params(&(local), sizeof(local), given, #given)
mircuda_status mc_read_params(void *local, size_t bytes, const void *given, const char *name);

// Refuses a struct of fixed size in which a newer header has given `reserved` a meaning.
#define CHECK_RESERVED(given, name) mc_check_zeros((given).reserved, sizeof((given).reserved), name)
mircuda_status mc_check_zeros(const void *unknown, size_t bytes, const char *name);

// Fills as much of a caller's struct as its struct_size admits.
#define WRITE_PARAMS(given, local) mc_write_params(given, &(local), sizeof(local), #given)
mircuda_status mc_write_params(void *given, const void *local, size_t bytes, const char *name);

#endif
