// The mock driver's allocations, pools, copies and tensor maps.
#include <stdlib.h>
#include <string.h>

#include "objects.h"

enum { ALIGNMENT = 256, POISONED_BYTES = 16 << 20 };

struct allocation {
    struct object object;
    char *data;
    size_t bytes;
    bool pooled;
};

static struct {
    uint64_t allocated, pooled, reserved, threshold;
} usage[GPUS];

// NULL for ordinary host memory.
static struct allocation *containing(const void *address)
{
    for (struct object *object = objects; object; object = object->next) {
        struct allocation *found = (struct allocation *)object;
        if ((object->kind == MOCK_MEMORY || object->kind == MOCK_PINNED) &&
            (uintptr_t)address - (uintptr_t)found->data < found->bytes)
            return found;
    }
    return NULL;
}

static bool fits(const void *address, size_t bytes)
{
    const struct allocation *found = containing(address);
    return address && (!found || (const char *)address + bytes <= found->data + found->bytes);
}

static cu_result allocate(enum mock_kind kind, bool pooled, size_t bytes, void **address)
{
    RULE(bytes > 0);
    const int gpu = current_gpu();
    void *data;
    if (bytes > TOTAL_BYTES - usage[gpu].allocated || posix_memalign(&data, ALIGNMENT, bytes))
        return CU_OUT_OF_MEMORY;
    struct allocation *made = create_object(kind, sizeof *made);
    *made = (struct allocation){made->object, data, bytes, pooled};
    *address = memset(data, 0xA5, MIN(bytes, POISONED_BYTES));
    usage[gpu].allocated += kind == MOCK_MEMORY ? bytes : 0;
    usage[gpu].pooled += pooled ? bytes : 0;
    usage[gpu].reserved = MAX(usage[gpu].reserved, usage[gpu].pooled);
    return CU_SUCCESS;
}

static cu_result release(enum mock_kind kind, bool pooled, void *address)
{
    struct allocation *found = containing(address);
    HANDLE(found, kind);
    RULE(found && found->data == address && found->pooled == pooled);
    usage[current_gpu()].allocated -= kind == MOCK_MEMORY ? found->bytes : 0;
    usage[current_gpu()].pooled -= pooled ? found->bytes : 0;
    free(found->data);
    destroy_object(found);
    return CU_SUCCESS;
}

cu_result mock_MemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    CALL(0);
    *total_bytes = TOTAL_BYTES;
    *free_bytes = TOTAL_BYTES - usage[current_gpu()].allocated;
    return CU_SUCCESS;
}

cu_result mock_MemAlloc(void **address, size_t bytes)
{
    CALL(UNSAFE);
    return allocate(MOCK_MEMORY, false, bytes, address);
}

cu_result mock_MemFree(void *address)
{
    CALL(UNSAFE | SPARED);
    finish_all();
    return release(MOCK_MEMORY, false, address);
}

cu_result mock_MemHostAlloc(void **address, size_t bytes, unsigned flags)
{
    CALL(UNSAFE);
    RULE(flags == 0);
    return allocate(MOCK_PINNED, false, bytes, address);
}

cu_result mock_MemFreeHost(void *address)
{
    CALL(UNSAFE | SPARED);
    finish_all();
    return release(MOCK_PINNED, false, address);
}

cu_result mock_MemAllocFromPoolAsync(void **address, size_t bytes, void *pool, void *stream)
{
    CALL(UNSAFE);
    RULE(pool && !mock.no_pools && !is_capturing(stream));
    PASS(enqueue(__func__, stream, (struct work){0}));
    return allocate(MOCK_MEMORY, true, bytes, address);
}

cu_result mock_MemFreeAsync(void *address, void *stream)
{
    CALL(UNSAFE | SPARED);
    RULE(!is_capturing(stream));
    PASS(finish_stream(__func__, stream));
    return release(MOCK_MEMORY, true, address);
}

cu_result mock_MemsetD8Async(void *address, unsigned char value, size_t bytes, void *stream)
{
    CALL(0);
    RULE(containing(address) && fits(address, bytes));
    return enqueue(__func__, stream, (struct work){address, NULL, bytes, value});
}

cu_result mock_MemcpyAsync(void *to, const void *from, size_t bytes, void *stream)
{
    CALL(0);
    RULE(fits(to, bytes) && fits(from, bytes));
    PASS(enqueue(__func__, stream, (struct work){to, from, bytes}));
    // The driver has read ordinary host memory by the time it returns.
    return containing(from) ? CU_SUCCESS : finish_stream(__func__, stream);
}

#define POOL_CALL                                                                                  \
    CALL(0);                                                                                       \
    RULE(pool && !mock.no_pools);                                                                  \
    const int gpu = current_gpu()

cu_result mock_MemPoolSetAttribute(void *pool, int attribute, void *value)
{
    POOL_CALL;
    RULE(attribute == CU_POOL_RELEASE_THRESHOLD);
    usage[gpu].threshold = *(uint64_t *)value;
    return CU_SUCCESS;
}

// The pool gives back what exceeds its threshold whenever it is looked at.
cu_result mock_MemPoolGetAttribute(void *pool, int attribute, void *value)
{
    POOL_CALL;
    RULE(attribute == CU_POOL_RESERVED_BYTES || attribute == CU_POOL_USED_BYTES);
    usage[gpu].reserved = MAX(usage[gpu].pooled, MIN(usage[gpu].reserved, usage[gpu].threshold));
    *(uint64_t *)value = attribute == CU_POOL_USED_BYTES ? usage[gpu].pooled : usage[gpu].reserved;
    return CU_SUCCESS;
}

cu_result mock_MemPoolTrimTo(void *pool, size_t bytes_to_keep)
{
    POOL_CALL;
    usage[gpu].reserved = MAX(usage[gpu].pooled, MIN(usage[gpu].reserved, bytes_to_keep));
    return CU_SUCCESS;
}

cu_result mock_TensorMapEncodeTiled(void *map, int type, uint32_t rank, const void *address,
                                    const uint64_t *sizes, const uint64_t *strides,
                                    const uint32_t *box, const uint32_t *steps, int interleave,
                                    int swizzle, int promotion, int fill)
{
    static const unsigned element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
    CALL(0);
    RULE(is_aligned(map, 64) && address && is_aligned(address, 16));
    RULE((size_t)type < COUNT_OF(element_bytes) && rank >= 1 && rank <= 5);
    RULE(!interleave && (unsigned)swizzle <= 3 && (unsigned)promotion <= 3 && (unsigned)fill <= 1);
    for (uint32_t i = 0; i < rank; i++) {
        RULE(sizes[i] >= 1 && sizes[i] <= 1ULL << 32);
        RULE(box[i] >= 1 && box[i] <= 256 && steps[i] >= 1 && steps[i] <= 8);
        RULE(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ULL << 40));
    }
    const unsigned inner_bytes = box[0] * element_bytes[type];
    RULE(inner_bytes % 16 == 0 && (!swizzle || inner_bytes <= 16U << swizzle));
    memset(map, 0, 128);
    memcpy(map, &address, sizeof address);
    return CU_SUCCESS;
}
