// The wgmma family: batches on Hopper, with TMA, persistent blocks and split-K over a cluster.
#include "gemm/family.h"
#include "gemm/wgmma/shape.h"
#include "runtime/device.h"
#include "runtime/numbers.h"

enum { MAX_STAGES = 32 };
enum { DENSE = MC_FOR_DENSE, GROUPED = MC_FOR_GROUPED, BOTH = DENSE | GROUPED };

// clang-format off
static const struct mc_tile_shape tile_table[] = {
    // tokens tiles row_warps k_slices kinds blocks swapped
    {  8, 2,  8, 1, GROUPED, 2},
    { 16, 1,  4, 1, BOTH, 2},      { 16, 1,  4, 1, GROUPED, 3},   { 16, 1,  4, 1, DENSE, 4},
    { 16, 1,  4, 2, DENSE, 2},     { 16, 1,  4, 3, DENSE, 2},     { 16, 2,  4, 1, BOTH, 3},
    { 16, 2,  4, 2, DENSE, 2},     { 16, 2,  8, 1, GROUPED, 1},   { 16, 2,  8, 1, DENSE, 2},
    { 32, 1,  4, 1, GROUPED, 2},   { 32, 1,  4, 1, DENSE, 3},     { 32, 1,  4, 2, DENSE, 2},
    { 32, 1,  8, 1, BOTH, 2},      { 32, 2,  8, 1, GROUPED, 1},
    { 48, 1,  4, 1, DENSE, 2},     { 48, 1,  8, 1, GROUPED, 1},   { 48, 1,  8, 1, DENSE, 2},
    { 64, 1,  4, 1, DENSE, 2},     { 64, 1,  4, 2, DENSE, 1},     { 64, 1,  8, 1, DENSE, 1},
    { 64, 2,  8, 1, DENSE, 1},
    { 80, 1,  4, 1, DENSE, 2},     { 80, 1,  8, 1, GROUPED, 1},   { 80, 1, 12, 1, BOTH, 1},
    { 96, 1,  4, 1, DENSE, 2},     { 96, 1,  4, 2, DENSE, 1},     { 96, 1, 12, 1, DENSE, 1},
    {112, 1,  4, 1, DENSE, 2},     {112, 1,  8, 1, DENSE, 1},
    {128, 1,  4, 1, DENSE, 2},     {128, 1,  4, 2, DENSE, 1},     {128, 1,  8, 1, BOTH, 1},
    {128, 1, 12, 1, DENSE, 1},
    {144, 1,  8, 1, DENSE, 1},     {144, 1, 12, 1, DENSE, 1},
    {160, 1,  8, 1, BOTH, 1},      {160, 1, 12, 1, BOTH, 1},
    {176, 1,  8, 1, DENSE, 1},
    {192, 1,  8, 1, BOTH, 1},      {192, 1, 12, 1, DENSE, 1},
    {208, 1,  8, 1, DENSE, 1},     {224, 1,  8, 1, DENSE, 1},     {256, 1,  8, 1, BOTH, 1},

    {128, 2,  8, 1, BOTH, 1, true}, {128, 3,  8, 1, BOTH, 1, true},
    {128, 4,  8, 1, BOTH, 1, true}, {192, 2, 12, 1, BOTH, 1, true},
};
// clang-format on

static bool runs_on(int features)
{
    return features == 90;
}

static bool multiplies(int features, int operand_type)
{
    (void)features, (void)operand_type;
    return true;
}

