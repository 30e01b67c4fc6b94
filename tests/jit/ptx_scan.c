// Linked with --wrap=dlsym, this stands between the library and NVRTC. It fails the compile of a
// kernel that could be chained and is not safe to, and says why on standard error.
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef int size_function(void *program, size_t *size);
static size_function *get_cubin_size, *get_ptx_size;
static int (*get_ptx)(void *program, char *text);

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
    char *ptx = get_ptx_size(program, size) ? NULL : malloc(*size);
    if (!ptx || get_ptx(program, ptx))
        abort();
    const char *fault = fault_of(ptx), *entry = strstr(ptx, ".entry ");
    if (fault)
        fprintf(stderr, "%.*s %s\n", entry ? (int)strcspn(entry, "(") : 0, entry ? entry : "",
                fault);
    free(ptx);
    return fault ? 1 : get_cubin_size(program, size);
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_dlsym(void *library, const char *name);

void *__wrap_dlsym(void *library, const char *name)
{
    void *found = __real_dlsym(library, name);
    if (!found || strcmp(name, "nvrtcGetCUBINSize") != 0)
        return found;
    *(void **)&get_cubin_size = found;
    *(void **)&get_ptx_size = __real_dlsym(library, "nvrtcGetPTXSize");
    *(void **)&get_ptx = __real_dlsym(library, "nvrtcGetPTX");
    return (void *)scan_and_get_cubin_size;
}
// NOLINTEND(bugprone-reserved-identifier)
