// The wgmma kernel with converted weights in registers.
#include "gemm/wgmma/mainloop.cuh"

using Mainloop = WgmmaMainloop;

#include "gemm/wgmma/kernel.cuh"
