// Preparing the experts' GEMMs: where the two paths part, and the kernels of each.
#include "moe/expert_gemms.h"

#include <math.h>
#include <string.h>

#include "moe/paths.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"

enum { MAX_DIRECT_TOKENS = 16, ROUTING_KERNELS = 4 };

// What the sort, the pass before the products and the sum after them add to a call.
static const double sorting_us = 9;

static double hit_rate(const struct mc_expert_gemms *gemms)
{
    return fmin((double)gemms->selection.slots / gemms->all_experts, 1);
}

// The direct path reads an expert again for each token that shares it.
static int count_direct_tokens(const struct mc_expert_gemms *gemms,
                               const struct mc_hardware *hardware)
{
    if (gemms->invariant || gemms->selection.slots > MAX_DIRECT_SLOTS)
        return 0;
    if (!hardware->multiprocessors) // any card of this architecture may
        return MAX_DIRECT_TOKENS;
    const double rate = hit_rate(gemms);
    const double bank_us =
        (double)(gemms->up.bytes + gemms->down.bytes) * gemms->experts / hardware->bytes_per_us;
    int tokens = MAX_DIRECT_TOKENS;
    while (tokens > 1 && (tokens * rate - (1 - pow(1 - rate, tokens))) * bank_us > sorting_us)
        tokens--;
    return tokens;
}

static struct mc_problem problem_of(const struct mc_expert_gemms *gemms,
                                    enum mc_projection projection, bool grouped)
{
    const bool down = projection == MC_DOWN, whole = gemms->up.part_count && gemms->down.part_count;
    struct mc_problem wanted = {
        .kind = grouped ? MC_GROUPED
                : down  ? MC_DIRECT_DOWN
                        : MC_DIRECT_UP,
        .input_type = gemms->dtype,
        .output_type = gemms->dtype,
        .activation = down ? ACTIVATION_NONE : gemms->activation,
        .norm = gemms->norm && !down,
        .norm_adds_one = gemms->norm_adds_one,
        .invariant = gemms->invariant,
        .selection = gemms->selection,
        .experts = gemms->experts,
        .hit_rate = hit_rate(gemms),
        .unsorted_input = grouped && !(down && whole),
        .weighs_input = gemms->weighs_input && !down,
        .rounds_inner = !whole && !down,
    };
    // Selecting again only pays while the kernel before still runs.
    if (down && !gemms->device->chaining)
        wanted.selection.experts = 0;
    return mc_problem_of_part(gemms->device, down ? &gemms->down : &gemms->up,
                              down ? 0 : projection, wanted, gemms->activations);
}

static mircuda_status load_routing(struct mc_expert_gemms *gemms, int index)
{
    mircuda_device *device = gemms->device;
    const struct mc_selection *selection = &gemms->selection;
    const struct mc_selection given = {selection->slots, selection->weight_type};
    if (index == 0)
        return mc_combine_load(device, gemms->down.part_count ? given.slots : 1, given.weight_type,
                               gemms->dtype, &gemms->combine);
    if (index == 1)
        return mc_route_load(device, &given, true, &gemms->sort);
    if (!selection->experts || (index == 2 && gemms->invariant))
        return MIRCUDA_OK;
    return mc_route_load(device, selection, index == 2,
                         index == 2 ? &gemms->select_and_sort : &gemms->select);
}

// For a described device, the grouped path may start at any count past the first.
static int first_grouped(const struct mc_expert_gemms *gemms)
{
    return 1 + (gemms->device->context ? gemms->direct_tokens : MIN(gemms->direct_tokens, 1));
}

static mircuda_status prepare_job(void *context, int index)
{
    struct mc_expert_gemms *gemms = context;
    const bool grouped = index >= MC_PROJECTIONS;
    if (grouped ? gemms->max_tokens < first_grouped(gemms) : !gemms->direct_tokens)
        return MIRCUDA_OK;
    if (index >= 2 * MC_PROJECTIONS)
        return load_routing(gemms, index - 2 * MC_PROJECTIONS);
    const enum mc_projection projection = index % MC_PROJECTIONS;
    if (!mc_has_projection(gemms, projection))
        return MIRCUDA_OK;

    return grouped ? mc_gemm_prepare(&gemms->grouped[projection], gemms->device, gemms->max_tokens)
                   : mc_gemm_prepare(&gemms->direct[projection], gemms->device,
                                     MIN(gemms->direct_tokens, gemms->max_tokens));
}

