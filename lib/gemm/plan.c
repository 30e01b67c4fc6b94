#include "gemm/plan.h"

#include "gemm/wgmma/shape.h"
#include "runtime/numbers.h"

enum { BARRIER_BYTES = 8, MAX_STAGES = 32, MOST_RESIDENTS = 4, STATIC_BYTES = 1024 };

static bool is_plain(const struct mc_problem *problem)
{
    return type_bits(problem->format.code_type) > 8;
}

int mc_operand_type(const struct mc_problem *problem)
{
    if (problem->fp8_input)
        return TYPE_E4M3;
    const bool f16 = problem->input_type == TYPE_F16 &&
                     (!is_plain(problem) || problem->format.code_type == TYPE_F16);
    return f16 ? TYPE_F16 : TYPE_BF16;
}

int mc_input_terms(const struct mc_problem *problem)
{
    return terms_of(problem->input_type, mc_operand_type(problem));
}

int mc_weight_terms(const struct mc_problem *problem)
{
    return is_plain(problem) ? terms_of(problem->format.code_type, mc_operand_type(problem)) : 1;
}

int mc_column_bytes(const struct mc_problem *problem)
{
    return mc_input_terms(problem) * type_bits(mc_operand_type(problem)) / 8;
}

bool mc_transforms_input(const struct mc_problem *problem)
{
    return problem->norm || problem->gather || problem->unsorted_input ||
           problem->input_type != mc_operand_type(problem);
}

bool mc_must_scale_sums(const struct mc_problem *problem)
{
    const struct record_format *format = &problem->format;
    const int operand = mc_operand_type(problem);
    const bool foreign_scale = format->scale_type != TYPE_NONE && format->scale_type != operand;
    if (format->offset_type != TYPE_NONE && (foreign_scale || format->offset_type != operand))
        return true;
    return problem->precise || problem->fp8_input ||
           (foreign_scale && operand == TYPE_F16); // f16 lacks the range
}

int mc_factor_group(const struct mc_problem *problem)
{
    const bool needed = problem->fp8_input ||
                        (problem->features == 90 && problem->format.offset_type != TYPE_NONE &&
                         mc_must_scale_sums(problem));
    return needed ? problem->format.group : 0;
}

bool mc_needs_input_pass(const struct mc_problem *problem,
                         const struct mc_kernel_config *kernel_config)
{
    return (mc_transforms_input(problem) && !kernel_config->fused) ||
           (kernel_config->wgmma && mc_factor_group(problem));
}

// A lane's share of a record.
static int record_registers(struct record_format format)
{
    const struct number_type codes = number_type_of(format.code_type);
    const int widened_fields = format.group < RECORD_COLUMNS ? 6 : 0;
    return 2 * codes.bits + (int)ceil_div(record_bytes(format) - record_scales_at(format), 32) +
           widened_fields + codes.record_registers;
}

int mc_block_tiles(const struct mc_kernel_config *kernel_config)
{
    return kernel_config->tiles * (kernel_config->swapped ? 1 : kernel_config->row_warps) *
           (kernel_config->wgmma ? BAND_TILES : 1);
}

int mc_warp_accums(const struct mc_kernel_config *kernel_config)
{
    return kernel_config->tiles * (kernel_config->swapped
                                       ? 2 * BAND_TILES
                                       : (int)ceil_div(kernel_config->tokens, MMA_TOKENS));
}

static int sum_registers(const struct mc_kernel_config *kernel_config)
{
    return 4 * mc_warp_accums(kernel_config) * (kernel_config->scale_sums ? 2 : 1);
}

int mc_wgmma_widths(const struct mc_problem *problem, const struct mc_kernel_config *kernel_config)
{
    const int tokens = kernel_config->tokens;
    int count = 1;
    // Each width costs registers, which wide codes leave few of.
    const int most = problem->kind != MC_GROUPED || kernel_config->swapped ? 1
                     : type_bits(problem->format.code_type) >= 8           ? 2
                                                                           : WGMMA_WIDTHS;
    while (count < most && wgmma_width(tokens, count) < wgmma_width(tokens, count - 1))
        count++;
    return count;
}

int mc_wgmma_batch(const struct mc_problem *problem, const struct mc_kernel_config *kernel_config)
{
    const int spare =
        wgmma_registers(kernel_config->row_warps * kernel_config->k_slices, kernel_config->blocks) -
        sum_registers(kernel_config) - kernel_config->tiles * record_registers(problem->format) -
        24 - (problem->fp8_input ? 0 : number_type_of(problem->format.code_type).decoder_registers);
    // ptxas shares only some of the operands' registers between the widths of a kernel.
    const double copies =
        1 + (kernel_config->scale_sums ? 1 : 0.55) * (mc_wgmma_widths(problem, kernel_config) - 1);
    int batch = problem->fp8_input          ? 2
                : kernel_config->scale_sums ? MIN(4, problem->format.group / 16)
                                            : 4;
    while (batch &&
           MAX(8 * batch, 8 * kernel_config->tiles) * mc_weight_terms(problem) * copies > spare)
        batch /= 2;
    return batch;
}

