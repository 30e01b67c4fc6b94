// The arguments of the matrix kernels and of the input pass.
#ifndef MC_GEMM_ARGS_H
#define MC_GEMM_ARGS_H

enum {
    OCTET = 8,              // tokens that one mma.sync multiplies
    UNIT_BYTES = 512,       // a tile's f32 sums for an octet
    INPUT_ROW_PADDING = 16, // bytes that spread the tokens in shared memory over the banks
    MAX_FUSED_TOKENS = 4,   // that a matrix kernel transforms by itself
    MAX_MMA_WARPS = 16,
    MAX_SPLIT = 8,
    MAX_INPUT_STAGES = 4, // of gemm_mma.cu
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
    int split; // blocks of a cluster, which share K
    int experiment;
    int rank_steps, longer_ranks; // each block has this many steps, and the first few one more
    int weight_stages, input_stages;
    int input_at, inbox_at, barriers_at; // the weights are at 0; an inbox there must wait for them
    int inbox_units, inbox_reciprocal;   // per block, and 2^16 over that, rounded up

    // gemm_mma.cu alone
    int warp_bytes;
    int chunk_rounds; // rounds of the K warps per stage of input
    int input_rows;
    int copier_bits; // 2^this many tokens are copied side by side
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
