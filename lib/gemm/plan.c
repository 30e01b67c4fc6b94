#include "gemm/plan.h"

#include "gemm/wgmma/shape.h"
#include "runtime/numbers.h"

enum { BARRIER_BYTES = 8, MAX_STAGES = 32, MOST_RESIDENTS = 4, STATIC_BYTES = 1024 };

static bool is_plain(const struct mc_problem *problem)
{
    return problem->format.bits > 8;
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

bool mc_needs_input_pass(const struct mc_problem *problem, const struct mc_variant *variant)
{
    return (mc_transforms_input(problem) && !variant->fused) ||
           (variant->wgmma && mc_factor_group(problem));
}

// A lane's share of a record.
static int record_registers(struct record_format format)
{
    const int widened_fields = format.group < RECORD_COLUMNS ? 6 : 0,
              joined_words = format.bits == 3 ? 2 : 0;
    return 2 * format.bits + (int)ceil_div(record_bytes(format) - record_scales_at(format), 32) +
           widened_fields + joined_words;
}

int mc_block_tiles(const struct mc_variant *variant)
{
    return variant->tiles * (variant->swapped ? 1 : variant->members) *
           (variant->wgmma ? BAND_TILES : 1);
}

int mc_warp_units(const struct mc_variant *variant)
{
    return variant->tiles *
           (variant->swapped ? 2 * BAND_TILES : (int)ceil_div(variant->tokens, OCTET));
}

static int sum_registers(const struct mc_variant *variant)
{
    return 4 * mc_warp_units(variant) * (variant->scale_sums ? 2 : 1);
}

int mc_wgmma_widths(const struct mc_problem *problem, const struct mc_variant *variant)
{
    const int tokens = variant->tokens;
    int count = 1;
    // Each width costs registers, which wide codes leave few of.
    const int most = problem->kind != MC_SORTED || variant->swapped ? 1
                     : problem->format.bits >= 8                    ? 2
                                                                    : WGMMA_WIDTHS;
    while (count < most && wgmma_width(tokens, count) < wgmma_width(tokens, count - 1))
        count++;
    return count;
}

int mc_wgmma_batch(const struct mc_problem *problem, const struct mc_variant *variant)
{
    const int spare = wgmma_registers(variant->members * variant->teams, variant->blocks) -
                      sum_registers(variant) - variant->tiles * record_registers(problem->format) -
                      (problem->format.code_type == TYPE_E4M3 && !problem->fp8_input ? 28 : 24);
    // ptxas shares only some of the operands' registers between the widths of a kernel.
    const double copies =
        1 + (variant->scale_sums ? 1 : 0.55) * (mc_wgmma_widths(problem, variant) - 1);
    int batch = problem->fp8_input    ? 2
                : variant->scale_sums ? MIN(4, problem->format.group / 16)
                                      : 4;
    while (batch && MAX(8 * batch, 8 * variant->tiles) * mc_weight_terms(problem) * copies > spare)
        batch /= 2;
    return batch;
}

// An estimate, which test_compile.c holds against ptxas.
static int mma_registers(const struct mc_problem *problem, const struct mc_variant *variant)
{
    const struct record_format *format = &problem->format;
    int needed = sum_registers(variant) +
                 variant->tiles * (record_registers(*format) + 4 * mc_weight_terms(problem));
    if (variant->fused)
        needed += 40 + 12 * variant->tokens;
    else
        needed += (variant->tokens > 16 ? 48 : 32) + 8 * (mc_input_terms(problem) - 1);
    if (variant->scale_sums && format->offset_type != TYPE_NONE)
        needed += 4 + MAX(variant->tokens, OCTET) / 2;
    if (variant->scale_sums && format->group < RECORD_COLUMNS && variant->tokens > 16)
        needed += sum_registers(variant) / 2; // neighbouring groups overlap
    needed += problem->features > 90 ? 16 : problem->features < 90 ? 4 : 0;
    if (problem->kind >= MC_DIRECT_UP)
        return MAX(needed + 8, 40 + 3 * (int)ceil_div(problem->selection.experts, 32));
    return needed + (problem->kind == MC_SORTED && problem->features > 90 ? 8 : 0);
}

// A quarter of a multiprocessor has 512 registers for each lane, and a quarter of a block's warps.
static int lane_registers(const struct mc_variant *variant)
{
    return 512 / (int)ceil_div(variant->members * variant->teams, 4);
}

int mc_variant_registers(const struct mc_problem *problem, const struct mc_variant *variant)
{
    const int members = variant->members * variant->teams;
    if (variant->wgmma) {
        const bool whole_steps =
            wgmma_stage_columns(variant->tokens, mc_column_bytes(problem)) == RECORD_COLUMNS;
        const bool possible =
            variant->swapped
                ? problem->fp8_input &&
                      (problem->format.shared_scales || problem->format.scale_type == TYPE_NONE)
                : mc_wgmma_batch(problem, variant) && (whole_steps || variant->teams == 1);
        return possible ? wgmma_registers(members, variant->blocks) : 0;
    }
    const int needed = mma_registers(problem, variant);
    // The most that still lets the same number of blocks share a multiprocessor.
    const int blocks = MIN(lane_registers(variant) / (int)round_up(needed, 8), MOST_RESIDENTS);
    return needed <= 255 && blocks ? MIN(lane_registers(variant) / blocks / 8 * 8, 255) : 0;
}

int mc_blocks_in_registers(const struct mc_problem *problem, const struct mc_variant *variant)
{
    if (variant->wgmma)
        return variant->blocks;
    const int registers = mc_variant_registers(problem, variant);
    return registers ? lane_registers(variant) / registers : 0;
}

static int budget(const struct mc_hardware *hardware, int residents)
{
    return (hardware->block_bytes + MC_RESERVED_BYTES) / residents / 128 * 128 - MC_RESERVED_BYTES;
}

void mc_share_steps(struct gemm_tiling *tiling, int steps, int shares)
{
    tiling->share_steps = steps / shares;
    tiling->longer_shares = steps % shares;
}

static bool fit_mma(const struct mc_problem *problem, int tokens, int room, struct mc_plan *plan)
{
    const struct mc_variant *variant = &plan->choice.variant;
    struct gemm_tiling *tiling = &plan->tiling;
    const int warps = variant->members * variant->teams;
    if (problem->kind == MC_DENSE && variant->tokens < OCTET && tokens > variant->tokens)
        return false;
    if (variant->members > 1 && variant->teams > problem->steps) // whole teams would idle
        return false;
    tiling->row_blocks = (int)ceil_div(problem->rows, mc_block_tiles(variant) * TILE_ROWS);
    const bool down = problem->kind == MC_DIRECT_DOWN;
    const int slots = down ? problem->selection.slots : 1;
    plan->parts = down ? MIN(MAX(warps / slots, 1), problem->steps) : variant->teams;
    mc_share_steps(tiling, problem->steps, plan->parts);
    // The shared expert has as many parts as there are warps, at most.
    const int sums_bytes =
        down ? (slots * plan->parts + warps) * variant->tiles * TILE_ROWS * 4 : 0;

    const int input_bytes = variant->teams * variant->input_stages * mc_input_terms(problem) *
                            variant->tokens * INPUT_ROW_BYTES;

    const int steps = (int)ceil_div(problem->steps, plan->parts);
    const int stage_bytes = variant->tiles * record_bytes(problem->format);
    tiling->weight_stages =
        MIN(MIN(plan->choice.weight_stages, steps),
            (room - input_bytes - sums_bytes) / warps / (stage_bytes + BARRIER_BYTES));
    tiling->warp_bytes = MAX(tiling->weight_stages * stage_bytes,
                             variant->teams > 1 ? mc_warp_units(variant) * UNIT_BYTES : 0);
    tiling->input_at = warps * tiling->warp_bytes;
    tiling->inbox_at = tiling->input_at + input_bytes;
    tiling->barriers_at = tiling->inbox_at + sums_bytes;
    plan->shared_bytes = tiling->barriers_at + warps * tiling->weight_stages * BARRIER_BYTES;
    return tiling->weight_stages >= MIN(steps, 2);
}

static bool fit_wgmma(const struct mc_problem *problem, int tokens, int room, struct mc_plan *plan)
{
    const struct mc_choice *choice = &plan->choice;
    const struct mc_variant *variant = &choice->variant;
    struct gemm_tiling *tiling = &plan->tiling;
    const int tiles = mc_block_tiles(variant), teams = variant->teams;
    const int column_bytes = mc_column_bytes(problem), factor_group = mc_factor_group(problem);
    const int halves = RECORD_COLUMNS / wgmma_stage_columns(variant->tokens, column_bytes);

    tiling->row_blocks = (int)ceil_div(problem->rows, tiles * TILE_ROWS);
    tiling->split = choice->split;
    mc_share_steps(tiling, problem->steps, choice->split);
    const int senders = choice->split * teams - 1;
    // A block has an inbox or an outbox, never both.
    const int outbox_bytes =
        variant->tokens *
        outbox_row_bytes(tiles * TILE_ROWS / (problem->gating == GATING_PAIRED ? 2 : 1),
                         type_bits(problem->output_type) / 8);
    const int inbox_bytes = variant->outbox ? outbox_bytes
                                            : (int)ceil_div(4 * variant->members, choice->split) *
                                                  senders * mc_warp_units(variant) * UNIT_BYTES;

    // A block that shares K with nobody may go on to another place.
    const bool one_place = senders || (problem->kind == MC_DENSE && tokens <= variant->tokens &&
                                       tiling->row_blocks < 64);
    const int turns = one_place ? (int)ceil_div(problem->steps, choice->split * teams) : MAX_STAGES;
    const int input_turns = MIN(choice->input_stages / teams, turns * halves);
    tiling->input_stages = input_turns * teams;
    const int input_bytes =
        tiling->input_stages * wgmma_stage_bytes(variant->tokens, column_bytes, factor_group);
    const int barrier_bytes = (2 + 2 * (tiling->input_stages + MAX_STAGES)) * BARRIER_BYTES;
    const int stage_bytes = tiles * record_bytes(problem->format);
    room -= input_bytes + (choice->late_inbox ? 0 : inbox_bytes) + barrier_bytes;
    const int weight_turns =
        MIN(turns, MIN(choice->weight_stages, room / 1024 * 1024 / stage_bytes) / teams);
    tiling->weight_stages = weight_turns * teams;
    tiling->input_at = (int)round_up(tiling->weight_stages * stage_bytes, 1024);
    tiling->inbox_at = choice->late_inbox ? 0 : tiling->input_at + input_bytes;
    tiling->barriers_at = MAX(tiling->input_at + input_bytes, tiling->inbox_at + inbox_bytes);
    plan->shared_bytes = tiling->barriers_at + barrier_bytes;
    return weight_turns >= MIN(turns, 2) && input_turns >= MIN(turns * halves, 2);
}

bool mc_fit_plan(const struct mc_hardware *hardware, const struct mc_problem *problem, int tokens,
                 const struct mc_choice *choice, struct mc_plan *plan)
{
    const struct mc_variant *variant = &choice->variant;
    *plan = (struct mc_plan){*choice, .staged = mc_needs_input_pass(problem, variant)};
    plan->tiling.streams = problem->kind == MC_DENSE ? tokens <= variant->tokens
                           : problem->kind == MC_SORTED
                               ? tokens * problem->hit_rate < variant->tokens
                               : tokens == 1;
    plan->tiling.rows = problem->rows;
    plan->choice.variant.splits = choice->split > 1;
    const int room = budget(hardware, choice->residents) -
                     (variant->fused || problem->kind >= MC_DIRECT_UP ? STATIC_BYTES : 0);
    if (!hardware->clusters[choice->split] || choice->split > problem->steps ||
        !(variant->wgmma ? fit_wgmma : fit_mma)(problem, tokens, room, plan) ||
        plan->shared_bytes > room)
        return false;
    // Padding keeps further blocks out, which would otherwise pile onto the first free places.
    plan->shared_bytes = MAX(plan->shared_bytes, budget(hardware, choice->residents + 1) + 256);
    return true;
}
