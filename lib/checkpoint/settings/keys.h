// Every key that the quantizers write into their settings is read, harmless or refused.
#ifndef MC_KEYS_H
#define MC_KEYS_H

#include "checkpoint/settings/methods.h"

// Refuses the keys of one object, which may be NULL, that ask for mathematics that mircuda lacks.
mircuda_status mc_keys_refuse(json_object *object);

// Does that at every level of `settings`, and warns once of each key that no quantizer writes.
mircuda_status mc_keys_check(json_object *settings, enum mc_method method, const char *path);

#endif
