#include "mircuda/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "checkpoint/block.h"
#include "checkpoint/folder.h"
#include "checkpoint/gguf/files.h"
#include "checkpoint/settings/settings.h"

struct paths {
    char **sorted;
    int64_t count;
};

struct mircuda_checkpoint {
    struct mc_settings settings;
    struct mc_tensors tensors;
    struct paths layers, blocks;
    const struct mc_family *family; // NULL unless the settings give the routing
};

static struct mc_module module_at(const mircuda_checkpoint *checkpoint, const char *path)
{
    return (struct mc_module){&checkpoint->tensors, &checkpoint->settings.rules, path};
}

static int by_text(const void *left, const void *right)
{
    return strcmp(*(char *const *)left, *(char *const *)right);
}

static const char *layer_path_end(const struct mircuda_tensor *tensor)
{
    return strrchr(tensor->name, '.');
}

static bool is_listed_layer(const mircuda_checkpoint *checkpoint, const char *path)
{
    const struct mc_module module = module_at(checkpoint, path);
    return mc_module_is_quantized(&module) && !mc_module_in_block(&module, checkpoint->family);
}

// Cuts each tensor's name at `path_end`, and keeps the distinct paths that pass `wanted`, if given.
static mircuda_status list_paths(const mircuda_checkpoint *checkpoint,
                                 const char *(*path_end)(const struct mircuda_tensor *),
                                 bool (*wanted)(const mircuda_checkpoint *, const char *path),
                                 struct paths *list)
{
    const struct mc_tensors *tensors = &checkpoint->tensors;
    char **paths = list->sorted = calloc(tensors->count + 1, sizeof *paths);
    if (!paths)
        return OUT_OF_MEMORY;
    for (size_t i = 0; i < tensors->count; i++) {
        const char *name = tensors->entries[i].tensor.name,
                   *end = path_end(&tensors->entries[i].tensor);
        if (end && !(paths[list->count++] = strndup(name, end - name)))
            return OUT_OF_MEMORY;
    }
    const int64_t count = list->count;
    qsort(paths, count, sizeof *paths, by_text);
    list->count = 0;
    for (int64_t i = 0; i < count; i++) {
        const bool repeated = i + 1 < count && !strcmp(paths[i], paths[i + 1]);
        if (!repeated && (!wanted || wanted(checkpoint, paths[i])))
            paths[list->count++] = paths[i];
        else
            free(paths[i]);
    }
    return MIRCUDA_OK;
}

static void free_paths(const struct paths *list)
{
    for (int64_t i = 0; i < list->count; i++)
        free(list->sorted[i]);
    free(list->sorted);
}

static const char *path_at(const struct paths *list, int64_t index)
{
    return index >= 0 && index < list->count ? list->sorted[index] : NULL;
}

static mircuda_status load_safetensors(mircuda_checkpoint *checkpoint, const char *path)
{
    struct mc_settings *settings = &checkpoint->settings;
    const bool folder = mc_is_folder(path);
    if (folder)
        TRY(mc_settings_load(settings, path));
    TRY(mc_folder_read(path, folder ? settings : NULL, &checkpoint->tensors));
    return mc_settings_read(settings, &checkpoint->tensors);
}

static mircuda_status load_gguf(mircuda_checkpoint *checkpoint, const char *path)
{
    struct mc_settings *settings = &checkpoint->settings;
    TRY(mc_gguf_read(path, &settings->config, &checkpoint->tensors));
    const struct mc_family *family = mc_family_of(settings->config);
    settings->rules = (struct mc_rules){.gguf = true,
                                        .block_vectors = {family ? family->expert_scale : NULL,
                                                          family ? family->router_norm : NULL}};
    return MIRCUDA_OK;
}

static mircuda_status load(mircuda_checkpoint *checkpoint, const char *path)
{
    struct mc_path gguf;
    TRY(mc_gguf_find(path, &gguf));
    TRY(*gguf.chars ? load_gguf(checkpoint, gguf.chars) : load_safetensors(checkpoint, path));
    struct mc_model model;
    checkpoint->family =
        mc_model_read(checkpoint->settings.config, true, &model) ? NULL : model.family;
    TRY(list_paths(checkpoint, mc_block_path_end, NULL, &checkpoint->blocks));
    return list_paths(checkpoint, layer_path_end, is_listed_layer, &checkpoint->layers);
}

mircuda_status mircuda_checkpoint_open(const char *path, mircuda_checkpoint **checkpoint)
{
    REQUIRE_GIVEN(checkpoint);
    *checkpoint = NULL;
    REQUIRE_GIVEN(path);
    mircuda_checkpoint *opened = calloc(1, sizeof *opened);
    const mircuda_status status = opened ? load(opened, path) : OUT_OF_MEMORY;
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
    free_paths(&checkpoint->layers);
    free_paths(&checkpoint->blocks);
    mc_tensors_free(&checkpoint->tensors);
    mc_settings_free(&checkpoint->settings);
    free(checkpoint);
}

