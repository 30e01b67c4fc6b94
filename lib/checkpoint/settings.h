// A checkpoint's config.json and its quantization settings, wherever those are kept.
#ifndef MC_SETTINGS_H
#define MC_SETTINGS_H

#include "checkpoint/rules.h"

// All zeros stands for no settings.
struct mc_settings {
    json_object *config, *side_file; // owned; either may be NULL
    json_object *quantization;       // a part of one of them, or NULL
    struct mc_rules rules;
};

// Free `settings` after a failure too.
mircuda_status mc_settings_read(struct mc_settings *settings, const char *folder);
void mc_settings_free(struct mc_settings *settings);

mircuda_dtype mc_settings_dtype(const struct mc_settings *settings);

// What AutoGPTQ called the weights' file, or NULL.
const char *mc_settings_base_name(const struct mc_settings *settings);

#endif
