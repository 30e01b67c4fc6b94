// A checkpoint's config.json and its quantization settings, wherever those are kept.
#ifndef MC_SETTINGS_H
#define MC_SETTINGS_H

#include "checkpoint/settings/methods.h"

// All zeros stands for no settings.
struct mc_settings {
    json_object *config, *side_file; // owned; either may be NULL
    json_object *quantization;       // a part of one of them, or NULL
    struct mc_path path;             // of that one
    enum mc_method usual;
    struct mc_rules rules;
};

// The first finds the settings, which may name the weights' file. The second makes the rules, which
// may depend on the tensors. Free `settings` after a failure too.
mircuda_status mc_settings_load(struct mc_settings *settings, const char *folder);
mircuda_status mc_settings_read(struct mc_settings *settings, const struct mc_tensors *tensors);
void mc_settings_free(struct mc_settings *settings);

mircuda_dtype mc_settings_dtype(const struct mc_settings *settings);

#endif
