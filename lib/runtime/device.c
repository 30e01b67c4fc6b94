#include "runtime/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/numbers.h"

enum { OLDEST_ARCHITECTURE = 80, SMALLEST_SHARED_BYTES = 99 << 10 };

// Jetson Thor reports no memory clock or bus width. This is the rate in its data sheet.
static const int64_t unreported_bytes_per_second = 273000000000;

static _Thread_local struct {
    bool pushed, relaxed;
    int capture_mode; // the caller's
    cu_result result;
} entered;

bool mc_enter(const mircuda_device *device, bool relax)
{
    void *current = NULL;
    entered.pushed = entered.relaxed = false;
    entered.result = mc_cu.CtxGetCurrent(&current);
    if (!entered.result && current != device->context) {
        entered.result = mc_cu.CtxPushCurrent(device->context);
        entered.pushed = !entered.result;
    }
    if (!entered.result && relax) {
        entered.capture_mode = CU_CAPTURE_RELAXED;
        entered.result = mc_cu.ThreadExchangeStreamCaptureMode(&entered.capture_mode);
        entered.relaxed = !entered.result;
    }
    return !entered.result;
}

mircuda_status mc_leave(const char *function, cu_result result)
{
    void *popped;
    // Reporting a failed pop would make the caller drop what the call itself has created.
    if (entered.relaxed)
        mc_cu.ThreadExchangeStreamCaptureMode(&entered.capture_mode);
    if (entered.pushed)
        mc_cu.CtxPopCurrent(&popped);
    if (!function)
        return MIRCUDA_OK;
    TRY(mc_driver_status("making the context current", entered.result));
    return mc_driver_status(function, result);
}

mircuda_status mc_require_gpu(const mircuda_device *device)
{
    REQUIRE_GIVEN(device);
    REQUIRE(device->context, "device: expected a GPU, got a described sm_%d, which only compiles",
            device->info.architecture);
    return MIRCUDA_OK;
}

mircuda_status mc_require_uncaptured(const mircuda_device *device, void *stream)
{
    int capturing = 0;
    TRY(CU_ON(device, StreamIsCapturing, stream, &capturing));
    REQUIRE(!capturing,
            "stream: expected one that is not under capture, as this call allocates or waits");
    return MIRCUDA_OK;
}

mircuda_status mircuda_device_count(int32_t *count)
{
    REQUIRE_GIVEN(count);
    *count = 0;
    TRY(mc_driver_start());
    return CU(DeviceGetCount, count);
}

static mircuda_status query(int ordinal, int *handle, struct mircuda_device_info *info)
{
    int32_t count;
    TRY(mircuda_device_count(&count));
    if (ordinal < 0 || ordinal >= count)
        return FAIL(MIRCUDA_ERROR_NO_DEVICE, "there is no GPU %d: the driver sees %d", ordinal,
                    count);
    TRY(CU(DeviceGet, handle, ordinal));

    int major, minor, multiprocessors, shared_bytes, l2_bytes, kilohertz, bus_bits, has_pools,
        integrated;
    const struct {
        int attribute, *value;
    } attributes[] = {
        {CU_DEVICE_MAJOR, &major},
        {CU_DEVICE_MINOR, &minor},
        {CU_DEVICE_MULTIPROCESSORS, &multiprocessors},
        {CU_DEVICE_SHARED_BYTES_OPT_IN, &shared_bytes},
        {CU_DEVICE_L2_BYTES, &l2_bytes},
        {CU_DEVICE_MEMORY_KILOHERTZ, &kilohertz},
        {CU_DEVICE_MEMORY_BUS_BITS, &bus_bits},
        {CU_DEVICE_HAS_POOLS, &has_pools},
        {CU_DEVICE_INTEGRATED, &integrated},
    };
    for (size_t i = 0; i < COUNT_OF(attributes); i++)
        TRY(CU(DeviceGetAttribute, attributes[i].value, attributes[i].attribute, *handle));
    const int64_t bytes_per_second = 2000LL * kilohertz * bus_bits / 8; // two transfers a clock
    size_t total_bytes;
    TRY(CU(DeviceTotalMem, &total_bytes, *handle));
    *info = (struct mircuda_device_info){
        .struct_size = sizeof *info,
        .ordinal = ordinal,
        .architecture = major * 10 + minor,
        .multiprocessors = multiprocessors,
        .shared_bytes = shared_bytes,
        .l2_bytes = l2_bytes,
        .total_bytes = (int64_t)total_bytes,
        .bytes_per_second = bytes_per_second > 0 ? bytes_per_second : unreported_bytes_per_second,
        .has_pools = has_pools,
        .integrated = integrated,
    };
    return CU(DeviceGetName, info->name, sizeof info->name, *handle);
}

