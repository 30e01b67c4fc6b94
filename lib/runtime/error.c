#include "runtime/error.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "runtime/numbers.h"

static _Thread_local char last_error[MC_MESSAGE_BYTES];

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static mircuda_log_callback *log_callback;
static void *log_user;

#define FORMAT_INTO(text, format)                                                                  \
    do {                                                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        vsnprintf(text, sizeof(text), format, arguments);                                          \
        va_end(arguments);                                                                         \
    } while (0)

const char *mircuda_version(void)
{
    return MIRCUDA_VERSION;
}

const char *mircuda_last_error(void)
{
    return last_error;
}

void mc_set_error(const char *format, ...)
{
    char message[MC_MESSAGE_BYTES]; // an argument may be the previous message
    FORMAT_INTO(message, format);
    memcpy(last_error, message, strlen(message) + 1);
}

void mc_prefix_error(const char *format, ...)
{
    char context[MC_MESSAGE_BYTES / 4];
    FORMAT_INTO(context, format);
    mc_set_error("%s: %s", context, last_error);
}

void mircuda_set_log(mircuda_log_callback *callback, void *user)
{
    pthread_mutex_lock(&log_lock);
    log_callback = callback;
    log_user = user;
    pthread_mutex_unlock(&log_lock);
}

void mc_log(mircuda_log_level level, const char *format, ...)
{
    char message[MC_MESSAGE_BYTES];
    FORMAT_INTO(message, format);
    pthread_mutex_lock(&log_lock);
    if (log_callback)
        log_callback(log_user, level, message);
    pthread_mutex_unlock(&log_lock);
}

mircuda_status mc_check_range(const char *name, int64_t first, int64_t *count, int64_t all)
{
    REQUIRE(first >= 0 && first < all && *count >= 0 && *count <= all - first,
            "%s: expected a range within %" PRId64 ", got %" PRId64 " from %" PRId64 " on", name,
            all, *count, first);
    *count = *count ? *count : all - first;
    return MIRCUDA_OK;
}

static mircuda_status read_struct_size(const void *given, const char *name, uint32_t *bytes)
{
    REQUIRE(given, "%s: expected a pointer, got NULL", name);
    memcpy(bytes, given, sizeof *bytes);
    REQUIRE(*bytes >= 2 * sizeof *bytes && *bytes <= 1 << 16,
            "%s: expected struct_size to be the size of the struct, got %" PRIu32, name, *bytes);
    return MIRCUDA_OK;
}

mircuda_status mc_check_zeros(const void *unknown, size_t bytes, const char *name)
{
    for (size_t i = 0; i < bytes; i++)
        if (((const char *)unknown)[i])
            return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                        "%s sets a field that mircuda %s does not have, or is not initialized",
                        name, MIRCUDA_VERSION);
    return MIRCUDA_OK;
}

mircuda_status mc_read_params(void *local, size_t bytes, const void *given, const char *name)
{
    uint32_t given_bytes;
    TRY(read_struct_size(given, name, &given_bytes));
    if (given_bytes > bytes)
        TRY(mc_check_zeros((const char *)given + bytes, given_bytes - bytes, name));
    memset(local, 0, bytes);
    memcpy(local, given, MIN(bytes, given_bytes));
    return MIRCUDA_OK;
}

mircuda_status mc_write_params(void *given, const void *local, size_t bytes, const char *name)
{
    uint32_t given_bytes;
    TRY(read_struct_size(given, name, &given_bytes));
    memset(given, 0, given_bytes);
    memcpy(given, local, MIN(bytes, given_bytes));
    memcpy(given, &given_bytes, sizeof given_bytes);
    return MIRCUDA_OK;
}
