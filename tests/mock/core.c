// The mock driver's entry points, bookkeeping, devices and contexts.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "objects.h"
#include "settings.h"

#define EXPORTED __attribute__((visibility("default")))

EXPORTED struct mock_driver mock;
struct object *objects;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// A context's handle is the address of its count of references.
static int contexts[GPUS];
static _Thread_local int *context_stack[16];
static _Thread_local size_t context_depth;

__attribute__((constructor)) static void read_settings(void)
{
    mock.version = setting("MOCK_CUDA_VERSION", 13000);
    mock.gpus = setting("MOCK_CUDA_GPUS", GPUS);
    mock.arch = setting("MOCK_CUDA_ARCH", 90);
    mock.uneven = setting("MOCK_CUDA_UNEVEN", 0);
}

EXPORTED int mock_live_total(void)
{
    int total = 0;
    for (int kind = 0; kind < MOCK_KINDS; kind++)
        total += mock.live[kind];
    return total;
}

void *current_context(void)
{
    return context_depth ? context_stack[context_depth - 1] : NULL;
}

int current_gpu(void)
{
    return (int)(context_stack[context_depth - 1] - contexts);
}

void *create_object(enum mock_kind kind, size_t bytes)
{
    struct object *object = calloc(1, bytes);
    if (!object)
        abort();
    *object = (struct object){kind, current_gpu(), objects};
    mock.live[kind]++;
    return objects = object;
}

void destroy_object(void *object)
{
    struct object **link = &objects;
    while (*link != object)
        link = &(*link)->next;
    mock.live[(*link)->kind]--;
    *link = (*link)->next;
    free(object);
}

void report_misuse(const char *function, const char *rule)
{
    fprintf(stderr, "%s: expected %s\n", function, rule);
    mock.misuses++;
}

cu_result check_handle(const char *function, const void *handle, enum mock_kind kind)
{
    for (const struct object *object = objects; object; object = object->next)
        if (object == handle && object->kind == kind && object->gpu == current_gpu())
            return CU_SUCCESS;
    return MISUSE(function, "a live handle of the current context", CU_INVALID_HANDLE);
}

cu_result begin_call(const char *function, int traits)
{
    pthread_mutex_lock(&lock);
    mock.calls++;
    if (!mock.initialized)
        return MISUSE(function, "cuInit first", CU_NOT_INITIALIZED);
    if (!(traits & NO_CONTEXT) && !(context_depth && contexts[current_gpu()]))
        return MISUSE(function, "a current, retained context", CU_INVALID_CONTEXT);
    if (traits & UNSAFE && spoils_capture())
        return CU_CAPTURE_UNSUPPORTED;
    const bool counted =
        mock.fail_name ? !strcmp(mock.fail_name, function + strlen("mock_")) : !(traits & SPARED);
    return counted && mock.fail_call && !--mock.fail_call ? CU_OUT_OF_MEMORY : CU_SUCCESS;
}

void end_call(const cu_result *unused)
{
    (void)unused;
    pthread_mutex_unlock(&lock);
}

EXPORTED cu_result cuDriverGetVersion(int *version)
{
    *version = mock.version;
    return mock.version ? CU_SUCCESS : CU_STUB_LIBRARY;
}

EXPORTED cu_result cuGetProcAddress_v2(const char *name, void **address, int version,
                                       uint64_t flags, int *status)
{
    static const struct {
        const char *name;
        void *address;
    } functions[] = {
#define MOCK_ENTRY(name, since, parameters) {"cu" #name, (void *)mock_##name},
        CU_FUNCTIONS(MOCK_ENTRY)};
    *address = NULL;
    if (version > mock.version || flags)
        return CU_INVALID_VALUE;
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        if (!strcmp(functions[i].name, name))
            *address = functions[i].address;
    if (status)
        *status = !*address;
    return CU_SUCCESS;
}

cu_result mock_Init(unsigned flags)
{
    RULE(flags == 0);
    mock.initialized = mock.gpus > 0;
    return mock.initialized ? CU_SUCCESS : CU_NO_DEVICE;
}

