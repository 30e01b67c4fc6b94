// Which plan serves which token counts.
#ifndef MC_GEMM_RANGES_H
#define MC_GEMM_RANGES_H

#include "gemm/gemm.h"

enum { MC_MAX_RANGES = 256 };

// Both fill in `gemm->ranges`, all but their kernels.
mircuda_status mc_plan_ranges(struct mc_gemm *gemm, const struct mc_hardware *hardware,
                              int max_tokens);

// A described device gets a range, which never runs, for every kernel on the menu.
void mc_list_all_kernels(struct mc_gemm *gemm, int max_tokens);

// Whether a range from `first` on, but before `range`, has the kernel of that one's launch.
bool mc_kernel_used_before(const struct mc_token_range *first, const struct mc_token_range *range,
                           int launch);

#endif
