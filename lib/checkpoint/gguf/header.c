#include "checkpoint/gguf/header.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/numbers.h"

enum {
    MAX_HEADER_BYTES = MC_JSON_MAX_BYTES,
    MAX_KEYS = 65536,
    MAX_ELEMENTS = 4000000, // of all arrays together
    MAX_FILE_TENSORS = 250000,
    MAX_ALIGNMENT = 65536,
    MAX_RANK = 4,
};

enum { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, VALUE_TYPES };
static const uint8_t value_bytes[VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

struct cursor {
    const struct mc_file *file;
    size_t at;
    uint64_t elements;
};

// A string is its length and then that many bytes. Any other value is its bits.
struct value {
    uint64_t bits;
    const char *text;
};

static mircuda_status skip(struct cursor *cursor, uint64_t bytes)
{
    if (bytes > MAX_HEADER_BYTES - cursor->at)
        return BAD_FILE("expected a header of at most %d bytes, got more", MAX_HEADER_BYTES);
    TRY(mc_file_require_bytes(cursor->file, cursor->at + bytes));
    cursor->at += bytes;
    return MIRCUDA_OK;
}

static mircuda_status read_bits(struct cursor *cursor, int type, uint64_t *bits)
{
    *bits = 0;
    const char *start = cursor->file->data + cursor->at;
    TRY(skip(cursor, value_bytes[type]));
    memcpy(bits, start, value_bytes[type]);
    return MIRCUDA_OK;
}

static mircuda_status read_count(struct cursor *cursor, int type, const char *what, uint64_t most,
                                 uint64_t *count)
{
    TRY(read_bits(cursor, type, count));
    if (*count > most)
        return BAD_FILE("expected at most %" PRIu64 " %s, got %" PRIu64, most, what, *count);
    return MIRCUDA_OK;
}

static mircuda_status read_value(struct cursor *cursor, int type, struct value *value)
{
    TRY(read_bits(cursor, type, &value->bits));
    value->text = cursor->file->data + cursor->at;
    return type == STRING ? skip(cursor, value->bits) : MIRCUDA_OK;
}

static mircuda_status read_name(struct cursor *cursor, struct mc_name *name)
{
    uint64_t bytes;
    TRY(read_count(cursor, U64, "bytes in a name", MC_MAX_NAME_BYTES, &bytes));
    const char *start = cursor->file->data + cursor->at;
    TRY(skip(cursor, bytes));
    if (!bytes || memchr(start, 0, bytes))
        return BAD_FILE("expected a name at byte %zu, got %s", cursor->at - bytes,
                        bytes ? "a zero byte in it" : "an empty one");
    *(char *)mempcpy(name->chars, start, bytes) = 0;
    return MIRCUDA_OK;
}

// What stands between a key and its values.
struct field {
    int type;
    bool array;
    uint64_t count;
};

static mircuda_status read_field(struct cursor *cursor, struct field *field)
{
    uint64_t type;
    TRY(read_bits(cursor, U32, &type));
    *field = (struct field){.array = type == ARRAY, .count = 1};
    if (field->array) {
        TRY(read_bits(cursor, U32, &type));
        TRY(read_bits(cursor, U64, &field->count));
        if (field->count > MAX_ELEMENTS - cursor->elements)
            return BAD_FILE("expected at most %d elements in all arrays, got more", MAX_ELEMENTS);
        cursor->elements += field->count;
    }
    if (type >= VALUE_TYPES || type == ARRAY)
        return BAD_FILE("expected a number, a string or an array of those, got type %" PRIu64,
                        type);
    field->type = (int)type;
    return MIRCUDA_OK;
}

// Notes the keys that reading the tensors depends on.
static mircuda_status measure_key(struct cursor *cursor, const char *key,
                                  struct mc_gguf_header *header)
{
    if (mc_below(key, "prism.hadamard"))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "weights for rotated inputs are not supported");
    struct field field;
    struct value value = {0};
    TRY(read_field(cursor, &field));
    if (field.array && field.type != STRING)
        TRY(skip(cursor, field.count * value_bytes[field.type]));
    else
        for (uint64_t i = 0; i < field.count; i++)
            TRY(read_value(cursor, field.type, &value));
    uint64_t *wanted = !strcmp(key, "general.alignment")     ? &header->alignment
                       : !strcmp(key, "split.no")            ? &header->part
                       : !strcmp(key, "split.count")         ? &header->parts
                       : !strcmp(key, "split.tensors.count") ? &header->all_tensors
                                                             : NULL;
    if (!wanted)
        return MIRCUDA_OK;
    if (field.array || (field.type > I32 && field.type != U64 && field.type != I64))
        return BAD_FILE("expected an integer");
    *wanted = value.bits;
    return MIRCUDA_OK;
}

