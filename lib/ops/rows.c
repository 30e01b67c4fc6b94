#include "ops/rows.h"

#include "runtime/error.h"
#include "runtime/numbers.h"

mircuda_status mc_check_rows(struct mc_rows *rows)
{
    REQUIRE(rows->data, "%s: expected a device pointer, got NULL", rows->name);
    REQUIRE(is_aligned(rows->data, rows->element_bytes),
            "%s: expected alignment to %" PRId64 " bytes, got %p", rows->name, rows->element_bytes,
            rows->data);
    REQUIRE(!rows->stride || rows->stride >= rows->width,
            "%s_stride: expected 0 or at least %" PRId64 ", got %" PRId64, rows->name, rows->width,
            rows->stride);
    if (!rows->stride || rows->count == 1)
        rows->stride = rows->width;
    int64_t elements;
    REQUIRE(!__builtin_mul_overflow(rows->stride, rows->count, &elements) && elements < 1LL << 56,
            "%s_stride: %" PRId64 " rows of %" PRId64 " elements overflow", rows->name, rows->count,
            rows->stride);
    return MIRCUDA_OK;
}

bool mc_rows_aligned(const struct mc_rows *rows, int64_t bytes)
{
    return is_aligned(rows->data, bytes) &&
           (rows->count == 1 || !(rows->stride * rows->element_bytes & (bytes - 1)));
}

mircuda_status mc_require_apart(const struct mc_rows *a, const struct mc_rows *b)
{
    if (!a->data || !b->data)
        return MIRCUDA_OK;
    const bool a_first = (uintptr_t)a->data <= (uintptr_t)b->data;
    const struct mc_rows *low = a_first ? a : b, *high = a_first ? b : a;
    const uint64_t distance = (uintptr_t)high->data - (uintptr_t)low->data;
    const uint64_t pitch = low->stride * low->element_bytes, row = low->width * low->element_bytes;
    if (distance >= (low->count - 1) * pitch + row)
        return MIRCUDA_OK;
    REQUIRE(pitch == (uint64_t)(high->stride * high->element_bytes) && distance % pitch >= row &&
                distance % pitch + high->width * high->element_bytes <= pitch,
            "%s overlaps %s", a->name, b->name);
    return MIRCUDA_OK;
}

mircuda_status mc_require_float_type(const char *name, mircuda_dtype dtype)
{
    REQUIRE(dtype == MIRCUDA_BF16 || dtype == MIRCUDA_F16 || dtype == MIRCUDA_F32,
            "%s: expected BF16, F16 or F32, got %s", name, mircuda_dtype_name(dtype));
    return MIRCUDA_OK;
}
