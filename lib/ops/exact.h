// Kernels that read unquantized 16-bit weights: those of fp8.c and head.c.
#ifndef MC_EXACT_H
#define MC_EXACT_H

#include "head/exact_args.h"
#include "jit/spec.h"

// Begins a spec with the constants that exact_dot.cuh needs. Rows are aligned as
// mc_require_vector_rows() demands.
static inline void mc_spec_begin_exact(struct mc_spec *spec, const char *file, mircuda_dtype dtype,
                                       int64_t inputs)
{
    mc_spec_begin(spec, file);
    mc_spec_define(spec, "INPUT_TYPE", dtype);
    mc_spec_define(spec, "ALIGNED", inputs % 8 == 0);
}

#endif
