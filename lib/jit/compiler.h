// NVRTC, opened at run time.
#ifndef MC_COMPILER_H
#define MC_COMPILER_H

#include "mircuda/jit.h"

struct mc_bytes {
    char *data; // from malloc
    size_t size;
};

// Tells one build of NVRTC from another. 0 means that there is none.
uint64_t mc_compiler_identity(void);

// `options` of the params are complete but for the target and what concerns NVRTC itself.
mircuda_status mc_compile(const struct mircuda_kernel_params *params, int architecture,
                          struct mc_bytes *cubin);

#endif
