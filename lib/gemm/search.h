// Choosing a plan: a fixed menu of kernels, the ways to launch each, and a model of their cost.
#ifndef MC_GEMM_SEARCH_H
#define MC_GEMM_SEARCH_H

#include "gemm/cost_table.h"
#include "gemm/plan.h"

enum { MC_MAX_KERNELS = 160 };

// Under batch invariance, the order of the sums is the one that suits this many tokens.
enum { MC_INVARIANT_TOKENS = 64 };

// The kernels that a call of `tokens` tokens may use. They depend on the architecture, but not on
// the card, so they can be built ahead. Returns their number.
int mc_list_kernels(const struct mc_problem *problem, int tokens,
                    struct mc_kernel_config configs[MC_MAX_KERNELS]);

typedef void mc_plan_visitor(void *context, const struct mc_plan *plan);

// Every plan worth considering for `tokens` tokens, kernel by kernel.
void mc_for_each_plan(const struct mc_hardware *hardware, const struct mc_problem *problem,
                      int tokens, mc_plan_visitor *visit, void *context);

// What a warp spends on converting and scaling one record.
double mc_record_instructions(const struct mc_problem *problem,
                              const struct mc_kernel_config *kernel_config);

// How many tiles the tokens fill; for experts, on average.
double mc_token_tiles(const struct mc_problem *problem,
                      const struct mc_kernel_config *kernel_config, int tokens);

enum mc_family mc_family_of(const struct mc_problem *problem,
                            const struct mc_kernel_config *kernel_config, int tokens);

// The predicted microseconds of a call.
double mc_plan_cost(const struct mc_rates *family_rates, const struct mc_hardware *hardware,
                    const struct mc_problem *problem, int tokens, const struct mc_plan *plan);

#endif
