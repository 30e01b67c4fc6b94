// Which files of a checkpoint's folder hold its weights, and which copy of a tensor counts.
#ifndef MC_FOLDER_H
#define MC_FOLDER_H

#include "checkpoint/settings/settings.h"

// `path` is a folder, or else one file and `settings` NULL. Free `tensors` after a failure too.
mircuda_status mc_folder_read(const char *path, const struct mc_settings *settings,
                              struct mc_tensors *tensors);

#endif
