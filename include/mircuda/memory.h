// Typed GPU buffers and pinned host memory, for callers that have no allocator of their own.
// Operations take plain device pointers, from here or from anywhere else.
#ifndef MIRCUDA_MEMORY_H
#define MIRCUDA_MEMORY_H

#include "stream.h"

typedef struct mircuda_pinned mircuda_pinned;

struct mircuda_buffer_params {
    uint32_t struct_size;
    mircuda_dtype dtype;
    int64_t count;    // elements, at least 1
    void *stream;     // orders the allocation, the buffer's transfers and its release
    const void *from; // host memory to fill it from before the call returns, or NULL
    bool zeroed;
};
#define mircuda_buffer_params(...) MIRCUDA_PARAMS(mircuda_buffer_params, __VA_ARGS__)

// Allocates from the device's default stream-ordered pool.
MIRCUDA_API mircuda_status mircuda_buffer_create(mircuda_device *device,
                                                 const struct mircuda_buffer_params *params,
                                                 mircuda_buffer **buffer);

// `count` elements of `dtype`, starting at element `first` of `buffer`. Copies nothing, and keeps
// the allocation alive. The range must fit and be aligned for its new type.
MIRCUDA_API mircuda_status mircuda_buffer_view(mircuda_buffer *buffer, int64_t first,
                                               mircuda_dtype dtype, int64_t count,
                                               mircuda_buffer **view);

// Buffers are reference-counted. The last release frees the memory in order on its stream, which
// must not be under capture.
MIRCUDA_API mircuda_buffer *mircuda_buffer_retain(mircuda_buffer *buffer);
MIRCUDA_API void mircuda_buffer_release(mircuda_buffer *buffer);

// The device pointer, or NULL for a NULL buffer.
MIRCUDA_API void *mircuda_buffer_data(const mircuda_buffer *buffer);
MIRCUDA_API int64_t mircuda_buffer_count(const mircuda_buffer *buffer);
MIRCUDA_API mircuda_dtype mircuda_buffer_dtype(const mircuda_buffer *buffer);

// Blocking copies of the whole buffer from and to ordinary host memory of `bytes` bytes.
MIRCUDA_API mircuda_status mircuda_buffer_write(mircuda_buffer *to, const void *from, size_t bytes);
MIRCUDA_API mircuda_status mircuda_buffer_read(mircuda_buffer *from, void *to, size_t bytes);

// Asynchronous copies between equal lengths; take a view for a range. Two buffers must share their
// stream.
MIRCUDA_API mircuda_status mircuda_buffer_copy(mircuda_buffer *to, mircuda_buffer *from);
MIRCUDA_API mircuda_status mircuda_buffer_upload(mircuda_buffer *to, mircuda_pinned *from);
MIRCUDA_API mircuda_status mircuda_buffer_download(mircuda_buffer *from, mircuda_pinned *to);

// Zeroed page-locked memory. Access and destruction wait for its transfers, but not for those in a
// graph: synchronize that stream yourself.
MIRCUDA_API mircuda_status mircuda_pinned_create(mircuda_device *device, size_t bytes,
                                                 mircuda_pinned **pinned);
MIRCUDA_API mircuda_status mircuda_pinned_access(mircuda_pinned *pinned, void **data);
MIRCUDA_API void mircuda_pinned_destroy(mircuda_pinned *pinned);

// The default pool keeps up to the threshold of unused memory across synchronizations. Trimming
// also returns the staging memory, and ends the threads, that packing keeps for the next layer.
MIRCUDA_API mircuda_status mircuda_pool_set_threshold(mircuda_device *device, uint64_t bytes);
MIRCUDA_API mircuda_status mircuda_pool_trim(mircuda_device *device, size_t bytes_to_keep);
MIRCUDA_API mircuda_status mircuda_pool_usage(mircuda_device *device, uint64_t *reserved_bytes,
                                              uint64_t *used_bytes);

#endif
