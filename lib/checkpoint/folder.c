#include "checkpoint/folder.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/safetensors.h"
#include "runtime/numbers.h"

static mircuda_status append_path(json_object *paths, const char *path)
{
    json_object *string = json_object_new_string(path);
    if (string && !json_object_array_add(paths, string))
        return MIRCUDA_OK;
    json_object_put(string);
    return OUT_OF_MEMORY;
}

// Only the name is judged. A link may lead anywhere, as those of the Hugging Face cache do.
static mircuda_status require_inside(const char *name)
{
    if (name[0] == '/' || !strncmp(name, "../", 3) || strstr(name, "/../"))
        return BAD_FILE("expected a file inside the checkpoint's folder, got \"%s\"", name);
    return MIRCUDA_OK;
}

static mircuda_status append_inside(const char *folder, const char *name, json_object *paths)
{
    TRY(require_inside(name));
    if (json_object_array_length(paths) == MC_MAX_FILES)
        return TOO_MANY_FILES;
    return append_path(paths, mc_path(folder, name).chars);
}

// The index gives the files; their headers say what is in them.
static mircuda_status list_shards(const char *folder, json_object *index, json_object *seen,
                                  json_object *paths)
{
    json_object *map = json_object_object_get(index, "weight_map");
    TRY(mc_json_expect("weight_map", map, json_type_object));
    json_object_object_foreach(map, tensor, file)
    {
        TRY(mc_json_expect(tensor, file, json_type_string));
        const char *name = json_object_get_string(file);
        if (json_object_object_get_ex(seen, name, NULL))
            continue;
        if (json_object_object_add(seen, name, NULL))
            return OUT_OF_MEMORY;
        TRY(append_inside(folder, name, paths));
    }
    return json_object_array_length(paths) ? MIRCUDA_OK : BAD_FILE("weight_map names no file");
}

static mircuda_status list_index(const char *folder, const char *path, json_object *paths)
{
    json_object *index;
    TRY(mc_json_load(path, MC_JSON_INDEX, &index));
    json_object *seen = json_object_new_object();
    const mircuda_status status = seen ? list_shards(folder, index, seen, paths) : OUT_OF_MEMORY;
    json_object_put(seen);
    json_object_put(index);
    return status;
}

// Leaves out hidden files, such as the "._" companions that macOS writes.
static int is_safetensors(const struct dirent *entry)
{
    return !fnmatch("*.safetensors", entry->d_name, FNM_PERIOD);
}

static mircuda_status list_all(const char *folder, json_object *paths)
{
    struct dirent **entries;
    const int count = scandir(folder, &entries, is_safetensors, alphasort);
    if (count < 0)
        return BAD_FILE("cannot list the folder: %m");
    mircuda_status status =
        count ? MIRCUDA_OK : BAD_FILE("the folder has no .safetensors file, and no GGUF model");
    long shards = 0, promised = 0;
    for (int i = 0; i < count; i++) {
        const char *of = strstr(entries[i]->d_name, "-of-");
        if (of) {
            shards++;
            promised = strtol(of + strlen("-of-"), NULL, 10);
        }
        if (!status)
            status = append_inside(folder, entries[i]->d_name, paths);
        free(entries[i]);
    }
    free(entries);
    if (!status && shards < promised)
        return BAD_FILE("expected %ld shards, got %ld, like a download that was cut off", promised,
                        shards);
    return status;
}

// In transformers' order, so the index that a converter left beside its one file is not read.
static mircuda_status list_folder(const char *folder, const struct mc_settings *settings,
                                  json_object *paths, struct mc_path *index)
{
    json_object *stated = NULL, *base = NULL;
    TRY(mc_json_field(settings->config, "transformers_weights", json_type_string, &stated));
    TRY(mc_json_field(settings->quantization, "model_file_base_name", json_type_string, &base));
    const struct mc_name named =
        mc_name("%s.safetensors", base ? json_object_get_string(base) : "model");
    const char *names[] = {json_object_get_string(stated), "model.safetensors",
                           "model.safetensors.index.json", named.chars};
    for (size_t i = !stated; i < COUNT_OF(names); i++) {
        const struct mc_path path = mc_path(folder, names[i]);
        if (!stated && !mc_file_exists(path.chars))
            continue;
        if (fnmatch("*.index.json", names[i], 0))
            return append_inside(folder, names[i], paths);
        TRY(require_inside(names[i]));
        *index = path;
        TRY_IN(path.chars, list_index(folder, path.chars, paths));
        return MIRCUDA_OK;
    }
    TRY_IN(folder, list_all(folder, paths));
    return MIRCUDA_OK;
}

// Of a tensor's copies, keeps the one in the file that the index gives. The index is parsed again
// only if there are any, since holding it beside the headers would cost every checkpoint memory.
static mircuda_status drop_copies(const char *folder, const char *index_path, json_object *paths,
                                  json_object **index, struct mc_tensors *tensors)
{
    struct mc_entry *kept = tensors->entries, *end = kept + tensors->count;
    for (const struct mc_entry *first = kept, *next; first < end; first = next) {
        const char *name = first->tensor.name;
        next = first + 1;
        while (next < end && !strcmp(next->tensor.name, name))
            next++;
        const struct mc_entry *chosen = first;
        if (next > first + 1) {
            if (!*index)
                TRY(mc_json_load(index_path, MC_JSON_INDEX, index));
            const char *file = json_object_get_string(
                json_object_object_get(json_object_object_get(*index, "weight_map"), name));
            const struct mc_path wanted = mc_path(folder, file ? file : "");
            while (chosen < next && strcmp(mc_path_at(paths, chosen->file), wanted.chars) != 0)
                chosen++;
        }
        if (chosen == next)
            return BAD_FILE("%s is ambiguous: it is in both %s and %s, and no index picks one",
                            name, mc_path_at(paths, first->file), mc_path_at(paths, first[1].file));
        *kept++ = *chosen;
    }
    tensors->count = kept - tensors->entries;
    return MIRCUDA_OK;
}

mircuda_status mc_folder_read(const char *path, const struct mc_settings *settings,
                              struct mc_tensors *tensors)
{
    struct mc_path index_path = {""};
    json_object *paths = json_object_new_array(), *index = NULL;
    mircuda_status status = !paths     ? OUT_OF_MEMORY
                            : settings ? list_folder(path, settings, paths, &index_path)
                                       : append_path(paths, path);
    if (!status)
        status = mc_safetensors_read(tensors, paths);
    if (!status)
        status = drop_copies(path, index_path.chars, paths, &index, tensors);
    json_object_put(index);
    json_object_put(paths);
    return status;
}
