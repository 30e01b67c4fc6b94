// A model of a call's time, a blend of chained and plain. A multiprocessor is limited by its pipes,
// by the latency of one warp's chain of steps, or by what it can take in from L2, and the card by
// its memory.
#include <math.h>

#include "gemm/search.h"
#include "gemm/wgmma/shape.h"
#include "runtime/numbers.h"

double mc_record_instructions(const struct mc_problem *problem,
                              const struct mc_kernel_config *kernel_config)
{
    const struct record_format *format = &problem->format;
    const int groups = RECORD_COLUMNS / format->group,
              width = MAX(kernel_config->tokens, MMA_TOKENS);
    const double count =
        format->code_type == mc_operand_type(problem)
            ? 0
            : number_type_of(format->code_type).instructions * mc_weight_terms(problem);
    const bool two_factors = format->offset_type != TYPE_NONE || problem->fp8_input;
    if (kernel_config->scale_sums)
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
static struct tiles sorted_tiles(const struct mc_problem *problem,
                                 const struct mc_kernel_config *kernel_config, int tokens)
{
    const double mean = tokens * problem->hit_rate,
                 deviation = sqrt(mean * (1 - problem->hit_rate)) + 0.1;
    const double used = 1 - pow(1 - problem->hit_rate, tokens);
    const int widths = kernel_config->wgmma ? mc_wgmma_widths(problem, kernel_config) : 1;
    double count = 0, total_width = 0;
    for (int done = 0; done < mean + 4 * deviation; done += kernel_config->tokens)
        for (int i = widths - 1, below = 0; i >= 0; i--) {
            const int width = MMA_TOKENS * wgmma_width(kernel_config->tokens, i);
            const double reached =
                done + below ? erfc((done + below + 0.5 - mean) / deviation / sqrt(2)) / 2 : used;
            count += below ? 0 : reached;
            total_width += reached * (width - below);
            below = width;
        }
    return (struct tiles){problem->experts * count, total_width / count, problem->experts * used};
}

static struct tiles tiles_of(const struct mc_problem *problem,
                             const struct mc_kernel_config *kernel_config, int tokens)
{
    if (problem->kind == MC_GROUPED)
        return sorted_tiles(problem, kernel_config, tokens);
    const double width = MAX(kernel_config->tokens, MMA_TOKENS),
                 pairs = tokens * problem->hit_rate * problem->experts;
    if (problem->kind == MC_DENSE)
        return (struct tiles){(double)ceil_div(tokens, kernel_config->tokens), width, 1};
    return (struct tiles){problem->kind == MC_DIRECT_UP ? pairs : tokens, width, pairs};
}

double mc_token_tiles(const struct mc_problem *problem,
                      const struct mc_kernel_config *kernel_config, int tokens)
{
    return tiles_of(problem, kernel_config, tokens).count;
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
    const struct mc_launch_config *config = &plan->config;
    const int room = MIN(hardware->multiprocessor_bytes / (plan->shared_bytes + MC_RESERVED_BYTES),
                         mc_blocks_in_registers(problem, &config->kernel_config));
    const double places = tile_count * plan->tiling.row_blocks,
                 share = places / hardware->clusters[config->split_k];
    struct occupancy is = {places * config->split_k,
                           problem->kind == MC_GROUPED ? fmax(share + 0.5, 1) : ceil(share)};
    is.together = fmin(is.busiest, room);
    is.waves = problem->kind == MC_GROUPED ? fmax(share / room + 0.5, 1) : ceil(is.busiest / room);
    is.warm = fmin(fmax(room / share - 1, 0), 1);
    is.spare = room > is.busiest;
    return is;
}

// The steps that one warp takes in one place.
static double turns_of(const struct mc_problem *problem, const struct mc_plan *plan)
{
    const double k_slices = plan->config.kernel_config.k_slices;
    if (problem->kind != MC_DIRECT_DOWN)
        return ceil((double)ceil_div(problem->k_tiles, plan->config.split_k) / k_slices);
    return ceil(problem->selection.slots * plan->parts / k_slices) *
           ceil((double)problem->k_tiles / plan->parts);
}

// How many of them its ring of weights holds.
static double buffered_turns(const struct mc_plan *plan)
{
    const struct mc_kernel_config *kernel_config = &plan->config.kernel_config;
    return (double)plan->tiling.weight_stages /
           (kernel_config->wgmma ? kernel_config->k_slices : 1);
}

// The time of the busiest multiprocessor, if weights were free.
static double work_ns(const struct mc_rates *rates, const struct mc_problem *problem,
                      const struct mc_plan *plan, struct tiles tiles, struct occupancy is)
{
    const struct mc_kernel_config *kernel_config = &plan->config.kernel_config;
    const int slots = problem->kind == MC_DIRECT_DOWN ? problem->selection.slots : 1;
    const double k_tiles = (double)ceil_div(problem->k_tiles, plan->config.split_k) * slots;
    const double turns = turns_of(problem, plan);
    const double records = mc_block_tiles(kernel_config);
    const double input_kib =
        (kernel_config->fused ? type_bits(problem->input_type) / 8.0 : mc_column_bytes(problem)) *
        kernel_config->tokens / 8;
    const double passes = kernel_config->fused && mc_input_terms(problem) == 3
                              ? ceil(kernel_config->tokens / 2.0)
                              : mc_column_bytes(problem) / 2.0;
    const double tensor = 4 * tiles.width * passes * mc_weight_terms(problem);
    const double instructions = mc_record_instructions(problem, kernel_config) +
                                rates->fused_instructions * kernel_config->fused *
                                    kernel_config->tokens / kernel_config->tiles;

    const double pipes =
        is.busiest * k_tiles * records / 4 *
        (rates->pipe_tensor * tensor + rates->pipe_instruction * instructions + rates->pipe_record);
    const double chain = is.waves * turns *
                         (rates->chain_step + rates->refill / buffered_turns(plan) +
                          kernel_config->tiles * (rates->chain_tensor * tensor +
                                                  rates->chain_instruction * instructions));
    const double intake = is.busiest * k_tiles *
                          (rates->intake_input * input_kib +
                           rates->intake_weights * records * record_bytes(problem->format) / 1024);
    const double buffered = kernel_config->wgmma
                                ? (double)plan->tiling.input_stages / kernel_config->k_slices
                                : kernel_config->input_stages;
    const double loop =
        soft_max(soft_max(pipes, chain, rates->sharpness), intake, rates->sharpness) *
        (1 + rates->shallow / fmin(buffered, turns + 4));

    const double units = mc_warp_accums(kernel_config) * tiles.width /
                         MAX(kernel_config->tokens, MMA_TOKENS),
                 senders = plan->config.split_k * kernel_config->k_slices - 1;
    const double inbox_kib =
        ceil(kernel_config->row_warps * (kernel_config->wgmma ? 4.0 : 1) / plan->config.split_k) *
        senders * units / 2;
    return loop +
           is.waves *
               (rates->place +
                (kernel_config->staged_store ? rates->outbox_unit : rates->place_unit) * units +
                rates->sender * senders + rates->inbox_kib * inbox_kib +
                rates->late * plan->config.reduce_over_rings);
}

static double memory_ns(const struct mc_rates *rates, const struct mc_hardware *hardware,
                        const struct mc_problem *problem, const struct mc_plan *plan,
                        struct tiles tiles, struct occupancy is)
{
    const struct mc_kernel_config *kernel_config = &plan->config.kernel_config;
    const double bytes_per_ns = hardware->bytes_per_us / 1000,
                 record = record_bytes(problem->format);
    const double matrix = ceil((double)problem->rows / TILE_ROWS) * problem->k_tiles * record;
    const double stream = tiles.matrices * matrix / bytes_per_ns;
    const double stage = record * mc_block_tiles(kernel_config) *
                         (kernel_config->wgmma ? 1 : kernel_config->k_slices);
    const double in_flight = fmin(is.blocks, is.together * hardware->multiprocessors) *
                             plan->tiling.weight_stages * stage / bytes_per_ns;
    const double idle =
        1 - fmin(is.blocks / (is.waves * is.together * hardware->multiprocessors), 1);
    const double unused = 1 - fmin(is.blocks / hardware->multiprocessors, 1);
    const double again =
        problem->kind == MC_DIRECT_DOWN ? 0 : fmin(tiles.count / tiles.matrices - 1, 1);
    const double input_kib = is.blocks * problem->k_tiles / plan->config.split_k * tiles.width *
                             mc_column_bytes(problem) / 8;
    return soft_max(stream, stream * rates->latency / in_flight, 2) *
               (1 + rates->imbalance * idle + rates->unused * unused + rates->reread * again) +
           rates->queue * fmin(in_flight, stream) + rates->served_input * input_kib;
}

enum mc_family mc_family_of(const struct mc_problem *problem,
                            const struct mc_kernel_config *kernel_config, int tokens)
{
    const bool dense = problem->kind == MC_DENSE;
    if (kernel_config->swapped)
        return MC_WGMMA_SWAPPED;
    if (problem->fp8_input)
        return MC_WGMMA_FP8;
    if (kernel_config->wgmma)
        return !dense                        ? MC_WGMMA_EXPERTS
               : kernel_config->tokens <= 32 ? MC_WGMMA_NARROW
               : kernel_config->tokens <= 96 ? MC_WGMMA_MEDIUM
                                             : MC_WGMMA_WIDE;
    if (problem->features < 90 || problem->kind == MC_GROUPED || (dense && tokens > MMA_TOKENS))
        return MC_PORTABLE;
    if (dense)
        return problem->norm || problem->residual || problem->gating ? MC_DECODE_FUSED : MC_DECODE;
    return problem->kind == MC_DIRECT_DOWN ? MC_DECODE_DOWN : MC_DECODE_UP;
}

double mc_plan_cost(const struct mc_rates *family_rates, const struct mc_hardware *hardware,
                    const struct mc_problem *problem, int tokens, const struct mc_plan *plan)
{
    const struct mc_rates *rates =
        &family_rates[mc_family_of(problem, &plan->config.kernel_config, tokens)];
    const struct tiles tiles = tiles_of(problem, &plan->config.kernel_config, tokens);
    struct occupancy is = occupancy_of(hardware, problem, plan, tiles.count);
    is.warm = pow(is.warm, rates->warmth);
    const struct mc_kernel_config *kernel_config = &plan->config.kernel_config;
    // A chained block fills its rings while the kernel before still runs, if it knows its expert.
    const double ready = problem->kind == MC_DIRECT_UP
                             ? 0
                             : is.warm * fmin(buffered_turns(plan) / turns_of(problem, plan), 1);
    const double work = work_ns(rates, problem, plan, tiles, is) + rates->cold_work * (1 - is.warm);
    const double memory =
        memory_ns(rates, hardware, problem, plan, tiles, is) / (1 + rates->head_start * ready) +
        rates->cold_launch * (1 - is.warm);
    const double first_loads =
        is.together * kernel_config->row_warps * kernel_config->k_slices * buffered_turns(plan);
    const double start = rates->launch + rates->alone * (plan->config.blocks_per_sm == 1) +
                         rates->first_load * first_loads +
                         rates->input_pass * plan->has_input_pass +
                         rates->cluster * (plan->config.split_k > 1);
    // Chained blocks take the first free places, and pile up where there are spare ones.
    // Full rings lessen that behind a call like this one, which a down kernel never follows.
    const double exposed = problem->kind == MC_DIRECT_DOWN ? 1 : pow(1 - ready, rates->exposure);
    const double piled = 1 + rates->piling * is.spare * exposed +
                         rates->piled_clusters * (plan->config.split_k > 1 && is.together > 1);
    const double piled_work = work * (1 + rates->piled_work * is.spare / is.busiest);
    return (start + piled * soft_max(piled_work, memory, rates->sharpness)) / 1000;
}
