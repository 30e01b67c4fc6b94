// Typed device buffers, pinned host memory, and the copies between them.
#include <stdlib.h>
#include <string.h>

#include "mircuda/memory.h"
#include "runtime/error.h"
#include "runtime/numbers.h"
#include "runtime/pool.h"

struct mircuda_buffer {
    mircuda_device *device;
    mircuda_buffer *viewed; // NULL where this buffer owns the memory
    void *data, *stream;
    size_t bytes;
    mircuda_dtype dtype;
    atomic_int references;
};

struct mircuda_pinned {
    mircuda_device *device;
    mircuda_event *transferred;
    void *data;
    size_t bytes;
};

static mircuda_status size_of(mircuda_dtype dtype, int64_t count, size_t *bytes)
{
    const size_t each = mircuda_dtype_size(dtype);
    REQUIRE(each, "dtype: expected an element type, got %d", dtype);
    REQUIRE(count > 0, "count: expected at least 1, got %" PRId64, count);
    REQUIRE(!__builtin_mul_overflow(count, each, bytes) && *bytes <= INT64_MAX,
            "count: the size of %" PRId64 " %s elements overflows", count,
            mircuda_dtype_name(dtype));
    return MIRCUDA_OK;
}

static mircuda_status wrap(mircuda_buffer fields, mircuda_buffer **buffer)
{
    if (!(*buffer = malloc(sizeof **buffer)))
        return OUT_OF_MEMORY;
    **buffer = fields;
    (*buffer)->references = 1;
    mc_device_retain(fields.device);
    mircuda_buffer_retain(fields.viewed);
    return MIRCUDA_OK;
}

mircuda_status mircuda_buffer_create(mircuda_device *device,
                                     const struct mircuda_buffer_params *params,
                                     mircuda_buffer **buffer)
{
    TRY(mc_require_gpu(device));
    REQUIRE_GIVEN(buffer);
    *buffer = NULL;
    struct mircuda_buffer_params options;
    TRY(READ_PARAMS(options, params));
    size_t bytes;
    TRY(size_of(options.dtype, options.count, &bytes));
    mircuda_buffer *made;
    TRY(wrap(
        (mircuda_buffer){
            .device = device, .stream = options.stream, .bytes = bytes, .dtype = options.dtype},
        &made));
    mircuda_status status = mc_allocate(device, bytes, made->stream, &made->data);
    if (!status && options.from)
        status = mircuda_buffer_write(made, options.from, bytes);
    else if (!status && options.zeroed)
        status = CU_ON(device, MemsetD8Async, made->data, 0, bytes, made->stream);
    if (status)
        mircuda_buffer_release(made);
    else
        *buffer = made;
    return status;
}

mircuda_status mircuda_buffer_view(mircuda_buffer *buffer, int64_t first, mircuda_dtype dtype,
                                   int64_t count, mircuda_buffer **view)
{
    REQUIRE_GIVEN(buffer);
    REQUIRE_GIVEN(view);
    *view = NULL;
    size_t bytes;
    TRY(size_of(dtype, count, &bytes));
    const int64_t available = mircuda_buffer_count(buffer);
    REQUIRE(first >= 0 && first < available, "first: expected 0 to %" PRId64 ", got %" PRId64,
            available - 1, first);
    const size_t offset = first * mircuda_dtype_size(buffer->dtype);
    REQUIRE(bytes <= buffer->bytes - offset, "count: the view needs %zu bytes and %zu are left",
            bytes, buffer->bytes - offset);
    void *data = (char *)buffer->data + offset;
    REQUIRE(is_aligned(data, mircuda_dtype_size(dtype)),
            "first: element %" PRId64 " is not aligned for %s", first, mircuda_dtype_name(dtype));
    return wrap((mircuda_buffer){.device = buffer->device,
                                 .viewed = buffer->viewed ? buffer->viewed : buffer,
                                 .data = data,
                                 .stream = buffer->stream,
                                 .bytes = bytes,
                                 .dtype = dtype},
                view);
}

mircuda_buffer *mircuda_buffer_retain(mircuda_buffer *buffer)
{
    if (buffer)
        buffer->references++;
    return buffer;
}

void mircuda_buffer_release(mircuda_buffer *buffer)
{
    while (buffer && !--buffer->references) {
        mircuda_buffer *viewed = buffer->viewed;
        if (!viewed)
            mc_free(buffer->device, buffer->data, buffer->stream);
        mircuda_device_close(buffer->device);
        free(buffer);
        buffer = viewed;
    }
}

void *mircuda_buffer_data(const mircuda_buffer *buffer)
{
    return buffer ? buffer->data : NULL;
}

int64_t mircuda_buffer_count(const mircuda_buffer *buffer)
{
    return buffer ? (int64_t)(buffer->bytes / mircuda_dtype_size(buffer->dtype)) : 0;
}

