#include "ops/plan.h"

#include "runtime/numbers.h"
#include "wgmma_shape.h"

enum { BARRIER_BYTES = 8, MAX_STAGES = 32, RESERVED_BYTES = 1024, STATIC_BYTES = 1024 };

static bool is_plain(const struct mc_problem *problem)
{
    return problem->format.bits > 8;
}

// How many numbers of the operands' type add up to one of `type`.
static int terms_of(const struct mc_problem *problem, int type)
{
    return type == mc_operand_type(problem) ? 1 : type == TYPE_F16 ? 2 : 3;
}

int mc_operand_type(const struct mc_problem *problem)
{
    const bool f16 = problem->input_type == TYPE_F16 &&
                     (!is_plain(problem) || problem->format.code_type == TYPE_F16);
    return f16 ? TYPE_F16 : TYPE_BF16;
}

int mc_input_terms(const struct mc_problem *problem)
{
    return terms_of(problem, problem->input_type);
}

int mc_weight_terms(const struct mc_problem *problem)
{
    return is_plain(problem) ? terms_of(problem, problem->format.code_type) : 1;
}

bool mc_transforms_input(const struct mc_problem *problem)
{
    return problem->norm || problem->gather || mc_input_terms(problem) > 1;
}

bool mc_must_scale_sums(const struct mc_problem *problem)
{
    const struct record_format *format = &problem->format;
    const int operand = mc_operand_type(problem);
    const bool foreign_scale = format->scale_type != TYPE_NONE && format->scale_type != operand;
    if (format->offset_type != TYPE_NONE && (foreign_scale || format->offset_type != operand))
        return true;
    return problem->precise || (foreign_scale && operand == TYPE_F16); // f16 lacks the range
}

int mc_factor_group(const struct mc_problem *problem, int features)
{
    const bool needed =
        features == 90 && problem->format.offset_type != TYPE_NONE && mc_must_scale_sums(problem);
    return needed ? problem->format.group : 0;
}

int mc_variant_registers(const struct mc_problem *problem, const struct mc_variant *variant)
{
    const int record = (int)ceil_div(record_bytes(problem->format), 128) +
                       (record_zeros_at(problem->format) - record_scales_at(problem->format)) / 32;
    const int sums = variant->tiles * variant->tokens / 2 * (variant->scale_sums ? 2 : 1);
    const int terms = mc_weight_terms(problem);
    if (variant->warpgroups) {
        const int given = wgmma_registers(variant->warpgroups, variant->blocks);
        return sums + variant->tiles * record + 8 * variant->batch * terms + 20 <= given ? given
                                                                                         : 0;
    }
    const int needed = sums + variant->tiles * (record + 4 * terms) + (variant->fused ? 48 : 28);
    static const int classes[] = {64, 80, 128, 168, 255};
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        if (needed <= classes[i])
            return classes[i];
    return 0;
}

static int budget(const struct mc_hardware *hardware, int residents)
{
    return (hardware->block_bytes + RESERVED_BYTES) / residents / 128 * 128 - RESERVED_BYTES;
}

// Returns the inbox's bytes.
static int share_units(struct gemm_tiling *tiling, int units)
{
    tiling->inbox_units = (int)ceil_div(units, tiling->split);
    tiling->inbox_reciprocal = (int)ceil_div(1 << 16, tiling->inbox_units);
    return tiling->split > 1 ? tiling->inbox_units * tiling->split * UNIT_BYTES : 0;
}

static bool fit_mma(const struct mc_problem *problem, int tokens, int room, struct mc_plan *plan)
{
    const struct mc_choice *choice = &plan->choice;
    const struct mc_variant *variant = &choice->variant;
    struct gemm_tiling *tiling = &plan->tiling;
    const int warps = choice->row_warps * choice->k_warps, octets = variant->tokens / OCTET;
    const int registers = mc_variant_registers(problem, variant);
    if (warps > MAX_MMA_WARPS || ceil_div(warps, 4) * registers > 512 ||
        (variant->fused && tokens > MAX_FUSED_TOKENS))
        return false;
    tiling->row_blocks =
        (int)ceil_div(problem->rows, choice->row_warps * variant->tiles * TILE_ROWS);
    const int inbox_bytes = share_units(tiling, choice->row_warps * variant->tiles * octets);

    tiling->input_rows = octets <= 2 ? MIN(tokens, variant->tokens) : variant->tokens;
    while (1 << tiling->copier_bits < tiling->input_rows &&
           2 * warps % (2 << tiling->copier_bits) == 0)
        tiling->copier_bits++;
    const int rows = mc_input_terms(problem) * tiling->input_rows;
    const int rounds = (int)ceil_div(ceil_div(problem->steps, choice->split), choice->k_warps);
    const int round_bytes = rows * choice->k_warps * RECORD_COLUMNS * 2;
    const int chunks = (int)ceil_div(rounds, MAX(choice->chunk_bytes / round_bytes, 1));
    tiling->chunk_rounds = (int)ceil_div(rounds, chunks);
    tiling->input_stages = variant->fused ? 1 : MIN(chunks, choice->input_stages);
    const int input_bytes =
        tiling->input_stages * (tiling->chunk_rounds * round_bytes + rows * INPUT_ROW_PADDING);

    room -= input_bytes + inbox_bytes + BARRIER_BYTES + (variant->fused ? STATIC_BYTES : 0);
    const int stage_bytes = variant->tiles * record_bytes(problem->format);
    tiling->weight_stages =
        MIN(MIN(choice->weight_stages, rounds), room / warps / (stage_bytes + BARRIER_BYTES));
    const bool stores_directly = octets > 2 && choice->k_warps == 1 && choice->split == 1;
    tiling->warp_bytes = MAX(tiling->weight_stages * stage_bytes,
                             stores_directly ? 0 : variant->tiles * octets * UNIT_BYTES);
    tiling->input_at = warps * tiling->warp_bytes;
    tiling->inbox_at = tiling->input_at + input_bytes;
    tiling->barriers_at = tiling->inbox_at + inbox_bytes;
    plan->shared_bytes = tiling->barriers_at + (1 + warps * tiling->weight_stages) * BARRIER_BYTES;
    return tiling->weight_stages >= MIN(rounds, 2);
}

