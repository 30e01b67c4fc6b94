#include "checkpoint/folder.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

mircuda_status mc_append_path(json_object *paths, const char *path)
{
    json_object *string = json_object_new_string(path);
    if (string && !json_object_array_add(paths, string))
        return MIRCUDA_OK;
    json_object_put(string);
    return OUT_OF_MEMORY;
}

// Only the name is judged. A link may lead anywhere, as those of the Hugging Face cache do.
static mircuda_status append_inside(const char *folder, const char *name, json_object *paths)
{
    if (name[0] == '/' || !strncmp(name, "../", 3) || strstr(name, "/../"))
        return BAD_FILE("expected a file inside the checkpoint's folder, got \"%s\"", name);
    if (json_object_array_length(paths) == MC_MAX_FILES)
        return TOO_MANY_FILES;
    return mc_append_path(paths, mc_path(folder, name).chars);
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
    mircuda_status status = count ? MIRCUDA_OK : BAD_FILE("the folder has no .safetensors file");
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

mircuda_status mc_folder_list(const char *folder, const char *base_name, json_object *paths)
{
    const struct mc_path index = mc_path(folder, "model.safetensors.index.json");
    if (mc_file_exists(index.chars)) {
        TRY_IN(index.chars, list_index(folder, index.chars, paths));
        return MIRCUDA_OK;
    }
    char named[NAME_MAX + 2];
    snprintf(named, sizeof named, "%s.safetensors", base_name ? base_name : "model");
    const char *names[] = {"model.safetensors", named};
    for (int i = 0; i < 2; i++)
        if (mc_file_exists(mc_path(folder, names[i]).chars))
            return append_inside(folder, names[i], paths);
    TRY_IN(folder, list_all(folder, paths));
    return MIRCUDA_OK;
}
