// Which files of a checkpoint's folder hold its weights.
#ifndef MC_FOLDER_H
#define MC_FOLDER_H

#include "checkpoint/json_fields.h"

// Appends their paths, at least one, to the array `paths`. `base_name` is the name that the
// settings give to a single file, or NULL.
mircuda_status mc_folder_list(const char *folder, const char *base_name, json_object *paths);

mircuda_status mc_append_path(json_object *paths, const char *path);

#endif
