#include "mircuda/checkpoint.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "checkpoint/folder.h"
#include "checkpoint/layer.h"
#include "checkpoint/settings.h"

struct mircuda_checkpoint {
    struct mc_settings settings;
    struct mc_tensors tensors;
    char **layers;
    size_t layer_count;
};

static struct mc_module module_at(const mircuda_checkpoint *checkpoint, const char *path)
{
    return (struct mc_module){&checkpoint->tensors, &checkpoint->settings.rules, path};
}

static int by_text(const void *left, const void *right)
{
    return strcmp(*(char *const *)left, *(char *const *)right);
}

static mircuda_status list_layers(mircuda_checkpoint *checkpoint)
{
    const struct mc_tensors *tensors = &checkpoint->tensors;
    char **paths = checkpoint->layers = calloc(tensors->count + 1, sizeof *paths);
    if (!paths)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < tensors->count; i++) {
        const char *name = tensors->entries[i].tensor.name, *dot = strrchr(name, '.');
        if (dot && !(paths[checkpoint->layer_count++] = strndup(name, dot - name)))
            return OUT_OF_MEMORY;
    }
    const size_t count = checkpoint->layer_count;
    qsort(paths, count, sizeof *paths, by_text);
    checkpoint->layer_count = 0;
    for (size_t i = 0; i < count; i++) {
        const struct mc_module module = module_at(checkpoint, paths[i]);
        const bool repeated = i + 1 < count && !strcmp(paths[i], paths[i + 1]);
        if (!repeated && mc_module_kind(&module) == MC_QUANTIZED)
            paths[checkpoint->layer_count++] = paths[i];
        else
            free(paths[i]);
    }
    return MIRCUDA_OK;
}

static mircuda_status load(mircuda_checkpoint *checkpoint, const char *path, json_object *files)
{
    struct stat info;
    if (!stat(path, &info) && S_ISDIR(info.st_mode)) {
        TRY(mc_settings_read(&checkpoint->settings, path));
        TRY(mc_folder_list(path, mc_settings_base_name(&checkpoint->settings), files));
    } else {
        TRY(mc_append_path(files, path));
    }
    TRY(mc_tensors_read(&checkpoint->tensors, files));
    return list_layers(checkpoint);
}

mircuda_status mircuda_checkpoint_open(const char *path, mircuda_checkpoint **checkpoint)
{
    REQUIRE_GIVEN(checkpoint);
    *checkpoint = NULL;
    REQUIRE_GIVEN(path);
    mircuda_checkpoint *opened = calloc(1, sizeof *opened);
    json_object *files = json_object_new_array();
    const mircuda_status status = opened && files ? load(opened, path, files) : OUT_OF_MEMORY;
    json_object_put(files);
    if (status)
        mircuda_checkpoint_close(opened);
    else
        *checkpoint = opened;
    return status;
}

void mircuda_checkpoint_close(mircuda_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->layer_count; i++)
        free(checkpoint->layers[i]);
    free(checkpoint->layers);
    mc_tensors_free(&checkpoint->tensors);
    mc_settings_free(&checkpoint->settings);
    free(checkpoint);
}

int64_t mircuda_checkpoint_layer_count(const mircuda_checkpoint *checkpoint)
{
    return checkpoint ? (int64_t)checkpoint->layer_count : 0;
}

const char *mircuda_checkpoint_layer_name(const mircuda_checkpoint *checkpoint, int64_t index)
{
    return index >= 0 && index < mircuda_checkpoint_layer_count(checkpoint)
               ? checkpoint->layers[index]
               : NULL;
}

mircuda_status mircuda_checkpoint_matrix(const mircuda_checkpoint *checkpoint, const char *name,
                                         struct mircuda_matrix *matrix)
{
    REQUIRE_GIVEN(checkpoint);
    REQUIRE_GIVEN(name);
    const struct mc_module module = module_at(checkpoint, name);
    struct mircuda_matrix described;
    TRY(mc_module_matrix(&module, &described));
    return WRITE_PARAMS(matrix, described);
}

mircuda_status mircuda_checkpoint_tensor(const mircuda_checkpoint *checkpoint, const char *name,
                                         struct mircuda_tensor *tensor)
{
    REQUIRE_GIVEN(checkpoint);
    REQUIRE_GIVEN(name);
    REQUIRE_GIVEN(tensor);
    const struct mc_entry *entry = mc_tensors_find(&checkpoint->tensors, name);
    REQUIRE(entry, "%s: the checkpoint has no such tensor", name);
    return mc_entry_tensor(entry, tensor);
}

mircuda_dtype mircuda_checkpoint_dtype(const mircuda_checkpoint *checkpoint)
{
    return checkpoint ? mc_settings_dtype(&checkpoint->settings) : MIRCUDA_DTYPE_NONE;
}