// An estimate, which test_compile.c holds against ptxas.
static int mma_registers(const struct mc_problem *problem,
                         const struct mc_kernel_config *kernel_config)
{
    const struct record_format *format = &problem->format;
    int needed = sum_registers(kernel_config) +
                 kernel_config->tiles * (record_registers(*format) + 4 * mc_weight_terms(problem));
    if (kernel_config->fused)
        needed += 40 + 12 * kernel_config->tokens;
    else
        needed += (kernel_config->tokens > 16 ? 48 : 32) + 8 * (mc_input_terms(problem) - 1);
    if (kernel_config->scale_sums && format->offset_type != TYPE_NONE)
        needed += 4 + MAX(kernel_config->tokens, MMA_TOKENS) / 2;
    if (kernel_config->scale_sums && format->group < RECORD_COLUMNS && kernel_config->tokens > 16)
        needed += sum_registers(kernel_config) / 2; // neighbouring groups overlap
    needed += problem->features > 90 ? 16 : problem->features < 90 ? 4 : 0;
    if (problem->kind >= MC_DIRECT_UP)
        return MAX(needed + 8, 40 + 3 * (int)ceil_div(problem->selection.experts, 32));
    return needed + (problem->kind == MC_GROUPED && problem->features > 90 ? 8 : 0);
}

// A quarter of a multiprocessor has 512 registers for each lane, and a quarter of a block's warps.
static int lane_registers(const struct mc_kernel_config *kernel_config)
{
    return 512 / (int)ceil_div(kernel_config->row_warps * kernel_config->k_slices, 4);
}

int mc_kernel_registers(const struct mc_problem *problem,
                        const struct mc_kernel_config *kernel_config)
{
    const int row_warps = kernel_config->row_warps * kernel_config->k_slices;
    if (kernel_config->wgmma) {
        const bool whole_steps =
            wgmma_stage_columns(kernel_config->tokens, mc_column_bytes(problem)) == RECORD_COLUMNS;
        const bool possible = kernel_config->swapped
                                  ? problem->fp8_input && (problem->format.shared_scales ||
                                                           problem->format.scale_type == TYPE_NONE)
                                  : mc_wgmma_batch(problem, kernel_config) &&
                                        (whole_steps || kernel_config->k_slices == 1);
        return possible ? wgmma_registers(row_warps, kernel_config->blocks) : 0;
    }
    const int needed = mma_registers(problem, kernel_config);
    // The most that still lets the same number of blocks share a multiprocessor.
    const int blocks =
        MIN(lane_registers(kernel_config) / (int)round_up(needed, 8), MOST_RESIDENTS);
    return needed <= 255 && blocks ? MIN(lane_registers(kernel_config) / blocks / 8 * 8, 255) : 0;
}

int mc_blocks_in_registers(const struct mc_problem *problem,
                           const struct mc_kernel_config *kernel_config)
{
    if (kernel_config->wgmma)
        return kernel_config->blocks;
    const int registers = mc_kernel_registers(problem, kernel_config);
    return registers ? lane_registers(kernel_config) / registers : 0;
}

static int budget(const struct mc_hardware *hardware, int blocks_per_sm)
{
    return (hardware->block_bytes + MC_RESERVED_BYTES) / blocks_per_sm / 128 * 128 -
           MC_RESERVED_BYTES;
}

void mc_slice_k(struct gemm_tiling *tiling, int k_tiles, int shares)
{
    tiling->slice_k_tiles = k_tiles / shares;
    tiling->longer_slices = k_tiles % shares;
}

static bool fit_mma(const struct mc_problem *problem, int tokens, int room, struct mc_plan *plan)
{
    const struct mc_kernel_config *kernel_config = &plan->config.kernel_config;
    struct gemm_tiling *tiling = &plan->tiling;
    const int warps = kernel_config->row_warps * kernel_config->k_slices;
    if (problem->kind == MC_DENSE && kernel_config->tokens < MMA_TOKENS &&
        tokens > kernel_config->tokens)
        return false;
    if (kernel_config->row_warps > 1 &&
        kernel_config->k_slices > problem->k_tiles) // whole teams would idle
        return false;
    tiling->row_blocks = (int)ceil_div(problem->rows, mc_block_tiles(kernel_config) * TILE_ROWS);
    const bool down = problem->kind == MC_DIRECT_DOWN;
    const int slots = down ? problem->selection.slots : 1;
    plan->parts = down ? MIN(MAX(warps / slots, 1), problem->k_tiles) : kernel_config->k_slices;
    mc_slice_k(tiling, problem->k_tiles, plan->parts);
    // The shared expert has as many parts as there are warps, at most.
    const int sums_bytes =
        down ? (slots * plan->parts + warps) * kernel_config->tiles * TILE_ROWS * 4 : 0;

    const int input_bytes = kernel_config->k_slices * kernel_config->input_stages *
                            mc_input_terms(problem) * kernel_config->tokens * INPUT_ROW_BYTES;

    const int k_tiles = (int)ceil_div(problem->k_tiles, plan->parts);
    const int stage_bytes = kernel_config->tiles * record_bytes(problem->format);
    tiling->weight_stages =
        MIN(MIN(plan->config.weight_stages, k_tiles),
            (room - input_bytes - sums_bytes) / warps / (stage_bytes + BARRIER_BYTES));
    tiling->warp_bytes =
        MAX(tiling->weight_stages * stage_bytes,
            kernel_config->k_slices > 1 ? mc_warp_accums(kernel_config) * ACCUM_BYTES : 0);
    tiling->input_at = warps * tiling->warp_bytes;
    tiling->reduce_at = tiling->input_at + input_bytes;
    tiling->barriers_at = tiling->reduce_at + sums_bytes;
    plan->shared_bytes = tiling->barriers_at + warps * tiling->weight_stages * BARRIER_BYTES;
    return tiling->weight_stages >= MIN(k_tiles, 2);
}

