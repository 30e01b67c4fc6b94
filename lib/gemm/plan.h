// How one matrix product is cut into blocks: what can be chosen, and what follows from a choice.
#ifndef MC_GEMM_PLAN_H
#define MC_GEMM_PLAN_H

#include <stdbool.h>
#include <stdint.h>

#include "gemm/args.h"
#include "record/format.h"

enum { MC_RESERVED_BYTES = 1024 }; // of shared memory, that each block takes besides its own

struct mc_hardware {
    int multiprocessors;
    int block_bytes, multiprocessor_bytes; // of shared memory
    double bytes_per_us;
    int clusters[MAX_SPLIT_K + 1]; // by size: how many fit, at one block per multiprocessor
};

// The constants of routing.cuh.
struct mc_selection {
    int slots, weight_type;
    int experts; // 0 where a kernel is given the ids
    int groups, top_groups, choice_bias_type, expert_scale_type;
    bool sigmoid, renormalize, best_two, rounds_scores;
};

enum mc_kind {
    MC_DENSE,
    MC_GROUPED,     // experts, each on its own run of rows
    MC_DIRECT_UP,   // experts_up.cu
    MC_DIRECT_DOWN, // experts_down.cu
};

struct mc_problem {
    enum mc_kind kind;
    struct record_format format;
    int k_tiles, rows;
    int features; // as in mircuda_device
    int input_type, output_type, gating, activation;
    int fp8_input; // a mircuda_fp8_input from SCALED on, or 0
    bool residual, norm;
    bool gather;    // the input is read column by column
    bool precise;   // weights must not be rounded
    bool invariant; // the sums' order must not depend on the token count

    // Experts alone
    bool unsorted_input, weighs_input, rounds_inner;
    struct mc_selection selection;
    int experts;     // in the bank
    double hit_rate; // the chance that a token chooses a given expert
};

int mc_operand_type(const struct mc_problem *problem);
int mc_input_terms(const struct mc_problem *problem);
int mc_weight_terms(const struct mc_problem *problem);
int mc_column_bytes(const struct mc_problem *problem); // of a token as operands, all terms together

// Whether the input needs more than a copy.
bool mc_transforms_input(const struct mc_problem *problem);

// Whether scales can only be applied to the sums.
bool mc_must_scale_sums(const struct mc_problem *problem);

// The columns per token factor that the wgmma kernel needs from the input pass, or 0.
int mc_factor_group(const struct mc_problem *problem);

// What a kernel is compiled for, besides the problem's types.
struct mc_kernel_config {
    int wgmma;
    int tokens, tiles; // per warp
    int row_warps;     // warps, or with wgmma warpgroups, that share the activations: a team
    int k_slices;      // that share K
    int scale_sums;
    int fused, input_stages; // mma.sync alone
    int blocks;              // wgmma: how many fit in a multiprocessor's registers
    int is_split_k;          // wgmma: the blocks of a cluster share K
    int swapped;             // wgmma: each warpgroup has 64 of the tokens, and all of the bands
    int staged_store;        // wgmma: spare warps store the outputs
};

int mc_block_tiles(const struct mc_kernel_config *kernel_config); // of rows
int mc_warp_accums(const struct mc_kernel_config *kernel_config); // of sums

bool mc_needs_input_pass(const struct mc_problem *problem,
                         const struct mc_kernel_config *kernel_config);
int mc_wgmma_widths(const struct mc_problem *problem, const struct mc_kernel_config *kernel_config);
int mc_wgmma_batch(const struct mc_problem *problem, const struct mc_kernel_config *kernel_config);

// The registers that a multiplying thread is given, or 0 if the variant would spill or cannot be
// built.
int mc_kernel_registers(const struct mc_problem *problem,
                        const struct mc_kernel_config *kernel_config);
int mc_blocks_in_registers(const struct mc_problem *problem,
                           const struct mc_kernel_config *kernel_config);

struct mc_launch_config {
    struct mc_kernel_config kernel_config;
    int split_k;
    int blocks_per_sm;               // blocks that share a multiprocessor's shared memory
    int weight_stages, input_stages; // at most
    bool reduce_over_rings;          // over the rings
};

struct mc_plan {
    struct mc_launch_config config;
    struct gemm_tiling tiling; // token_blocks is set for each call
    int shared_bytes;
    int parts;           // MC_DIRECT_DOWN: into which each slot's K is cut
    bool has_input_pass; // the input pass runs first
};

void mc_slice_k(struct gemm_tiling *tiling, int k_tiles, int shares);

// Lays out shared memory for calls of up to `tokens` tokens. False if the choice cannot run.
bool mc_fit_plan(const struct mc_hardware *hardware, const struct mc_problem *problem, int tokens,
                 const struct mc_launch_config *config, struct mc_plan *plan);

#endif
