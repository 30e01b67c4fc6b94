#include "runtime/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "mircuda/device.h"
#include "runtime/error.h"
#include "runtime/numbers.h"

enum { OLDEST_DRIVER = 12000 };
#define INSTALL_DRIVER "install NVIDIA's driver, release 525 or later"

struct mc_driver mc_cu;

static pthread_once_t opened = PTHREAD_ONCE_INIT, initialized = PTHREAD_ONCE_INIT;
static char problem[512]; // empty while the driver is usable
static cu_result init_result;

static void open_driver(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(problem, sizeof problem,
                 "no NVIDIA driver (%s): " INSTALL_DRIVER ", or start the container with --gpus",
                 dlerror());
        return;
    }
    cu_result (*get_version)(int *);
    cu_result (*get_address)(const char *, void **, int, uint64_t, int *);
    *(void **)&get_version = dlsym(library, "cuDriverGetVersion");
    *(void **)&get_address = dlsym(library, "cuGetProcAddress_v2");
    int version = 0;
    if (!get_version || get_version(&version)) {
        snprintf(problem, sizeof problem,
                 "libcuda.so.1 is a stub or does not answer: take the toolkit's stubs folder off "
                 "the library path, and " INSTALL_DRIVER);
        return;
    }
    if (version < OLDEST_DRIVER || !get_address) {
        snprintf(problem, sizeof problem,
                 "the NVIDIA driver supports CUDA %d.%d and mircuda needs 12.0: " INSTALL_DRIVER,
                 version / 1000, version % 1000 / 10);
        return;
    }

    static const struct {
        const char *name;
        int since;
        void **slot;
    } functions[] = {
#define CU_ENTRY(name, since, parameters) {"cu" #name, since, (void **)&mc_cu.name},
        CU_FUNCTIONS(CU_ENTRY)};
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        if (get_address(functions[i].name, functions[i].slot, functions[i].since, 0, NULL) ||
            !*functions[i].slot) {
            snprintf(problem, sizeof problem, "the NVIDIA driver lacks %s: " INSTALL_DRIVER,
                     functions[i].name);
            return;
        }
    mc_cu.version = version;
}

static void initialize_driver(void)
{
    init_result = mc_cu.Init(0);
}

int mc_driver_version(void)
{
    pthread_once(&opened, open_driver);
    return mc_cu.version;
}

mircuda_status mircuda_driver_version(int32_t *version)
{
    REQUIRE_GIVEN(version);
    *version = mc_driver_version();
    return *version ? MIRCUDA_OK : FAIL(MIRCUDA_ERROR_NO_DEVICE, "%s", problem);
}

mircuda_status mc_driver_start(void)
{
    int32_t version;
    TRY(mircuda_driver_version(&version));
    pthread_once(&initialized, initialize_driver);
    if (init_result == CU_NO_DEVICE)
        return FAIL(MIRCUDA_ERROR_NO_DEVICE,
                    "the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES; "
                    "mircuda needs a card of compute capability 8.0 or later");
    if (mc_driver_status("cuInit", init_result))
        return FAIL(MIRCUDA_ERROR_NO_DEVICE, "%s: check nvidia-smi, or " INSTALL_DRIVER,
                    mircuda_last_error());
    return MIRCUDA_OK;
}

// The errors after which cuda.h asks for a new process, as every later call returns them too.
static bool is_lasting(cu_result result)
{
    static const cu_result lasting[] = {226, 700, 702, 710, 714, 715, 716,
                                        717, 718, 719, 721, 810, 911};
    for (size_t i = 0; i < COUNT_OF(lasting); i++)
        if (result == lasting[i])
            return true;
    return false;
}

mircuda_status mc_driver_status(const char *function, cu_result result)
{
    if (result == CU_SUCCESS)
        return MIRCUDA_OK;
    const char *text = NULL;
    mc_cu.GetErrorString(result, &text);
    return FAIL(result == CU_OUT_OF_MEMORY ? MIRCUDA_ERROR_MEMORY : MIRCUDA_ERROR_DRIVER,
                "%s failed: %s (%d)%s", function, text ? text : "unknown error", result,
                is_lasting(result)
                    ? "; any earlier GPU work may be the cause, and the process must be restarted"
                    : "");
}
