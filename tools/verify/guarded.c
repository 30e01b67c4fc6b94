#include "verify/guarded.h"

#include <stdlib.h>
#include <string.h>

#include "reference/elements.h"

enum { GUARD_BYTES = 4096, POISON = 0xff };

mircuda_status guarded_create(struct guarded *guarded, mircuda_device *device, void *stream,
                              mircuda_dtype dtype, int64_t rows, int64_t columns,
                              struct placement placement)
{
    const size_t each = mircuda_dtype_size(dtype);
    *guarded = (struct guarded){dtype, rows, columns, columns + placement.padding,
                                .first_byte = GUARD_BYTES + placement.shift * each};
    guarded->bytes = guarded->first_byte + rows * guarded->stride * each + GUARD_BYTES;
    guarded->mirror = allocate(guarded->bytes, 1);
    guarded_poison(guarded);
    const mircuda_status status = mircuda_buffer_create(
        device,
        mircuda_buffer_params(.dtype = MIRCUDA_U8, .count = guarded->bytes, .stream = stream),
        &guarded->buffer);
    if (!status)
        guarded->data = (char *)mircuda_buffer_data(guarded->buffer) + guarded->first_byte;
    return status;
}

void guarded_destroy(struct guarded *guarded)
{
    mircuda_buffer_release(guarded->buffer);
    free(guarded->mirror);
    *guarded = (struct guarded){0};
}

struct guarded guarded_snapshot(const struct guarded *guarded)
{
    struct guarded copy = *guarded;
    copy.data = copy.buffer = NULL;
    copy.mirror = memcpy(allocate(copy.bytes, 1), guarded->mirror, copy.bytes);
    return copy;
}

void *guarded_row(const struct guarded *guarded, int64_t row)
{
    if (!guarded->mirror)
        return NULL;
    return guarded->mirror + guarded->first_byte +
           row * guarded->stride * mircuda_dtype_size(guarded->dtype);
}

size_t guarded_row_bytes(const struct guarded *guarded)
{
    return guarded->columns * mircuda_dtype_size(guarded->dtype);
}

int64_t guarded_stride_argument(const struct guarded *guarded)
{
    return guarded->stride == guarded->columns ? 0 : guarded->stride;
}

void guarded_poison(struct guarded *guarded)
{
    if (guarded->mirror)
        memset(guarded->mirror, POISON, guarded->bytes);
}

bool guarded_intact(const struct guarded *guarded)
{
    if (!guarded->mirror)
        return true;
    const unsigned char *at = guarded->mirror;
    for (int64_t row = 0;; row++) {
        const bool last = row == guarded->rows;
        const unsigned char *end =
            last ? guarded->mirror + guarded->bytes : guarded_row(guarded, row);
        while (at < end)
            if (*at++ != POISON)
                return false;
        if (last)
            return true;
        at += guarded_row_bytes(guarded);
    }
}

mircuda_status guarded_upload(const struct guarded *guarded)
{
    return guarded->buffer ? mircuda_buffer_write(guarded->buffer, guarded->mirror, guarded->bytes)
                           : MIRCUDA_OK;
}

mircuda_status guarded_download(struct guarded *guarded)
{
    return guarded->buffer ? mircuda_buffer_read(guarded->buffer, guarded->mirror, guarded->bytes)
                           : MIRCUDA_OK;
}
