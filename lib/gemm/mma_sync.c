// The mma.sync family: decode on every GPU, and batches where there is no newer family.
#include "gemm/family.h"
#include "runtime/numbers.h"

enum { MAX_BLOCKS_PER_SM = 4, MAX_FUSED_TOKENS = 4, MAX_SPLIT_TOKENS = 1024 };
enum { DENSE = MC_FOR_DENSE, GROUPED = MC_FOR_GROUPED, UP = MC_FOR_UP, DOWN = MC_FOR_DOWN };

// clang-format off
// These are compiled as narrow as the call's tokens allow.
static const struct mc_tile_shape decode_tiles[] = {
    // tokens tiles row_warps k_slices kinds
    {8, 1, 1,  4, DENSE},
    {8, 1, 1,  8, DENSE | UP | DOWN},
    {8, 1, 1, 16, DENSE | DOWN},
    {8, 2, 1,  4, DENSE | UP},
    {8, 2, 1,  8, DENSE | UP | DOWN},
    {8, 2, 1, 16, DENSE | DOWN},
    {8, 4, 1,  4, DENSE | UP},
    {8, 4, 1,  8, DENSE | UP | DOWN},
    {8, 1, 1,  2, UP | DOWN}, // the last that fits for the widest records
};

static const struct mc_tile_shape batch_tiles[] = {
    // tokens tiles row_warps k_slices kinds
    { 8, 2, 1, 4, DENSE | GROUPED}, { 8, 2, 1, 8, DENSE}, { 8, 2, 4, 1, GROUPED},
    {16, 1, 1, 8, DENSE},           {16, 2, 2, 4, DENSE}, {16, 2, 4, 2, DENSE | GROUPED},
    {16, 1, 2, 1, DENSE | GROUPED}, {16, 4, 4, 1, DENSE},
    {32, 2, 1, 4, DENSE},           {32, 2, 4, 2, DENSE}, {32, 2, 4, 1, DENSE | GROUPED},
    {32, 4, 4, 1, DENSE},           {48, 2, 4, 1, DENSE},
    {64, 2, 4, 1, DENSE | GROUPED}, {64, 4, 4, 1, DENSE},
};
// clang-format on

static bool runs_on(int features)
{
    (void)features;
    return true;
}

// Bytes are for batches, which Hopper leaves to wgmma. NVRTC knows FP8's mma.sync from 12.4 on.
static bool multiplies(int features, int operand_type)
{
    int32_t version;
    const char *path;
    if (type_bits(operand_type) > 8 || operand_type == TYPE_I8)
        return type_bits(operand_type) > 8 || features != 90;
    return features >= 89 && features != 90 &&
           (mircuda_compiler_query(&version, &path) || version >= 12040);
}

static void offer(const struct mc_problem *problem, const struct mc_tile_shape *shape, int tokens,
                  bool splits, struct mc_kernel_list *list)
{
    struct mc_kernel_config kernel = {.family = MC_MMA_SYNC,
                                      .tokens = tokens,
                                      .tiles = shape->tiles,
                                      .row_warps = shape->row_warps,
                                      .k_slices = shape->k_slices,
                                      .input_stages = tokens < MMA_TOKENS ? 3 : 2};
    const bool transforms = mc_transforms_input(problem);
    if (!mc_is_direct(problem) || !transforms)
        mc_offer_kernel(problem, kernel, list);
    // Only where warps share their input is there anything to gain over more slices.
    kernel.is_split_k = true;
    if (splits && shape->row_warps > 2)
        mc_offer_kernel(problem, kernel, list);
    kernel.is_split_k = false, kernel.fused = true;
    kernel.input_stages = 2;
    if (transforms && !problem->quantization.type && tokens <= MAX_FUSED_TOKENS &&
        shape->row_warps == 1 && !problem->invariant)
        mc_offer_kernel(problem, kernel, list);
}

static void list_kernels(const struct mc_problem *problem, int tokens, bool serves_batches,
                         struct mc_kernel_list *list)
{
    int width = 1;
    while (!mc_is_direct(problem) && width < tokens)
        width *= 2;
    const bool decodes = width <= MMA_TOKENS && problem->kind != MC_GROUPED;
    const bool splits = tokens <= MAX_SPLIT_TOKENS && mc_partial_sum_room(problem, tokens);
    for (size_t i = 0; decodes && i < COUNT_OF(decode_tiles); i++)
        if (decode_tiles[i].kinds & 1 << problem->kind)
            offer(problem, &decode_tiles[i], width, false, list);
    for (size_t i = 0; serves_batches && i < COUNT_OF(batch_tiles); i++)
        if (mc_shape_suits(problem, &batch_tiles[i], tokens) &&
            (!decodes || batch_tiles[i].tokens > MMA_TOKENS))
            offer(problem, &batch_tiles[i], batch_tiles[i].tokens, splits, list);
}