static void list_kernels(const struct mc_problem *problem, int tokens, bool serves_batches,
                         struct mc_kernel_list *list)
{
    for (size_t i = 0; serves_batches && i < COUNT_OF(tile_table); i++) {
        const struct mc_tile_shape *shape = &tile_table[i];
        if (!mc_shape_suits(problem, shape, tokens))
            continue;
        struct mc_kernel_config kernel = {.family = MC_WGMMA,
                                          .tokens = shape->tokens,
                                          .tiles = shape->tiles,
                                          .row_warps = shape->row_warps,
                                          .k_slices = shape->k_slices,
                                          .blocks = shape->blocks,
                                          .swapped = shape->swapped};
        mc_offer_kernel(problem, kernel, list);
        kernel.is_split_k = true;
        if (problem->kind == MC_DENSE || shape->tokens <= 32)
            mc_offer_kernel(problem, kernel, list);
        // Staging pays only where storing a tile takes long, beside multiplying it.
        const bool is_large = shape->swapped || (problem->kind == MC_DENSE &&
                                                 shape->tokens >= 192 && shape->row_warps == 8);
        const bool only_stores = !problem->residual && problem->gating <= GATING_PAIRED;
        kernel.is_split_k = false, kernel.staged_store = true;
        if (is_large && only_stores && problem->output_type != TYPE_F32)
            mc_offer_kernel(problem, kernel, list);
    }
}

// Each width costs registers, which wide codes leave few of. Int8 lacks the odd ones.
static int widths(const struct mc_problem *problem, const struct mc_kernel_config *kernel)
{
    if (problem->kind != MC_GROUPED || kernel->swapped || mc_operand_type(problem) == TYPE_I8)
        return 1;
    const int most = type_bits(problem->format.code_type) >= 8 ? 2 : WGMMA_WIDTHS;
    int count = 1;
    while (count < most &&
           wgmma_width(kernel->tokens, count) < wgmma_width(kernel->tokens, count - 1))
        count++;
    return count;
}

// The fragments of K that the mainloop has registers to convert together, or 0.
static int batch_of(const struct mc_problem *problem, const struct mc_kernel_config *kernel)
{
    const bool decodes = problem->format.code_type != mc_operand_type(problem);
    const int fixed = 24 +
                      (decodes ? number_type_of(problem->format.code_type).decoder_registers : 0) +
                      (mc_converts_to_bytes(problem) ? 6 : 0);
    const int spare = wgmma_registers(kernel->row_warps * kernel->k_slices / 4, kernel->blocks) -
                      mc_sum_registers(kernel) -
                      kernel->tiles * mc_record_registers(problem, kernel) - fixed;
    // ptxas shares only some of the operands' registers between the widths of a kernel.
    const double copies = 1 + (kernel->scale_sums ? 1 : 0.55) * (widths(problem, kernel) - 1);
    int batch = problem->quantization.type ? 2
                : kernel->scale_sums ? MIN(4, mc_summed_format(problem, kernel->tokens).group / 16)
                                     : 4;
    while (batch && 8 * MAX(batch, kernel->tiles) * mc_weight_terms(problem) * copies > spare)
        batch /= 2;
    return batch;
}

static int stages_per_k_tile(const struct mc_problem *problem,
                             const struct mc_kernel_config *kernel)
{
    return RECORD_COLUMNS / wgmma_stage_columns(kernel->tokens, mc_column_bytes(problem));
}

static int blocks_in_registers(const struct mc_problem *problem,
                               const struct mc_kernel_config *kernel)
{
    const struct record_format *format = &problem->format;
    const bool possible =
        kernel->swapped ? problem->quantization.type && !problem->quantization.by_token &&
                              (format->shared_scales || format->scale_type == TYPE_NONE)
                        : batch_of(problem, kernel) &&
                              (kernel->k_slices == 1 || stages_per_k_tile(problem, kernel) == 1);
    return possible ? kernel->blocks : 0;
}

