// A family of matrix kernels: those built on one tensor-core instruction. Searching, compiling and
// launching all go through it.
#ifndef MC_GEMM_FAMILY_H
#define MC_GEMM_FAMILY_H

#include "gemm/cost_table.h"
#include "gemm/spec.h"

enum {
    MC_MAX_KERNELS = 160,
    MC_BARRIER_BYTES = 8,
    MC_INVARIANT_TOKENS = 64, // under batch invariance, the order of the sums suits this many
};

// A row of a family's tile table. Each is the fastest for some shapes and token counts.
struct mc_tile_shape {
    int tokens, tiles, row_warps, k_slices;
    unsigned kinds; // of problem, as bits
    int blocks;
    bool swapped;
};
enum {
    MC_FOR_DENSE = 1 << MC_DENSE,
    MC_FOR_GROUPED = 1 << MC_GROUPED,
    MC_FOR_UP = 1 << MC_DIRECT_UP,
    MC_FOR_DOWN = 1 << MC_DIRECT_DOWN,
};

struct mc_kernel_list {
    int count;
    struct mc_kernel_config configs[MC_MAX_KERNELS];
};

struct mc_plan_query {
    const struct mc_hardware *hardware;
    struct mc_problem problem;
    int tokens;
};

typedef void mc_plan_visitor(void *context, const struct mc_plan *plan);

// A call's arguments, with what the input pass has made of its input.
struct mc_gemm_operands {
    struct gemm_args gemm;
    const float *token_factors;
    int64_t factor_stride;
};

struct mc_gemm_family {
    const char *name;
    bool (*runs_on)(int features);
    bool (*multiplies)(int features, int operand_type);
    bool needs_token_factors; // from the input pass, to scale sums with offsets or by K tile
    bool starts_at_any_band;  // so that a product's last rows can have a launch of their own
    bool has_clusters;        // for split-K over blocks, whose sums otherwise meet in scratch

    // Offers what its tile table has for the call. One family on each GPU `serves_batches`.
    void (*list_kernels)(const struct mc_problem *problem, int tokens, bool serves_batches,
                         struct mc_kernel_list *list);

    // How many blocks fit in a multiprocessor's registers. 0 if the kernel would spill or cannot
    // be built.
    int (*blocks_in_registers)(const struct mc_problem *problem,
                               const struct mc_kernel_config *kernel);

    // Visits each way to launch the kernel that is worth pricing.
    void (*for_each_plan)(const struct mc_plan_query *query, struct mc_kernel_config kernel,
                          mc_plan_visitor *visit, void *context);

    // Completes the plan's tiling within `room` bytes of shared memory, or returns false.
    bool (*fit)(const struct mc_plan_query *query, int room, struct mc_plan *plan);

    // Optional: how many widths of mainloop the kernel has, for experts that fill a tile in part.
    int (*widths)(const struct mc_problem *problem, const struct mc_kernel_config *kernel);

    enum mc_cost_class (*cost_class)(const struct mc_plan_query *query,
                                     const struct mc_kernel_config *kernel);

    mircuda_status (*load)(mircuda_device *device, const struct mc_problem *problem,
                           const struct mc_kernel_config *config, union mc_gemm_kernel *kernel);

    // For a dense or grouped product. `launch` has a block for each work tile, and may be changed.
    mircuda_status (*launch)(const mircuda_device *device, const struct mc_problem *problem,
                             const struct mc_plan *plan, union mc_gemm_kernel kernel,
                             const struct mc_gemm_operands *operands,
                             struct mircuda_launch *launch);
};

extern const struct mc_gemm_family mc_mma_sync, mc_wgmma;
extern const struct mc_gemm_family *const mc_families[MC_FAMILIES];

// The newest family that the GPU runs.
const struct mc_gemm_family *mc_batch_family(int features);

// The kernels that a call may use. They depend on the architecture, but not on the card, so they
// can be built ahead.
void mc_list_kernels(const struct mc_problem *problem, int tokens, struct mc_kernel_list *list);

// Every plan worth pricing, kernel by kernel.
void mc_for_each_plan(const struct mc_plan_query *query, mc_plan_visitor *visit, void *context);

// Lays out shared memory for calls of up to the query's tokens. False if that cannot be done.
bool mc_fit_plan(const struct mc_plan_query *query, const struct mc_launch_config *config,
                 struct mc_plan *plan);

// How many work tiles run at once, at one block for each multiprocessor.
double mc_concurrent_tiles(const struct mc_hardware *hardware,
                           const struct mc_launch_config *config);

// What the partial sums of split-K take in scratch, and the most that any plan's take.
int64_t mc_partial_sum_bytes(const struct mc_problem *problem, int64_t tokens, int split_k);
int64_t mc_partial_sum_room(const struct mc_problem *problem, int64_t tokens);

// The columns for each token factor that the input pass writes, or 0.
int mc_factor_group(const struct mc_problem *problem);
bool mc_needs_input_pass(const struct mc_problem *problem, const struct mc_kernel_config *kernel);

// For the families' lists. The second chooses `scale_sums`, and drops what the registers forbid.
bool mc_shape_suits(const struct mc_problem *problem, const struct mc_tile_shape *shape,
                    int tokens);
void mc_offer_kernel(const struct mc_problem *problem, struct mc_kernel_config kernel,
                     struct mc_kernel_list *list);

#endif