static bool fit_wgmma(const struct mc_problem *problem, int tokens, int room, struct mc_plan *plan)
{
    const struct mc_choice *choice = &plan->choice;
    const struct mc_variant *variant = &choice->variant;
    struct gemm_tiling *tiling = &plan->tiling;
    const int tiles = variant->warpgroups * variant->tiles * BAND_TILES;
    const int terms = mc_input_terms(problem), factor_group = mc_factor_group(problem, 90);
    tiling->row_blocks = (int)ceil_div(problem->rows, tiles * TILE_ROWS);
    const int inbox_bytes = share_units(tiling, tiles * variant->tokens / OCTET);
    const int own_inbox_bytes = choice->late_inbox ? 0 : inbox_bytes;
    plan->staged |= factor_group != 0;

    // Without a split, a block may go on to another place.
    const bool one_place =
        choice->split > 1 || (tokens <= variant->tokens && tiling->row_blocks < 64);
    const int steps = one_place ? (int)ceil_div(problem->steps, choice->split) : MAX_STAGES;
    const int halves = RECORD_COLUMNS / wgmma_stage_columns(variant->tokens, terms);
    tiling->input_stages = MIN(choice->input_stages, MAX(steps * halves, 2));
    const int input_bytes =
        tiling->input_stages * wgmma_stage_bytes(variant->tokens, terms, factor_group);
    const int barrier_bytes = (1 + 2 * (tiling->input_stages + MAX_STAGES)) * BARRIER_BYTES;
    const int stage_bytes = tiles * record_bytes(problem->format);
    room -= input_bytes + own_inbox_bytes + barrier_bytes;
    tiling->weight_stages =
        MIN(MIN(choice->weight_stages, MIN(steps, MAX_STAGES)), room / 1024 * 1024 / stage_bytes);
    tiling->input_at = (int)round_up(tiling->weight_stages * stage_bytes, 1024);
    tiling->inbox_at = choice->late_inbox ? 0 : tiling->input_at + input_bytes;
    tiling->barriers_at = MAX(tiling->input_at + input_bytes, tiling->inbox_at + inbox_bytes);
    plan->shared_bytes = tiling->barriers_at + barrier_bytes;
    return tiling->weight_stages >= MIN(steps, 2);
}

bool mc_fit_plan(const struct mc_hardware *hardware, const struct mc_problem *problem, int tokens,
                 const struct mc_choice *choice, struct mc_plan *plan)
{
    const struct mc_variant *variant = &choice->variant;
    *plan = (struct mc_plan){
        .choice = *choice,
        .tiling = {.split = choice->split,
                   .rank_steps = problem->steps / choice->split,
                   .longer_ranks = problem->steps % choice->split},
        .staged = mc_transforms_input(problem) && !variant->fused,
    };
    plan->choice.variant.k_warps = variant->warpgroups ? 0 : choice->k_warps;
    plan->choice.variant.splits = choice->split > 1;
    const int room = budget(hardware, choice->residents);
    const int static_bytes = variant->fused ? STATIC_BYTES : 0;
    if (choice->split > problem->steps ||
        !(variant->warpgroups ? fit_wgmma : fit_mma)(problem, tokens, room, plan) ||
        plan->shared_bytes + static_bytes > room)
        return false;
    // Padding keeps further blocks out, which would otherwise pile onto the first free places.
    plan->shared_bytes = MAX(plan->shared_bytes, budget(hardware, choice->residents + 1) + 256);
    return true;
}
