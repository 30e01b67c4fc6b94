#include "checkpoint/safetensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A file is the length of its header, that header in JSON, and the data.
enum { LENGTH_BYTES = 8 };

static uint64_t header_bytes(const struct mc_file *file)
{
    uint64_t bytes;
    memcpy(&bytes, file->data, sizeof bytes);
    return bytes;
}

static mircuda_status open_file(const char *path, struct mc_file *file, size_t *all_header_bytes)
{
    TRY(mc_file_map(path, file));
    TRY(mc_file_require_bytes(file, LENGTH_BYTES));
    const uint64_t bytes = header_bytes(file);
    if (bytes < 2 || bytes > MC_JSON_MAX_BYTES)
        return BAD_FILE("expected a safetensors file with a header of 2 to %d bytes, got a length "
                        "of %" PRIu64,
                        MC_JSON_MAX_BYTES, bytes);
    TRY(mc_file_require_bytes(file, LENGTH_BYTES + bytes));
    mc_file_release_pages(file);
    *all_header_bytes += bytes;
    return mc_check_totals(0, *all_header_bytes);
}

static struct mc_json_text header_text(const struct mc_file *file)
{
    return (struct mc_json_text){file, LENGTH_BYTES, header_bytes(file), MC_JSON_HEADER};
}

static mircuda_status read_sizes(json_object *fields, const char *key, int least, int most,
                                 int64_t *sizes, int32_t *count)
{
    json_object *list = json_object_object_get(fields, key);
    TRY(mc_json_expect(key, list, json_type_array));
    *count = (int32_t)json_object_array_length(list);
    if (*count < least || *count > most)
        return BAD_FILE("%s: expected %s%d numbers, got %d", key, least < most ? "at most " : "",
                        most, *count);
    for (int i = 0; i < *count; i++) {
        json_object *size = json_object_array_get_idx(list, i);
        TRY(mc_json_expect(key, size, json_type_int));
        if (json_object_get_double(size) < 0 || json_object_get_double(size) > 0x1p62)
            return BAD_FILE("%s: expected 0 to 2^62, got %g", key, json_object_get_double(size));
        sizes[i] = json_object_get_int64(size);
    }
    return MIRCUDA_OK;
}

static mircuda_status read_entry(const struct mc_file *file, json_object *fields,
                                 struct mc_entry *entry)
{
    struct mircuda_tensor *tensor = &entry->tensor;
    json_object *dtype = json_object_object_get(fields, "dtype");
    TRY(mc_json_expect("dtype", dtype, json_type_string));
    snprintf(entry->dtype, sizeof entry->dtype, "%s", json_object_get_string(dtype));
    for (mircuda_dtype known = 1; known < MIRCUDA_DTYPE_COUNT && !tensor->dtype; known++)
        if (mc_json_is(dtype, mircuda_dtype_name(known)))
            tensor->dtype = known;

    int64_t offsets[2] = {0};
    int32_t count;
    TRY(read_sizes(fields, "shape", 0, MIRCUDA_MAX_RANK, tensor->shape, &tensor->rank));
    TRY(read_sizes(fields, "data_offsets", 2, 2, offsets, &count));
    size_t bytes;
    TRY(mc_tensor_size(tensor, &bytes));
    const int64_t span = offsets[1] - offsets[0];
    if (tensor->dtype ? span != (int64_t)bytes : span < 0)
        return BAD_FILE("data_offsets: expected %zu bytes for the shape and type, got "
                        "%" PRId64,
                        bytes, span);
    const uint64_t start = LENGTH_BYTES + header_bytes(file);
    TRY(mc_file_require_bytes(file, start + offsets[1]));
    tensor->data = file->data + start + offsets[0];
    tensor->bytes = span;
    return MIRCUDA_OK;
}

static int by_address(const void *left, const void *right)
{
    const struct mircuda_tensor *a = left, *b = right;
    if (a->data != b->data)
        return a->data < b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

// Names allocated one by one would pin the parser's heap in fragments, which slows each later file.
static char *allocate_names(json_object *header)
{
    size_t bytes = 1;
    json_object_object_foreach(header, name, fields)
    {
        (void)fields;
        bytes += strlen(name) + 1;
    }
    return malloc(bytes);
}

static mircuda_status read_entries(struct mc_tensors *tensors, size_t file, json_object *header)
{
    const size_t first = tensors->count;
    char *names = tensors->names[file] = allocate_names(header);
    if (!names)
        return OUT_OF_MEMORY;
    json_object_object_foreach(header, name, fields)
    {
        if (!strcmp(name, "__metadata__"))
            continue;
        if (strlen(name) > MC_MAX_NAME_BYTES)
            return BAD_FILE("%.64s...: expected a name of at most %d bytes, got %zu", name,
                            MC_MAX_NAME_BYTES, strlen(name));
        TRY(mc_json_expect(name, fields, json_type_object));
        struct mc_entry entry = {.file = file};
        TRY_IN(name, read_entry(&tensors->files[file], fields, &entry));
        entry.tensor.name = names;
        names = stpcpy(names, name) + 1;
        tensors->entries[tensors->count++] = entry;
    }
    qsort(tensors->entries + first, tensors->count - first, sizeof *tensors->entries, by_address);
    for (size_t i = first + 1; i < tensors->count; i++) {
        const struct mircuda_tensor *a = &tensors->entries[i - 1].tensor,
                                    *b = &tensors->entries[i].tensor;
        if ((const char *)a->data + a->bytes > (const char *)b->data)
            return BAD_FILE("the data_offsets of %s and %s overlap", a->name, b->name);
    }
    return MIRCUDA_OK;
}

static mircuda_status read_header(struct mc_tensors *tensors, size_t index)
{
    json_object *header;
    TRY_IN("header", mc_json_parse(header_text(&tensors->files[index]), &header));
    const mircuda_status status = read_entries(tensors, index, header);
    json_object_put(header);
    return status;
}

const char *mc_path_at(json_object *paths, size_t index)
{
    return json_object_get_string(json_object_array_get_idx(paths, index));
}

mircuda_status mc_safetensors_read(struct mc_tensors *tensors, json_object *paths)
{
    const size_t files = json_object_array_length(paths);
    TRY(mc_tensors_add_files(tensors, files));

    // All files are measured before any is parsed, so that a refusal costs little.
    for (size_t i = 0, bytes = 0; i < files; i++)
        TRY_IN(mc_path_at(paths, i), open_file(mc_path_at(paths, i), &tensors->files[i], &bytes));
    struct mc_json_totals totals = {0};
    for (size_t i = 0; i < files; i++) {
        TRY_IN(mc_path_at(paths, i), mc_json_measure(header_text(&tensors->files[i]), &totals));
        TRY_IN(mc_path_at(paths, i), mc_check_totals(totals.objects, 0));
    }
    tensors->entries = calloc(totals.objects + 1, sizeof *tensors->entries);
    if (!tensors->entries)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < files; i++)
        TRY_IN(mc_path_at(paths, i), read_header(tensors, i));

    mc_tensors_sort(tensors);
    return MIRCUDA_OK;
}
