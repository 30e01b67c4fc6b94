#include "runtime/staging.h"

#include <stdlib.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "runtime/error.h"
#include "runtime/numbers.h"
#include "runtime/thread_pool.h"

// One core cannot fill the bus, so a thread pool fills a pinned chunk, piece by piece, while the
// GPU fetches the chunks before it. Only the caller's thread uses the driver.
enum { HELPERS = 11, CHUNKS = 4, CHUNK_BYTES = 4 << 20, PIECE_BYTES = 64 << 10, ALIGNMENT = 256 };

// Less than this does not pay for the threads.
enum { THREADS_FROM_BYTES = 512 << 10 };

// Mapping GPU memory takes longer than filling it, so up to this much is kept between uploads.
enum { KEPT_BYTES = 128 << 20 };

struct staging {
    pthread_mutex_t lock;
    char *pinned, *memory;
    size_t memory_bytes;
    void *drained[CHUNKS]; // events: the chunk may be filled again
    struct mc_thread_pool *copiers;
};

struct transfer {
    mircuda_device *device;
    struct staging *staging;
    const struct mc_upload *uploads;
    int count;
    void *stream;
    size_t bytes;

    char *chunk; // being filled with what belongs at bytes [begin, end) of the staging memory
    size_t begin, end;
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
    mc_thread_pool_stop(staging->copiers);
    free_memory(device, staging);
    if (staging->pinned)
        CU_QUIETLY(device, MemFreeHost, staging->pinned);
    for (int i = 0; i < CHUNKS && staging->drained[i]; i++)
        CU_QUIETLY(device, EventDestroy, staging->drained[i]);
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
        TRY(CU_ON(device, MemHostAlloc, (void **)&staging->pinned, CHUNKS * CHUNK_BYTES, 0));
    for (int i = 0; i < CHUNKS; i++)
        if (!staging->drained[i])
            TRY(CU_ON(device, EventCreate, &staging->drained[i], CU_EVENT_NO_TIMING));
    if (bytes >= THREADS_FROM_BYTES && !staging->copiers &&
        !(staging->copiers = mc_thread_pool_start(HELPERS)))
        return OUT_OF_MEMORY;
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

// `to` is aligned. The GPU fetches from memory much faster than from the caches of many cores.
static void copy_past_caches(char *to, const char *from, size_t bytes)
{
    size_t done = 0;
#ifdef __SSE2__
    for (; done + sizeof(__m128i) <= bytes; done += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(to + done), _mm_loadu_si128((const __m128i_u *)(from + done)));
    _mm_sfence();
#endif
    memcpy(to + done, from + done, bytes - done);
}

static void gather_piece(void *context, int piece)
{
    const struct transfer *transfer = context;
    const size_t begin = transfer->begin + (size_t)piece * PIECE_BYTES;
    const size_t end = MIN(begin + PIECE_BYTES, transfer->end);
    for (int i = 0; i < transfer->count; i++) {
        const struct mc_upload *upload = &transfer->uploads[i];
        const size_t start = (char *)upload->to - transfer->staging->memory;
        const size_t from = MAX(begin, start), to = MIN(end, start + upload->bytes);
        if (from < to)
            copy_past_caches(transfer->chunk + (from - transfer->begin),
                             (const char *)upload->from + (from - start), to - from);
    }
}

static mircuda_status send_chunk(struct transfer *transfer, size_t begin)
{
    mircuda_device *device = transfer->device;
    struct staging *staging = transfer->staging;
    const size_t turn = begin / CHUNK_BYTES % CHUNKS;
    const size_t bytes = MIN(CHUNK_BYTES, transfer->bytes - begin);
    transfer->chunk = staging->pinned + turn * CHUNK_BYTES;
    transfer->begin = begin;
    transfer->end = begin + bytes;
    TRY(CU_ON(device, EventSynchronize, staging->drained[turn]));
    const int pieces = (int)ceil_div((int64_t)bytes, PIECE_BYTES);
    if (transfer->bytes >= THREADS_FROM_BYTES)
        mc_thread_pool_run(staging->copiers, pieces, gather_piece, transfer);
    else
        for (int piece = 0; piece < pieces; piece++)
            gather_piece(transfer, piece);
    TRY(CU_ON(device, MemcpyAsync, staging->memory + begin, transfer->chunk, bytes,
              transfer->stream));
    return CU_ON(device, EventRecord, staging->drained[turn], transfer->stream);
}

static mircuda_status upload_all(struct transfer *transfer, struct mc_upload *uploads)
{
    size_t all = 0;
    for (int i = 0; i < transfer->count; i++) {
        const size_t bytes = round_up((int64_t)uploads[i].bytes, ALIGNMENT);
        all += bytes;
        transfer->bytes += uploads[i].from ? bytes : 0;
    }
    if (!all)
        return MIRCUDA_OK;
    TRY(reserve(transfer->device, transfer->staging, all));
    // What is only reserved lies after all that is sent.
    char *sent = transfer->staging->memory, *reserved = sent + transfer->bytes;
    for (int i = 0; i < transfer->count; i++) {
        char **to = uploads[i].from ? &sent : &reserved;
        uploads[i].to = *to;
        *to += round_up((int64_t)uploads[i].bytes, ALIGNMENT);
    }
    for (size_t begin = 0; begin < transfer->bytes; begin += CHUNK_BYTES)
        TRY(send_chunk(transfer, begin));
    return MIRCUDA_OK;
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
    mc_thread_pool_stop(staging->copiers);
    staging->copiers = NULL;
    free_memory(device, staging);
    pthread_mutex_unlock(&staging->lock);
}
