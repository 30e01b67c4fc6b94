#include "checkpoint/gguf/files.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/gguf/header.h"

#define DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define PART_ENDING "00001-of-00002.gguf"

static bool matches(const char *pattern, const char *name)
{
    return !fnmatch(pattern, name, FNM_CASEFOLD);
}

// Where the number of a split file's part is in its name, or 0.
static size_t part_number_at(const char *name)
{
    return matches("*-" DIGITS "-of-" DIGITS ".gguf", name) ? strlen(name) - strlen(PART_ENDING)
                                                            : 0;
}

// The path of another part of the same model, or the same path if it is not named as a part.
static struct mc_path part_path(const char *path, size_t part)
{
    struct mc_path other;
    const size_t at = part_number_at(path);
    if (at)
        snprintf(other.chars, sizeof other.chars, "%.*s%05zu%s", (int)at, path, part + 1,
                 strchr(path + at, '-'));
    else
        snprintf(other.chars, sizeof other.chars, "%s", path);
    return other;
}

// An "mmproj" file is the vision part of the model beside it.
static int is_model(const struct dirent *entry)
{
    const char *name = entry->d_name;
    return *name != '.' && matches("*.gguf", name) && !matches("*mmproj*", name);
}

// GGUF files may lie beside a config.json, or beside some safetensors file that is no model.
static bool has_safetensors_model(const char *folder)
{
    DIR *listing = opendir(folder);
    bool tensors = false, described = false;
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        tensors |= !fnmatch("*.safetensors", entry->d_name, FNM_PERIOD);
        described |=
            matches("*config.json", entry->d_name) || matches("model*.safetensors", entry->d_name);
    }
    if (listing)
        closedir(listing);
    return tensors && described;
}

static mircuda_status choose(const char *folder, struct dirent *const *entries, int count,
                             struct mc_path *file)
{
    if (!count || has_safetensors_model(folder))
        return MIRCUDA_OK;
    int models = 0;
    struct mc_name names = {""};
    struct mc_path last = {""};
    for (int i = 0; i < count; i++) {
        const struct mc_path first_part = part_path(entries[i]->d_name, 0);
        if (strcmp(first_part.chars, last.chars) != 0)
            names = mc_name("%s%s%s", names.chars, models++ ? ", " : "", first_part.chars);
        last = first_part;
    }
    REQUIRE(models < 2, "%s holds %d GGUF models; name the file of the one to read: %s", folder,
            models, names.chars);
    *file = mc_path(folder, entries[0]->d_name);
    return MIRCUDA_OK;
}

// A download may be named by its hash, so the first bytes count as well.
static bool is_gguf(const char *path)
{
    struct mc_file file;
    const bool marked = !mc_file_map(path, &file) && file.bytes >= strlen("GGUF") &&
                        !memcmp(file.data, "GGUF", strlen("GGUF"));
    mc_file_unmap(&file);
    return marked || matches("*.gguf", path);
}

mircuda_status mc_gguf_find(const char *path, struct mc_path *file)
{
    *file->chars = 0;
    if (!mc_is_folder(path)) {
        if (is_gguf(path))
            snprintf(file->chars, sizeof file->chars, "%s", path);
        return MIRCUDA_OK;
    }
    struct dirent **entries;
    const int count = scandir(path, &entries, is_model, alphasort);
    if (count < 0) // a safetensors checkpoint can be read without a listing
        return MIRCUDA_OK;
    const mircuda_status status = choose(path, entries, count, file);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return status;
}

static mircuda_status measure(const char *path, struct mc_file *file, struct mc_gguf_header *header)
{
    TRY_IN(path, mc_file_map(path, file));
    TRY_IN(path, mc_gguf_measure(file, header));
    return MIRCUDA_OK;
}

static mircuda_status count_parts(const char *path, size_t *parts)
{
    struct mc_file file;
    struct mc_gguf_header header;
    const mircuda_status status = measure(path, &file, &header);
    mc_file_unmap(&file);
    TRY(status);
    *parts = header.parts ? header.parts : 1;
    if (*parts > MC_MAX_FILES)
        return BAD_FILE("%s: split.count: expected at most %d files, got %zu", path, MC_MAX_FILES,
                        *parts);
    if (*parts > 1 && !part_number_at(path))
        return BAD_FILE("%s: this is one of %zu parts, so expected a name that ends like "
                        "-00001-of-%05zu.gguf",
                        path, *parts, *parts);
    return MIRCUDA_OK;
}

static struct mc_path file_path(const char *path, const struct mc_tensors *tensors, size_t index)
{
    struct mc_path whole;
    snprintf(whole.chars, sizeof whole.chars, "%s", path);
    return tensors->file_count > 1 ? part_path(path, index) : whole;
}

// All files are measured before any is read, so that a refusal costs little.
static mircuda_status measure_all(const char *path, struct mc_tensors *tensors,
                                  struct mc_gguf_header *headers, size_t *count)
{
    const size_t parts = tensors->file_count;
    for (size_t i = 0, bytes = 0; i < parts; i++) {
        const struct mc_path part = file_path(path, tensors, i);
        TRY(measure(part.chars, &tensors->files[i], &headers[i]));
        if (parts > 1 && (headers[i].part != i || headers[i].parts != parts))
            return BAD_FILE("%s: expected part %zu of %zu, got %" PRIu64 " of %" PRIu64, part.chars,
                            i + 1, parts, headers[i].part + 1, headers[i].parts);
        *count += headers[i].tensors;
        bytes += headers[i].bytes;
        TRY_IN(part.chars, mc_check_totals(*count, bytes));
    }
    if (parts > 1 && *count != headers->all_tensors)
        return BAD_FILE("%s: split.tensors.count: expected the %zu tensors of all parts, got "
                        "%" PRIu64,
                        path, *count, headers->all_tensors);
    return MIRCUDA_OK;
}

static mircuda_status read_all(const char *path, struct mc_gguf_header *headers, json_object *keys,
                               struct mc_tensors *tensors)
{
    size_t count = 0;
    TRY(measure_all(path, tensors, headers, &count));
    tensors->entries = calloc(count + 1, sizeof *tensors->entries);
    if (!tensors->entries)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < tensors->file_count; i++)
        TRY_IN(file_path(path, tensors, i).chars, mc_gguf_read_tensors(&headers[i], i, tensors));
    mc_tensors_sort(tensors);
    for (const struct mc_entry *entry = tensors->entries + 1; entry < tensors->entries + count;
         entry++)
        if (!strcmp(entry->tensor.name, entry[-1].tensor.name))
            return BAD_FILE("%s: %s is ambiguous: the tensor occurs twice", path,
                            entry->tensor.name);
    TRY_IN(file_path(path, tensors, 0).chars, mc_gguf_read_keys(headers, keys));
    mc_file_release_pages(tensors->files);
    return MIRCUDA_OK;
}

mircuda_status mc_gguf_read(const char *path, json_object **keys, struct mc_tensors *tensors)
{
    size_t parts;
    TRY(count_parts(path, &parts));
    TRY(mc_tensors_add_files(tensors, parts));
    *keys = json_object_new_object();
    struct mc_gguf_header *headers = calloc(parts, sizeof *headers);
    const mircuda_status status =
        *keys && headers ? read_all(path, headers, *keys, tensors) : OUT_OF_MEMORY;
    free(headers);
    return status;
}