// An estimate, which test_compile.c holds against ptxas.
static int needed_registers(const struct mc_problem *problem, const struct mc_kernel_config *kernel)
{
    const struct record_format summed = mc_summed_format(problem, kernel->tokens);
    int needed = mc_sum_registers(kernel) + kernel->tiles * (mc_record_registers(problem, kernel) +
                                                             4 * mc_weight_terms(problem));
    if (kernel->fused)
        needed += 40 + 12 * kernel->tokens;
    else
        needed += (kernel->tokens > 16 ? 48 : 32) + 8 * (mc_input_terms(problem) - 1);
    if (kernel->scale_sums && summed.offset_type != TYPE_NONE)
        needed += 4 + MAX(kernel->tokens, MMA_TOKENS) / 2;
    if (kernel->scale_sums && summed.group < RECORD_COLUMNS && kernel->tokens > 16)
        needed += mc_sum_registers(kernel) / 2; // neighbouring groups overlap
    needed +=
        problem->quantization.type ? (problem->features > 90 ? 48 : 4) + 4 * kernel->tiles : 0;
    needed += problem->features > 90 ? 16 : problem->features < 90 ? 4 : 0;
    if (mc_is_direct(problem))
        return MAX(needed + 8, 40 + 3 * (int)ceil_div(problem->selection.experts, 32));
    return needed + (problem->kind == MC_GROUPED && problem->features > 90 ? 8 : 0);
}

// Each of a multiprocessor's four schedulers has 512 registers a lane, and a quarter of the warps.
static int lane_registers(const struct mc_kernel_config *kernel)
{
    return 512 / (int)ceil_div(kernel->row_warps * kernel->k_slices, 4);
}

static int blocks_in_registers(const struct mc_problem *problem,
                               const struct mc_kernel_config *kernel)
{
    const int needed = needed_registers(problem, kernel);
    return needed > 255 ? 0
                        : MIN(lane_registers(kernel) / (int)round_up(needed, 8), MAX_BLOCKS_PER_SM);
}

static void visit_depths(const struct mc_plan_query *query, struct mc_kernel_config kernel,
                         int split_k, mc_plan_visitor *visit, void *context)
{
    const int most = MAX(blocks_in_registers(&query->problem, &kernel), 2);
    for (int blocks = 1; blocks <= most; blocks++)
        for (int stages = 2; stages <= 4; stages++) {
            struct mc_plan plan;
            const struct mc_launch_config config = {.kernel = kernel,
                                                    .split_k = split_k,
                                                    .blocks_per_sm = blocks,
                                                    .weight_stages = stages};
            if (mc_fit_plan(query, &config, &plan) &&
                (stages == 2 || plan.tiling.weight_stages == stages))
                visit(context, &plan);
        }
}

static void for_each_plan(const struct mc_plan_query *query, struct mc_kernel_config kernel,
                          mc_plan_visitor *visit, void *context)
{
    const struct mc_problem *problem = &query->problem;
    if (!kernel.is_split_k)
        return visit_depths(query, kernel, 1, visit, context);
    const int64_t work_tiles = ceil_div(problem->rows, mc_block_tiles(&kernel) * TILE_ROWS) *
                               ceil_div(query->tokens, kernel.tokens);
    for (int split_k = 2; split_k <= MAX_SPLIT_K; split_k++)
        if (work_tiles * split_k <= (int64_t)query->hardware->multiprocessors * MAX_BLOCKS_PER_SM &&
            mc_partial_sum_bytes(problem, query->tokens, split_k) <=
                mc_partial_sum_room(problem, query->tokens))
            visit_depths(query, kernel, split_k, visit, context);
}

// Shared memory holds each warp's weights, each K slice's input, experts_down's sums, and barriers.
static bool fit(const struct mc_plan_query *query, int room, struct mc_plan *plan)
{
    const struct mc_problem *problem = &query->problem;
    const struct mc_kernel_config *kernel = &plan->config.kernel;
    struct gemm_tiling *tiling = &plan->tiling;
    const int warps = kernel->row_warps * kernel->k_slices;
    const int slices = kernel->k_slices * plan->config.split_k;
    if (kernel->row_warps > 1 && slices > problem->k_tiles) // whole slices would idle
        return false;
    const bool down = problem->kind == MC_DIRECT_DOWN;
    const int slots = down ? problem->selection.slots : 1;
    plan->parts = down ? MIN(MAX(warps / slots, 1), problem->k_tiles) : slices;
    mc_slice_k(tiling, problem->k_tiles, plan->parts);
    // The shared expert has as many parts as there are warps, at most.
    const int sums_bytes = down ? (slots * plan->parts + warps) * kernel->tiles * TILE_ROWS * 4 : 0;
    const int input_bytes = kernel->k_slices * kernel->input_stages * mc_input_terms(problem) *
                            kernel->tokens * INPUT_ROW_BYTES;
    const int k_tiles = (int)ceil_div(problem->k_tiles, plan->parts);
    const int stage_bytes = kernel->tiles * record_bytes(problem->format);
    tiling->weight_stages =
        MIN(MIN(plan->config.weight_stages, k_tiles),
            (room - input_bytes - sums_bytes) / warps / (stage_bytes + MC_BARRIER_BYTES));
    plan->weight_depth = tiling->weight_stages;
    plan->input_depth = kernel->input_stages;
    tiling->warp_bytes = MAX(tiling->weight_stages * stage_bytes,
                             kernel->k_slices > 1 ? mc_warp_accums(kernel) * ACCUM_BYTES : 0);
    tiling->input_at = warps * tiling->warp_bytes;
    tiling->reduce_at = tiling->input_at + input_bytes;
    tiling->barriers_at = tiling->reduce_at + sums_bytes;
    plan->shared_bytes = tiling->barriers_at + warps * tiling->weight_stages * MC_BARRIER_BYTES;
    return tiling->weight_stages >= MIN(k_tiles, 2);
}

