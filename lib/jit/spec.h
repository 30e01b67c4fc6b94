// A spec: one of the embedded kernels, and the constants that it is compiled for.
#ifndef MC_SPEC_H
#define MC_SPEC_H

#include "mircuda/jit.h"
#include "runtime/error.h"

// Everything in kernels_src, as text.
extern const struct mircuda_source mc_sources[];
extern const size_t mc_source_count;

struct mc_spec {
    struct mircuda_kernel_params params; // points into this struct
    char name[512];                      // the file and its constants, for messages
    char text[16384];
};

void mc_spec_begin(struct mc_spec *spec, const char *file);

// A macro with a number as its value. No caller's text can enter a kernel this way.
void mc_spec_define(struct mc_spec *spec, const char *macro, int64_t value);

// More source text, to come before the kernel's.
MC_PRINTF(2) void mc_spec_append(struct mc_spec *spec, const char *format, ...);

const struct mircuda_kernel_params *mc_spec_finish(struct mc_spec *spec);

#endif
