// A user's kernel, for the tests of the runtime and the JIT.
#ifndef MC_TEST_SCALE_H
#define MC_TEST_SCALE_H

#include "mircuda/jit.h"

MIRCUDA_EXPORT(scale, float *values; float factor; int count;)

#define SCALE_SOURCE                                                                               \
    "extern \"C\" __global__ void scale(scale_args args) {\n"                                      \
    "#if MIRCUDA_ARCH >= 90\n"                                                                     \
    "    asm volatile(\"griddepcontrol.wait;\" ::: \"memory\");\n"                                 \
    "#endif\n"                                                                                     \
    "    const int i = blockIdx.x * blockDim.x + threadIdx.x;\n"                                   \
    "    if (i < args.count) args.values[i] *= args.factor;\n"                                     \
    "}\n"

#define scale_params(...) mircuda_kernel_params(.source = {"scale.cu", SCALE_SOURCE}, __VA_ARGS__)

#endif
