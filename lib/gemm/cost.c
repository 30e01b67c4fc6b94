// A call's time, as a blend of chained and plain. The card is limited by its memory, and each
// multiprocessor by its issue slots, by the latency of one warp, or by what it can fetch.
#include "gemm/cost.h"

#include <math.h>
#include <pthread.h>

#include "runtime/numbers.h"

void mc_inherit_rates(const struct mc_rates *fitted, struct mc_rates table[MC_COST_CLASSES])
{
#define PARENT(name, parent) MC_COST_##parent,
    static const enum mc_cost_class parents[] = {MC_EACH_COST_CLASS(PARENT)};
#define INHERIT(name) table[i].name = fitted[i].name ? fitted[i].name : table[parents[i]].name;
    table[MC_COST_DEFAULT] = fitted[MC_COST_DEFAULT];
    for (int i = 1; i < MC_COST_CLASSES; i++) {
        MC_EACH_RATE(INHERIT)
    }
}

static struct mc_rates inherited[MC_COST_CLASSES];

static void inherit_once(void)
{
    mc_inherit_rates(mc_fitted_rates, inherited);
}

const struct mc_rates *mc_cost_table(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, inherit_once);
    return inherited;
}

// A plan, and how its blocks lie on the card.
struct estimate {
    const struct mc_rates *rates;
    const struct mc_hardware *hardware;
    const struct mc_problem *problem;
    const struct mc_plan *plan;
    const struct mc_kernel_config *kernel;
    struct mc_token_tiles tokens;
    double iterations;      // of one warp's mainloop in a work tile
    double blocks, busiest; // in all, and on the multiprocessor with the most
    double resident, waves; // on that one: at a time, and one after another
    double warm;            // the share of the next call's blocks that fit beside this one's
    bool has_spare_slots;   // a multiprocessor has room for more blocks than its due
};

static void find_occupancy(struct estimate *it, int blocks_in_registers)
{
    const struct mc_plan *plan = it->plan;
    const int slots =
        MIN(it->hardware->multiprocessor_bytes / (plan->shared_bytes + MC_RESERVED_BYTES),
            blocks_in_registers);
    const double work_tiles = it->tokens.count * plan->tiling.row_blocks;
    const double mean = work_tiles / mc_concurrent_tiles(it->hardware, &plan->config);
    // A grouped GEMM's count of tiles is random, so it rounds up by a half on average.
    const bool grouped = it->problem->kind == MC_GROUPED;
    it->blocks = work_tiles * plan->config.split_k;
    it->busiest = grouped ? fmax(mean + 0.5, 1) : ceil(mean);
    it->resident = fmin(it->busiest, slots);
    it->waves = grouped ? fmax(mean / slots + 0.5, 1) : ceil(it->busiest / slots);
    it->warm = fmin(fmax(slots / mean - 1, 0), 1);
    it->has_spare_slots = slots > it->busiest;
}

static double iterations_of(const struct mc_problem *problem, const struct mc_plan *plan)
{
    const double k_slices = plan->config.kernel.k_slices;
    if (problem->kind != MC_DIRECT_DOWN)
        return ceil((double)ceil_div(problem->k_tiles, plan->config.split_k) / k_slices);
    return ceil(problem->selection.slots * plan->parts / k_slices) *
           ceil((double)problem->k_tiles / plan->parts);
}

// The longer of two times that overlap, and a little more where the other comes close.
static double overlapped(const struct estimate *it, double a, double b)
{
    const double ratio = fmin(a, b) / fmax(a, b);
    return fmax(a, b) * (1 + it->rates->contention * ratio * ratio * ratio);
}

// Of the busiest multiprocessor, if memory were infinitely fast.
static double mainloop_ns(const struct estimate *it)
{
    const struct mc_rates *rates = it->rates;
    const struct mc_problem *problem = it->problem;
    const struct mc_kernel_config *kernel = it->kernel;
    const int experts = problem->kind == MC_DIRECT_DOWN ? problem->selection.slots : 1;
    const double k_tiles =
        it->busiest * (double)ceil_div(problem->k_tiles, it->plan->config.split_k) * experts;
    const double records = mc_block_tiles(kernel); // in each K tile
    // A fused kernel folds the three terms of two f32 tokens into one MMA.
    const double passes = kernel->fused && mc_input_terms(problem) == 3
                              ? ceil(kernel->tokens / 2.0)
                              : mc_column_bytes(problem) / 2.0;
    const double tensor_cycles = 4 * it->tokens.width * passes * mc_weight_terms(problem);
    const double instructions =
        mc_record_instructions(problem, kernel) +
        rates->fused_instructions * kernel->fused * kernel->tokens / kernel->tiles;
    const double column_bytes =
        kernel->fused ? type_bits(problem->input_type) / 8.0 : mc_column_bytes(problem);

    const double issue =
        k_tiles * records / 4 *
        (rates->tensor_cycle * tensor_cycles + rates->instruction * instructions + rates->record);
    const double latency = it->waves * it->iterations *
                           (rates->k_tile_latency + rates->refill_latency / it->plan->weight_depth +
                            rates->dependent_instruction * kernel->tiles * instructions);
    const double fetch = k_tiles / 1024 *
                         (rates->input_kib * column_bytes * kernel->tokens * RECORD_COLUMNS +
                          rates->weight_kib * records * record_bytes(problem->format));
    return overlapped(it, overlapped(it, issue, latency), fetch) *
           (1 + rates->shallow_ring / fmin(it->plan->input_depth, it->iterations + 4));
}

