// A mixture of experts among other work: graphs, dependent launches and a busy stream.
#include "harness/launching.h"
#include "support/watchdog.h"

enum { MAX_TOKENS = 50, STARTS = 3 };
static const int64_t token_counts[] = {1, 7, 20, MAX_TOKENS};
enum { COUNTS = LENGTH(token_counts) };

// Jobs take the token counts in turn.
static bool begin(struct job *job, mircuda_moe_start start, enum moe_spread spread)
{
    return job_open_moe(job, common_mixture(start), MAX_TOKENS) &&
           job_begin_moe(job,
                         (struct moe_call){token_counts[job->index % COUNTS], .spread = spread});
}

static mircuda_status enqueue_layer(void *user, void *stream)
{
    (void)stream;
    const struct job *job = user;
    return mircuda_moe_run(job->moe.moe, &job->moe_run.call);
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
    if (!begin(job, job->index / COUNTS, SPREAD_UNIFORM) ||
        !job_ok(job, capture(job, enqueue_layer, job, &graph)))
        return;
    bool right = true;
    for (int replay = 0; right && replay <= SPREADS; replay++) {
        run->asked.seed = replay;
        run->asked.spread = replay % SPREADS;
        run->asked.skips = replay % 2;
        moe_draw(&job->moe, run);
        // The second launch finds the first one's scratch.
        right = (replay < SPREADS || refill(job)) && job_ok(job, moe_upload(&job->moe, run)) &&
                job_ok(job, mircuda_graph_launch(graph)) &&
                job_ok(job, mircuda_graph_launch(graph)) && job_judge_moe(job);
    }
    mircuda_graph_destroy(graph);
}

static const struct late_case {
    const char *name;
    mircuda_moe_start start;
    enum moe_array array;
    size_t argument;
} late_cases[] = {
#define LATE(field, start, array)                                                                  \
    {                                                                                              \
#field, MIRCUDA_MOE_FROM_##start, array, offsetof(struct mircuda_moe_call, field)          \
    }
    LATE(input, INPUT, MOE_INPUT),        LATE(input, SCORES, MOE_INPUT),
    LATE(scores, SCORES, MOE_SCORES),     LATE(shared_gate_scores, SCORES, MOE_GATE_SCORES),
    LATE(residual, SCORES, MOE_RESIDUAL), LATE(ids, IDS, MOE_IDS),
    LATE(weights, IDS, MOE_WEIGHTS),
};

GPU_TEST(nothing_is_read_or_written_before_the_producer_ends, LENGTH(late_cases) * COUNTS)
{
    const struct late_case *chosen = &late_cases[job->index / COUNTS];
    struct moe_run *run = &job->moe_run;
    const struct late_operand late = {&run->arrays[chosen->array],
                                      (const void **)((char *)&run->call + chosen->argument),
                                      &run->arrays[MOE_OUTPUT], &run->arrays[MOE_SCRATCH]};
    bool running = begin(job, chosen->start, SPREAD_UNIFORM);
    for (int captured = 0; running && captured < 2; captured++) {
        running = job_ok(job, moe_upload(&job->moe, run)) &&
                  job_ok(job, submit_behind_producer(job, &late, enqueue_layer, captured));
        const struct trial_verdict verdict =
            running ? moe_judge(&job->moe, run) : (struct trial_verdict){true};
        if (!verdict.passed)
            job_fail(job, "late %s, %s: %s", chosen->name, captured ? "captured" : "eager",
                     verdict.text);
    }
}

struct chain {
    struct job *job;
    bool waits;
};

// Each call routes by the output of the one before, and overwrites its input and its scratch.
static mircuda_status enqueue_chain(void *user, void *stream)
{
    const struct chain *chain = user;
    const struct job *job = chain->job;
    struct mircuda_moe_call call = job->moe_run.call;
    void *const buffers[] = {job->moe_run.arrays[MOE_INPUT].data, call.output};
    for (int i = 0; i < 3; i++) {
        call.input = buffers[i % 2];
        call.output = buffers[1 - i % 2];
        RETURN_IF_FAILED(mircuda_moe_run(job->moe.moe, &call));
        if (chain->waits)
            RETURN_IF_FAILED(mircuda_stream_synchronize(job->device, stream));
    }
    return MIRCUDA_OK;
}