mircuda_status mircuda_device_query(int32_t ordinal, struct mircuda_device_info *info)
{
    int handle;
    struct mircuda_device_info found;
    TRY(query(ordinal, &handle, &found));
    return WRITE_PARAMS(info, found);
}

static mircuda_status attach_gpu(mircuda_device *device, int ordinal)
{
    TRY(query(ordinal, &device->handle, &device->info));
    const int architecture = device->info.architecture;
    if (architecture < OLDEST_ARCHITECTURE)
        return FAIL(MIRCUDA_ERROR_NO_DEVICE,
                    "GPU %d (%s) has compute capability %d.%d, and mircuda needs 8.0 or later",
                    ordinal, device->info.name, architecture / 10, architecture % 10);
    if (device->info.has_pools)
        TRY(CU(DeviceGetDefaultMemPool, &device->pool, device->handle));
    return CU(DevicePrimaryCtxRetain, &device->context, device->handle);
}

static mircuda_status describe(mircuda_device *device, int architecture)
{
    REQUIRE(architecture >= OLDEST_ARCHITECTURE && architecture < 1000,
            "architecture: expected 80 or later, such as 90 for sm_90a, got %d", architecture);
    const bool large = architecture == 90 || architecture / 10 == 10 || architecture == 110;
    const bool medium = architecture == 80 || architecture == 87;
    device->info = (struct mircuda_device_info){
        .struct_size = sizeof device->info,
        .ordinal = -1,
        .architecture = architecture,
        .shared_bytes = large    ? 227 << 10
                        : medium ? 163 << 10
                                 : SMALLEST_SHARED_BYTES,
    };
    snprintf(device->info.name, sizeof device->info.name, "described sm_%d", architecture);
    return MIRCUDA_OK;
}

static bool switched_on(bool option, const char *variable)
{
    const char *value = getenv(variable);
    return option || (value && *value && strcmp(value, "0") != 0);
}

static mircuda_status set_up(mircuda_device *device, const struct mircuda_device_params *params)
{
    if (params->cache_dir && !(device->cache_dir = strdup(params->cache_dir)))
        return OUT_OF_MEMORY;
    TRY(params->architecture ? describe(device, params->architecture)
                             : attach_gpu(device, params->ordinal));
    device->features = device->info.architecture;
    device->block_bytes = (int)device->info.shared_bytes;
    if (switched_on(params->portable, "MIRCUDA_PORTABLE")) {
        const char *asked = getenv("MIRCUDA_PORTABLE");
        device->features =
            asked && !strcmp(asked, "89") ? MIN(device->features, 89) : OLDEST_ARCHITECTURE;
        device->info.shared_bytes = MIN(device->info.shared_bytes, SMALLEST_SHARED_BYTES);
    }
    device->chaining =
        device->features >= 90 && !switched_on(params->no_chaining, "MIRCUDA_NO_CHAINING");
    device->cache_only = switched_on(params->cache_only, "MIRCUDA_CACHE_ONLY");
    return MIRCUDA_OK;
}

mircuda_status mircuda_device_open(const struct mircuda_device_params *params,
                                   mircuda_device **device)
{
    REQUIRE_GIVEN(device);
    *device = NULL;
    struct mircuda_device_params options = {0};
    if (params)
        TRY(READ_PARAMS(options, params));
    mircuda_device *opened = calloc(1, sizeof *opened);
    if (!opened)
        return OUT_OF_MEMORY;
    opened->references = 1;
    pthread_mutex_init(&opened->lock, NULL);
    const mircuda_status status = set_up(opened, &options);
    if (status)
        mircuda_device_close(opened);
    else
        *device = opened;
    return status;
}

mircuda_device *mc_device_retain(mircuda_device *device)
{
    device->references++;
    return device;
}

void mircuda_device_close(mircuda_device *device)
{
    if (!device || --device->references)
        return;
    const struct mc_attachment attachments[] = {device->kernels, device->staging};
    for (size_t i = 0; i < COUNT_OF(attachments); i++)
        if (attachments[i].state)
            attachments[i].destroy(device, attachments[i].state);
    if (device->context)
        mc_cu.DevicePrimaryCtxRelease(device->handle);
    pthread_mutex_destroy(&device->lock);
    free(device->cache_dir);
    free(device);
}

const struct mircuda_device_info *mircuda_device_get_info(const mircuda_device *device)
{
    return device ? &device->info : NULL;
}

mircuda_status mircuda_device_free_bytes(mircuda_device *device, int64_t *bytes)
{
    TRY(mc_require_gpu(device));
    REQUIRE_GIVEN(bytes);
    size_t free_bytes = 0, total_bytes;
    TRY(CU_ON(device, MemGetInfo, &free_bytes, &total_bytes));
    *bytes = (int64_t)free_bytes;
    return MIRCUDA_OK;
}