static enum mc_cost_class cost_class(const struct mc_plan_query *query,
                                     const struct mc_kernel_config *kernel)
{
    (void)kernel;
    const struct mc_problem *problem = &query->problem;
    const bool dense = problem->kind == MC_DENSE;
    if (dense && query->tokens > MMA_TOKENS)
        return MC_COST_BATCH;
    if (problem->features < 90 || problem->kind == MC_GROUPED)
        return MC_COST_DEFAULT;
    if (dense)
        return mc_has_fusions(problem) ? MC_COST_DECODE_FUSED : MC_COST_DECODE;
    return problem->kind == MC_DIRECT_DOWN ? MC_COST_EXPERTS_DOWN : MC_COST_EXPERTS_UP;
}

// Tile shapes share one, if their sums are in the same units.
static mircuda_status load_sum(mircuda_device *device, const struct mc_problem *problem,
                               const struct mc_kernel_config *kernel,
                               struct split_k_sum_kernel *loaded)
{
    const struct mc_kernel_config sums = {.tokens = MIN(kernel->tokens, 2 * MMA_TOKENS),
                                          .scale_sums = kernel->scale_sums};
    return split_k_sum_load(
        device, MC_SPEC("gemm/mma_sync/split_k_sum.cu", mc_config_of_kernel(problem, &sums)),
        loaded);
}

static mircuda_status load(mircuda_device *device, const struct mc_problem *problem,
                           const struct mc_kernel_config *kernel, union mc_gemm_kernel *loaded)
{
    const bool up = problem->kind == MC_DIRECT_UP, down = problem->kind == MC_DIRECT_DOWN;
    struct mc_config config = mc_config_of_kernel(problem, kernel);
    config.fused = kernel->fused;
    config.input_stages = kernel->input_stages;
    config.alternates = mc_warp_accums(kernel) == 1 && !problem->invariant &&
                        mc_summed_format(problem, kernel->tokens).group == RECORD_COLUMNS;
    config.weighs_input = up && problem->weighs_input;
    if (up || down)
        mc_configure_selection(&config, &problem->selection);
    struct mircuda_kernel_params *spec = MC_SPEC(up     ? "moe/experts_up.cu"
                                                 : down ? "moe/experts_down.cu"
                                                        : "gemm/mma_sync/gemm_mma.cu",
                                                 config);
    // The most that still lets the same number of blocks share a multiprocessor.
    const int blocks = blocks_in_registers(problem, kernel);
    if (blocks < 1)
        return FAIL(MIRCUDA_ERROR_UNSUPPORTED, "%s does not fit in the registers",
                    spec->source.name);
    spec->max_registers = MIN(lane_registers(kernel) / blocks / 8 * 8, 255);
    if (kernel->is_split_k)
        TRY(load_sum(device, problem, kernel, &loaded->split_k_sum));
    return up     ? experts_up_load(device, spec, &loaded->up)
           : down ? experts_down_load(device, spec, &loaded->down)
                  : gemm_mma_load(device, spec, &loaded->mma);
}

static mircuda_status launch(const mircuda_device *device, const struct mc_problem *problem,
                             const struct mc_plan *plan, union mc_gemm_kernel kernel,
                             const struct mc_gemm_operands *operands, struct mircuda_launch *shape)
{
    (void)device;
    shape->grid[1] = plan->config.split_k;
    TRY(gemm_mma_launch(kernel.mma, shape, operands->gemm));
    if (plan->config.split_k == 1)
        return MIRCUDA_OK;
    return split_k_sum_launch(
        kernel.split_k_sum,
        mircuda_launch(.grid = {ceil_div(problem->rows, SPLIT_K_SUM_WARPS * TILE_ROWS),
                                ceil_div(operands->gemm.tokens, MMA_TOKENS)},
                       .block = {32 * SPLIT_K_SUM_WARPS}, .stream = shape->stream, .chained = true),
        operands->gemm);
}

const struct mc_gemm_family mc_mma_sync = {
    .name = "mma",
    .runs_on = runs_on,
    .multiplies = multiplies,
    .list_kernels = list_kernels,
    .blocks_in_registers = blocks_in_registers,
    .for_each_plan = for_each_plan,
    .fit = fit,
    .cost_class = cost_class,
    .load = load,
    .launch = launch,
};