int64_t mircuda_checkpoint_layer_count(const mircuda_checkpoint *checkpoint)
{
    return checkpoint ? checkpoint->layers.count : 0;
}

const char *mircuda_checkpoint_layer_name(const mircuda_checkpoint *checkpoint, int64_t index)
{
    return checkpoint ? path_at(&checkpoint->layers, index) : NULL;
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

int64_t mircuda_checkpoint_block_count(const mircuda_checkpoint *checkpoint)
{
    return checkpoint ? checkpoint->blocks.count : 0;
}

const char *mircuda_checkpoint_block_name(const mircuda_checkpoint *checkpoint, int64_t index)
{
    return checkpoint ? path_at(&checkpoint->blocks, index) : NULL;
}

mircuda_status mircuda_checkpoint_block(const mircuda_checkpoint *checkpoint, const char *name,
                                        struct mircuda_block *block)
{
    REQUIRE_GIVEN(checkpoint);
    REQUIRE_GIVEN(name);
    const struct mc_module module = module_at(checkpoint, name);
    struct mircuda_block described;
    TRY(mc_block_read(&module, checkpoint->settings.config, &described));
    return WRITE_PARAMS(block, described);
}

mircuda_status mircuda_checkpoint_expert(const mircuda_checkpoint *checkpoint, const char *name,
                                         int32_t index, struct mircuda_expert *expert)
{
    REQUIRE_GIVEN(checkpoint);
    REQUIRE_GIVEN(name);
    REQUIRE_GIVEN(expert);
    const struct mc_module module = module_at(checkpoint, name);
    return mc_block_expert(&module, checkpoint->settings.config, index, expert);
}

mircuda_status mircuda_checkpoint_expert_count(const mircuda_checkpoint *checkpoint,
                                               const char *name, int32_t *count)
{
    REQUIRE_GIVEN(checkpoint);
    REQUIRE_GIVEN(name);
    REQUIRE_GIVEN(count);
    const struct mc_module module = module_at(checkpoint, name);
    return mc_block_count_experts(&module, count);
}

mircuda_status mircuda_checkpoint_stored_expert(const mircuda_checkpoint *checkpoint,
                                                const char *name, int32_t index,
                                                mircuda_gate_rows gate_rows,
                                                struct mircuda_expert *expert)
{
    REQUIRE_GIVEN(checkpoint);
    REQUIRE_GIVEN(name);
    REQUIRE_GIVEN(expert);
    const struct mc_module module = module_at(checkpoint, name);
    return mc_block_stored_expert(&module, checkpoint->settings.config, index, gate_rows, expert);
}

mircuda_status mircuda_checkpoint_moe_layer(const mircuda_checkpoint *checkpoint, const char *name,
                                            mircuda_device *device,
                                            const struct mircuda_moe_layer_params *params,
                                            mircuda_moe_layer **layer)
{
    REQUIRE_GIVEN(layer);
    *layer = NULL;
    struct mircuda_moe_layer_params shard;
    struct mircuda_block block = {sizeof block};
    TRY(READ_PARAMS(shard, params));
    TRY(mircuda_checkpoint_block(checkpoint, name, &block));
    TRY(mc_check_range("experts", shard.first_expert, &shard.expert_count, block.routing.experts));
    struct mircuda_expert *experts = calloc(block.routing.experts, sizeof *experts);
    mircuda_status status = experts ? MIRCUDA_OK : OUT_OF_MEMORY;
    for (int64_t e = shard.first_expert; e < shard.first_expert + shard.expert_count && !status;
         e++)
        status = mircuda_checkpoint_expert(checkpoint, name, (int32_t)e, &experts[e]);
    if (!status && (status = mircuda_moe_layer_create(device, &block, experts, params, layer)))
        mc_prefix_error("%s", name);
    free(experts);
    return status;
}

int64_t mircuda_checkpoint_tensor_count(const mircuda_checkpoint *checkpoint)
{
    return checkpoint ? (int64_t)checkpoint->tensors.count : 0;
}

const char *mircuda_checkpoint_tensor_name(const mircuda_checkpoint *checkpoint, int64_t index)
{
    return index >= 0 && index < mircuda_checkpoint_tensor_count(checkpoint)
               ? checkpoint->tensors.entries[index].tensor.name
               : NULL;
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

mircuda_format mircuda_checkpoint_tensor_format(const mircuda_checkpoint *checkpoint,
                                                const char *name)
{
    const struct mc_entry *entry =
        checkpoint && name ? mc_tensors_find(&checkpoint->tensors, name) : NULL;
    return entry ? entry->format : 0;
}

const mircuda_config *mircuda_checkpoint_config(const mircuda_checkpoint *checkpoint)
{
    return checkpoint ? (const mircuda_config *)checkpoint->settings.config : NULL;
}

mircuda_dtype mircuda_checkpoint_dtype(const mircuda_checkpoint *checkpoint)
{
    return checkpoint ? mc_settings_dtype(&checkpoint->settings) : MIRCUDA_DTYPE_NONE;
}