// NVRTC's own cache looks for this name.
EXPORTED cu_result cuInit(unsigned flags)
{
    return mock_Init(flags);
}

cu_result mock_GetErrorString(cu_result error, const char **text)
{
    *text = error == CU_OUT_OF_MEMORY ? "out of memory" : "refused by the mock driver";
    return CU_SUCCESS;
}

#define DEVICE_CALL(traits)                                                                        \
    CALL(NO_CONTEXT | (traits));                                                                   \
    RULE(device >= 0 && device < MIN(mock.gpus, GPUS))

cu_result mock_DeviceGetCount(int *count)
{
    CALL(NO_CONTEXT);
    *count = mock.gpus;
    return CU_SUCCESS;
}

cu_result mock_DeviceGet(int *handle, int device)
{
    DEVICE_CALL(0);
    *handle = device;
    return CU_SUCCESS;
}

cu_result mock_DeviceGetName(char *name, int bytes, int device)
{
    DEVICE_CALL(0);
    snprintf(name, bytes, "Mock GPU %d", device);
    return CU_SUCCESS;
}

cu_result mock_DeviceTotalMem(size_t *bytes, int device)
{
    DEVICE_CALL(0);
    *bytes = TOTAL_BYTES;
    return CU_SUCCESS;
}

cu_result mock_DeviceGetAttribute(int *value, int attribute, int device)
{
    DEVICE_CALL(0);
    const int answers[][2] = {
        {CU_DEVICE_MULTIPROCESSORS, MULTIPROCESSORS},
        {CU_DEVICE_INTEGRATED, 0},
        {CU_DEVICE_MEMORY_KILOHERTZ, mock.no_memory_rate ? 0 : 2619000},
        {CU_DEVICE_MEMORY_BUS_BITS, mock.no_memory_rate ? 0 : 5120},
        {CU_DEVICE_L2_BYTES, 50 << 20},
        {CU_DEVICE_MAJOR, mock.arch / 10},
        {CU_DEVICE_MINOR, mock.arch % 10},
        {CU_DEVICE_SHARED_BYTES_OPT_IN, BLOCK_SHARED_BYTES},
        {CU_DEVICE_HAS_POOLS, !mock.no_pools},
    };
    for (size_t i = 0; i < COUNT_OF(answers); i++)
        if (answers[i][0] == attribute) {
            *value = answers[i][1];
            return CU_SUCCESS;
        }
    return MISUSE(__func__, "an attribute that the mock knows", CU_INVALID_VALUE);
}

cu_result mock_DeviceGetDefaultMemPool(void **pool, int device)
{
    DEVICE_CALL(0);
    RULE(!mock.no_pools);
    *pool = &contexts[device];
    return CU_SUCCESS;
}

cu_result mock_DevicePrimaryCtxRetain(void **context, int device)
{
    DEVICE_CALL(0);
    contexts[device]++;
    mock.live[MOCK_CONTEXT]++;
    *context = &contexts[device];
    return CU_SUCCESS;
}

cu_result mock_DevicePrimaryCtxRelease(int device)
{
    DEVICE_CALL(SPARED);
    RULE(contexts[device] > 0);
    contexts[device]--;
    mock.live[MOCK_CONTEXT]--;
    return CU_SUCCESS;
}

cu_result mock_CtxGetCurrent(void **context)
{
    CALL(NO_CONTEXT | SPARED);
    *context = current_context();
    return CU_SUCCESS;
}

cu_result mock_CtxPushCurrent(void *context)
{
    CALL(NO_CONTEXT | SPARED);
    RULE(context == &contexts[0] || context == &contexts[1]);
    RULE(context_depth < COUNT_OF(context_stack));
    context_stack[context_depth++] = context;
    return CU_SUCCESS;
}

cu_result mock_CtxPopCurrent(void **context)
{
    CALL(NO_CONTEXT | SPARED);
    RULE(context_depth > 0);
    *context = context_stack[--context_depth];
    return CU_SUCCESS;
}
