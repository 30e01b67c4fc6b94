// A mixture of experts among other work: graphs, dependent launches and a busy stream.
#include "harness/launching.h"

enum { MAX_TOKENS = 50, STARTS = 3 };
static const int64_t token_counts[] = {1, 7, 20, MAX_TOKENS};
enum { COUNTS = LENGTH(token_counts) };

// Jobs take the token counts in turn.
static bool begin(struct job *job, mircuda_moe_start start, enum moe_spread spread)
{
    return job_open_moe(job, common_moe(start), MAX_TOKENS) &&
           job_begin_moe(job,
                         (struct moe_call){token_counts[job->index % COUNTS], .spread = spread});
}

// Every expert gets the weights of the next.
static bool refill(struct job *job)
{
    struct reference_block *block = &job->moe.block;
    const int32_t last = block->common.routing.experts - 1;
    const struct mircuda_expert first = block->experts[0];
    memmove(block->experts, block->experts + 1, last * sizeof first);
    block->experts[last] = first;
    bool filled = true;
    for (int32_t e = 0; filled && e <= last; e++)
        filled = job_ok(job, block_fill(&job->moe.packed, block, e));
    return filled;
}

GPU_TEST(a_graph_replays_with_new_routing_and_new_experts, STARTS *COUNTS)
{
    struct moe_run *run = &job->moe_run;
    mircuda_graph *graph;
    if (!begin(job, job->index / COUNTS, SPREAD_UNIFORM) || !job_capture(job, enqueue_call, &graph))
        return;
    bool right = true;
    for (int replay = 0; right && replay <= SPREADS; replay++) {
        run->asked.seed = replay;
        run->asked.spread = replay % SPREADS;
        run->asked.skips = replay % 2;
        moe_draw(&job->moe, run);
        // The second launch finds the first one's scratch.
        right = (replay < SPREADS || refill(job)) && job_upload(job) && job_replay(job, graph, 2) &&
                job_judge(job);
    }
    mircuda_graph_destroy(graph);
}

static const struct late_case {
    mircuda_moe_start start;
    enum operand_id operand;
} late_cases[] = {
    {MIRCUDA_MOE_FROM_INPUT, OP_INPUT},     {MIRCUDA_MOE_FROM_SCORES, OP_INPUT},
    {MIRCUDA_MOE_FROM_SCORES, OP_SCORES},   {MIRCUDA_MOE_FROM_SCORES, OP_GATE_SCORES},
    {MIRCUDA_MOE_FROM_SCORES, OP_RESIDUAL}, {MIRCUDA_MOE_FROM_IDS, OP_IDS},
    {MIRCUDA_MOE_FROM_IDS, OP_WEIGHTS},
};

GPU_TEST(nothing_is_read_or_written_before_the_producer_ends, LENGTH(late_cases) * COUNTS)
{
    const struct late_case *chosen = &late_cases[job->index / COUNTS];
    if (begin(job, chosen->start, SPREAD_UNIFORM))
        for (int captured = 0; captured < 2; captured++)
            if (job_run_behind_producer(job, 1U << chosen->operand, captured))
                job_judge(job);
}

// Each call routes by the output of the one before.
GPU_TEST(chained_layers_give_the_bits_of_separate_ones, COUNTS)
{
    if (begin(job, MIRCUDA_MOE_FROM_INPUT, SPREAD_UNIFORM))
        job_check_chain(job, 3);
}

GPU_TEST(bits_repeat_beside_a_busy_stream, COUNTS)
{
    if (!begin(job, MIRCUDA_MOE_FROM_INPUT, SPREAD_SKEWED) || !job_launch(job) || !job_judge(job))
        return;
    struct job *busy = job_begin_beside(job);
    bool same = busy && job_keep(job);
    for (int i = 0; same && i < 200; i++)
        same = job_launch(busy) && job_launch(job) && job_same_bits(job);
    if (busy)
        job_judge(busy);
}

// Blocks that wait for their predecessor could fill the card, and keep that one from ending.
WATCHED_GPU_TEST(large_chained_calls_on_two_streams_never_hang, 1)
{
    enum { TOKENS = 16384 };
    struct moe_case layer = common_moe(MIRCUDA_MOE_FROM_SCORES);
    layer.recipe.hidden = 256;
    layer.recipe.width = 128;
    layer.recipe.routing = (struct mircuda_routing){.experts = 8, .top_k = 2, .renormalize = true};
    layer.recipe.shared_width = layer.recipe.shared_gate = 0;
    // The portable device does not chain.
    if (!job->portable && job_open_moe(job, layer, TOKENS) &&
        job_begin_moe(job, (struct moe_call){TOKENS}))
        job_check_two_streams(job, 5000);
}
