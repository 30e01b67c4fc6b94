// What the kernels of refinement and of the output head share with each other and with the host.
#ifndef MC_HEAD_EXACT_ARGS_H
#define MC_HEAD_EXACT_ARGS_H

enum { TOP_K_THREADS = 256, TOP_K_WARPS = TOP_K_THREADS / 32 };

// The dynamic shared memory of a warp that computes exact logits.
enum { EXACT_WARP_BYTES = 8192 };

// Unquantized weights and their input.
struct exact_operands {
    const void *weights, *input;
    long long input_stride;
    int inputs, outputs;
};

#endif
