// The arguments of the kernels that route tokens to experts and add up their results.
#ifndef MC_MOE_ARGS_H
#define MC_MOE_ARGS_H

#include "common/types.h"
#include "gemm/args.h"

enum {
    MAX_EXPERTS = 1024,
    MAX_DIRECT_SLOTS = 32, // per token, for the kernels that need no sort

    MAX_TILE_TABLES = 3,
    EXPERT_ROW_ALIGNMENT = 4, // an expert's first sorted row; bulk copies of token factors need it
    COMBINE_THREADS = 128,
};

enum { SCORING_SOFTMAX, SCORING_SIGMOID, SCORING_SQRT_SOFTPLUS };

// Of a block of route.cu. Selecting takes many registers, and a warp for each token.
SHARED_FUNCTION int route_warps(int selects, int sorts)
{
    return !sorts ? 4 : selects ? 16 : 32;
}

// A pair is a slot of a token, numbered token * slots + slot.
struct route {
    const float *scores; // NULL where the ids are given
    long long score_stride;
    const void *choice_bias, *expert_scale;
    float score_scale, weight_scale;

    int *ids;      // by pair; written if there are scores
    void *weights; // likewise
    int tokens;
    int first_expert, experts; // in the bank
    const bool *padding;       // by token, or NULL; such a token chooses no expert
};

struct tile_table {
    struct token_tile *tiles; // those past the last are empty
    int tile_tokens, room;
};

struct route_args {
    struct route route;

    // The sort gives each pair a row, such that an expert's rows are neighbours; -1 if skipped.
    int *pair_rows;
    int table_count;
    struct tile_table tables[MAX_TILE_TABLES];
};

// What joins the routed experts' sum, and where it goes. All but `output` may be NULL.
struct layer_output {
    const void *shared;
    const float *gate_scores; // of the shared expert
    const void *residual;
    void *output;
    long long shared_stride, gate_stride, residual_stride, output_stride;
    int width;
};

struct combine_args {
    const void *rows; // the sorted rows, 16-byte aligned
    long long row_stride;
    const int *pair_rows;
    const void *weights; // NULL for ones
    int aligned;         // every row of `to` is, to 16 bytes
    struct layer_output to;
};

// The two products are the routed experts' and, if it has rows, the shared expert's.
enum { ROUTED, SHARED };

struct experts_up_args {
    struct gemm_args products[2];
    struct route route;
};

struct experts_down_args {
    struct gemm_args products[2];
    struct route route;
    int parts[2]; // into which each product's K is cut

    unsigned first_wave; // of blocks
    int weighted;        // 0 where the weights went into the input
    struct layer_output to;
};

#endif
