#include "checkpoint/tensors.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/json_limits.h"

enum { MAX_TENSORS = 2000000, MAX_HEADERS_BYTES = 5 * MC_JSON_MAX_BYTES };

struct mc_name mc_name(const char *format, ...)
{
    struct mc_name name;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name.chars, sizeof name.chars, format, arguments);
    va_end(arguments);
    return name;
}

const char *mc_below(const char *name, const char *module)
{
    const size_t length = module ? strlen(module) : 0;
    return name && module && !strncmp(name, module, length) && name[length] == '.'
               ? name + length + 1
               : NULL;
}

mircuda_status mc_check_totals(size_t tensors, size_t header_bytes)
{
    if (tensors > MAX_TENSORS)
        return BAD_FILE("expected at most %d tensors in all files, got more", MAX_TENSORS);
    if (header_bytes > MAX_HEADERS_BYTES)
        return BAD_FILE("expected at most %d bytes of headers in all files, got more",
                        MAX_HEADERS_BYTES);
    return MIRCUDA_OK;
}

mircuda_status mc_tensor_size(const struct mircuda_tensor *tensor, size_t *bytes)
{
    int64_t product = (int64_t)mircuda_dtype_size(tensor->dtype);
    for (int i = 0; i < tensor->rank; i++)
        if (__builtin_mul_overflow(product, tensor->shape[i], &product))
            return BAD_FILE("shape: its size overflows 64 bits");
    *bytes = product;
    return MIRCUDA_OK;
}

mircuda_status mc_tensors_add_files(struct mc_tensors *tensors, size_t count)
{
    tensors->files = calloc(count, sizeof *tensors->files);
    tensors->names = calloc(count, sizeof *tensors->names);
    if (!tensors->files || !tensors->names)
        return OUT_OF_MEMORY;
    tensors->file_count = count;
    return MIRCUDA_OK;
}

static int by_name(const void *left, const void *right)
{
    const struct mircuda_tensor *a = left, *b = right;
    return strcmp(a->name, b->name);
}

void mc_tensors_sort(struct mc_tensors *tensors)
{
    qsort(tensors->entries, tensors->count, sizeof *tensors->entries, by_name);
}

void mc_tensors_free(struct mc_tensors *tensors)
{
    for (size_t i = 0; i < tensors->file_count; i++) {
        mc_file_unmap(&tensors->files[i]);
        free(tensors->names[i]);
    }
    free(tensors->names);
    free(tensors->entries);
    free(tensors->files);
}

const struct mc_entry *mc_tensors_find(const struct mc_tensors *tensors, const char *name)
{
    const struct mc_entry key = {.tensor.name = name};
    return bsearch(&key, tensors->entries, tensors->count, sizeof key, by_name);
}

const struct mc_entry *mc_tensors_next(const struct mc_tensors *tensors, const char *prefix,
                                       const struct mc_entry *previous)
{
    size_t first = previous ? previous + 1 - tensors->entries : 0;
    for (size_t end = previous ? first : tensors->count; first < end;) {
        const size_t middle = (first + end) / 2;
        if (strcmp(tensors->entries[middle].tensor.name, prefix) < 0)
            first = middle + 1;
        else
            end = middle;
    }
    const struct mc_entry *entry = tensors->entries + first;
    return first < tensors->count && !strncmp(entry->tensor.name, prefix, strlen(prefix)) ? entry
                                                                                          : NULL;
}

mircuda_status mc_entry_tensor(const struct mc_entry *entry, struct mircuda_tensor *tensor)
{
    if (!entry->tensor.dtype)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s: the type %s is not supported",
                    entry->tensor.name, entry->dtype);
    *tensor = entry->tensor;
    return MIRCUDA_OK;
}