// Shared memory holds the ring of weights, that of the input, a buffer for split-K or for staged
// stores, and barriers. A stage always serves the same K slice, so depths are counted by slice.
static bool fit(const struct mc_plan_query *query, int room, struct mc_plan *plan)
{
    const struct mc_problem *problem = &query->problem;
    const struct mc_launch_config *config = &plan->config;
    const struct mc_kernel_config *kernel = &config->kernel;
    struct gemm_tiling *tiling = &plan->tiling;
    const int tiles = mc_block_tiles(kernel), slices = kernel->k_slices;
    const int senders = config->split_k * slices - 1, halves = stages_per_k_tile(problem, kernel);
    mc_slice_k(tiling, problem->k_tiles, config->split_k);
    const int columns = tiles * TILE_ROWS / (problem->gating == GATING_PAIRED ? 2 : 1);
    const int buffer_bytes =
        kernel->staged_store
            ? kernel->tokens * staged_row_bytes(columns, type_bits(problem->output_type) / 8)
            : (int)ceil_div(kernel->row_warps, config->split_k) * senders * mc_warp_accums(kernel) *
                  ACCUM_BYTES;

    // A persistent block's rings run on into its next work tile.
    const bool one_work_tile =
        senders ||
        (problem->kind == MC_DENSE && query->tokens <= kernel->tokens && tiling->row_blocks < 64);
    const int k_tiles =
        one_work_tile ? (int)ceil_div(problem->k_tiles, config->split_k * slices) : MAX_STAGES;
    plan->input_depth = MIN(config->input_stages / slices, k_tiles * halves);
    tiling->input_stages = plan->input_depth * slices;
    const int input_bytes =
        tiling->input_stages *
        wgmma_stage_bytes(kernel->tokens, mc_column_bytes(problem), mc_factor_group(problem));
    const int barrier_bytes = (2 + 2 * (tiling->input_stages + MAX_STAGES)) * MC_BARRIER_BYTES;
    const int stage_bytes = tiles * record_bytes(problem->format);
    room -= input_bytes + (config->reduce_over_rings ? 0 : buffer_bytes) + barrier_bytes;
    plan->weight_depth =
        MIN(k_tiles, MIN(config->weight_stages, room / 1024 * 1024 / stage_bytes) / slices);
    tiling->weight_stages = plan->weight_depth * slices;
    tiling->input_at = (int)round_up(tiling->weight_stages * stage_bytes, 1024);
    tiling->reduce_at = config->reduce_over_rings ? 0 : tiling->input_at + input_bytes;
    tiling->barriers_at = MAX(tiling->input_at + input_bytes, tiling->reduce_at + buffer_bytes);
    plan->shared_bytes = tiling->barriers_at + barrier_bytes;
    return plan->weight_depth >= MIN(k_tiles, 2) && plan->input_depth >= MIN(k_tiles * halves, 2);
}

// Shared memory goes to the input's ring first, then to a separate split-K buffer, and what is left
// to the weights. A much deeper ring of weights would only take bandwidth from the kernel before.
static void visit_deepest(const struct mc_plan_query *query, struct mc_launch_config config,
                          mc_plan_visitor *visit, void *context)
{
    static const struct {
        int input_stages, least_weight_depth;
        bool reduce_over_rings;
    } ladder[] = {{12, 4},      {8, 4},       {6, 4},       {4, 3},      {3, 3},
                  {6, 3, true}, {4, 3, true}, {3, 2, true}, {2, 2, true}};
    const bool wide = config.kernel.tokens > 32;
    const int slices = config.kernel.k_slices, deepest_input = wide ? 6 : MAX(8, 4 * slices);
    const int stage_bytes = mc_block_tiles(&config.kernel) * record_bytes(query->problem.format);
    const int k_tiles = (int)ceil_div(query->problem.k_tiles, config.split_k * slices);
    config.weight_stages =
        wide ? MAX_STAGES : MIN(MAX_STAGES, MAX(deepest_input, (34 << 10) / stage_bytes));
    for (size_t i = 0; i < COUNT_OF(ladder); i++) {
        struct mc_plan plan;
        config.input_stages = ladder[i].input_stages;
        config.reduce_over_rings = ladder[i].reduce_over_rings && config.split_k * slices > 1;
        if (config.input_stages <= deepest_input && mc_fit_plan(query, &config, &plan) &&
            plan.tiling.weight_stages >= MIN(ladder[i].least_weight_depth, k_tiles) * slices) {
            visit(context, &plan);
            return;
        }
    }
}

