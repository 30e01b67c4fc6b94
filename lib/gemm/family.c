#include "gemm/family.h"

#include "runtime/numbers.h"

// For the arrays that the kernels with a norm or with routing declare themselves.
enum { STATIC_SHARED_BYTES = 1024 };

// Enough for the widest work tiles to fill any card.
enum { MAX_PARTIAL_SUM_BYTES = 16 << 20 };

const struct mc_gemm_family *const mc_families[MC_FAMILIES] = {
    [MC_MMA_SYNC] = &mc_mma_sync, [MC_WGMMA] = &mc_wgmma};

const struct mc_gemm_family *mc_batch_family(int features)
{
    int family = MC_FAMILIES - 1;
    while (family > 0 && !mc_families[family]->runs_on(features))
        family--;
    return mc_families[family];
}

double mc_concurrent_tiles(const struct mc_hardware *hardware,
                           const struct mc_launch_config *config)
{
    return mc_families[config->kernel.family]->has_clusters
               ? hardware->clusters[config->split_k]
               : (double)hardware->multiprocessors / config->split_k;
}

int64_t mc_partial_sum_bytes(const struct mc_problem *problem, int64_t tokens, int split_k)
{
    return split_k * ceil_div(tokens, MMA_TOKENS) * ceil_div(problem->rows, TILE_ROWS) *
           ACCUM_BYTES;
}

// Decode has narrow tiles enough, and stays without scratch.
int64_t mc_partial_sum_room(const struct mc_problem *problem, int64_t tokens)
{
    if (mc_batch_family(problem->features)->has_clusters || problem->kind != MC_DENSE ||
        problem->invariant || tokens <= MMA_TOKENS)
        return 0;
    return MIN(mc_partial_sum_bytes(problem, tokens, MAX_SPLIT_K), MAX_PARTIAL_SUM_BYTES);
}

int mc_factor_group(const struct mc_problem *problem)
{
    const bool for_offsets = mc_batch_family(problem->features)->needs_token_factors &&
                             problem->format.offset_type != TYPE_NONE &&
                             mc_must_scale_sums(problem);
    const bool by_k_tile = problem->quantization.type && !problem->quantization.by_token;
    return by_k_tile || for_offsets ? problem->format.group : 0;
}

bool mc_needs_input_pass(const struct mc_problem *problem, const struct mc_kernel_config *kernel)
{
    return (mc_transforms_input(problem) && !kernel->fused) ||
           (mc_families[kernel->family]->needs_token_factors && mc_factor_group(problem));
}

// A tile far wider than the call wastes its work, and a far narrower one converts the weights again
// and again. The narrowest stays, as the wide ones may not fit.
bool mc_shape_suits(const struct mc_problem *problem, const struct mc_tile_shape *shape, int tokens)
{
    const double load = problem->kind == MC_GROUPED ? tokens * problem->hit_rate : tokens;
    const bool last_resort = shape->tokens == 16 && shape->tiles == 1 && shape->k_slices == 1;
    const bool fits_load = shape->tokens <= 2 * MAX(load, MMA_TOKENS) &&
                           (shape->tokens >= 32 || load <= 4 * shape->tokens);
    // Whichever kernel sets an invariant order must be there for every count.
    const bool may_set_order = problem->invariant && shape->tokens <= 2 * MC_INVARIANT_TOKENS;
    return shape->kinds & 1 << problem->kind && (last_resort || fits_load || may_set_order);
}

static bool prefers_scaled_sums(const struct mc_problem *problem, struct mc_kernel_config kernel)
{
    const struct mc_gemm_family *family = mc_families[kernel.family];
    if (problem->invariant || problem->quantization.type ||
        problem->format.scale_type == TYPE_NONE ||
        (family->needs_token_factors &&
         mc_summed_format(problem, kernel.tokens).offset_type != TYPE_NONE))
        return false;
    const double on_weights = mc_record_instructions(problem, &kernel);
    kernel.scale_sums = true;
    return mc_record_instructions(problem, &kernel) <= on_weights &&
           family->blocks_in_registers(problem, &kernel);
}

void mc_offer_kernel(const struct mc_problem *problem, struct mc_kernel_config kernel,
                     struct mc_kernel_list *list)
{
    kernel.scale_sums = mc_must_scale_sums(problem) || prefers_scaled_sums(problem, kernel);
    if (list->count < MC_MAX_KERNELS &&
        mc_families[kernel.family]->blocks_in_registers(problem, &kernel))
        list->configs[list->count++] = kernel;
}

void mc_list_kernels(const struct mc_problem *problem, int tokens, struct mc_kernel_list *list)
{
    list->count = 0;
    for (int i = 0; i < MC_FAMILIES; i++) {
        const struct mc_gemm_family *family = mc_families[i];
        const bool serves_batches = family == mc_batch_family(problem->features);
        // Families add in different orders, so batch invariance keeps to one.
        if (family->runs_on(problem->features) &&
            family->multiplies(problem->features, mc_operand_type(problem)) &&
            (serves_batches || !problem->invariant))
            family->list_kernels(problem, tokens, serves_batches, list);
    }
}

void mc_for_each_plan(const struct mc_plan_query *query, mc_plan_visitor *visit, void *context)
{
    struct mc_kernel_list list;
    mc_list_kernels(&query->problem, query->tokens, &list);
    for (int i = 0; i < list.count; i++)
        mc_families[list.configs[i].family]->for_each_plan(query, list.configs[i], visit, context);
}

static int shared_budget(const struct mc_hardware *hardware, int blocks_per_sm)
{
    return (hardware->block_bytes + MC_RESERVED_BYTES) / blocks_per_sm / 128 * 128 -
           MC_RESERVED_BYTES;
}

bool mc_fit_plan(const struct mc_plan_query *query, const struct mc_launch_config *config,
                 struct mc_plan *plan)
{
    const struct mc_problem *problem = &query->problem;
    const struct mc_kernel_config *kernel = &config->kernel;
    *plan = (struct mc_plan){*config, .has_input_pass = mc_needs_input_pass(problem, kernel)};
    plan->config.kernel.is_split_k = config->split_k > 1;
    plan->tiling.split_k = config->split_k;
    plan->tiling.rows = problem->rows;
    plan->tiling.row_blocks = (int)ceil_div(problem->rows, mc_block_tiles(kernel) * TILE_ROWS);
    plan->tiling.streams = problem->kind == MC_DENSE ? query->tokens <= kernel->tokens
                           : problem->kind == MC_GROUPED
                               ? query->tokens * problem->hit_rate < kernel->tokens
                               : query->tokens == 1;
    const int room = shared_budget(query->hardware, config->blocks_per_sm) -
                     (kernel->fused || mc_is_direct(problem) ? STATIC_SHARED_BYTES : 0);
    if (mc_concurrent_tiles(query->hardware, config) == 0 || config->split_k > problem->k_tiles ||
        !mc_families[kernel->family]->fit(query, room, plan) || plan->shared_bytes > room)
        return false;
    // Padding keeps further blocks out, which would otherwise pile onto the first free
    // multiprocessors.
    plan->shared_bytes =
        MAX(plan->shared_bytes, shared_budget(query->hardware, config->blocks_per_sm + 1) + 256);
    return true;
}
