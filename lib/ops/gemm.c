// Preparing a product: its ranges of token counts, and their kernels.
#include "ops/gemm.h"

#include <stdlib.h>

#include "ops/hardware.h"
#include "ops/ranges.h"
#include "runtime/device.h"
#include "runtime/parallel.h"

enum { MOST_WITHOUT_FP8_INPUT = 16 };

struct build {
    mircuda_device *device;
    struct mc_token_range *ranges;
};

struct mc_problem mc_problem_at(const struct mc_gemm *gemm, int64_t tokens)
{
    struct mc_problem problem = gemm->problem;
    if (tokens <= MOST_WITHOUT_FP8_INPUT)
        problem.fp8_input = 0;
    return problem;
}

// Other ranges with the same kernel would only keep a thread waiting for the first.
static mircuda_status load_if_first(void *context, int index)
{
    const struct build *build = context;
    struct mc_token_range *range = &build->ranges[index];
    if (mc_first_with_kernel(build->ranges, range) != range)
        return MIRCUDA_OK;
    TRY(mc_gemm_kernel_load(build->device, &range->problem, &range->plan.choice.variant,
                            &range->kernel));
    return range->plan.staged
               ? mc_input_pass_load(build->device, &range->problem, &range->input_pass)
               : MIRCUDA_OK;
}

mircuda_status mc_gemm_load(struct mc_gemm *gemm, mircuda_device *device)
{
    TRY(mc_parallel_for(gemm->range_count, load_if_first, &(struct build){device, gemm->ranges}));
    for (struct mc_token_range *range = gemm->ranges; range < gemm->ranges + gemm->range_count;
         range++) {
        const struct mc_token_range *first = mc_first_with_kernel(gemm->ranges, range);
        range->kernel = first->kernel;
        range->input_pass = first->input_pass;
    }
    return MIRCUDA_OK;
}

mircuda_status mc_gemm_prepare(struct mc_gemm *gemm, mircuda_device *device, int max_tokens)
{
    struct mc_hardware hardware;
    TRY(mc_hardware_of(device, &hardware));
    if (!(gemm->ranges = calloc(MC_MAX_RANGES, sizeof *gemm->ranges)))
        return OUT_OF_MEMORY;
    if (device->context)
        TRY(mc_plan_ranges(gemm, &hardware, max_tokens));
    else
        mc_list_menu(gemm, max_tokens);
    return mc_gemm_load(gemm, device);
}

void mc_gemm_free(struct mc_gemm *gemm)
{
    free(gemm->ranges);
}

const struct mc_token_range *mc_gemm_range(const struct mc_gemm *gemm, int tokens)
{
    const struct mc_token_range *range = gemm->ranges;
    while (range->max_tokens < tokens)
        range++;
    return range;
}
