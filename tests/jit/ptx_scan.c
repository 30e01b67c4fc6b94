// Linked with --wrap=dlsym, this stands between the library and NVRTC. It fails the compile of a
// kernel that calls into the driver or is not safe to chain, and says why on standard error.
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int size_function(void *program, size_t *size);
static size_function *get_cubin_size, *get_ptx_size;
static int (*get_cubin)(void *program, char *bytes), (*get_ptx)(void *program, char *text);

static char *fetch(void *program, size_function *get_size, int (*get)(void *, char *), size_t *size)
{
    char *bytes = get_size(program, size) ? NULL : malloc(*size);
    if (!bytes || get(program, bytes))
        abort();
    return bytes;
}

static const char *fault_of(const char *ptx)
{
    const char *target = strstr(ptx, ".target sm_");
    if (!target)
        return "has no PTX";
    const bool never_chained = strstr(ptx, ".entry pack(") || strstr(ptx, ".entry empty(");
    if (never_chained || strtol(target + strlen(".target sm_"), NULL, 10) < 90)
        return NULL;
    if (!strstr(ptx, "griddepcontrol.wait"))
        return "never waits for the kernel before it";
    if (strstr(ptx, ".nc.") || strstr(ptx, "ldu.global"))
        return "has a non-coherent load, which may move above the wait";
    return NULL;
}

static int scan_and_get_cubin_size(void *program, size_t *size)
{
    static const char syscall[] = "__cuda_syscall";
    char *ptx = fetch(program, get_ptx_size, get_ptx, size);
    char *cubin = fetch(program, get_cubin_size, get_cubin, size);
    const char *entry = strstr(ptx, ".entry ");
    const char *fault = memmem(cubin, *size, syscall, strlen(syscall))
                            ? "calls into the driver, which reserves gigabytes for that"
                            : fault_of(ptx);
    if (fault)
        fprintf(stderr, "%.*s %s\n", entry ? (int)strcspn(entry, "(") : 0, entry ? entry : "",
                fault);
    free(cubin);
    free(ptx);
    return fault != NULL;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_dlsym(void *library, const char *name);

void *__wrap_dlsym(void *library, const char *name)
{
    void *found = __real_dlsym(library, name);
    if (!found || strcmp(name, "nvrtcGetCUBINSize") != 0)
        return found;
    *(void **)&get_cubin_size = found;
    *(void **)&get_cubin = __real_dlsym(library, "nvrtcGetCUBIN");
    *(void **)&get_ptx_size = __real_dlsym(library, "nvrtcGetPTXSize");
    *(void **)&get_ptx = __real_dlsym(library, "nvrtcGetPTX");
    return (void *)scan_and_get_cubin_size;
}
// NOLINTEND(bugprone-reserved-identifier)
