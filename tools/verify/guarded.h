// Rows in GPU memory with a mirror on the host. Every byte starts as 0xFF, which is NaN in all
// float types: as poison where a kernel must write, and as a canary before, between and after the
// rows.
#ifndef VERIFY_GUARDED_H
#define VERIFY_GUARDED_H

#include "mircuda/memory.h"

// In elements. Without either, rows are dense and start on a multiple of 256 bytes.
struct placement {
    int64_t padding; // after each row
    int64_t shift;   // before the first
};

struct guarded {
    mircuda_dtype dtype;
    int64_t rows, columns, stride;
    void *data;             // the first row on the GPU
    mircuda_buffer *buffer; // U8, canaries included
    unsigned char *mirror;
    size_t bytes, first_byte;
};

// Allocates both sides. The GPU's side is undefined until the first upload.
mircuda_status guarded_create(struct guarded *guarded, mircuda_device *device, void *stream,
                              mircuda_dtype dtype, int64_t rows, int64_t columns,
                              struct placement placement);
void guarded_destroy(struct guarded *guarded); // also after a failure, or when all zeros

// These three work on the mirror.
void *guarded_row(const struct guarded *guarded, int64_t row);
void guarded_poison(struct guarded *guarded);
bool guarded_intact(const struct guarded *guarded);

// A copy of the mirror alone, to compare with later. Destroy it.
struct guarded guarded_snapshot(const struct guarded *guarded);

size_t guarded_row_bytes(const struct guarded *guarded);
int64_t guarded_stride_argument(const struct guarded *guarded); // for a call: 0 if rows are dense

// Both wait for the stream, and do nothing for rows that were never created.
mircuda_status guarded_upload(const struct guarded *guarded);
mircuda_status guarded_download(struct guarded *guarded);

#endif
