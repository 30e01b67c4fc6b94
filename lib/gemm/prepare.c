// Preparing a product: its problem, its ranges of token counts, and their kernels.
#include <stdlib.h>

#include "gemm/gemm.h"
#include "runtime/device.h"
#include "runtime/parallel.h"

static struct mc_quantization quantization_of(int features, const struct mc_part *part,
                                              mircuda_activations asked)
{
    const struct mc_gemm_family *family = mc_batch_family(features);
    const int type = asked == MIRCUDA_ACTIVATIONS_INT8 ? TYPE_I8 : TYPE_E4M3;
    if (asked >= MIRCUDA_ACTIVATIONS_FP8 && part->peaks_at && family->multiplies(features, type))
        return (struct mc_quantization){type, .by_token = true};
    const bool in_blocks = family->needs_token_factors && part->format.code_type == TYPE_E4M3 &&
                           part->format.group == RECORD_COLUMNS;
    return (struct mc_quantization){
        in_blocks && asked >= MIRCUDA_ACTIVATIONS_FP8_BLOCKS ? TYPE_E4M3 : TYPE_NONE,
        asked == MIRCUDA_ACTIVATIONS_FP8_UE8M0 && in_blocks};
}

struct mc_problem mc_problem_of_part(const mircuda_device *device, const mircuda_layout *layout,
                                     int part, struct mc_problem wanted,
                                     mircuda_activations activations)
{
    const struct mc_part *from = &layout->parts[part];
    struct mc_problem problem = wanted;
    problem.features = device->features;
    problem.format = from->format;
    problem.k_tiles = from->k_tiles;
    problem.rows = from->rows;
    problem.gather |= from->columns_at || from->lead % 8 || layout->inputs % 8;

    if (wanted.input_type != TYPE_F32 && !wanted.invariant)
        problem.quantization = quantization_of(device->features, from,
                                               activations ? activations : layout->activations);

    if (!mc_stores_gate(layout)) {
        problem.gating = !layout->gated      ? GATING_NONE
                         : wanted.activation ? GATING_PAIRED
                                             : GATING_APART;
    } else if (wanted.activation && part == 1) {
        problem.gating = GATING_STORED;
    } else if (wanted.activation) {
        problem.output_type = TYPE_F32;
        problem.activation = problem.residual = problem.rounds_inner = false;
    }
    return problem;
}

static mircuda_status load_kernels(mircuda_device *device, struct mc_token_range *range, int launch)
{
    const struct mc_problem *problem = &range->problem;
    const struct mc_plan *plan = &range->launches.plans[launch];
    TRY(mc_families[plan->config.kernel.family]->load(device, problem, &plan->config.kernel,
                                                      &range->kernels[launch]));
    return plan->has_input_pass && launch == 0
               ? mc_input_pass_load(device, problem, mc_factor_group(problem), &range->input_pass)
               : MIRCUDA_OK;
}

struct build {
    mircuda_device *device;
    struct mc_gemm *gemm;
};

// A later use of a kernel would only keep a thread waiting for the first. The last ranges have the
// kernels that take longest to compile, so they start first.
static mircuda_status load_if_first(void *context, int index)
{
    const struct build *build = context;
    struct mc_token_range *ranges = build->gemm->ranges;
    struct mc_token_range *range = &ranges[build->gemm->range_count - 1 - index / MC_MAX_LAUNCHES];
    const int launch = index % MC_MAX_LAUNCHES;
    const bool first =
        launch < range->launches.count && !mc_kernel_used_before(ranges, range, launch);
    return first ? load_kernels(build->device, range, launch) : MIRCUDA_OK;
}

mircuda_status mc_gemm_load(struct mc_gemm *gemm, mircuda_device *device)
{
    TRY(mc_parallel_for(gemm->range_count * MC_MAX_LAUNCHES, load_if_first,
                        &(struct build){device, gemm}));
    for (struct mc_token_range *range = gemm->ranges; range < gemm->ranges + gemm->range_count;
         range++)
        for (int launch = 0; launch < range->launches.count; launch++)
            if (mc_kernel_used_before(gemm->ranges, range, launch))
                TRY(load_kernels(device, range, launch));
    return MIRCUDA_OK;
}

mircuda_status mc_gemm_prepare_with(struct mc_gemm *gemm, mircuda_device *device, int max_tokens,
                                    const struct mc_winners *winners)
{
    struct mc_hardware hardware;
    TRY(mc_hardware_of(device, &hardware));
    if (!(gemm->ranges = calloc(MC_MAX_RANGES, sizeof *gemm->ranges)))
        return OUT_OF_MEMORY;
    TRY(mc_plan_ranges(gemm, &hardware, winners, max_tokens));
    return mc_gemm_load(gemm, device);
}

mircuda_status mc_gemm_prepare(struct mc_gemm *gemm, mircuda_device *device, int max_tokens)
{
    struct mc_winners winners;
    const struct mc_problem *problem = &gemm->problem;
    if (mc_winners_read(device, problem, &winners))
        mc_log(MIRCUDA_LOG_INFO, "%dx%d%s%s was tuned: %d winners",
               problem->k_tiles * RECORD_COLUMNS, problem->rows, problem->norm ? " with norm" : "",
               problem->residual ? " with residual" : "", winners.count);
    const mircuda_status status = mc_gemm_prepare_with(gemm, device, max_tokens, &winners);
    if (status != MIRCUDA_ERROR_NO_COMPILER || !winners.count)
        return status;
    // A cache that was filled before tuning may lack a winner's kernel.
    mc_gemm_free(gemm);
    *gemm = (struct mc_gemm){gemm->problem, gemm->min_tokens};
    return mc_gemm_prepare_with(gemm, device, max_tokens, NULL);
}

void mc_gemm_free(struct mc_gemm *gemm)
{
    free(gemm->ranges);
}
