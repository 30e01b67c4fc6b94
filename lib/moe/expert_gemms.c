// Preparing a mixture: where its two paths part, and the kernels of each.
#include "moe/expert_gemms.h"

#include <math.h>
#include <string.h>

#include "gemm/hardware.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"

enum { MOST_DIRECT_TOKENS = 16, ROUTING_KERNELS = 4 };

// What the sort, the pass before the products and the sum after them add to a call.
static const double sorting_us = 9;

static double hit_rate(const struct mc_mixture *mixture)
{
    return fmin((double)mixture->selection.slots / mixture->all_experts, 1);
}

// The direct path reads an expert again for each token that shares it.
static int count_direct_tokens(const struct mc_mixture *mixture, const struct mc_hardware *hardware)
{
    if (mixture->selection.slots > MAX_DIRECT_SLOTS)
        return 0;
    if (!hardware->multiprocessors) // any card of this architecture may
        return MOST_DIRECT_TOKENS;
    const double rate = hit_rate(mixture);
    const double bank_us = (double)(mixture->up.bytes + mixture->down.bytes) * mixture->experts /
                           hardware->bytes_per_us;
    int tokens = MOST_DIRECT_TOKENS;
    while (tokens > 1 && (tokens * rate - (1 - pow(1 - rate, tokens))) * bank_us > sorting_us)
        tokens--;
    return tokens;
}

static struct mc_problem problem_of(const struct mc_mixture *mixture, enum mc_stage stage,
                                    bool sorted)
{
    const bool down = stage == MC_DOWN, whole = mixture->up.part_count && mixture->down.part_count;
    struct mc_problem wanted = {
        .kind = sorted ? MC_SORTED
                : down ? MC_DIRECT_DOWN
                       : MC_DIRECT_UP,
        .input_type = mixture->dtype,
        .output_type = mixture->dtype,
        .activation = down ? ACTIVATION_NONE : mixture->activation,
        .fp8_input = mixture->fp8_input,
        .norm = mixture->norm && !down,
        .selection = mixture->selection,
        .experts = mixture->experts,
        .hit_rate = hit_rate(mixture),
        .unsorted_input = sorted && !(down && whole),
        .weighs_input = mixture->weighs_input && !down,
        .rounds_inner = !whole && !down,
    };
    // Selecting again only pays while the kernel before still runs.
    if (down && !mixture->device->chaining)
        wanted.selection.experts = 0;
    return mc_problem_of_part(mixture->device, down ? &mixture->down : &mixture->up,
                              down ? 0 : stage, wanted);
}

static mircuda_status load_routing(struct mc_mixture *mixture, int index)
{
    mircuda_device *device = mixture->device;
    const struct mc_selection *selection = &mixture->selection;
    const struct mc_selection given = {selection->slots, selection->weight_type};
    if (index == 0)
        return mc_combine_load(device, mixture->down.part_count ? given.slots : 1,
                               given.weight_type, mixture->dtype, &mixture->combine);
    if (index == 1)
        return mc_route_load(device, &given, true, &mixture->sort);
    if (!selection->experts)
        return MIRCUDA_OK;
    return mc_route_load(device, selection, index == 2,
                         index == 2 ? &mixture->select_and_sort : &mixture->select);
}

// For a described device, the sorted path may start at any count past the first.
static int first_sorted(const struct mc_mixture *mixture)
{
    return 1 + (mixture->device->context ? mixture->direct_tokens : MIN(mixture->direct_tokens, 1));
}

static mircuda_status prepare_job(void *context, int index)
{
    struct mc_mixture *mixture = context;
    const bool sorted = index >= MC_STAGES;
    if (sorted ? mixture->max_tokens < first_sorted(mixture) : !mixture->direct_tokens)
        return MIRCUDA_OK;
    if (index >= 2 * MC_STAGES)
        return load_routing(mixture, index - 2 * MC_STAGES);
    const enum mc_stage stage = index % MC_STAGES;
    if (!mc_has_stage(mixture, stage))
        return MIRCUDA_OK;

    return sorted ? mc_gemm_prepare(&mixture->sorted[stage], mixture->device, mixture->max_tokens)
                  : mc_gemm_prepare(&mixture->direct[stage], mixture->device,
                                    MIN(mixture->direct_tokens, mixture->max_tokens));
}

mircuda_status mc_mixture_prepare(struct mc_mixture *mixture)
{
    struct mc_hardware hardware;
    TRY(mc_hardware_of(mixture->device, &hardware));
    mixture->direct_tokens = count_direct_tokens(mixture, &hardware);
    for (enum mc_stage stage = 0; stage < MC_STAGES; stage++) {
        if (!mc_has_stage(mixture, stage))
            continue;
        mixture->direct[stage].problem = problem_of(mixture, stage, false);
        mixture->sorted[stage].problem = problem_of(mixture, stage, true);
        mixture->sorted[stage].min_tokens = first_sorted(mixture);
    }
    return mc_parallel_for(2 * MC_STAGES + ROUTING_KERNELS, prepare_job, mixture);
}

void mc_mixture_free(struct mc_mixture *mixture)
{
    for (enum mc_stage stage = 0; stage < MC_STAGES; stage++) {
        mc_gemm_free(&mixture->direct[stage]);
        mc_gemm_free(&mixture->sorted[stage]);
    }
}

static bool runs_in(const struct mc_mixture *mixture, enum mc_stage stage,
                    const mircuda_layout *layout)
{
    const struct mc_problem *kernel = &mixture->direct[stage].problem;
    const struct mc_problem needed = mc_problem_of_part(mixture->device, layout, 0, *kernel);
    return layout->part_count == 1 && needed.gather == kernel->gather &&
           !memcmp(&needed.format, &kernel->format, sizeof needed.format);
}

bool mc_mixture_can_share(const struct mc_mixture *mixture, const mircuda_layout *up,
                          const mircuda_layout *down)
{
    // The grid has room for this many further slots.
    return mixture->up.part_count == 1 && up->rows / 1024 < mixture->up.rows &&
           runs_in(mixture, MC_FIRST_UP, up) && runs_in(mixture, MC_DOWN, down);
}
