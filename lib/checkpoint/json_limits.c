#include "checkpoint/json_limits.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "mircuda/matrix.h"
#include "runtime/numbers.h"

enum { MAX_OBJECTS = 250000, MAX_VALUES = 2000000, PART_BYTES = 4096, RESIDENT_BYTES = 16 << 20 };

// Quotes, backslashes, commas and brackets are what takes time to scan. A tensor needs about 20.
enum { MAX_MARKS = 48000000 };

// In a header, {"name": {"shape": [...]}}, and in an index, {"weight_map": {"name": "file"}}.
enum { NAME_DEPTH = 1, FILE_DEPTH = 2, SHAPE_DEPTH = 3 };

// The hashes of file names, with 0 for a free slot.
enum { FILE_SLOTS = 4 * MC_MAX_FILES };

struct scan {
    enum mc_json_kind kind;
    bool in_string;
    bool at_value; // the last string was the first since a comma or bracket, so a key
    size_t objects, values, marks, files;
    uint64_t *file_hashes;
    int depth, rank;           // the rank is 0 outside a shape
    const char *escaped;       // the character after the last backslash
    const char *string, *name; // where the last string and the last name start
    int string_bytes, name_bytes;
};

static bool spells(const char *text, size_t bytes, const char *word)
{
    return bytes == strlen(word) && !memcmp(text, word, bytes);
}

static bool opens_shape(const struct scan *scan)
{
    return scan->kind == MC_JSON_HEADER && scan->depth == SHAPE_DEPTH &&
           spells(scan->string, scan->string_bytes, "shape");
}

static void count_file(struct scan *scan)
{
    const uint64_t seed = (uintptr_t)scan->file_hashes; // unknown to a file that seeks collisions
    const uint64_t hash = XXH3_64bits_withSeed(scan->string, scan->string_bytes, seed) | 1;
    size_t slot = hash / 2 % FILE_SLOTS;
    while (scan->file_hashes[slot] && scan->file_hashes[slot] != hash)
        slot = (slot + 1) % FILE_SLOTS;
    scan->files += !scan->file_hashes[slot];
    scan->file_hashes[slot] = hash;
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
    if (scan->kind == MC_JSON_INDEX && scan->depth == FILE_DEPTH && scan->at_value &&
        scan->files <= MC_MAX_FILES && spells(scan->name, scan->name_bytes, "weight_map"))
        count_file(scan);
    scan->at_value = true;
}

static mircuda_status follow_structure(struct scan *scan, const char *at)
{
    scan->at_value &= *at == '"';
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

// Without a branch, which a file could make the processor mispredict at every mark.
static size_t find_marks(const char *text, size_t bytes, uint16_t offsets[PART_BYTES])
{
    static const bool is_mark[UCHAR_MAX + 1] = {
        ['"'] = 1, ['\\'] = 1, [','] = 1, ['{'] = 1, ['}'] = 1, ['['] = 1, [']'] = 1};
    size_t count = 0;
    for (size_t i = 0; i < bytes; i++) {
        offsets[count] = (uint16_t)i;
        count += is_mark[(unsigned char)text[i]];
    }
    return count;
}

static mircuda_status scan_part(struct scan *scan, const char *text, size_t bytes)
{
    uint16_t offsets[PART_BYTES] = {0};
    const size_t marks = find_marks(text, bytes, offsets);
    scan->marks += marks;
    for (size_t i = 0; i < marks; i++) {
        const char *at = text + offsets[i];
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
    if (scan->marks > MAX_MARKS)
        return BAD_FILE("expected at most %d quotes, backslashes, commas and brackets in one file "
                        "or in all headers, got more",
                        MAX_MARKS);
    return scan->files > MC_MAX_FILES ? TOO_MANY_FILES : MIRCUDA_OK;
}

mircuda_status mc_json_measure(struct mc_json_text text, struct mc_json_totals *totals)
{
    if (text.bytes > MC_JSON_MAX_BYTES)
        return BAD_FILE("expected at most %d bytes of JSON, got %zu", MC_JSON_MAX_BYTES,
                        text.bytes);
    struct scan scan = {text.kind, .marks = totals->marks, .name = ""};
    if (text.kind == MC_JSON_INDEX &&
        !(scan.file_hashes = calloc(FILE_SLOTS, sizeof *scan.file_hashes)))
        return OUT_OF_MEMORY;
    mircuda_status status = MIRCUDA_OK;
    const char *start = text.file->data + text.start;
    for (size_t done = 0; !status && done < text.bytes; done += PART_BYTES) {
        status = scan_part(&scan, start + done, MIN(PART_BYTES, text.bytes - done));
        if ((done + PART_BYTES) % RESIDENT_BYTES == 0)
            mc_file_release_pages(text.file);
    }
    mc_file_release_pages(text.file);
    free(scan.file_hashes);
    *totals = (struct mc_json_totals){totals->objects + scan.objects, scan.marks};
    return status;
}
