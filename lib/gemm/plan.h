// How one matrix product is cut into blocks: what can be chosen, and what follows from a choice.
#ifndef MC_GEMM_PLAN_H
#define MC_GEMM_PLAN_H

#include "gemm/hardware.h"
#include "gemm/problem.h"

enum mc_family_id { MC_MMA_SYNC, MC_WGMMA, MC_FAMILIES };

// What a kernel is compiled for, besides the problem's types. All ints, to compare as bytes.
struct mc_kernel_config {
    int family;
    int tokens, tiles;       // of a warp: its tokens, and its tiles of 16 rows
    int row_warps;           // warps that have different rows, and share the activations
    int k_slices;            // split-K within the block: sets of such warps
    int scale_sums;          // scales apply to each group's sums, and not to the weights
    int fused, input_stages; // mma.sync: no input pass is needed; the depth of the input's ring
    int blocks;              // wgmma: how many fit in a multiprocessor's registers
    int is_split_k;          // several blocks split the K of a work tile
    int swapped;             // wgmma: each warpgroup has 64 of the tokens, and `tiles` whole bands
    int staged_store;        // wgmma: outputs leave through shared memory and spare warps
};

// What is chosen at launch.
struct mc_launch_config {
    struct mc_kernel_config kernel;
    int split_k; // the blocks that share a work tile
    int blocks_per_sm;
    int weight_stages, input_stages; // at most
    bool reduce_over_rings;          // the split-K buffer reuses the rings' memory
};

struct mc_plan {
    struct mc_launch_config config;
    struct gemm_tiling tiling; // token_blocks is set for each call
    int shared_bytes;
    int weight_depth, input_depth; // the stages of each ring that serve one K slice
    int parts;                     // MC_DIRECT_DOWN: into which each slot's K is cut
    bool has_input_pass;
};

int mc_block_tiles(const struct mc_kernel_config *kernel); // of rows
int mc_warp_accums(const struct mc_kernel_config *kernel); // accumulator fragments
void mc_slice_k(struct gemm_tiling *tiling, int k_tiles, int slices);

// A thread's registers for its sums, and for its part of one record.
int mc_sum_registers(const struct mc_kernel_config *kernel);
int mc_record_registers(const struct mc_problem *problem, const struct mc_kernel_config *kernel);

// What a warp spends on converting and scaling one record.
double mc_record_instructions(const struct mc_problem *problem,
                              const struct mc_kernel_config *kernel);

#endif