static void for_each_plan(const struct mc_plan_query *query, struct mc_kernel_config kernel,
                          mc_plan_visitor *visit, void *context)
{
    const struct mc_hardware *hardware = query->hardware;
    const double work_tiles =
        (double)ceil_div(query->problem.rows, mc_block_tiles(&kernel) * TILE_ROWS) *
        mc_token_tiles(&query->problem, query->tokens, kernel.tokens, 1).count;
    if (kernel.staged_store && work_tiles <= hardware->multiprocessors) // nothing to overlap with
        return;
    for (int split_k = 1 + kernel.is_split_k; split_k <= (kernel.is_split_k ? MAX_SPLIT_K : 1);
         split_k++) {
        // Split-K pays only where blocks are too few. Batch invariance has no choice, and needs an
        // order that the widest tiles have too.
        const bool crowded =
            split_k * kernel.k_slices > 1 &&
            work_tiles > hardware->clusters[split_k] * kernel.blocks * (split_k > 2 ? 1 : 2);
        const int invariant_splits = query->problem.kind == MC_GROUPED ? 1 : 2;
        if (query->problem.invariant ? split_k > invariant_splits || kernel.k_slices > 1 : crowded)
            continue;
        struct mc_launch_config config = {
            .kernel = kernel, .split_k = split_k, .blocks_per_sm = kernel.blocks};
        visit_deepest(query, config, visit, context);
        // Blocks that have a multiprocessor each can have deeper rings, and cannot pile up.
        config.blocks_per_sm = 1;
        if (kernel.blocks > 1 && work_tiles <= hardware->clusters[split_k])
            visit_deepest(query, config, visit, context);
    }
}

static enum mc_cost_class cost_class(const struct mc_plan_query *query,
                                     const struct mc_kernel_config *kernel)
{
    const enum mc_cost_class narrow =
        mc_has_fusions(&query->problem) ? MC_COST_WGMMA_FUSED : MC_COST_WGMMA_NARROW;
    return kernel->swapped                                          ? MC_COST_WGMMA_SWAPPED
           : query->problem.quantization.type && kernel->scale_sums ? MC_COST_WGMMA_FP8
           : query->problem.kind == MC_GROUPED                      ? MC_COST_WGMMA_GROUPED
           : kernel->tokens <= 32                                   ? narrow
           : kernel->tokens <= 96                                   ? MC_COST_WGMMA
                                                                    : MC_COST_WGMMA_WIDE;
}

// Appends the instruction for this many accumulator fragments; see wgmma/instruction.cuh.
static void write_instruction(char *text, size_t room, int accums, int operand_type)
{
    const bool int8 = operand_type == TYPE_I8, fp8 = operand_type == TYPE_E4M3;
    const char *type = int8 ? "s8" : fp8 ? "e4m3" : operand_type == TYPE_BF16 ? "bf16" : "f16";
    const int sums = 4 * accums;
    mc_append(text, room,
              " DEVICE void wgmma(SumFragment (&d)[%d], const u32 (&a)[4], u64 b, bool accumulate)"
              " { asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %%%d, 0;"
              " wgmma.mma_async.sync.aligned.m64n%dk%d.%s.%s.%s {",
              accums, sums + 5, accums * MMA_TOKENS, 256 / type_bits(operand_type),
              int8 ? "s32" : "f32", type, type);
    for (int i = 0; i < sums; i++)
        mc_append(text, room, "%s%%%d", i ? "," : "", i);
    mc_append(text, room, "}, {%%%d,%%%d,%%%d,%%%d}, %%%d, p%s; }\" :", sums, sums + 1, sums + 2,
              sums + 3, sums + 4,
              int8  ? ""
              : fp8 ? ", 1, 1"
                    : ", 1, 1, 0");
    for (int i = 0; i < sums; i++)
        mc_append(text, room, "%s\"+%c\"(d[%d][%d])", i ? "," : "", int8 ? 'r' : 'f', i / 4, i % 4);
    mc_append(
        text, room,
        ": \"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3]), \"l\"(b), \"r\"(+accumulate)); }");
}

