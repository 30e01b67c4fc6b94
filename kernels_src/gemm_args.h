// The arguments of the matrix kernels and of the input pass.
#ifndef MC_GEMM_ARGS_H
#define MC_GEMM_ARGS_H

enum {
    OCTET = 8,             // tokens that one mma.sync multiplies
    UNIT_BYTES = 512,      // a tile's f32 sums for an octet
    INPUT_ROW_BYTES = 272, // a step of a token, padded so that tokens fall into different banks

    MAX_SPLIT = 8,
    STAGE_INPUT_THREADS = 256,
};

enum { GATING_NONE, GATING_PAIRED, GATING_STORED }; // the gate is the even rows, or in `gates`
enum { ACTIVATION_NONE, ACTIVATION_SILU, ACTIVATION_GELU_TANH };

// Packed column c multiplies column columns[c] of the input, or c - lead without that map. Columns
// outside 0 to width - 1 count as zero. Staged input has its terms side by side in each row.
struct gemm_input {
    const void *data;
    long long stride;
    const int *columns;
    const void *norm_weight;
    int width, lead;
    float norm_epsilon;
};

struct gemm_output {
    void *data;
    long long stride;
    const void *residual;
    long long residual_stride;
    const float *gates; // [tokens][rows]
    const float *row_scales, *biases;
    int rows;
    int in_pairs; // every two rows from an even one on are aligned, in `data` and `residual`
};

// How the host has cut the work, and laid out shared memory.
struct gemm_tiling {
    int row_blocks, token_blocks;
    int share_steps,
        longer_shares; // all who share K get this many steps, and the first few one more
    int weight_stages;
    int input_at, barriers_at; // the weights are at 0
    int experiment;

    int warp_bytes; // mma.sync alone

    // wgmma alone
    int input_stages;
    int split;    // blocks of a cluster
    int inbox_at; // 0 where it lies over the rings
};

struct gemm_args {
    const unsigned char *records;
    int steps, tokens;
    struct gemm_tiling tiling;
    struct gemm_input input;
    struct gemm_output output;
};

struct wgmma_args {
    __attribute__((aligned(64))) unsigned long long input_map[16];
    struct gemm_args gemm;
    const float *token_factors; // [group][factor_stride]: each token's sum over a group
    long long factor_stride;
};

struct stage_input_args {
    struct gemm_input input;
    int steps;
    int cached; // the token fits in shared memory
    void *staged;
    float *token_factors;
    long long factor_stride;
};

#endif
