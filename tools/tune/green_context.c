#include "tune/green_context.h"

#include <dlfcn.h>

#include "mircuda/mircuda.h"
#include "runtime/device.h"
#include "runtime/error.h"

enum { RESOURCE_MULTIPROCESSORS = 1, WITH_DEFAULT_STREAM = 1, IGNORE_COSCHEDULING = 1 };

// CUdevResource
struct resource {
    _Alignas(8) char opaque[96];
    unsigned multiprocessors;
    char more[44];
};

static struct {
    cu_result (*DeviceGetDevResource)(int device, struct resource *whole, int type);
    cu_result (*DevSmResourceSplitByCount)(struct resource *parts, unsigned *count,
                                           const struct resource *whole, struct resource *rest,
                                           unsigned flags, unsigned multiprocessors);
    cu_result (*DevResourceGenerateDesc)(void **description, struct resource *parts,
                                         unsigned count);
    cu_result (*GreenCtxCreate)(void **context, void *description, int device, unsigned flags);
    cu_result (*GreenCtxStreamCreate)(void **stream, void *context, unsigned flags, int priority);
    cu_result (*GreenCtxDestroy)(void *context);
} driver;
#define GREEN(function, ...) mc_driver_status("cu" #function, driver.function(__VA_ARGS__))

bool has_green_contexts(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(function) (*(void **)&driver.function = dlsym(library, "cu" #function))
    return library && FIND(DeviceGetDevResource) && FIND(DevSmResourceSplitByCount) &&
           FIND(DevResourceGenerateDesc) && FIND(GreenCtxCreate) && FIND(GreenCtxStreamCreate) &&
           FIND(GreenCtxDestroy);
}

mircuda_status green_context_open(struct green_context *green, mircuda_device *device,
                                  int multiprocessors, bool with_clusters)
{
    *green = (struct green_context){device};
    REQUIRE(multiprocessors <= device->info.multiprocessors,
            "multiprocessors: expected at most %d, got %d", device->info.multiprocessors,
            multiprocessors);
    if (!has_green_contexts())
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "green contexts need a driver for CUDA 12.5");
    struct resource whole = {0}, part = {0};
    unsigned parts = 1;
    void *description;
    TRY(GREEN(DeviceGetDevResource, device->handle, &whole, RESOURCE_MULTIPROCESSORS));
    TRY(GREEN(DevSmResourceSplitByCount, &part, &parts, &whole, NULL,
              with_clusters ? 0 : IGNORE_COSCHEDULING, multiprocessors));
    REQUIRE(parts == 1, "multiprocessors: the driver cannot set %d apart", multiprocessors);
    green->multiprocessors = (int)part.multiprocessors;
    TRY(GREEN(DevResourceGenerateDesc, &description, &part, 1));
    TRY(GREEN(GreenCtxCreate, &green->context, description, device->handle, WITH_DEFAULT_STREAM));
    return GREEN(GreenCtxStreamCreate, &green->stream, green->context, CU_STREAM_NON_BLOCKING, 0);
}

void green_context_close(struct green_context *green)
{
    if (green->stream)
        CU_QUIETLY(green->device, StreamDestroy, green->stream);
    if (green->context)
        driver.GreenCtxDestroy(green->context);
    *green = (struct green_context){0};
}

enum { MOST_MULTIPROCESSORS = 1024 };

MIRCUDA_EXPORT(mark_multiprocessor, unsigned char *marks;)

// Blocks that linger, and are more than fit, reach every multiprocessor that they may.
static const char marking_source[] =
    "extern \"C\" __global__ void mark_multiprocessor(mark_multiprocessor_args args)\n"
    "{\n"
    "    unsigned id;\n"
    "    asm volatile(\"mov.u32 %0, %%smid;\" : \"=r\"(id));\n"
    "    args.marks[id % 1024] = 1;\n"
    "    for (const long long start = clock64(); clock64() - start < 20000;)\n"
    "        ;\n"
    "}\n";

struct marking {
    struct mark_multiprocessor_kernel kernel;
    mircuda_buffer *marks;
};

static mircuda_status enqueue_marking(void *user, void *stream)
{
    const struct marking *marking = user;
    return mark_multiprocessor_launch(
        marking->kernel,
        mircuda_launch(.grid = {MOST_MULTIPROCESSORS}, .block = {1024}, .stream = stream),
        (struct mark_multiprocessor_args){mircuda_buffer_data(marking->marks)});
}

mircuda_status count_multiprocessors(mircuda_device *device, void *stream, int *count)
{
    struct marking marking;
    TRY(mark_multiprocessor_load(
        device, mircuda_kernel_params(.source = {"mark_multiprocessor.cu", marking_source}),
        &marking.kernel));
    TRY(mircuda_buffer_create(device,
                              mircuda_buffer_params(.dtype = MIRCUDA_U8,
                                                    .count = MOST_MULTIPROCESSORS, .stream = stream,
                                                    .zeroed = true),
                              &marking.marks));
    mircuda_graph *graph;
    unsigned char marks[MOST_MULTIPROCESSORS] = {0};
    mircuda_status status = mircuda_graph_capture(
        device,
        mircuda_graph_params(.stream = stream, .enqueue = enqueue_marking, .user = &marking),
        &graph);
    if (!status)
        status = mircuda_graph_launch(graph);
    if (!status)
        status = mircuda_buffer_read(marking.marks, marks, sizeof marks);
    mircuda_graph_destroy(graph);
    mircuda_buffer_release(marking.marks);
    *count = 0;
    for (int i = 0; i < MOST_MULTIPROCESSORS; i++)
        *count += marks[i];
    return status;
}