static bool fit_wgmma(const struct mc_problem *problem, int tokens, int room, struct mc_plan *plan)
{
    const struct mc_launch_config *config = &plan->config;
    const struct mc_kernel_config *kernel_config = &config->kernel_config;
    struct gemm_tiling *tiling = &plan->tiling;
    const int tiles = mc_block_tiles(kernel_config), k_slices = kernel_config->k_slices;
    const int column_bytes = mc_column_bytes(problem), factor_group = mc_factor_group(problem);
    const int halves = RECORD_COLUMNS / wgmma_stage_columns(kernel_config->tokens, column_bytes);

    tiling->row_blocks = (int)ceil_div(problem->rows, tiles * TILE_ROWS);
    tiling->split_k = config->split_k;
    mc_slice_k(tiling, problem->k_tiles, config->split_k);
    const int senders = config->split_k * k_slices - 1;
    // A block has an inbox or an outbox, never both.
    const int outbox_bytes =
        kernel_config->tokens *
        staged_row_bytes(tiles * TILE_ROWS / (problem->gating == GATING_PAIRED ? 2 : 1),
                         type_bits(problem->output_type) / 8);
    const int inbox_bytes = kernel_config->staged_store
                                ? outbox_bytes
                                : (int)ceil_div(4 * kernel_config->row_warps, config->split_k) *
                                      senders * mc_warp_accums(kernel_config) * ACCUM_BYTES;

    // A block that shares K with nobody may go on to another place.
    const bool one_place = senders || (problem->kind == MC_DENSE &&
                                       tokens <= kernel_config->tokens && tiling->row_blocks < 64);
    const int turns =
        one_place ? (int)ceil_div(problem->k_tiles, config->split_k * k_slices) : MAX_STAGES;
    const int input_turns = MIN(config->input_stages / k_slices, turns * halves);
    tiling->input_stages = input_turns * k_slices;
    const int input_bytes =
        tiling->input_stages * wgmma_stage_bytes(kernel_config->tokens, column_bytes, factor_group);
    const int barrier_bytes = (2 + 2 * (tiling->input_stages + MAX_STAGES)) * BARRIER_BYTES;
    const int stage_bytes = tiles * record_bytes(problem->format);
    room -= input_bytes + (config->reduce_over_rings ? 0 : inbox_bytes) + barrier_bytes;
    const int weight_turns =
        MIN(turns, MIN(config->weight_stages, room / 1024 * 1024 / stage_bytes) / k_slices);
    tiling->weight_stages = weight_turns * k_slices;
    tiling->input_at = (int)round_up(tiling->weight_stages * stage_bytes, 1024);
    tiling->reduce_at = config->reduce_over_rings ? 0 : tiling->input_at + input_bytes;
    tiling->barriers_at = MAX(tiling->input_at + input_bytes, tiling->reduce_at + inbox_bytes);
    plan->shared_bytes = tiling->barriers_at + barrier_bytes;
    return weight_turns >= MIN(turns, 2) && input_turns >= MIN(turns * halves, 2);
}

bool mc_fit_plan(const struct mc_hardware *hardware, const struct mc_problem *problem, int tokens,
                 const struct mc_launch_config *config, struct mc_plan *plan)
{
    const struct mc_kernel_config *kernel_config = &config->kernel_config;
    *plan =
        (struct mc_plan){*config, .has_input_pass = mc_needs_input_pass(problem, kernel_config)};
    plan->tiling.streams = problem->kind == MC_DENSE ? tokens <= kernel_config->tokens
                           : problem->kind == MC_GROUPED
                               ? tokens * problem->hit_rate < kernel_config->tokens
                               : tokens == 1;
    plan->tiling.rows = problem->rows;
    plan->config.kernel_config.is_split_k = config->split_k > 1;
    const int room = budget(hardware, config->blocks_per_sm) -
                     (kernel_config->fused || problem->kind >= MC_DIRECT_UP ? STATIC_BYTES : 0);
    if (!hardware->clusters[config->split_k] || config->split_k > problem->k_tiles ||
        !(kernel_config->wgmma ? fit_wgmma : fit_mma)(problem, tokens, room, plan) ||
        plan->shared_bytes > room)
        return false;
    // Padding keeps further blocks out, which would otherwise pile onto the first free places.
    plan->shared_bytes = MAX(plan->shared_bytes, budget(hardware, config->blocks_per_sm + 1) + 256);
    return true;
}
