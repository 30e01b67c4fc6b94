// A spec: one of the embedded kernels, and the constants that it is compiled for.
#ifndef MC_SPEC_H
#define MC_SPEC_H

#include "common/config.h"
#include "mircuda/jit.h"
#include "runtime/error.h"

// Everything in kernels_src, as text.
extern const struct mircuda_source mc_sources[];
extern const size_t mc_source_count;

struct mc_spec {
    struct mircuda_kernel_params params; // points into this struct
    char name[768];                      // the file and its constants, for messages
    char text[16384];
};

// Only numbers enter the text, so no caller's words can. `preamble` is further source, or NULL.
struct mircuda_kernel_params *mc_spec(struct mc_spec *spec, const char *file,
                                      struct mc_config config, const char *preamble);

// A spec that lasts as long as the enclosing block.
#define MC_SPEC(file, config) mc_spec(&(struct mc_spec){0}, file, config, NULL)

// Appends to the string in an array of `room` bytes.
MC_PRINTF(3) void mc_append(char *text, size_t room, const char *format, ...);
#define MC_APPEND(array, ...) mc_append(array, sizeof(array), __VA_ARGS__)

#endif
