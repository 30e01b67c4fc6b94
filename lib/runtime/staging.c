#include "runtime/staging.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"

// One core cannot fill the bus, so several lanes each alternate between two pinned chunks.
enum { LANES = 8, CHUNK_BYTES = 1 << 20, ALIGNMENT = 256 };

// Mapping GPU memory takes longer than filling it, so up to this much is kept between uploads.
enum { KEPT_BYTES = 128 << 20 };

struct staging {
    pthread_mutex_t lock;
    char *pinned, *memory;
    size_t memory_bytes;
    void *drained[LANES][2]; // events: the chunk may be filled again
};

struct transfer {
    mircuda_device *device;
    struct staging *staging;
    const struct mc_upload *uploads;
    int count;
    void *stream;
    size_t bytes;
    atomic_size_t next;
};

static void free_memory(mircuda_device *device, struct staging *staging)
{
    if (staging->memory)
        CU_QUIETLY(device, MemFree, staging->memory);
    staging->memory = NULL;
    staging->memory_bytes = 0;
}

static void destroy(mircuda_device *device, void *state)
{
    struct staging *staging = state;
    free_memory(device, staging);
    if (staging->pinned)
        CU_QUIETLY(device, MemFreeHost, staging->pinned);
    for (int i = 0; i < LANES * 2 && staging->drained[i / 2][i % 2]; i++)
        CU_QUIETLY(device, EventDestroy, staging->drained[i / 2][i % 2]);
    pthread_mutex_destroy(&staging->lock);
    free(staging);
}

static struct staging *lock_staging(mircuda_device *device)
{
    pthread_mutex_lock(&device->lock);
    struct staging *staging = device->staging.state;
    if (!staging && (staging = calloc(1, sizeof *staging))) {
        pthread_mutex_init(&staging->lock, NULL);
        device->staging = (struct mc_attachment){staging, destroy};
    }
    pthread_mutex_unlock(&device->lock);
    if (staging)
        pthread_mutex_lock(&staging->lock);
    return staging;
}

static mircuda_status reserve(mircuda_device *device, struct staging *staging, size_t bytes)
{
    if (!staging->pinned)
        TRY(CU_ON(device, MemHostAlloc, (void **)&staging->pinned, LANES * 2 * CHUNK_BYTES, 0));
    for (int i = 0; i < LANES * 2; i++)
        if (!staging->drained[i / 2][i % 2])
            TRY(CU_ON(device, EventCreate, &staging->drained[i / 2][i % 2], CU_EVENT_NO_TIMING));
    if (staging->memory_bytes >= bytes)
        return MIRCUDA_OK;
    free_memory(device, staging);
    const mircuda_status status = CU_ON(device, MemAlloc, (void **)&staging->memory, bytes);
    if (status)
        mc_prefix_error("staging %zu bytes on GPU %d", bytes, device->info.ordinal);
    else
        staging->memory_bytes = bytes;
    return status;
}

// Fills `chunk` with what belongs at bytes [begin, end) of the staging memory.
static void gather(const struct transfer *transfer, char *chunk, size_t begin, size_t end)
{
    for (int i = 0; i < transfer->count; i++) {
        const struct mc_upload *upload = &transfer->uploads[i];
        const size_t start = (char *)upload->to - transfer->staging->memory;
        const size_t from = MAX(begin, start), to = MIN(end, start + upload->bytes);
        if (from < to)
            memcpy(chunk + (from - begin), (const char *)upload->from + (from - start), to - from);
    }
}

static mircuda_status run_lane(void *context, int lane)
{
    struct transfer *transfer = context;
    mircuda_device *device = transfer->device;
    struct staging *staging = transfer->staging;
    for (int turn = 0;; turn ^= 1) {
        const size_t begin = atomic_fetch_add(&transfer->next, CHUNK_BYTES);
        if (begin >= transfer->bytes)
            return MIRCUDA_OK;
        const size_t end = MIN(begin + CHUNK_BYTES, transfer->bytes);
        char *chunk = staging->pinned + (size_t)(lane * 2 + turn) * CHUNK_BYTES;
        TRY(CU_ON(device, EventSynchronize, staging->drained[lane][turn]));
        gather(transfer, chunk, begin, end);
        TRY(CU_ON(device, MemcpyAsync, staging->memory + begin, chunk, end - begin,
                  transfer->stream));
        TRY(CU_ON(device, EventRecord, staging->drained[lane][turn], transfer->stream));
    }
}

static mircuda_status upload_all(struct transfer *transfer, struct mc_upload *uploads)
{
    for (int i = 0; i < transfer->count; i++)
        transfer->bytes += round_up((int64_t)uploads[i].bytes, ALIGNMENT);
    if (!transfer->bytes)
        return MIRCUDA_OK;
    TRY(reserve(transfer->device, transfer->staging, transfer->bytes));
    char *to = transfer->staging->memory;
    for (int i = 0; i < transfer->count; i++) {
        uploads[i].to = to;
        to += round_up((int64_t)uploads[i].bytes, ALIGNMENT);
    }
    const int lanes = (int)MIN(LANES, transfer->bytes / CHUNK_BYTES);
    // The per-thread default stream, handle 2, would be another stream on another thread.
    if (lanes < 2 || (uintptr_t)transfer->stream == 2)
        return run_lane(transfer, 0);
    return mc_parallel_for(lanes, run_lane, transfer);
}

mircuda_status mc_staging_begin(mircuda_device *device, struct mc_upload *uploads, int count,
                                void *stream)
{
    struct transfer transfer = {
        .device = device, .uploads = uploads, .count = count, .stream = stream};
    if (!(transfer.staging = lock_staging(device)))
        return OUT_OF_MEMORY;
    const mircuda_status status = upload_all(&transfer, uploads);
    if (status) {
        CU_QUIETLY(device, StreamSynchronize, stream);
        pthread_mutex_unlock(&transfer.staging->lock);
    }
    return status;
}

mircuda_status mc_staging_end(mircuda_device *device, void *stream)
{
    struct staging *staging = device->staging.state;
    const mircuda_status status = CU_ON(device, StreamSynchronize, stream);
    // The wait may have failed before it began, and the work's memory is about to be used again.
    if (status)
        CU_QUIETLY(device, StreamSynchronize, stream);
    if (staging->memory_bytes > KEPT_BYTES)
        free_memory(device, staging);
    pthread_mutex_unlock(&staging->lock);
    return status;
}

void mc_staging_trim(mircuda_device *device)
{
    struct staging *staging = lock_staging(device);
    if (!staging)
        return;
    free_memory(device, staging);
    pthread_mutex_unlock(&staging->lock);
}
