// A model of a call's time, a blend of chained and plain. A multiprocessor is limited by its pipes,
// by the latency of one warp's chain of steps, or by what it can take in from L2, and the card by
// its memory.
#include <math.h>

#include "gemm/cost.h"
#include "runtime/numbers.h"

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
    const int room =
        MIN(hardware->multiprocessor_bytes / (plan->shared_bytes + MC_RESERVED_BYTES),
            mc_families[config->kernel.family]->blocks_in_registers(problem, &config->kernel));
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
    const double k_slices = plan->config.kernel.k_slices;
    if (problem->kind != MC_DIRECT_DOWN)
        return ceil((double)ceil_div(problem->k_tiles, plan->config.split_k) / k_slices);
    return ceil(problem->selection.slots * plan->parts / k_slices) *
           ceil((double)problem->k_tiles / plan->parts);
}

// How many of them its ring of weights holds.
static double buffered_turns(const struct mc_plan *plan)
{
    const struct mc_kernel_config *kernel = &plan->config.kernel;
    return (double)plan->tiling.weight_stages / (kernel->family == MC_WGMMA ? kernel->k_slices : 1);
}

// The time of the busiest multiprocessor, if weights were free.
static double work_ns(const struct mc_rates *rates, const struct mc_problem *problem,
                      const struct mc_plan *plan, struct mc_token_tiles tiles, struct occupancy is)
{
    const struct mc_kernel_config *kernel = &plan->config.kernel;
    const int slots = problem->kind == MC_DIRECT_DOWN ? problem->selection.slots : 1;
    const double k_tiles = (double)ceil_div(problem->k_tiles, plan->config.split_k) * slots;
    const double turns = turns_of(problem, plan);
    const double records = mc_block_tiles(kernel);
    const double input_kib =
        (kernel->fused ? type_bits(problem->input_type) / 8.0 : mc_column_bytes(problem)) *
        kernel->tokens / 8;
    const double passes = kernel->fused && mc_input_terms(problem) == 3
                              ? ceil(kernel->tokens / 2.0)
                              : mc_column_bytes(problem) / 2.0;
    const double tensor = 4 * tiles.width * passes * mc_weight_terms(problem);
    const double instructions =
        mc_record_instructions(problem, kernel) +
        rates->fused_instructions * kernel->fused * kernel->tokens / kernel->tiles;

    const double pipes =
        is.busiest * k_tiles * records / 4 *
        (rates->pipe_tensor * tensor + rates->pipe_instruction * instructions + rates->pipe_record);
    const double chain =
        is.waves * turns *
        (rates->chain_step + rates->refill / buffered_turns(plan) +
         kernel->tiles * (rates->chain_tensor * tensor + rates->chain_instruction * instructions));
    const double intake = is.busiest * k_tiles *
                          (rates->intake_input * input_kib +
                           rates->intake_weights * records * record_bytes(problem->format) / 1024);
    const double buffered = kernel->family == MC_WGMMA
                                ? (double)plan->tiling.input_stages / kernel->k_slices
                                : kernel->input_stages;
    const double loop =
        soft_max(soft_max(pipes, chain, rates->sharpness), intake, rates->sharpness) *
        (1 + rates->shallow / fmin(buffered, turns + 4));

    const double units = mc_warp_accums(kernel) * tiles.width / MAX(kernel->tokens, MMA_TOKENS),
                 senders = plan->config.split_k * kernel->k_slices - 1;
    const double inbox_kib =
        ceil(kernel->row_warps * (1.0) / plan->config.split_k) * senders * units / 2;
    return loop +
           is.waves * (rates->place +
                       (kernel->staged_store ? rates->outbox_unit : rates->place_unit) * units +
                       rates->sender * senders + rates->inbox_kib * inbox_kib +
                       rates->late * plan->config.reduce_over_rings);
}

static double memory_ns(const struct mc_rates *rates, const struct mc_hardware *hardware,
                        const struct mc_problem *problem, const struct mc_plan *plan,
                        struct mc_token_tiles tiles, struct occupancy is)
{
    const struct mc_kernel_config *kernel = &plan->config.kernel;
    const double bytes_per_ns = hardware->bytes_per_us / 1000,
                 record = record_bytes(problem->format);
    const double matrix = ceil((double)problem->rows / TILE_ROWS) * problem->k_tiles * record;
    const double stream = tiles.matrices * matrix / bytes_per_ns;
    const double stage =
        record * mc_block_tiles(kernel) * (kernel->family == MC_WGMMA ? 1 : kernel->k_slices);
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

double mc_plan_cost(const struct mc_rates *table, const struct mc_plan_query *query,
                    const struct mc_plan *plan)
{
    const struct mc_hardware *hardware = query->hardware;
    const struct mc_problem *problem = &query->problem;
    const struct mc_gemm_family *family = mc_families[plan->config.kernel.family];
    const struct mc_rates *rates = &table[family->cost_class(query, &plan->config.kernel)];
    const struct mc_token_tiles tiles =
        mc_token_tiles(problem, query->tokens, plan->config.kernel.tokens,
                       family->widths ? family->widths(problem, &plan->config.kernel) : 1);
    struct occupancy is = occupancy_of(hardware, problem, plan, tiles.count);
    is.warm = pow(is.warm, rates->warmth);
    const struct mc_kernel_config *kernel = &plan->config.kernel;
    // A chained block fills its rings while the kernel before still runs, if it knows its expert.
    const double ready = problem->kind == MC_DIRECT_UP
                             ? 0
                             : is.warm * fmin(buffered_turns(plan) / turns_of(problem, plan), 1);
    const double work = work_ns(rates, problem, plan, tiles, is) + rates->cold_work * (1 - is.warm);
    const double memory =
        memory_ns(rates, hardware, problem, plan, tiles, is) / (1 + rates->head_start * ready) +
        rates->cold_launch * (1 - is.warm);
    const double first_loads = is.together * kernel->row_warps / (family == &mc_wgmma ? 4 : 1) *
                               kernel->k_slices * buffered_turns(plan);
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
