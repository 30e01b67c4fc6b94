// Calls among other work: dependent launches, graphs, and several streams.
#include <inttypes.h>

#include "harness/launching.h"

enum { MAX_TOKENS = 100 };
static const int64_t token_counts[] = {1, 16, MAX_TOKENS};

static const struct late_case {
    enum operand_id operand;
    bool fused;
    enum random_order order;
} late_cases[] = {
    {OP_INPUT},
    {OP_INPUT, .order = ORDER_SHUFFLED},
    {OP_INPUT, true},
    {OP_RESIDUAL, true},
    {OP_NORM_WEIGHT, true},
};

GPU_TEST(nothing_is_read_or_written_before_the_producer_ends, LENGTH(late_cases))
{
    const struct late_case *chosen = &late_cases[job->index];
    struct trial_case layer = common_layer(2048, 512);
    layer.recipes[0].order = chosen->order;
    layer.options.rms_norm = layer.options.residual = chosen->fused;
    if (!job_open(job, layer, MAX_TOKENS))
        return;
    for (int i = 0; i < 2 * LENGTH(token_counts); i++)
        if (job_begin(job, (struct trial_call){token_counts[i / 2], .seed = i}) &&
            job_run_behind_producer(job, 1U << chosen->operand, i % 2))
            job_judge(job);
}

GPU_TEST(chained_layers_give_the_bits_of_separate_ones, 2 * LENGTH(token_counts))
{
    struct trial_case layer = common_layer(2048, 2048);
    layer.recipes[0].order = job->index % 2 ? ORDER_SHUFFLED : ORDER_NONE;
    if (job_open(job, layer, MAX_TOKENS) &&
        job_begin(job, (struct trial_call){token_counts[job->index / 2]}))
        job_check_chain(job, 9);
}

static bool replay(struct job *job, mircuda_graph *graph, const char *when)
{
    job->when = when;
    return job_ok(job, trial_poison(&job->run)) && job_replay(job, graph, 20) && job_judge(job);
}

// A larger call, another layer's life, and new values in the graph's own weights.
static bool disturb(struct job *job)
{
    struct trial *trial = &job->trial;
    if (!job_passed(job, trial_check(trial, &(struct trial_call){MAX_TOKENS})))
        return false;
    struct job *other = op_spawn(job, false);
    const bool opened = job_open_op(other, job->asked);
    op_close(other);

    struct random_recipe recipe = job->asked.layer.recipes[0];
    recipe.seed = recipe.order_seed = 99;
    random_matrix_free(&trial->generated[0]);
    trial->generated[0] = random_matrix(&recipe);
    return opened && job_ok(job, mircuda_weights_repack(trial->weights, &trial->source));
}

GPU_TEST(a_graph_survives_other_work_and_repacking, 2 * LENGTH(token_counts))
{
    struct trial_case layer = common_layer(4096, 256);
    layer.recipes[0].order = job->index % 2 ? ORDER_SHUFFLED : ORDER_NONE;
    layer.own_memory = job->index % 2;
    mircuda_graph *graph;
    if (!job_open(job, layer, MAX_TOKENS) ||
        !job_begin(job, (struct trial_call){token_counts[job->index / 2]}) ||
        !job_capture(job, enqueue_call, &graph))
        return;
    if (replay(job, graph, "replaying a first call") && disturb(job))
        replay(job, graph, "after repacking");
    mircuda_graph_destroy(graph);
}

WATCHED_GPU_TEST(two_streams_share_weights_and_operation, LENGTH(token_counts))
{
    if (job_open(job, common_layer(8192, 128), MAX_TOKENS) &&
        job_begin(job, (struct trial_call){token_counts[job->index]}))
        job_check_two_streams(job, 10000);
}

