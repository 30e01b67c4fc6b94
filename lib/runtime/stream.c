// Streams and events.
#include "mircuda/stream.h"

#include <stdlib.h>

#include "runtime/device.h"
#include "runtime/error.h"

struct mircuda_event {
    mircuda_device *device;
    void *handle;
};

mircuda_status mircuda_stream_create(mircuda_device *device, void **stream)
{
    TRY(mc_require_gpu(device));
    REQUIRE_GIVEN(stream);
    *stream = NULL;
    TRY(CU_ON(device, StreamCreate, stream, CU_STREAM_NON_BLOCKING));
    mc_device_retain(device);
    return MIRCUDA_OK;
}

void mircuda_stream_destroy(mircuda_device *device, void *stream)
{
    if (!device || !device->context || !stream)
        return;
    CU_QUIETLY(device, StreamDestroy, stream);
    mircuda_device_close(device);
}

mircuda_status mircuda_stream_synchronize(mircuda_device *device, void *stream)
{
    TRY(mc_require_gpu(device));
    return CU_ON(device, StreamSynchronize, stream);
}

mircuda_status mc_is_confined(const mircuda_device *device, void *stream, bool *confined)
{
    void *context = NULL;
    const cu_result result =
        mc_enter(device, false) ? mc_cu.StreamGetCtx(stream, &context) : CU_SUCCESS;
    *confined = context != device->context;
    // That is how drivers before CUDA 13 answer for a green context.
    return mc_leave("cuStreamGetCtx", result == CU_NOT_SUPPORTED ? CU_SUCCESS : result);
}

mircuda_status mircuda_stream_wait(void *stream, mircuda_event *event)
{
    REQUIRE_GIVEN(event);
    return CU_ON(event->device, StreamWaitEvent, stream, event->handle, 0);
}

mircuda_status mircuda_event_create(mircuda_device *device, bool timing, mircuda_event **event)
{
    TRY(mc_require_gpu(device));
    REQUIRE_GIVEN(event);
    if (!(*event = calloc(1, sizeof **event)))
        return OUT_OF_MEMORY;
    (*event)->device = mc_device_retain(device);
    const mircuda_status status =
        CU_ON(device, EventCreate, &(*event)->handle, timing ? 0 : CU_EVENT_NO_TIMING);
    if (status) {
        mircuda_event_destroy(*event);
        *event = NULL;
    }
    return status;
}

void mircuda_event_destroy(mircuda_event *event)
{
    if (!event)
        return;
    if (event->handle)
        CU_QUIETLY(event->device, EventDestroy, event->handle);
    mircuda_device_close(event->device);
    free(event);
}

mircuda_status mircuda_event_record(mircuda_event *event, void *stream)
{
    REQUIRE_GIVEN(event);
    return CU_ON(event->device, EventRecord, event->handle, stream);
}

mircuda_status mircuda_event_synchronize(mircuda_event *event)
{
    REQUIRE_GIVEN(event);
    return CU_ON(event->device, EventSynchronize, event->handle);
}

mircuda_status mircuda_event_elapsed(mircuda_event *start, mircuda_event *end, float *milliseconds)
{
    REQUIRE_GIVEN(start);
    REQUIRE_GIVEN(end);
    REQUIRE_GIVEN(milliseconds);
    return CU_ON(start->device, EventElapsedTime, milliseconds, start->handle, end->handle);
}