static mircuda_status load(mircuda_device *device, const struct mc_problem *problem,
                           const struct mc_kernel_config *kernel, union mc_gemm_kernel *loaded)
{
    struct mc_config config = mc_config_of_kernel(problem, kernel);
    config.blocks = kernel->blocks;
    config.swapped = kernel->swapped;
    config.staged_store = kernel->staged_store;
    config.batch = batch_of(problem, kernel);
    config.widths = widths(problem, kernel);
    char instructions[12288] = "#define WGMMA_FUNCTIONS";
    for (int i = 0; i < config.widths; i++)
        write_instruction(instructions, sizeof instructions,
                          kernel->swapped ? mc_block_tiles(kernel) : wgmma_width(kernel->tokens, i),
                          config.operand_type);
    const char *file = kernel->swapped ? "gemm/wgmma/gemm_swapped.cu" : "gemm/wgmma/gemm_wgmma.cu";
    struct mc_spec spec;
    return gemm_wgmma_load(device, mc_spec(&spec, file, config, instructions), &loaded->wgmma);
}

static mircuda_status map_input(const mircuda_device *device, const struct mc_problem *problem,
                                int which, int box_tokens, struct wgmma_args *args)
{
    const struct gemm_input *input = &args->gemm.input;
    const int bytes = type_bits(mc_operand_type(problem)) / 8;
    const uint64_t sizes[] = {input->width, args->gemm.tokens}, strides[] = {input->stride * bytes};
    const uint32_t box[] = {BOX_ROW_BYTES / bytes, box_tokens}, element_strides[] = {1, 1};
    return CU_CAPTURABLE(device, TensorMapEncodeTiled, args->input_maps[which],
                         bytes == 1 ? CU_MAP_U8 : CU_MAP_U16, 2, input->data, sizes, strides, box,
                         element_strides, 0, CU_MAP_SWIZZLE_128B, CU_MAP_PROMOTE_128B, 0);
}

static mircuda_status launch(const mircuda_device *device, const struct mc_problem *problem,
                             const struct mc_plan *plan, union mc_gemm_kernel kernel,
                             const struct mc_gemm_operands *operands, struct mircuda_launch *shape)
{
    const struct mc_launch_config *config = &plan->config;
    const int tokens = operands->gemm.tokens, tile_tokens = config->kernel.tokens;
    struct wgmma_args args = {.gemm = operands->gemm,
                              .token_factors = operands->token_factors,
                              .factor_stride = operands->factor_stride};
    const uint32_t persistent_blocks = device->info.multiprocessors * config->blocks_per_sm;
    if (config->split_k * config->kernel.k_slices == 1)
        shape->grid[0] = MIN(shape->grid[0], persistent_blocks);
    shape->grid[0] *= shape->cluster = config->split_k;
    shape->block[0] += WARPGROUP_THREADS; // the producers
    if (problem->kind == MC_GROUPED || tokens >= tile_tokens)
        TRY(map_input(device, problem, WHOLE_TILE, tile_tokens, &args));
    if (problem->kind != MC_GROUPED && tokens % tile_tokens)
        TRY(map_input(device, problem, SHORT_TILE, tokens % tile_tokens, &args));
    return gemm_wgmma_launch(kernel.wgmma, shape, args);
}

const struct mc_gemm_family mc_wgmma = {
    .name = "wgmma",
    .runs_on = runs_on,
    .multiplies = multiplies,
    .needs_token_factors = true,
    .starts_at_any_band = true,
    .has_clusters = true,
    .list_kernels = list_kernels,
    .blocks_in_registers = blocks_in_registers,
    .for_each_plan = for_each_plan,
    .fit = fit,
    .widths = widths,
    .cost_class = cost_class,
    .load = load,
    .launch = launch,
};
