#include "jit/compiler.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "runtime/driver.h"
#include "runtime/error.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"

// NVRTC 12.0 lacks st.async.
enum { OLDEST_MAJOR = 12, OLDEST_MINOR = 1, NEWEST_MAJOR = 13, NVRTC_INVALID_OPTION = 5 };

// clang-format off
#define NVRTC_FUNCTIONS(X) \
    X(Version, (int *major, int *minor)) \
    X(CreateProgram, (void **program, const char *text, const char *name, int header_count, \
                      const char *const *header_texts, const char *const *header_names)) \
    X(DestroyProgram, (void **program)) \
    X(CompileProgram, (void *program, int option_count, const char *const *options)) \
    X(GetProgramLogSize, (void *program, size_t *size)) \
    X(GetProgramLog, (void *program, char *log)) \
    X(GetCUBINSize, (void *program, size_t *size)) \
    X(GetCUBIN, (void *program, char *cubin))
// clang-format on

static struct {
// NOLINTNEXTLINE(bugprone-macro-parentheses): these are a declarator's parts
#define NVRTC_DECLARE(name, parameters) int(*name) parameters;
    NVRTC_FUNCTIONS(NVRTC_DECLARE)
    int version; // 0 until a suitable library is open
    uint64_t identity;
    char path[PATH_MAX];
    char rejected[PATH_MAX + 128]; // why the last library found was unsuitable
} nvrtc;

static pthread_once_t searched = PTHREAD_ONCE_INIT;

