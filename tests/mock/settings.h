#ifndef MC_MOCK_SETTINGS_H
#define MC_MOCK_SETTINGS_H

#include <stdlib.h>

// A number from the environment.
static inline int setting(const char *variable, int usual)
{
    const char *value = getenv(variable);
    return value ? (int)strtol(value, NULL, 10) : usual;
}

#endif
