#include "checkpoint/json_limits.h"

#include <string.h>

#include "mircuda/matrix.h"
#include "runtime/numbers.h"

enum { MAX_OBJECTS = 250000, MAX_VALUES = 2000000, RESIDENT_BYTES = 16 << 20 };

// In a header, {"name": {"shape": [...]}}.
enum { NAME_DEPTH = 1, SHAPE_DEPTH = 3 };

struct scan {
    bool is_header, in_string;
    size_t objects, values;
    int depth, rank;           // the rank is 0 outside a shape
    const char *escaped;       // the character after the last backslash
    const char *string, *name; // where the last string and the last name start
    int string_bytes, name_bytes;
};

static bool opens_shape(const struct scan *scan)
{
    return scan->is_header && scan->depth == SHAPE_DEPTH && scan->string_bytes == strlen("shape") &&
           !memcmp(scan->string, "shape", strlen("shape"));
}

static void follow_string(struct scan *scan, const char *at)
{
    if (at == scan->escaped)
        return;
    if (*at == '\\')
        scan->escaped = at + 1;
    if (*at != '"')
        return;
    scan->in_string = false;
    scan->string_bytes = (int)(at - scan->string);
    if (scan->depth == NAME_DEPTH) {
        scan->name = scan->string;
        scan->name_bytes = scan->string_bytes;
    }
}

static mircuda_status follow_structure(struct scan *scan, const char *at)
{
    switch (*at) {
    case '"':
        scan->in_string = true;
        scan->string = at + 1;
        break;
    case ',':
        scan->rank += scan->rank > 0;
        break;
    case '{':
    case '[':
        if (++scan->depth > MC_JSON_MAX_DEPTH)
            return BAD_FILE("expected JSON nested at most %d deep, got more", MC_JSON_MAX_DEPTH);
        scan->rank = *at == '[' && opens_shape(scan);
        break;
    case '}':
    case ']':
        if (scan->rank > MIRCUDA_MAX_RANK)
            return BAD_FILE("%.*s: shape: expected at most %d numbers, got %d",
                            MIN(scan->name_bytes, 200), scan->name, MIRCUDA_MAX_RANK, scan->rank);
        scan->depth--;
        scan->rank = 0;
        break;
    }
    return MIRCUDA_OK;
}

static mircuda_status scan_part(struct scan *scan, const char *at, const char *end)
{
    static const bool is_mark[UCHAR_MAX + 1] = {
        ['"'] = 1, ['\\'] = 1, [','] = 1, ['{'] = 1, ['}'] = 1, ['['] = 1, [']'] = 1};
    for (; at < end; at++) {
        if (!is_mark[(unsigned char)*at])
            continue;
        // These count inside strings too. json-c also takes comments and single quotes, which could
        // otherwise hide them. What is hidden from the other checks is found again after parsing.
        scan->objects += *at == '{';
        scan->values += *at == ',' || *at == '[';
        if (scan->in_string)
            follow_string(scan, at);
        else
            TRY(follow_structure(scan, at));
    }
    if (scan->objects > MAX_OBJECTS || scan->values > MAX_VALUES)
        return BAD_FILE("expected at most %d tensors or other JSON objects and %d values in one "
                        "file, got more",
                        MAX_OBJECTS, MAX_VALUES);
    return MIRCUDA_OK;
}

mircuda_status mc_json_measure(struct mc_json_text text, size_t *objects)
{
    if (text.bytes > MC_JSON_MAX_BYTES)
        return BAD_FILE("expected at most %d bytes of JSON, got %zu", MC_JSON_MAX_BYTES,
                        text.bytes);
    struct scan scan = {text.is_header, .name = ""};
    const char *start = text.file->data + text.start;
    for (size_t done = 0; done < text.bytes; done += RESIDENT_BYTES) {
        TRY(scan_part(&scan, start + done, start + MIN(done + RESIDENT_BYTES, text.bytes)));
        mc_file_release_pages(text.file);
    }
    *objects = scan.objects;
    return MIRCUDA_OK;
}
