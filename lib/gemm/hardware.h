// What the planner knows of a card.
#ifndef MC_GEMM_HARDWARE_H
#define MC_GEMM_HARDWARE_H

#include "gemm/args.h"
#include "mircuda/jit.h"

enum { MC_RESERVED_BYTES = 1024 }; // of shared memory, that the driver adds to each block's

struct mc_hardware {
    int multiprocessors;                   // 0 for a described device
    int block_bytes, multiprocessor_bytes; // of shared memory
    double bytes_per_us;
    int clusters[MAX_SPLIT_K + 1]; // by size: how many fit, at one block per multiprocessor
};

mircuda_status mc_hardware_of(mircuda_device *device, struct mc_hardware *hardware);

// A kernel that takes an int and does nothing.
mircuda_status mc_empty_kernel(mircuda_device *device, const mircuda_kernel **kernel);

#endif
