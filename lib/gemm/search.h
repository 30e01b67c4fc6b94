// Which plans serve which token counts.
#ifndef MC_GEMM_SEARCH_H
#define MC_GEMM_SEARCH_H

#include "gemm/family.h"
#include "gemm/winners.h"

// A last wave of blocks that is mostly empty wastes time. Its rows then get a launch of their own.
enum { MC_MAX_LAUNCHES = 2, MC_MAX_RANGES = 256 };

struct mc_launch_set {
    int count;
    struct mc_plan plans[MC_MAX_LAUNCHES];
};

struct mc_token_range {
    int max_tokens;
    struct mc_problem problem; // as mc_problem_at() gives it
    struct mc_launch_set launches;
    union mc_gemm_kernel kernels[MC_MAX_LAUNCHES];
    struct input_pass_kernel input_pass;
};

// One matrix product, prepared for every token count up to a limit.
struct mc_gemm {
    struct mc_problem problem;
    int min_tokens; // 0 means 1
    int range_count;
    struct mc_token_range *ranges; // room for MC_MAX_RANGES
};

// The count whose plans serve calls of `tokens` tokens.
int mc_planned_tokens(int tokens);

// Whether two plans of a batch-invariant product add in the same order.
bool mc_adds_alike(const struct mc_plan *a, const struct mc_plan *b);

// The launches that the cost model expects to be fastest. With `like`, only those count that add in
// the same order as it.
mircuda_status mc_best_launches(const struct mc_plan_query *query, const struct mc_plan *like,
                                struct mc_launch_set *best);

// Fills in the ranges, all but their kernels. A described device gets a range, which never runs,
// for every kernel that any card could choose. `winners` may be NULL; one that is not among the
// plans on offer is passed over.
mircuda_status mc_plan_ranges(struct mc_gemm *gemm, const struct mc_hardware *hardware,
                              const struct mc_winners *winners, int max_tokens);

// mc_gemm_prepare() with these winners, or none for NULL, instead of the cache's.
mircuda_status mc_gemm_prepare_with(struct mc_gemm *gemm, mircuda_device *device, int max_tokens,
                                    const struct mc_winners *winners);

// Whether a range from `first` on, but before `range`, has the kernel of that one's launch.
bool mc_kernel_used_before(const struct mc_token_range *first, const struct mc_token_range *range,
                           int launch);

#endif