// A tensor as the list has it, but with the contiguous dimension last.
struct listed {
    struct mc_name name;
    uint64_t rank, shape[MAX_RANK], type, offset;
};

static mircuda_status read_listed(struct cursor *cursor, struct listed *tensor)
{
    TRY(read_name(cursor, &tensor->name));
    TRY_IN(tensor->name.chars, read_count(cursor, U32, "dimensions", MAX_RANK, &tensor->rank));
    for (uint64_t i = tensor->rank; i--;)
        TRY_IN(tensor->name.chars, read_count(cursor, U64, "elements in a dimension",
                                              UINT64_C(1) << 62, &tensor->shape[i]));
    TRY(read_bits(cursor, U32, &tensor->type));
    return read_bits(cursor, U64, &tensor->offset);
}

static mircuda_status read_start(struct cursor *cursor, struct mc_gguf_header *header)
{
    uint64_t version;
    TRY(skip(cursor, strlen("GGUF")));
    if (memcmp(cursor->file->data, "GGUF", cursor->at) != 0)
        return BAD_FILE("expected a GGUF file, which starts with those four letters");
    TRY(read_bits(cursor, U32, &version));
    if (version && !(version & 0xffff))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "big-endian GGUF files are not supported");
    if (version != 2 && version != 3)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED,
                    "GGUF version %" PRIu64 " is not supported; expected 2 or 3", version);
    TRY(read_count(cursor, U64, "tensors in a file", MAX_FILE_TENSORS, &header->tensors));
    return read_count(cursor, U64, "keys", MAX_KEYS, &header->keys);
}

mircuda_status mc_gguf_measure(const struct mc_file *file, struct mc_gguf_header *header)
{
    *header = (struct mc_gguf_header){file, .alignment = 32};
    struct cursor cursor = {file};
    TRY(read_start(&cursor, header));
    for (uint64_t i = 0; i < header->keys; i++) {
        struct mc_name key;
        TRY(read_name(&cursor, &key));
        TRY_IN(key.chars, measure_key(&cursor, key.chars, header));
    }
    if (__builtin_popcountll(header->alignment) != 1 || header->alignment > MAX_ALIGNMENT)
        return BAD_FILE("general.alignment: expected a power of two up to %d, got %" PRIu64,
                        MAX_ALIGNMENT, header->alignment);
    header->list_start = cursor.at;
    for (uint64_t i = 0; i < header->tensors; i++) {
        struct listed tensor;
        TRY(read_listed(&cursor, &tensor));
        header->name_bytes += strlen(tensor.name.chars) + 1;
    }
    header->bytes = cursor.at;
    mc_file_release_pages(file);
    return MIRCUDA_OK;
}

static json_object *json_of(int type, struct value value)
{
    const union {
        uint64_t bits;
        float f32;
        double f64;
    } number = {value.bits};
    const int unused = 64 - 8 * value_bytes[type];
    switch (type) {
    case STRING:
        return json_object_new_string_len(value.text, (int)value.bits);
    case BOOL:
        return json_object_new_boolean(value.bits != 0);
    case F32:
        return json_object_new_double(number.f32);
    case F64:
        return json_object_new_double(number.f64);
    case I8:
    case I16:
    case I32:
    case I64:
        return json_object_new_int64((int64_t)(value.bits << unused) >> unused);
    default:
        return value.bits > INT64_MAX ? json_object_new_double((double)value.bits)
                                      : json_object_new_int64((int64_t)value.bits);
    }
}

// To an object under `key`, or without one to an array.
static mircuda_status add(json_object *container, const char *key, json_object *value)
{
    if (value && !(key ? json_object_object_add(container, key, value)
                       : json_object_array_add(container, value)))
        return MIRCUDA_OK;
    json_object_put(value);
    return OUT_OF_MEMORY;
}

static mircuda_status read_key(struct cursor *cursor, json_object *keys)
{
    struct mc_name key;
    struct field field;
    TRY(read_name(cursor, &key));
    TRY(read_field(cursor, &field));
    if (json_object_object_get(keys, key.chars))
        return BAD_FILE("%s is ambiguous: the key occurs twice", key.chars);
    json_object *list = field.array ? json_object_new_array() : NULL;
    if (field.array)
        TRY(add(keys, key.chars, list));
    for (uint64_t i = 0; i < field.count; i++) {
        struct value value;
        TRY(read_value(cursor, field.type, &value));
        TRY(add(list ? list : keys, list ? NULL : key.chars, json_of(field.type, value)));
    }
    return MIRCUDA_OK;
}