static double epilogue_ns(const struct estimate *it)
{
    const struct mc_rates *rates = it->rates;
    const struct mc_kernel_config *kernel = it->kernel;
    const int split_k = mc_families[kernel->family]->has_clusters ? it->plan->config.split_k : 1;
    const int senders = split_k * kernel->k_slices - 1;
    const double accums =
        mc_warp_accums(kernel) * it->tokens.width / MAX(kernel->tokens, MMA_TOKENS);
    const double reduce_kib =
        (double)ceil_div(kernel->row_warps, split_k) * senders * accums * ACCUM_BYTES / 1024;
    return it->waves *
           (rates->epilogue +
            (kernel->staged_store ? rates->staged_accum_store : rates->accum_store) * accums +
            rates->reduce_sender * senders + rates->reduce_kib * reduce_kib +
            rates->ring_drain * it->plan->config.reduce_over_rings);
}

static double memory_ns(const struct estimate *it)
{
    const struct mc_rates *rates = it->rates;
    const struct mc_problem *problem = it->problem;
    const double sms = it->hardware->multiprocessors;
    const double record_ns = record_bytes(problem->format) / (it->hardware->bytes_per_us / 1000);
    const double stream = it->tokens.matrices * (double)ceil_div(problem->rows, TILE_ROWS) *
                          problem->k_tiles * record_ns;
    const double in_flight = fmin(it->blocks, it->resident * sms) * it->plan->weight_depth *
                             it->kernel->k_slices * mc_block_tiles(it->kernel) * record_ns;
    const double idle_slots = 1 - fmin(it->blocks / (it->waves * it->resident * sms), 1);
    const double idle_sms = 1 - fmin(it->blocks / sms, 1);
    const double reread =
        problem->kind == MC_DIRECT_DOWN ? 0 : fmin(it->tokens.count / it->tokens.matrices - 1, 1);
    // By Little's law, the full rate needs a latency's worth of bytes in flight.
    return stream * hypot(1, rates->memory_latency / in_flight) *
               (1 + rates->idle_slots * idle_slots + rates->idle_sms * idle_sms +
                rates->reread * reread) +
           rates->queueing * fmin(in_flight, stream);
}

static double start_ns(const struct estimate *it)
{
    const struct mc_rates *rates = it->rates;
    const struct mc_plan *plan = it->plan;
    const double first_loads =
        it->resident * it->kernel->row_warps * it->kernel->k_slices * plan->weight_depth;
    return rates->launch + rates->split_launch * (plan->config.split_k > 1) +
           rates->input_pass * plan->has_input_pass + rates->first_load * first_loads +
           rates->exclusive_block * (plan->config.blocks_per_sm == 1);
}

double mc_plan_cost(const struct mc_rates *table, const struct mc_plan_query *query,
                    const struct mc_plan *plan)
{
    const struct mc_problem *problem = &query->problem;
    const struct mc_kernel_config *kernel = &plan->config.kernel;
    const struct mc_gemm_family *family = mc_families[kernel->family];
    const struct mc_rates *rates = &table[family->cost_class(query, kernel)];
    const int widths = family->widths ? family->widths(problem, kernel) : 1;
    struct estimate it = {rates,
                          query->hardware,
                          problem,
                          plan,
                          kernel,
                          .tokens = mc_token_tiles(problem, query->tokens, kernel->tokens, widths),
                          .iterations = iterations_of(problem, plan)};
    find_occupancy(&it, family->blocks_in_registers(problem, kernel));

    // A chained block fills its ring while the kernel before still runs, if it knows its expert.
    const double filled = it.warm * fmin(plan->weight_depth / it.iterations, 1);
    const double ready = problem->kind == MC_DIRECT_UP ? 0 : filled;
    const double memory = memory_ns(&it) * (1 - fmin(rates->prefetched, 1) * ready);
    double work = mainloop_ns(&it) + epilogue_ns(&it) + rates->cold_start * (1 - it.warm);
    // Chained blocks take the first free slots, so some multiprocessors get more than their due.
    // That matters less with the weights loaded, but experts_down follows a kernel that hogs the
    // memory.
    const double exposed = problem->kind == MC_DIRECT_DOWN ? 1 : (1 - ready) * (1 - ready);
    work *= 1 + rates->piled_work * it.has_spare_slots / it.busiest;
    const double piling = 1 + rates->piling * it.has_spare_slots * exposed;
    const double partial_kib =
        kernel->is_split_k && !family->has_clusters
            ? (double)mc_partial_sum_bytes(problem, query->tokens, plan->config.split_k) / 1024
            : 0;
    return (start_ns(&it) + rates->partial_kib * partial_kib +
            piling * overlapped(&it, work, memory)) /
           1000;
}
