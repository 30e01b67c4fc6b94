// A model of a call's time, a blend of chained and plain. A multiprocessor is limited by its pipes,
// by the latency of one warp's chain of steps, or by what it can take in from L2, and the card by
// its memory.
#include <math.h>

#include "gemm/search.h"
#include "gemm/wgmma/shape.h"
#include "runtime/numbers.h"

double mc_record_instructions(const struct mc_problem *problem, const struct mc_variant *variant)
{
    const struct record_format *format = &problem->format;
    const int groups = RECORD_COLUMNS / format->group, width = MAX(variant->tokens, OCTET);
    double count = 0;
    if (format->code_type == TYPE_INTEGER)
        count = 72 + (format->bits == 5 ? 60 : format->bits % 3 == 0 ? 4 * format->bits : 0);
    else if (format->code_type != mc_operand_type(problem))
        count = 128 * mc_weight_terms(problem);
    const bool two_factors = format->offset_type != TYPE_NONE || problem->fp8_input;
    if (variant->scale_sums)
        return count + groups * (12 + width / 2.0 * (two_factors ? 2 : 1));
    if (format->scale_type == TYPE_NONE)
        return count;
    return count +
           (format->scale_type == mc_operand_type(problem) ? 32 + 2 * groups : 68 + 10 * groups);
}

// How a call's tokens fall into tiles.
struct tiles {
    double count, width; // the mean width that is multiplied
    double matrices;     // distinct ones that are read
};

// An expert's load is binomial. It is taken as normal, between whole tokens.
static struct tiles sorted_tiles(const struct mc_problem *problem, const struct mc_variant *variant,
                                 int tokens)
{
    const double mean = tokens * problem->hit_rate,
                 deviation = sqrt(mean * (1 - problem->hit_rate)) + 0.1;
    const double used = 1 - pow(1 - problem->hit_rate, tokens);
    const int widths = variant->wgmma ? mc_wgmma_widths(problem, variant) : 1;
    double count = 0, total_width = 0;
    for (int done = 0; done < mean + 4 * deviation; done += variant->tokens)
        for (int i = widths - 1, below = 0; i >= 0; i--) {
            const int width = OCTET * wgmma_width(variant->tokens, i);
            const double reached =
                done + below ? erfc((done + below + 0.5 - mean) / deviation / sqrt(2)) / 2 : used;
            count += below ? 0 : reached;
            total_width += reached * (width - below);
            below = width;
        }
    return (struct tiles){problem->experts * count, total_width / count, problem->experts * used};
}

static struct tiles tiles_of(const struct mc_problem *problem, const struct mc_variant *variant,
                             int tokens)
{
    if (problem->kind == MC_SORTED)
        return sorted_tiles(problem, variant, tokens);
    const double width = MAX(variant->tokens, OCTET),
                 pairs = tokens * problem->hit_rate * problem->experts;
    if (problem->kind == MC_DENSE)
        return (struct tiles){(double)ceil_div(tokens, variant->tokens), width, 1};
    return (struct tiles){problem->kind == MC_DIRECT_UP ? pairs : tokens, width, pairs};
}

double mc_token_tiles(const struct mc_problem *problem, const struct mc_variant *variant,
                      int tokens)
{
    return tiles_of(problem, variant, tokens).count;
}

static double soft_max(double a, double b, double sharpness)
{
    return a > b ? a * pow(1 + pow(b / a, sharpness), 1 / sharpness)
                 : b * pow(1 + pow(a / b, sharpness), 1 / sharpness);
}

// How the blocks lie on the card.
struct occupancy {
    double blocks, busiest; // in all, and on the multiprocessor with the most
    double together, waves;
    double warm; // the share of the next call's blocks that fit beside this one's
    bool spare;  // a multiprocessor has room for more blocks than its due
};