// NVRTC asks for this library by its bare name, which finds it only if it is already loaded.
static void preload_builtins(int major, int minor)
{
    char folder[PATH_MAX], path[PATH_MAX + 64];
    snprintf(folder, sizeof folder, "%s", nvrtc.path);
    snprintf(path, sizeof path, "%s/libnvrtc-builtins.so.%d.%d", dirname(folder), major, minor);
    dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

static bool try_library(const char *name)
{
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return false;
    bool complete = true;
#define NVRTC_LOAD(function, parameters)                                                           \
    complete &= (*(void **)&nvrtc.function = dlsym(library, "nvrtc" #function)) != NULL;
    NVRTC_FUNCTIONS(NVRTC_LOAD)
    int major = 0, minor = 0;
    Dl_info where;
    if (!complete || nvrtc.Version(&major, &minor) || !dladdr(*(void **)&nvrtc.Version, &where)) {
        snprintf(nvrtc.rejected, sizeof nvrtc.rejected, "%s is not NVRTC", name);
        return false;
    }
    const int driver = mc_driver_version();
    if (major < OLDEST_MAJOR || (major == OLDEST_MAJOR && minor < OLDEST_MINOR)) {
        snprintf(nvrtc.rejected, sizeof nvrtc.rejected,
                 "%s is NVRTC %d.%d, and mircuda needs %d.%d", name, major, minor, OLDEST_MAJOR,
                 OLDEST_MINOR);
        return false;
    }
    if (driver && major > driver / 1000) {
        snprintf(nvrtc.rejected, sizeof nvrtc.rejected,
                 "%s is NVRTC %d.%d, and the driver supports CUDA %d.%d", name, major, minor,
                 driver / 1000, driver % 1000 / 10);
        return false;
    }
    snprintf(nvrtc.path, sizeof nvrtc.path, "%s", where.dli_fname);
    preload_builtins(major, minor);
    nvrtc.version = 1000 * major + 10 * minor;
    // The version omits the patch level, and the file's size stands in for it.
    struct stat file = {0};
    stat(nvrtc.path, &file);
    nvrtc.identity = (uint64_t)nvrtc.version << 40 | (uint64_t)file.st_size;
    return true;
}

// An empty folder means the loader's path.
static bool try_folder(const char *folder)
{
    for (int major = NEWEST_MAJOR; major >= OLDEST_MAJOR; major--) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s%slibnvrtc.so.%d", folder, *folder ? "/" : "", major);
        if (try_library(path))
            return true;
    }
    return false;
}

static void search(void)
{
    const char *chosen = getenv("MIRCUDA_NVRTC");
    if (chosen && *chosen) {
        snprintf(nvrtc.rejected, sizeof nvrtc.rejected, "MIRCUDA_NVRTC=%s holds none", chosen);
        if (!try_folder(chosen))
            try_library(chosen);
        return;
    }
    snprintf(nvrtc.rejected, sizeof nvrtc.rejected, "libnvrtc.so.12 or .13 was not found");
    const char *const folders[] = {MIRCUDA_NVRTC_DIR, "", "/usr/local/cuda/lib64"};
    for (size_t i = 0; i < COUNT_OF(folders) && !try_folder(folders[i]); i++)
        continue;
}

uint64_t mc_compiler_identity(void)
{
    pthread_once(&searched, search);
    return nvrtc.identity;
}

static mircuda_status require_compiler(void)
{
    if (mc_compiler_identity())
        return MIRCUDA_OK;
    const int driver = mc_driver_version();
    return FAIL(MIRCUDA_ERROR_NO_COMPILER,
                "no usable NVRTC (%s): install the CUDA toolkit, or `pip install %s` and set "
                "MIRCUDA_NVRTC to its lib folder",
                nvrtc.rejected,
                driver / 1000 == 12 ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc");
}

mircuda_status mircuda_compiler_query(int32_t *version, const char **path)
{
    REQUIRE_GIVEN(version);
    REQUIRE_GIVEN(path);
    TRY(require_compiler());
    *version = nvrtc.version;
    *path = nvrtc.path;
    return MIRCUDA_OK;
}

struct compilation {
    const struct mircuda_kernel_params *params;
    int architecture;
    const char **strings; // room for the headers' texts and names, and later for the options
    struct mc_bytes *cubin;
};

enum { OWN_OPTIONS = 7 };

static mircuda_status fetch(void *program, int (*get_size)(void *, size_t *),
                            int (*get)(void *, char *), struct mc_bytes *bytes)
{
    if (get_size(program, &bytes->size) || !bytes->size)
        return FAIL(MIRCUDA_ERROR_COMPILE, "NVRTC gave no result");
    if (!(bytes->data = malloc(bytes->size)))
        return OUT_OF_MEMORY;
    return get(program, bytes->data) ? FAIL(MIRCUDA_ERROR_COMPILE, "NVRTC gave no result")
                                     : MIRCUDA_OK;
}

static mircuda_status build(void *program, const struct compilation *job)
{
    const struct mircuda_kernel_params *params = job->params;
    char target[32], registers[32];
    snprintf(target, sizeof target, "-arch=sm_%d%s", job->architecture,
             job->architecture == 90 ? "a" : "");
    snprintf(registers, sizeof registers, "-maxrregcount=%d", params->max_registers);
    const char **options = job->strings;
    int count = 0;
    options[count++] = target;
    options[count++] = "-std=c++17";
    options[count++] = "--ptxas-options=-v";
    options[count++] = "-no-source-include";         // the cache key would not cover a file on disk
    options[count++] = "--modify-stack-limit=false"; // the limit is the whole process's
    if (params->max_registers)
        options[count++] = registers;
    if (nvrtc.version >= 12090)
        options[count++] = "--no-cache"; // NVRTC's own cache initializes the driver
    for (size_t i = 0; i < params->option_count; i++)
        options[count++] = params->options[i];

    const int result = nvrtc.CompileProgram(program, count, options);
    struct mc_bytes log = {0};
    mircuda_status status = fetch(program, nvrtc.GetProgramLogSize, nvrtc.GetProgramLog, &log);
    if (!status && result)
        status =
            FAIL(MIRCUDA_ERROR_COMPILE, "NVRTC %d.%d cannot compile %s for %s%s:\n%s",
                 nvrtc.version / 1000, nvrtc.version % 1000 / 10, params->source.name,
                 target + strlen("-arch="),
                 result == NVRTC_INVALID_OPTION ? " (a bad option, or a GPU newer than NVRTC)" : "",
                 log.data);
    if (!status) {
        mc_log(MIRCUDA_LOG_INFO, "compiled %s\n%s", params->source.name, log.data);
        status = fetch(program, nvrtc.GetCUBINSize, nvrtc.GetCUBIN, job->cubin);
    }
    free(log.data);
    return status;
}

static mircuda_status compile_job(void *context, int index)
{
    (void)index;
    const struct compilation *job = context;
    const struct mircuda_kernel_params *params = job->params;
    const char **texts = job->strings, **names = texts + params->header_count;
    for (size_t i = 0; i < params->header_count; i++) {
        texts[i] = params->headers[i].text;
        names[i] = params->headers[i].name;
    }
    void *program;
    if (nvrtc.CreateProgram(&program, params->source.text, params->source.name,
                            (int)params->header_count, texts, names))
        return FAIL(MIRCUDA_ERROR_COMPILE, "NVRTC cannot read %s", params->source.name);
    const mircuda_status status = build(program, job);
    nvrtc.DestroyProgram(&program);
    return status;
}

mircuda_status mc_compile(const struct mircuda_kernel_params *params, int architecture,
                          struct mc_bytes *cubin)
{
    TRY(require_compiler());
    struct compilation job = {params, architecture, NULL, cubin};
    job.strings =
        calloc(2 * params->header_count + params->option_count + OWN_OPTIONS, sizeof *job.strings);
    if (!job.strings)
        return OUT_OF_MEMORY;
    // On a thread of its own, for the stack.
    const mircuda_status status = mc_parallel_for(1, compile_job, &job);
    free(job.strings);
    return status;
}