GPU_TEST(no_token_count_needs_another_kernel, 1)
{
    enum { SWEPT = 4096, MOST_KERNELS = 32 };
    // Other jobs would move a shared device's counters.
    if (!job_ok(job, mircuda_device_open(mircuda_device_params(.portable = job->portable),
                                         &job->device)))
        return;
    struct mircuda_jit_counters before, after;
    if (job_open(job, common_layer(1024, 1024), SWEPT) &&
        job_ok(job, mircuda_jit_get_counters(job->device, &before)) &&
        job_begin(job, (struct trial_call){SWEPT})) {
        if (before.entries > MOST_KERNELS)
            job_fail(job, "one layer took %" PRId64 " kernels", before.entries);
        bool running = true;
        for (job->call.tokens = 1; running && job->call.tokens <= SWEPT; job->call.tokens++)
            running = job_launch(job);
        if (running && job_judge(job) &&
            job_ok(job, mircuda_jit_get_counters(job->device, &after)) &&
            after.hits + after.misses != before.hits + before.misses)
            job_fail(job, "running looked up %" PRId64 " kernels",
                     after.hits + after.misses - before.hits - before.misses);
    }
    mircuda_device_close(job->device);
}

GPU_TEST(weights_serve_as_soon_as_they_are_made, LENGTH(token_counts))
{
    mircuda_weights *weights;
    if (!job_open(job, common_layer(4096, 256), MAX_TOKENS) ||
        !job_begin(job, (struct trial_call){token_counts[job->index]}) ||
        !job_ok(job, mircuda_weights_create(job->device, &job->trial.source, &weights)))
        return;
    job->run.call.weights = weights;
    if (job_launch(job))
        job_judge(job);
    mircuda_weights_destroy(weights);
}

// From less than a chunk to more than L2 holds.
GPU_TEST(prefetching_leaves_the_result_alone, 3)
{
    const int64_t width = (int64_t[]){64, 1000, 8192}[job->index];
    struct trial_case later_layer = common_layer(width, width);
    later_layer.options.input_dtype = MIRCUDA_DTYPE_NONE; // only packs
    if (!job_open(job, common_layer(4096, 256), MAX_TOKENS))
        return;
    struct job *later = op_spawn(job, false);
    if (!job_open(later, later_layer, 0))
        return;
    for (int i = 0;
         i < LENGTH(token_counts) && job_begin(job, (struct trial_call){token_counts[i]}); i++) {
        job->run.call.prefetch = later->trial.weights;
        if (job_launch(job))
            job_judge(job);
    }
}

struct first_use {
    struct job *job;
    mircuda_device *device; // has loaded no kernel yet
    struct trial trial;
};

// The layer is packed on a stream of its own.
static mircuda_status make_and_enqueue_layer(void *user, void *stream)
{
    (void)stream;
    struct first_use *use = user;
    RETURN_IF_FAILED(trial_open(&use->trial, use->device, &use->job->asked.layer));
    struct mircuda_linear_call call = use->job->run.call;
    call.weights = use->trial.weights;
    RETURN_IF_FAILED(mircuda_linear_run(use->trial.linear, &call));

    mircuda_weights *unused;
    RETURN_IF_FAILED(mircuda_weights_create(use->device, &use->trial.source, &unused));
    mircuda_weights_destroy(unused);
    return MIRCUDA_OK;
}

GPU_TEST_BY(run_jobs_alone, watched_test, layers_can_come_and_go_during_a_capture_in_global_mode, 1)
{
    struct first_use use = {job};
    mircuda_graph *graph = NULL;
    if (job_open(job, common_layer(4096, 256), MAX_TOKENS) &&
        job_begin(job, (struct trial_call){MAX_TOKENS}) &&
        job_ok(job, mircuda_device_open(mircuda_device_params(.portable = job->portable),
                                        &use.device)) &&
        job_ok(job,
               mircuda_graph_capture(job->device,
                                     mircuda_graph_params(MIRCUDA_CAPTURE_GLOBAL, job->trial.stream,
                                                          make_and_enqueue_layer, &use),
                                     &graph)))
        replay(job, graph, "replaying a layer made during the capture");
    mircuda_graph_destroy(graph);
    trial_close(&use.trial);
    mircuda_device_close(use.device);
}
