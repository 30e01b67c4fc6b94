// The linker sends the library's calls of each wrapped function here: see meson.build.
#include "mock/faults.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "jit/disk_cache.h"
#include "mock/mock.h"
#include "support/testing.h"

static enum fault armed;
static atomic_int countdown;

void fault_arm(enum fault kind, int n)
{
    armed = kind;
    countdown = n;
    mock.fail_call = kind == FAULT_DRIVER ? n : 0;
}

bool fault_disarm(void)
{
    const bool struck = countdown && (armed == FAULT_DRIVER ? !mock.fail_call : countdown < 0);
    countdown = mock.fail_call = 0;
    return struck;
}

// Leaves the countdown at 0 while unarmed, and at -1 once it has struck.
static bool strikes(enum fault kind)
{
    if (kind != armed)
        return false;
    int left = countdown;
    while (left > 0 && !atomic_compare_exchange_weak(&countdown, &left, left > 1 ? left - 1 : -1))
        continue;
    return left == 1;
}

void assert_fault_handled(bool struck, mircuda_status status, const char *message,
                          mircuda_device *device)
{
    static const char *const words[] = {[FAULT_DRIVER] = "out of memory",
                                        [FAULT_ALLOCATION] = "out of host memory",
                                        [FAULT_THREAD] = "cannot start a thread",
                                        [FAULT_COMPILE] = "planted fault"};
    const mircuda_status expected =
        armed == FAULT_COMPILE ? MIRCUDA_ERROR_COMPILE : MIRCUDA_ERROR_MEMORY;
    if (status) {
        if (!struck || status != expected || !strstr(message, words[armed]))
            stop_test("fault of kind %d: unexpected status %d and \"%s\"", armed, status, message);
        return;
    }
    // Fewer threads do the same work, and a cached kernel that does not load is built again.
    struct mircuda_jit_counters counters;
    assert_ok(mircuda_jit_get_counters(device, &counters));
    assert_int_equal(counters.disk_errors, struck && armed != FAULT_THREAD);
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
#define WRAP(type, name, parameters)                                                               \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters

#define WRAP_ALLOCATOR(name, parameters, ...)                                                      \
    WRAP(void *, name, parameters)                                                                 \
    {                                                                                              \
        return strikes(FAULT_ALLOCATION) ? NULL : __real_##name(__VA_ARGS__);                      \
    }

WRAP_ALLOCATOR(malloc, (size_t bytes), bytes)
WRAP_ALLOCATOR(calloc, (size_t count, size_t bytes), count, bytes)
WRAP_ALLOCATOR(reallocarray, (void *old, size_t count, size_t bytes), old, count, bytes)
WRAP_ALLOCATOR(strdup, (const char *text), text)

int __wrap_asprintf(char **text, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const int length = strikes(FAULT_ALLOCATION) ? -1 : vasprintf(text, format, arguments);
    va_end(arguments);
    return length;
}

WRAP(int, pthread_create,
     (pthread_t * thread, const pthread_attr_t *attributes, void *(*run)(void *), void *argument))
{
    return strikes(FAULT_THREAD) ? EAGAIN
                                 : __real_pthread_create(thread, attributes, run, argument);
}

// A thread compiles only what it has just looked for on disk.
static _Thread_local struct lookup {
    const char *folder;
    struct mc_key key;
    uint64_t compiler;
    bool doomed;
} last;

WRAP(enum mc_lookup, mc_disk_read,
     (const char *folder, struct mc_key key, uint64_t compiler, struct mc_bytes *cubin))
{
    if (key.kind != MC_KERNEL)
        return __real_mc_disk_read(folder, key, compiler, cubin);
    last = (struct lookup){folder, key, compiler, strikes(FAULT_COMPILE)};
    return last.doomed ? MC_ABSENT : __real_mc_disk_read(folder, key, compiler, cubin);
}

WRAP(mircuda_status, mc_compile,
     (const struct mircuda_kernel_params *params, int architecture, struct mc_bytes *cubin))
{
    if (last.doomed)
        return __real_mc_compile(
            mircuda_kernel_params(.source = {params->source.name, "#error planted fault"}),
            architecture, cubin);
    // Hundreds of faults spoil the load of a sound entry, and NVRTC would take a second for each.
    if (__real_mc_disk_read(last.folder, last.key, last.compiler, cubin) == MC_FOUND)
        return MIRCUDA_OK;
    return __real_mc_compile(params, architecture, cubin);
}
// NOLINTEND(bugprone-reserved-identifier)
