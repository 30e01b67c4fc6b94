#include "ops/gemm.h"

#include <stdlib.h>
#include <string.h>

#include "ops/hardware.h"
#include "ops/planner.h"
#include "runtime/device.h"
#include "runtime/error.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"

// Past this count, more tokens only add waves of the same blocks.
enum { LAST_PLANNED = 16384, MAX_RANGES = 160 };

// Under batch invariance, the order of the sums is the one that suits this many tokens.
enum { INVARIANT_TOKENS = 64 };

struct build {
    mircuda_device *device;
    struct mc_gemm *gemm;
    int count;
    struct mc_variant variants[MC_MAX_VARIANTS];
    struct mc_gemm_kernel kernels[MC_MAX_VARIANTS];
};

// Every count at which a plan's cost can jump ends a range, as far as the jump matters.
static int next_planned(int tokens)
{
    return tokens < OCTET ? 2 * tokens
                          : tokens + (tokens < 32     ? OCTET
                                      : tokens < 640  ? 16
                                      : tokens < 2048 ? 32
                                      : tokens < 4096 ? 128
                                                      : 512);
}

static int index_of(struct build *build, const struct mc_variant *variant)
{
    for (int i = 0; i < build->count; i++)
        if (!memcmp(&build->variants[i], variant, sizeof *variant))
            return i;
    build->variants[build->count] = *variant;
    return build->count++;
}

static mircuda_status plan_ranges(struct build *build, const struct mc_hardware *hardware,
                                  int max_tokens)
{
    struct mc_gemm *gemm = build->gemm;
    const struct mc_problem *problem = &gemm->problem;
    if (!(gemm->ranges = calloc(MAX_RANGES, sizeof *gemm->ranges)))
        return OUT_OF_MEMORY;
    struct mc_plan pinned;
    bool found =
        !problem->invariant || mc_choose_plan(hardware, problem, INVARIANT_TOKENS, NULL, &pinned);
    for (int tokens = 1; found; tokens = next_planned(tokens)) {
        struct mc_token_range *range = &gemm->ranges[gemm->range_count++];
        range->max_tokens = tokens < LAST_PLANNED ? tokens : max_tokens;
        found = mc_choose_plan(hardware, problem, tokens, problem->invariant ? &pinned : NULL,
                               &range->plan);
        index_of(build, &range->plan.choice.variant);
        if (found && range->max_tokens >= max_tokens)
            return MIRCUDA_OK;
    }
    return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "no kernel for this layer fits %s",
                build->device->info.name);
}

// The last job is the input pass.
static mircuda_status load_job(void *context, int index)
{
    struct build *build = context;
    struct mc_gemm *gemm = build->gemm;
    if (index == build->count)
        return mc_input_pass_load(build->device, &gemm->problem, &gemm->input_pass);
    return mc_gemm_kernel_load(build->device, &gemm->problem, &build->variants[index],
                               &build->kernels[index]);
}

mircuda_status mc_gemm_prepare(struct mc_gemm *gemm, mircuda_device *device, int max_tokens)
{
    struct mc_hardware hardware;
    TRY(mc_hardware_of(device, &hardware));
    struct build build = {device, gemm};
    if (device->context) {
        TRY(plan_ranges(&build, &hardware, max_tokens));
    } else {
        int planned = 1;
        while (planned < MIN(max_tokens, LAST_PLANNED))
            planned = next_planned(planned);
        build.count = mc_list_variants(&gemm->problem, device->features, planned, build.variants);
    }
    const bool may_stage = mc_staged_bytes(&gemm->problem, device->features, 1);
    TRY(mc_parallel_for(build.count + may_stage, load_job, &build));
    for (int i = 0; i < gemm->range_count; i++)
        gemm->ranges[i].kernel =
            build.kernels[index_of(&build, &gemm->ranges[i].plan.choice.variant)];
    return MIRCUDA_OK;
}

void mc_gemm_free(struct mc_gemm *gemm)
{
    free(gemm->ranges);
}

mircuda_status mc_gemm_run(const struct mc_gemm *gemm, const mircuda_device *device,
                           const struct mc_gemm_call *call)
{
    const struct mc_token_range *range = gemm->ranges;
    while (range->max_tokens < call->tokens)
        range++;
    return mc_gemm_launch(device, &gemm->problem, &range->plan, range->kernel, gemm->input_pass,
                          call);
}