static struct occupancy occupancy_of(const struct mc_hardware *hardware,
                                     const struct mc_problem *problem, const struct mc_plan *plan,
                                     double tile_count)
{
    const struct mc_choice *choice = &plan->choice;
    const int room = MIN(hardware->multiprocessor_bytes / (plan->shared_bytes + MC_RESERVED_BYTES),
                         mc_blocks_in_registers(problem, &choice->variant));
    const double places = tile_count * plan->tiling.row_blocks,
                 share = places / hardware->clusters[choice->split];
    struct occupancy is = {places * choice->split,
                           problem->kind == MC_SORTED ? fmax(share + 0.5, 1) : ceil(share)};
    is.together = fmin(is.busiest, room);
    is.waves = problem->kind == MC_SORTED ? fmax(share / room + 0.5, 1) : ceil(is.busiest / room);
    is.warm = fmin(fmax(room / share - 1, 0), 1);
    is.spare = room > is.busiest;
    return is;
}

// The steps that one warp takes in one place.
static double turns_of(const struct mc_problem *problem, const struct mc_plan *plan)
{
    const double teams = plan->choice.variant.teams;
    if (problem->kind != MC_DIRECT_DOWN)
        return ceil((double)ceil_div(problem->steps, plan->choice.split) / teams);
    return ceil(problem->selection.slots * plan->parts / teams) *
           ceil((double)problem->steps / plan->parts);
}

// How many of them its ring of weights holds.
static double buffered_turns(const struct mc_plan *plan)
{
    const struct mc_variant *variant = &plan->choice.variant;
    return (double)plan->tiling.weight_stages / (variant->wgmma ? variant->teams : 1);
}

// The time of the busiest multiprocessor, if weights were free.
static double work_ns(const struct mc_rates *rates, const struct mc_problem *problem,
                      const struct mc_plan *plan, struct tiles tiles, struct occupancy is)
{
    const struct mc_variant *variant = &plan->choice.variant;
    const int slots = problem->kind == MC_DIRECT_DOWN ? problem->selection.slots : 1;
    const double steps = (double)ceil_div(problem->steps, plan->choice.split) * slots;
    const double turns = turns_of(problem, plan);
    const double records = mc_block_tiles(variant);
    const double input_kib =
        (variant->fused ? type_bits(problem->input_type) / 8.0 : mc_column_bytes(problem)) *
        variant->tokens / 8;
    const double passes = variant->fused && mc_input_terms(problem) == 3
                              ? ceil(variant->tokens / 2.0)
                              : mc_column_bytes(problem) / 2.0;
    const double tensor = 4 * tiles.width * passes * mc_weight_terms(problem);
    const double instructions =
        mc_record_instructions(problem, variant) +
        rates->fused_instructions * variant->fused * variant->tokens / variant->tiles;

    const double pipes =
        is.busiest * steps * records / 4 *
        (rates->pipe_tensor * tensor + rates->pipe_instruction * instructions + rates->pipe_record);
    const double chain =
        is.waves * turns *
        (rates->chain_step + rates->refill / buffered_turns(plan) +
         variant->tiles * (rates->chain_tensor * tensor + rates->chain_instruction * instructions));
    const double intake = is.busiest * steps *
                          (rates->intake_input * input_kib +
                           rates->intake_weights * records * record_bytes(problem->format) / 1024);
    const double buffered =
        variant->wgmma ? (double)plan->tiling.input_stages / variant->teams : variant->input_stages;
    const double loop =
        soft_max(soft_max(pipes, chain, rates->sharpness), intake, rates->sharpness) *
        (1 + rates->shallow / fmin(buffered, turns + 4));

    const double units = mc_warp_units(variant) * tiles.width / MAX(variant->tokens, OCTET),
                 senders = plan->choice.split * variant->teams - 1;
    const double inbox_kib =
        ceil(variant->members * (variant->wgmma ? 4.0 : 1) / plan->choice.split) * senders * units /
        2;
    return loop + is.waves * (rates->place +
                              (variant->outbox ? rates->outbox_unit : rates->place_unit) * units +
                              rates->sender * senders + rates->inbox_kib * inbox_kib +
                              rates->late * plan->choice.late_inbox);
}