mircuda_dtype mircuda_buffer_dtype(const mircuda_buffer *buffer)
{
    return buffer ? buffer->dtype : MIRCUDA_DTYPE_NONE;
}

// Copies all of `buffer`, which is one of the two ends, on its stream.
static mircuda_status copy(const mircuda_buffer *buffer, void *to, const void *from,
                           size_t other_bytes)
{
    REQUIRE_GIVEN(to);
    REQUIRE_GIVEN(from);
    REQUIRE(other_bytes == buffer->bytes, "copy: expected equal lengths, got %zu and %zu bytes",
            buffer->bytes, other_bytes);
    return CU_ON(buffer->device, MemcpyAsync, to, from, buffer->bytes, buffer->stream);
}

static mircuda_status copy_and_wait(const mircuda_buffer *buffer, void *to, const void *from,
                                    size_t other_bytes)
{
    TRY(mc_require_uncaptured(buffer->device, buffer->stream));
    TRY(copy(buffer, to, from, other_bytes));
    return mircuda_stream_synchronize(buffer->device, buffer->stream);
}

mircuda_status mircuda_buffer_write(mircuda_buffer *to, const void *from, size_t bytes)
{
    REQUIRE_GIVEN(to);
    return copy_and_wait(to, to->data, from, bytes);
}

mircuda_status mircuda_buffer_read(mircuda_buffer *from, void *to, size_t bytes)
{
    REQUIRE_GIVEN(from);
    return copy_and_wait(from, to, from->data, bytes);
}

mircuda_status mircuda_buffer_copy(mircuda_buffer *to, mircuda_buffer *from)
{
    REQUIRE_GIVEN(to);
    REQUIRE_GIVEN(from);
    REQUIRE(to->stream == from->stream && to->device->context == from->device->context,
            "copy: expected two buffers of one stream, got different streams");
    const uintptr_t target = (uintptr_t)to->data, source = (uintptr_t)from->data;
    REQUIRE(target >= source + from->bytes || source >= target + to->bytes,
            "copy: expected separate ranges, got overlapping ones");
    return copy(to, to->data, from->data, from->bytes);
}

static mircuda_status transfer(mircuda_buffer *buffer, mircuda_pinned *pinned, bool upload)
{
    REQUIRE_GIVEN(buffer);
    REQUIRE_GIVEN(pinned);
    REQUIRE(buffer->device->context == pinned->device->context,
            "pinned: expected memory of GPU %d, got that of GPU %d", buffer->device->info.ordinal,
            pinned->device->info.ordinal);
    // A capture can neither wait for the event nor record it for the host to wait on.
    int capturing = 0;
    TRY(CU_ON(buffer->device, StreamIsCapturing, buffer->stream, &capturing));
    // One event stands for all transfers, so this one follows the last, whatever its stream.
    if (!capturing)
        TRY(mircuda_stream_wait(buffer->stream, pinned->transferred));
    TRY(upload ? copy(buffer, buffer->data, pinned->data, pinned->bytes)
               : copy(buffer, pinned->data, buffer->data, pinned->bytes));
    return capturing ? MIRCUDA_OK : mircuda_event_record(pinned->transferred, buffer->stream);
}

mircuda_status mircuda_buffer_upload(mircuda_buffer *to, mircuda_pinned *from)
{
    return transfer(to, from, true);
}

mircuda_status mircuda_buffer_download(mircuda_buffer *from, mircuda_pinned *to)
{
    return transfer(from, to, false);
}

mircuda_status mircuda_pinned_create(mircuda_device *device, size_t bytes, mircuda_pinned **pinned)
{
    TRY(mc_require_gpu(device));
    REQUIRE_GIVEN(pinned);
    *pinned = NULL;
    REQUIRE(bytes, "bytes: expected at least 1, got 0");
    mircuda_pinned *made = calloc(1, sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    made->device = mc_device_retain(device);
    made->bytes = bytes;
    mircuda_status status = mircuda_event_create(device, false, &made->transferred);
    if (!status)
        status = CU_ON(device, MemHostAlloc, &made->data, bytes, 0);
    if (status) {
        mircuda_pinned_destroy(made);
        return status;
    }
    memset(made->data, 0, bytes); // NOLINT(clang-analyzer-core.NonNullParamChecker)
    *pinned = made;
    return MIRCUDA_OK;
}

mircuda_status mircuda_pinned_access(mircuda_pinned *pinned, void **data)
{
    REQUIRE_GIVEN(pinned);
    REQUIRE_GIVEN(data);
    *data = pinned->data;
    return mircuda_event_synchronize(pinned->transferred);
}

void mircuda_pinned_destroy(mircuda_pinned *pinned)
{
    if (!pinned)
        return;
    if (pinned->data) {
        mircuda_event_synchronize(pinned->transferred);
        CU_QUIETLY(pinned->device, MemFreeHost, pinned->data);
    }
    mircuda_event_destroy(pinned->transferred);
    mircuda_device_close(pinned->device);
    free(pinned);
}
