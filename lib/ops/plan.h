// How one matrix product is cut into blocks: what can be chosen, and what follows from a choice.
#ifndef MC_PLAN_H
#define MC_PLAN_H

#include <stdbool.h>
#include <stdint.h>

#include "gemm_args.h"
#include "record_format.h"

struct mc_hardware {
    int features; // as in mircuda_device
    int multiprocessors;
    int block_bytes; // of shared memory; a multiprocessor has 1 KiB more
    double bytes_per_us;
    int clusters[MAX_SPLIT + 1]; // by size: how many fit, at one block per multiprocessor
};

struct mc_problem {
    struct record_format format;
    int steps, rows;
    int input_type, output_type, gating, activation;
    bool residual, norm;
    bool gather;    // the input is read column by column
    bool precise;   // weights must not be rounded
    bool invariant; // the sums' order must not depend on the token count
};

int mc_operand_type(const struct mc_problem *problem);
int mc_input_terms(const struct mc_problem *problem);
int mc_weight_terms(const struct mc_problem *problem);

// Whether the input needs more than a copy.
bool mc_transforms_input(const struct mc_problem *problem);

// Whether scales can only be applied to the sums.
bool mc_must_scale_sums(const struct mc_problem *problem);

// The columns per token factor that the wgmma kernel needs from the input pass, or 0.
int mc_factor_group(const struct mc_problem *problem, int features);

// What a kernel is compiled for, besides the problem's types.
struct mc_variant {
    int wgmma;
    int tokens, tiles; // per warp
    int members;       // warps, or with wgmma warpgroups, that share the activations: a team
    int teams;         // that share K
    int scale_sums;
    int fused, input_stages; // mma.sync alone
    int blocks;              // wgmma: how many fit in a multiprocessor's registers
    int splits;              // wgmma: the blocks of a cluster share K
};

int mc_wgmma_batch(const struct mc_problem *problem, const struct mc_variant *variant);

// The registers that a multiplying thread is given, or 0 if the variant would spill.
int mc_variant_registers(const struct mc_problem *problem, const struct mc_variant *variant);

struct mc_choice {
    struct mc_variant variant;
    int split;
    int residents;                   // blocks that share a multiprocessor's shared memory
    int weight_stages, input_stages; // at most
    bool late_inbox;                 // over the rings
};

struct mc_plan {
    struct mc_choice choice;
    struct gemm_tiling tiling; // token_blocks is set for each call
    int shared_bytes;
    bool staged; // the input pass runs first
};

// Lays out shared memory for calls of up to `tokens` tokens. False if the choice cannot run.
bool mc_fit_plan(const struct mc_hardware *hardware, const struct mc_problem *problem, int tokens,
                 const struct mc_choice *choice, struct mc_plan *plan);

#endif
