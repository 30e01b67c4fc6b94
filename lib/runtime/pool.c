#include "runtime/pool.h"

#include "mircuda/memory.h"
#include "runtime/error.h"
#include "runtime/staging.h"

mircuda_status mc_allocate(mircuda_device *device, size_t bytes, void *stream, void **address)
{
    // The memory would be the graph's, and exist only while that runs.
    TRY(mc_require_uncaptured(device, stream));
    const mircuda_status status =
        device->pool ? CU_ON(device, MemAllocFromPoolAsync, address, bytes, device->pool, stream)
                     : CU_ON(device, MemAlloc, address, bytes);
    if (status)
        mc_prefix_error("allocating %zu bytes on GPU %d", bytes, device->info.ordinal);
    return status;
}

void mc_free(mircuda_device *device, void *address, void *stream)
{
    if (address && device->pool)
        CU_QUIETLY(device, MemFreeAsync, address, stream);
    else if (address)
        CU_QUIETLY(device, MemFree, address);
}

mircuda_status mc_copy_and_wait(mircuda_device *device, void *to, const void *from, size_t bytes,
                                void *stream)
{
    TRY(mc_require_uncaptured(device, stream));
    TRY(CU_ON(device, MemcpyAsync, to, from, bytes, stream));
    const mircuda_status status = CU_ON(device, StreamSynchronize, stream);
    if (status) // it may have failed before it began to wait
        CU_QUIETLY(device, StreamSynchronize, stream);
    return status;
}

static mircuda_status require_pool(const mircuda_device *device)
{
    TRY(mc_require_gpu(device));
    if (!device->pool)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s has no memory pools", device->info.name);
    return MIRCUDA_OK;
}

mircuda_status mircuda_pool_set_threshold(mircuda_device *device, uint64_t bytes)
{
    TRY(require_pool(device));
    return CU_ON(device, MemPoolSetAttribute, device->pool, CU_POOL_RELEASE_THRESHOLD, &bytes);
}

mircuda_status mircuda_pool_trim(mircuda_device *device, size_t bytes_to_keep)
{
    TRY(mc_require_gpu(device));
    mc_staging_trim(device);
    return device->pool ? CU_ON(device, MemPoolTrimTo, device->pool, bytes_to_keep) : MIRCUDA_OK;
}

mircuda_status mircuda_pool_usage(mircuda_device *device, uint64_t *reserved_bytes,
                                  uint64_t *used_bytes)
{
    TRY(require_pool(device));
    REQUIRE_GIVEN(reserved_bytes);
    REQUIRE_GIVEN(used_bytes);
    TRY(CU_ON(device, MemPoolGetAttribute, device->pool, CU_POOL_RESERVED_BYTES, reserved_bytes));
    return CU_ON(device, MemPoolGetAttribute, device->pool, CU_POOL_USED_BYTES, used_bytes);
}