mircuda_status mc_gguf_read_keys(const struct mc_gguf_header *header, json_object *keys)
{
    struct cursor cursor = {header->file};
    TRY(read_start(&cursor, &(struct mc_gguf_header){0}));
    for (uint64_t i = 0; i < header->keys; i++)
        TRY(read_key(&cursor, keys));
    return MIRCUDA_OK;
}

// Gives the tensor its type and size. Both stay 0 for a type that mircuda does not know.
static mircuda_status describe(const struct listed *listed, struct mc_entry *entry)
{
    static const mircuda_dtype plain[] = {
        [0] = MIRCUDA_F32,  [1] = MIRCUDA_F16,   [24] = MIRCUDA_I8,
        [25] = MIRCUDA_I16, [26] = MIRCUDA_I32,  [27] = MIRCUDA_I64,
        [28] = MIRCUDA_F64, [30] = MIRCUDA_BF16, [43] = MIRCUDA_F8_E4M3};
    struct mircuda_tensor *tensor = &entry->tensor;
    tensor->rank = (int32_t)listed->rank;
    memcpy(tensor->shape, listed->shape, listed->rank * sizeof *tensor->shape);
    tensor->dtype = listed->type < COUNT_OF(plain) ? plain[listed->type] : MIRCUDA_DTYPE_NONE;

    const mircuda_format format = MIRCUDA_FORMAT_GGUF + (int)MIN(listed->type, INT16_MAX);
    int32_t weights, block_bytes;
    if (!tensor->dtype && mircuda_format_block(format, &weights, &block_bytes)) {
        const int64_t row = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
        if (row % weights)
            return BAD_FILE("expected rows of whole blocks of %d weights for %s, got %" PRId64,
                            weights, mircuda_format_name(format), row);
        tensor->shape[tensor->rank - 1] = row / weights * block_bytes;
        tensor->dtype = MIRCUDA_U8;
        entry->format = format;
    }
    if (tensor->dtype)
        snprintf(entry->dtype, sizeof entry->dtype, "%s",
                 entry->format ? mircuda_format_name(format) : mircuda_dtype_name(tensor->dtype));
    else
        snprintf(entry->dtype, sizeof entry->dtype, "GGUF %" PRIu32, (uint32_t)listed->type);
    return mc_tensor_size(tensor, &tensor->bytes);
}

// No size is stored, so that each tensor ends where the next starts is the only sign that its type
// means what mircuda takes it to. Forks of ggml reuse numbers.
static mircuda_status place(const struct mc_gguf_header *header, uint64_t offset,
                            const struct mc_entry *previous, struct mircuda_tensor *tensor)
{
    const struct mc_file *file = header->file;
    const int64_t alignment = (int64_t)header->alignment;
    const uint64_t start = round_up((int64_t)header->bytes, alignment);
    const uint64_t end =
        previous ? (const char *)previous->tensor.data - file->data + previous->tensor.bytes
                 : start;
    const uint64_t expected = round_up((int64_t)end, alignment) - start;
    if (previous && !previous->tensor.dtype ? offset < expected || offset % alignment
                                            : offset != expected)
        return BAD_FILE("expected the offset %" PRIu64 ", after %s, got %" PRIu64, expected,
                        previous ? previous->tensor.name : "the header", offset);
    TRY(mc_file_require_bytes(file, offset));
    TRY(mc_file_require_bytes(file, start + offset + tensor->bytes));
    tensor->data = file->data + start + offset;
    return MIRCUDA_OK;
}

mircuda_status mc_gguf_read_tensors(const struct mc_gguf_header *header, size_t file,
                                    struct mc_tensors *tensors)
{
    char *names = tensors->names[file] = malloc(header->name_bytes + 1);
    if (!names)
        return OUT_OF_MEMORY;
    struct cursor cursor = {header->file, header->list_start};
    for (uint64_t i = 0; i < header->tensors; i++) {
        struct listed listed;
        TRY(read_listed(&cursor, &listed));
        struct mc_entry *entry = &tensors->entries[tensors->count];
        *entry = (struct mc_entry){.tensor.name = names, .file = file};
        names = stpcpy(names, listed.name.chars) + 1;
        TRY_IN(listed.name.chars, describe(&listed, entry));
        TRY_IN(listed.name.chars,
               place(header, listed.offset, i ? entry - 1 : NULL, &entry->tensor));
        tensors->count++;
    }
    mc_file_release_pages(header->file);
    return MIRCUDA_OK;
}
