// Planning a product for each range of token counts, and loading its kernels.
#include "ops/gemm.h"

#include <stdlib.h>
#include <string.h>

#include "ops/hardware.h"
#include "ops/planner.h"
#include "runtime/device.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"

// Past this count, more tokens only add waves of the same blocks.
enum { LAST_PLANNED = 16384, MAX_RANGES = 512 };

// Under batch invariance, the order of the sums is the one that suits this many tokens.
enum { INVARIANT_TOKENS = 64 };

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

static int planned_for(int tokens)
{
    int planned = 1;
    while (planned < MIN(tokens, LAST_PLANNED))
        planned = next_planned(planned);
    return planned;
}

static bool same_kernel(const struct mc_token_range *a, const struct mc_token_range *b)
{
    return a->problem.fp8_input == b->problem.fp8_input &&
           !memcmp(&a->plan.choice.variant, &b->plan.choice.variant, sizeof a->plan.choice.variant);
}

// Neighbours with one plan become one range.
static void add_range(struct mc_gemm *gemm, const struct mc_token_range *range)
{
    struct mc_token_range *last = &gemm->ranges[MAX(gemm->range_count - 1, 0)];
    if (gemm->range_count && same_kernel(last, range) &&
        last->plan.shared_bytes == range->plan.shared_bytes &&
        !memcmp(&last->plan.tiling, &range->plan.tiling, sizeof range->plan.tiling))
        last->max_tokens = range->max_tokens;
    else
        gemm->ranges[gemm->range_count++] = *range;
}

static bool plan_ranges(struct mc_gemm *gemm, const struct mc_hardware *hardware, int max_tokens)
{
    struct mc_plan pinned;
    const bool invariant = gemm->problem.invariant;
    if (invariant && !mc_choose_plan(hardware, &gemm->problem, INVARIANT_TOKENS, NULL, &pinned))
        return false;
    for (int tokens = planned_for(gemm->min_tokens);; tokens = next_planned(tokens)) {
        struct mc_token_range range = {tokens < LAST_PLANNED ? tokens : max_tokens,
                                       mc_problem_at(gemm, tokens)};
        if (!mc_choose_plan(hardware, &range.problem, tokens, invariant ? &pinned : NULL,
                            &range.plan))
            return false;
        add_range(gemm, &range);
        if (range.max_tokens >= max_tokens)
            return true;
    }
}

// A described device gets a range, which never runs, for every kernel on the menu.
static void list_menu(struct mc_gemm *gemm, int max_tokens)
{
    for (int tokens = planned_for(gemm->min_tokens);; tokens = next_planned(tokens)) {
        struct mc_token_range range = {0, mc_problem_at(gemm, tokens)};
        struct mc_variant variants[MC_MAX_VARIANTS];
        const int count = mc_list_variants(&range.problem, tokens, variants);
        for (int i = 0; i < count; i++) {
            range.plan.choice.variant = variants[i];
            range.plan.staged = mc_needs_input_pass(&range.problem, &variants[i]);
            int known = 0;
            while (known < gemm->range_count && !same_kernel(&gemm->ranges[known], &range))
                known++;
            if (known == gemm->range_count)
                gemm->ranges[gemm->range_count++] = range;
        }
        if (tokens >= planned_for(max_tokens))
            return;
    }
}

// The kernel cache builds each kernel once, however many ranges ask for it.
static mircuda_status load_job(void *context, int index)
{
    const struct build *build = context;
    struct mc_token_range *range = &build->ranges[index];
    TRY(mc_gemm_kernel_load(build->device, &range->problem, &range->plan.choice.variant,
                            &range->kernel));
    return range->plan.staged
               ? mc_input_pass_load(build->device, &range->problem, &range->input_pass)
               : MIRCUDA_OK;
}

mircuda_status mc_gemm_load(struct mc_gemm *gemm, mircuda_device *device)
{
    return mc_parallel_for(gemm->range_count, load_job, &(struct build){device, gemm->ranges});
}

mircuda_status mc_gemm_prepare(struct mc_gemm *gemm, mircuda_device *device, int max_tokens)
{
    struct mc_hardware hardware;
    TRY(mc_hardware_of(device, &hardware));
    if (!(gemm->ranges = calloc(MAX_RANGES, sizeof *gemm->ranges)))
        return OUT_OF_MEMORY;
    if (!device->context)
        list_menu(gemm, max_tokens);
    else if (!plan_ranges(gemm, &hardware, max_tokens))
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "no kernel for this layer fits %s",
                    device->info.name);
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
