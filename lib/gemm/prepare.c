// Preparing a product: its ranges of token counts, and their kernels.
#include "gemm/gemm.h"

#include <stdlib.h>

#include "gemm/hardware.h"
#include "gemm/ranges.h"
#include "runtime/device.h"
#include "runtime/parallel.h"

enum { MOST_WITHOUT_FP8_INPUT = 64 };

struct build {
    mircuda_device *device;
    struct mc_token_range *ranges;
    int count;
};

struct mc_problem mc_problem_at(const struct mc_gemm *gemm, int64_t tokens)
{
    struct mc_problem problem = gemm->problem;
    if (tokens <= MOST_WITHOUT_FP8_INPUT)
        problem.fp8_input = 0;
    return problem;
}

static mircuda_status load_kernels(mircuda_device *device, struct mc_token_range *range, int launch)
{
    const struct mc_plan *plan = &range->plans[launch];
    TRY(mc_gemm_kernel_load(device, &range->problem, &plan->config.kernel_config,
                            &range->kernels[launch]));
    return plan->has_input_pass && launch == 0
               ? mc_input_pass_load(device, &range->problem, &range->input_pass)
               : MIRCUDA_OK;
}

// A later use of a kernel would only keep a thread waiting for the first. The last ranges have the
// kernels that take longest to compile, so they start first.
static mircuda_status load_if_first(void *context, int index)
{
    const struct build *build = context;
    struct mc_token_range *range = &build->ranges[build->count - 1 - index / MC_MOST_LAUNCHES];
    const int launch = index % MC_MOST_LAUNCHES;
    const bool first =
        launch < range->launch_count && !mc_kernel_used_before(build->ranges, range, launch);
    return first ? load_kernels(build->device, range, launch) : MIRCUDA_OK;
}

mircuda_status mc_gemm_load(struct mc_gemm *gemm, mircuda_device *device)
{
    TRY(mc_parallel_for(gemm->range_count * MC_MOST_LAUNCHES, load_if_first,
                        &(struct build){device, gemm->ranges, gemm->range_count}));
    for (struct mc_token_range *range = gemm->ranges; range < gemm->ranges + gemm->range_count;
         range++)
        for (int launch = 0; launch < range->launch_count; launch++)
            if (mc_kernel_used_before(gemm->ranges, range, launch))
                TRY(load_kernels(device, range, launch));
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
        mc_list_all_kernels(gemm, max_tokens);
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
