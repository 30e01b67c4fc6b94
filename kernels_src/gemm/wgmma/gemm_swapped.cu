// The wgmma kernel with FP8 tokens in registers.
#include "gemm/wgmma/swapped_mainloop.cuh"

using Mainloop = SwappedMainloop;

#include "gemm/wgmma/kernel.cuh"