mircuda_status mc_expert_gemms_prepare(struct mc_expert_gemms *gemms)
{
    struct mc_hardware hardware;
    TRY(mc_hardware_of(gemms->device, &hardware));
    gemms->direct_tokens = count_direct_tokens(gemms, &hardware);
    for (enum mc_projection projection = 0; projection < MC_PROJECTIONS; projection++) {
        if (!mc_has_projection(gemms, projection))
            continue;
        gemms->direct[projection].problem = problem_of(gemms, projection, false);
        gemms->grouped[projection].problem = problem_of(gemms, projection, true);
        gemms->grouped[projection].min_tokens = first_grouped(gemms);
    }
    return mc_parallel_for(2 * MC_PROJECTIONS + ROUTING_KERNELS, prepare_job, gemms);
}

void mc_expert_gemms_free(struct mc_expert_gemms *gemms)
{
    for (enum mc_projection projection = 0; projection < MC_PROJECTIONS; projection++) {
        mc_gemm_free(&gemms->direct[projection]);
        mc_gemm_free(&gemms->grouped[projection]);
    }
}

static bool runs_in(const struct mc_expert_gemms *gemms, enum mc_projection projection,
                    const mircuda_layout *layout)
{
    const struct mc_problem *kernel = &gemms->direct[projection].problem;
    const struct mc_problem needed =
        mc_problem_of_part(gemms->device, layout, 0, *kernel, MIRCUDA_ACTIVATIONS_16_BITS);
    return layout->part_count == 1 && needed.gather == kernel->gather &&
           !memcmp(&needed.format, &kernel->format, sizeof needed.format);
}

bool mc_expert_gemms_can_share(const struct mc_expert_gemms *gemms, const mircuda_layout *up,
                               const mircuda_layout *down)
{
    // The grid has room for this many further slots.
    return gemms->up.part_count == 1 && up->rows / 1024 < gemms->up.rows &&
           runs_in(gemms, MC_FIRST_UP, up) && runs_in(gemms, MC_DOWN, down);
}

static size_t lay_out(const struct mc_expert_gemms *gemms, int64_t tokens, void *scratch,
                      struct mc_expert_buffers *buffers)
{
    struct mc_arena arena = {scratch};
    const int slots = gemms->selection.slots;
    const int64_t rows = mc_sorted_rows(gemms->experts, slots, tokens);
    const int64_t width = mircuda_layout_outputs(&gemms->up),
                  hidden_bytes = rows * mc_padded_width(width) * 2;
    size_t staged_bytes = 0;
    for (enum mc_projection projection = 0; projection < MC_PROJECTIONS; projection++) {
        if (!mc_has_projection(gemms, projection))
            continue;
        buffers->tiles[projection] =
            mc_arena_take(&arena, mc_tile_room(gemms->experts, slots, tokens, MMA_TOKENS) *
                                      (int)sizeof(struct token_tile));
        const size_t bytes = mc_gemm_scratch_bytes(&gemms->grouped[projection], tokens);
        staged_bytes = MAX(staged_bytes, bytes);
    }
    buffers->pair_rows = mc_arena_take(&arena, tokens * slots * 4);
    buffers->gates = mc_arena_take(&arena, mc_stores_gate(&gemms->up) ? rows * width * 4 : 0);
    buffers->hidden[0] = mc_arena_take(&arena, hidden_bytes);
    buffers->hidden[1] = mc_arena_take(&arena, gemms->activation ? 0 : hidden_bytes);
    buffers->results = mc_arena_take(&arena, rows * mc_padded_width(gemms->down.rows) * 2);
    buffers->staged = mc_arena_take(&arena, (int64_t)staged_bytes);
    return arena.used;
}

size_t mc_expert_gemms_scratch_bytes(const struct mc_expert_gemms *gemms, int64_t tokens)
{
    struct mc_expert_buffers buffers;
    return tokens > 0 ? lay_out(gemms, MIN(tokens, gemms->max_tokens), NULL, &buffers) : 0;
}

mircuda_status mc_expert_gemms_run(const struct mc_expert_gemms *gemms,
                                   const struct mc_expert_call *call)
{
    struct mc_expert_buffers buffers = {0};
    lay_out(gemms, call->route.tokens, call->scratch, &buffers);
    return (call->route.tokens <= gemms->direct_tokens ? mc_run_direct
                                                       : mc_run_grouped)(gemms, call, &buffers);
}
