// The arguments of the matrix kernels and of the input pass.
#ifndef MC_GEMM_ARGS_H
#define MC_GEMM_ARGS_H

enum {
    MMA_TOKENS = 8,        // tokens that one mma.sync multiplies
    ACCUM_BYTES = 512,     // an accumulator fragment: 16 rows by 8 tokens in f32
    INPUT_ROW_BYTES = 272, // a token's K tile, padded against bank conflicts

    MAX_SPLIT_K = 8,
    SPLIT_K_SUM_WARPS = 8,
    PREFETCH_CHUNK_BYTES = 8192,
    INPUT_PASS_THREADS = 256,
};

enum {
    GATING_NONE,
    GATING_PAIRED, // even rows are gates, odd rows their ups
    GATING_STORED, // the rows are ups, and `other` holds their gates as f32 [tokens][rows]
    GATING_APART, // paired rows without an activation: `other` receives the ups, laid out as `data`
};
enum {
    ACTIVATION_NONE,
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_CLAMPED_SWIGLU,
    ACTIVATION_RELU_SQUARED,
    ACTIVATION_CLAMPED_SILU,
};

// Packed column c multiplies column columns[c] of the input, or c - lead without that map. Columns
// outside 0 to width - 1 count as zero. The input pass puts a token's terms side by side.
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
    void *other; // see GATING_
    const float *row_scales, *biases;
    int rows;
    int in_pairs; // every two rows from an even one on are aligned, in `data` and `residual`
    float activation_limit;
    const float *peaks, *token_scales; // for 8-bit operands: by row, and by token
};

// How the host has cut the work, and laid out shared memory.
struct gemm_tiling {
    // What the first load of weights needs comes first, in one line of the constant cache.
    int rows;
    // Split-K: every slice has `slice_k_tiles`, and the first `longer_slices` one more.
    int slice_k_tiles, longer_slices;
    int weight_stages;
    int barriers_at; // the weights are at 0
    int warp_bytes;  // mma.sync alone

    int row_blocks, token_blocks;
    int streams; // each weight is read about once, so L2 need not keep it
    int input_at;
    int reduce_at;    // the split-K or output buffer; for wgmma, 0 reuses the rings' memory
    int input_stages; // wgmma alone
    int split_k;      // the blocks that share a work tile
    int first_band;   // wgmma alone; the rows before it belong to another launch
};

// Sorted rows of one expert.
struct __attribute__((aligned(16))) token_tile {
    int expert, first, end;
};

// Evenly spread chunks of a later call's weights.
struct gemm_prefetch {
    const unsigned char *data;
    int chunks, stride;
};

struct gemm_args {
    const unsigned char *records;
    int k_tiles, tokens;
    struct gemm_tiling tiling;
    struct gemm_prefetch prefetch;
    struct gemm_input input;
    struct gemm_output output;

    void *partial_sums; // mma.sync's, with split_k

    // For a bank. Its first expert's arrays are above.
    long long expert_bytes;
    const struct token_tile *tiles; // a grouped GEMM's token blocks, from the sort
};

// TMA is slow to fill in rows past the input's end, so a short last tile has a box of its own.
enum { WHOLE_TILE, SHORT_TILE };

struct wgmma_args {
    __attribute__((aligned(64))) unsigned long long input_maps[2][16];
    struct gemm_args gemm;
    // [group][factor_stride]: a token's scale for FP8 input, and else its sum over the group
    const float *token_factors;
    long long factor_stride;
};

// How the input pass sorts pairs of token and slot by expert.
struct pair_source {
    const int *rows, *ids; // by pair
    const float *weights;  // by pair, or NULL
    int per_source;        // pairs that read one row of the input; 0 if that is sorted already
    int first_expert;
    long long expert_bytes;
};

struct normalize_args {
    struct gemm_input input;
    void *output; // with the input's stride
    float multiplier;
};

struct input_pass_args {
    struct gemm_input input;
    struct pair_source pairs;
    int block_pairs; // that receive the same values
    int power_of_two_scales;
    int k_tiles;
    int cached; // the token fits in shared memory
    void *operands;
    float *token_factors;
    long long factor_stride;
};

#endif