static bool run_chain(struct job *job, bool waits)
{
    return job_ok(job, moe_upload(&job->moe, &job->moe_run)) &&
           job_ok(job, submit(job, enqueue_chain, &(struct chain){job, waits}, !waits)) &&
           job_ok(job, guarded_download(&job->moe_run.arrays[MOE_OUTPUT]));
}

GPU_TEST(chained_layers_give_the_bits_of_separate_ones, COUNTS)
{
    if (!begin(job, MIRCUDA_MOE_FROM_INPUT, SPREAD_UNIFORM) || !run_chain(job, true))
        return;
    const struct guarded *output = &job->moe_run.arrays[MOE_OUTPUT];
    struct guarded separate = guarded_snapshot(output);
    if (run_chain(job, false) && memcmp(separate.mirror, output->mirror, output->bytes) != 0)
        job_fail(job, "a chain of calls gave other bits than calls with waits between them");
    guarded_destroy(&separate);
}

static void repeat_beside(struct job *job, const struct moe_run *busy)
{
    struct guarded *output = &job->moe_run.arrays[MOE_OUTPUT], first = guarded_snapshot(output);
    bool same = true;
    for (int i = 1; same && i <= 200; i++) {
        same = job_ok(job, mircuda_moe_run(job->moe.moe, &busy->call)) && job_launch_moe(job) &&
               job_ok(job, guarded_download(output));
        if (same && !(same = !memcmp(first.mirror, output->mirror, output->bytes)))
            job_fail(job, "repeat %d gave other bits", i);
    }
    guarded_destroy(&first);
}

// Gives `body` a call of the same weights and operation on another stream, and then judges it.
static void with_second_stream(struct job *job,
                               void (*body)(struct job *job, const struct moe_run *busy))
{
    struct moe_trial beside = job->moe;
    if (!job_ok(job, mircuda_stream_create(job->device, &beside.stream)))
        return;
    beside.packed.call.stream = beside.stream;
    struct moe_run busy;
    if (job_ok(job, moe_begin(&beside, &(struct moe_call){job->moe_run.call.tokens, .seed = 1},
                              &busy))) {
        body(job, &busy);
        job_passed(job, moe_judge(&beside, &busy));
    }
    moe_end(&busy);
    mircuda_stream_destroy(job->device, beside.stream);
}

GPU_TEST(bits_repeat_beside_a_busy_stream, COUNTS)
{
    if (begin(job, MIRCUDA_MOE_FROM_INPUT, SPREAD_SKEWED) && job_launch_moe(job) &&
        job_judge_moe(job))
        with_second_stream(job, repeat_beside);
}

static void flood_both_streams(struct job *job, const struct moe_run *busy)
{
    bool running = true;
    for (int i = 0; running && i < 5000; i++)
        running = job_launch_moe(job) && job_ok(job, mircuda_moe_run(job->moe.moe, &busy->call));
    if (running)
        job_judge_moe(job);
}

// Blocks that wait for their predecessor could fill the card, and keep that one from ending.
GPU_TEST(large_chained_calls_on_two_streams_never_hang, 1)
{
    enum { TOKENS = 16384 };
    struct moe_case layer = common_mixture(MIRCUDA_MOE_FROM_SCORES);
    layer.recipe.hidden = 256;
    layer.recipe.width = 128;
    layer.recipe.routing = (struct mircuda_routing){.experts = 8, .top_k = 2, .renormalize = true};
    layer.recipe.shared_width = layer.recipe.shared_gate = 0;
    // The portable device does not chain.
    if (!job->portable && job_open_moe(job, layer, TOKENS) &&
        job_begin_moe(job, (struct moe_call){TOKENS}))
        with_second_stream(job, flood_both_streams);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_graph_replays_with_new_routing_and_new_experts),
        cmocka_unit_test(nothing_is_read_or_written_before_the_producer_ends),
        cmocka_unit_test(chained_layers_give_the_bits_of_separate_ones),
        cmocka_unit_test(bits_repeat_beside_a_busy_stream),
        watched_test(large_chained_calls_on_two_streams_never_hang),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
