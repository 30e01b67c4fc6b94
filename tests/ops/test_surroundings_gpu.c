// Every operation behind a slow producer, in graphs, on a few multiprocessors and beside a kernel
// that does not end. Other tests hold the operations against the reference. These ask only for the
// bits of an undisturbed call.
#include <math.h>

#include "harness/kernel_cases.h"
#include "harness/launching.h"
#include "jit/sleeper.h"
#include "runtime/device.h"
#include "support/gpu.h"
#include "tune/green_context.h"

// Poison, which is NaN or -1, would otherwise pass for the right answer.
static bool is_written(const struct job *job)
{
    for (int i = 0; i < OPERANDS; i++) {
        const struct guarded *array = op_array(job, i);
        for (int64_t at = 0; job->operands[i].role == WRITTEN && at < array->rows * array->columns;
             at++) {
            const double value = op_load(job, i, 0, at);
            if (!isfinite(value) || (array->dtype == MIRCUDA_I32 && value < 0))
                return false;
        }
    }
    return true;
}

// Runs the call undisturbed, keeps its results, and poisons those and the scratch again.
static bool begin(struct job *job, int64_t tokens, uint64_t seed)
{
    job->when = "undisturbed";
    return job_begin(job, (struct trial_call){tokens, seed}) && job_launch(job) && job_keep(job) &&
           job_expect(job, is_written(job), "left poison or NaN") && job_upload(job);
}

static void check_calls(struct job *job, void (*check)(struct job *job), const char *when)
{
    static const int64_t token_counts[] = {1, 7, OPERATION_TOKENS};
    if (!job_open_op(job, operation_case(job->index)))
        return;
    for (int i = 0; i < LENGTH(token_counts); i++)
        if (begin(job, token_counts[i], 0)) {
            job->when = when;
            check(job);
        }
}

static void run_late(struct job *job)
{
    for (int captured = 0; captured < 2; captured++)
        if (job_run_behind_producer(job, ~0U, captured))
            job_same_bits(job);
}

WATCHED_GPU_TEST(no_operand_is_touched_before_the_producer_ends, OPERATION_CASES)
{
    check_calls(job, run_late, NULL);
}

static void run_other_work(struct job *job)
{
    struct job *larger = op_spawn(job, true), *other = op_spawn(job, false);
    begin(larger, OPERATION_TOKENS, 1);
    op_close(larger);
    job_open_op(other, of_type(MIRCUDA_DTYPE_NONE, matrix_op_case(&linear_op, 0, 512, 512)));
    op_close(other);
    job_ok(job, mircuda_pool_trim(job->device, 0));
}

static void replay_later(struct job *job)
{
    mircuda_graph *graph;
    if (!job_capture(job, enqueue_call, &graph))
        return;
    run_other_work(job);
    if (job_replay(job, graph, 1) && job_same_bits(job)) {
        job->when = "in later replays";
        if (job_upload(job) && job_replay(job, graph, 100))
            job_same_bits(job);
    }
    mircuda_graph_destroy(graph);
}

WATCHED_GPU_TEST(a_graph_outlives_other_layers_and_needs_nothing_of_its_scratch, OPERATION_CASES)
{
    check_calls(job, replay_later, "in a first replay");
}

// A mircuda_graph replays only where it was captured.
static mircuda_status instantiate(struct job *job, void **executable)
{
    void *graph = NULL;
    TRY(CU_ON(job->device, StreamBeginCapture, job->stream, CU_CAPTURE_THREAD_LOCAL));
    const mircuda_status enqueued = enqueue_call(job, job->stream);
    TRY(CU_ON(job->device, StreamEndCapture, job->stream, &graph));
    const mircuda_status status =
        enqueued ? enqueued : CU_ON(job->device, GraphInstantiateWithFlags, executable, graph, 0);
    CU_QUIETLY(job->device, GraphDestroy, graph);
    return status;
}

static void replay_on_two_streams(struct job *job)
{
    enum { ROUNDS = 20, REPLAYS = 10 };
    struct job *const calls[] = {job, op_spawn(job, true)};
    void *streams[] = {job->stream, NULL}, *graphs[2] = {0};
    bool right = begin(calls[1], job->call.tokens, 1) &&
                 job_ok(job, mircuda_stream_create(job->device, &streams[1]));
    calls[1]->when = job->when;
    for (int i = 0; right && i < 2; i++)
        right = job_ok(job, instantiate(calls[i], &graphs[i]));
    for (int round = 0; right && round < ROUNDS; round++) {
        for (int i = 0; right && i < 2 * REPLAYS; i++)
            right = job_ok(job, CU_ON(job->device, GraphLaunch, graphs[i % 2], streams[i % 2]));
        right &= job_ok(job, mircuda_stream_synchronize(job->device, streams[1]));
        right = right && job_same_bits(calls[0]) && job_same_bits(calls[1]);
    }
    for (int i = 0; i < 2 && graphs[i]; i++)
        CU_QUIETLY(job->device, GraphExecDestroy, graphs[i]);
    mircuda_stream_destroy(job->device, streams[1]);
}

WATCHED_GPU_TEST(two_graphs_of_one_stream_replay_on_two, OPERATION_CASES)
{
    check_calls(job, replay_on_two_streams, "beside another graph");
}

// The second call is chained to the first.
static mircuda_status run_twice(struct job *job, void *stream)
{
    TRY(enqueue_call(job, stream));
    TRY(enqueue_call(job, stream));
    return mircuda_stream_synchronize(job->device, stream);
}

static void run_beside_sleeper(struct job *job)
{
    struct sleeper sleeper;
    mircuda_status status = sleeper_begin(&sleeper, job->device);
    if (!status)
        status = run_twice(job, job->stream);
    if (job_ok(job, status))
        job_expect(job, sleeper_sleeps(&sleeper), "waited for that kernel to end");
    sleeper_end(&sleeper);
    if (!status)
        job_same_bits(job);
}

// Loading or freeing in another job could wait for the sleeper.
GPU_TEST_BY(run_jobs_alone, watched_test, no_call_needs_the_multiprocessors_of_a_sleeping_kernel,
            OPERATION_CASES)
{
    check_calls(job, run_beside_sleeper, "beside a sleeping kernel");
}

static struct green_context green;

// Attention splits its positions over fewer blocks there, which can change the last bit.
static void run_confined(struct job *job)
{
    if (job_ok(job, run_twice(job, green.stream)))
        (job->asked.kind == &attention_op ? job_judge : job_same_bits)(job);
}

// The plans are still those for the whole card.
static void run_jobs_in_green_context(void (*body)(struct job *job), int count)
{
    enum { MULTIPROCESSORS = 8 };
    require_gpu();
    if (!has_green_contexts())
        skip();
    mircuda_device *device;
    assert_ok(mircuda_device_open(NULL, &device));
    assert_ok(green_context_open(&green, device, MULTIPROCESSORS, true));
    assert_in_range(green.multiprocessors, MULTIPROCESSORS, 2 * MULTIPROCESSORS);
    run_jobs(body, count);
    green_context_close(&green);
    mircuda_device_close(device);
}

GPU_TEST_BY(run_jobs_in_green_context, watched_test, eight_multiprocessors_are_enough,
            OPERATION_CASES)
{
    check_calls(job, run_confined, "in a green context");
}