static double memory_ns(const struct mc_rates *rates, const struct mc_hardware *hardware,
                        const struct mc_problem *problem, const struct mc_plan *plan,
                        struct tiles tiles, struct occupancy is)
{
    const struct mc_variant *variant = &plan->choice.variant;
    const double bytes_per_ns = hardware->bytes_per_us / 1000,
                 record = record_bytes(problem->format);
    const double matrix = ceil((double)problem->rows / TILE_ROWS) * problem->steps * record;
    const double stream = tiles.matrices * matrix / bytes_per_ns;
    const double stage = record * mc_block_tiles(variant) * (variant->wgmma ? 1 : variant->teams);
    const double in_flight = fmin(is.blocks, is.together * hardware->multiprocessors) *
                             plan->tiling.weight_stages * stage / bytes_per_ns;
    const double idle =
        1 - fmin(is.blocks / (is.waves * is.together * hardware->multiprocessors), 1);
    const double unused = 1 - fmin(is.blocks / hardware->multiprocessors, 1);
    const double again =
        problem->kind == MC_DIRECT_DOWN ? 0 : fmin(tiles.count / tiles.matrices - 1, 1);
    const double input_kib = is.blocks * problem->steps / plan->choice.split * tiles.width *
                             mc_column_bytes(problem) / 8;
    return soft_max(stream, stream * rates->latency / in_flight, 2) *
               (1 + rates->imbalance * idle + rates->unused * unused + rates->reread * again) +
           rates->queue * fmin(in_flight, stream) + rates->served_input * input_kib;
}

enum mc_family mc_family_of(const struct mc_problem *problem, const struct mc_variant *variant,
                            int tokens)
{
    const bool dense = problem->kind == MC_DENSE;
    if (variant->swapped)
        return MC_WGMMA_SWAPPED;
    if (problem->fp8_input)
        return MC_WGMMA_FP8;
    if (variant->wgmma)
        return !dense                  ? MC_WGMMA_EXPERTS
               : variant->tokens <= 32 ? MC_WGMMA_NARROW
               : variant->tokens <= 96 ? MC_WGMMA_MEDIUM
                                       : MC_WGMMA_WIDE;
    if (problem->features < 90 || problem->kind == MC_SORTED || (dense && tokens > OCTET))
        return MC_PORTABLE;
    if (dense)
        return problem->norm || problem->residual || problem->gating ? MC_DECODE_FUSED : MC_DECODE;
    return problem->kind == MC_DIRECT_DOWN ? MC_DECODE_DOWN : MC_DECODE_UP;
}

double mc_plan_cost(const struct mc_rates *family_rates, const struct mc_hardware *hardware,
                    const struct mc_problem *problem, int tokens, const struct mc_plan *plan)
{
    const struct mc_rates *rates =
        &family_rates[mc_family_of(problem, &plan->choice.variant, tokens)];
    const struct tiles tiles = tiles_of(problem, &plan->choice.variant, tokens);
    struct occupancy is = occupancy_of(hardware, problem, plan, tiles.count);
    is.warm = pow(is.warm, rates->warmth);
    const struct mc_variant *variant = &plan->choice.variant;
    // A chained block fills its rings while the kernel before still runs, if it knows its expert.
    const double ready = problem->kind == MC_DIRECT_UP
                             ? 0
                             : is.warm * fmin(buffered_turns(plan) / turns_of(problem, plan), 1);
    const double work = work_ns(rates, problem, plan, tiles, is) + rates->cold_work * (1 - is.warm);
    const double memory =
        memory_ns(rates, hardware, problem, plan, tiles, is) / (1 + rates->head_start * ready) +
        rates->cold_launch * (1 - is.warm);
    const double first_loads =
        is.together * variant->members * variant->teams * buffered_turns(plan);
    const double start = rates->launch + rates->alone * (plan->choice.residents == 1) +
                         rates->first_load * first_loads + rates->input_pass * plan->staged +
                         rates->cluster * (plan->choice.split > 1);
    // Chained blocks take the first free places, and pile up where there are spare ones.
    // Full rings lessen that behind a call like this one, which a down kernel never follows.
    const double exposed = problem->kind == MC_DIRECT_DOWN ? 1 : pow(1 - ready, rates->exposure);
    const double piled = 1 + rates->piling * is.spare * exposed +
                         rates->piled_clusters * (plan->choice.split > 1 && is.together > 1);
    const double piled_work = work * (1 + rates->piled_work * is.spare / is.busiest);
    return (start + piled * soft_max(piled_work, memory, rates->sharpness)) / 1000;
}
