// Eight threads share the kernel cases' operations and weights, on both devices. Each has a stream
// and results of its own, and a foreign stream keeps the GPU busy beside them.
//
// MIRCUDA_TEST_CALLS is the least number of calls. Memory is measured for the whole GPU, so nothing
// else may run on it.
#include <inttypes.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

#include "harness/kernel_cases.h"
#include "harness/random_cases.h"
#include "harness/sweep.h"

// A round makes every call once, and then compares and spoils all results. A turn is one eager
// round and its replays.
enum { THREADS = 8, CALLS = 2 * KERNEL_CASES, TURN_ROUNDS = 4, WARM_UP_TURNS = 16 };
enum { DEFAULT_CALLS = 20000, TURN_SECONDS = 60 };

static struct call {
    struct job job;                    // outlives the pool's
    mircuda_buffer *spoiled[OPERANDS]; // what it writes, as it was before the first launch
} calls[CALLS];

static struct worker {
    void *stream;
    struct binding bindings[CALLS];
    mircuda_buffer *results[CALLS * OPERANDS];
    struct span spans[CALLS * OPERANDS];
    int owners[CALLS * OPERANDS], span_count, index;
    struct sweep sweep;
    int64_t turns, rounds;
    struct trial_verdict verdict;
} workers[THREADS];

static mircuda_device *gpu;
static atomic_bool soaking;

static void prepare_call(struct job *pooled)
{
    struct call *call = &calls[2 * pooled->index + pooled->portable];
    struct job *job = &call->job;
    const struct op_case asked = kernel_case(pooled->index);
    *job = *pooled;
    bool ready = job_open_op(job, asked) && job_begin(job, (struct trial_call){asked.max_tokens});
    for (int i = 0; ready && i < OPERANDS; i++) {
        const struct guarded *array = op_array(job, i);
        if (job->operands[i].role >= UPDATED)
            ready =
                job_ok(job, mircuda_buffer_create(job->device,
                                                  mircuda_buffer_params(MIRCUDA_U8, array->bytes,
                                                                        .from = array->mirror),
                                                  &call->spoiled[i]));
    }
    if (ready && job_launch(job))
        job_judge(job);
}

// The results are compared, canaries included, with those that the reference has accepted.
static void add_result(struct worker *worker, int owner, int index)
{
    const struct operand *operand = &calls[owner].job.operands[index];
    const struct guarded *array = operand->array;
    mircuda_buffer **result = &worker->results[worker->span_count];
    assert_ok(mircuda_buffer_create(
        gpu, mircuda_buffer_params(MIRCUDA_U8, array->bytes, worker->stream), result));
    char *data = mircuda_buffer_data(*result);
    struct span span = {data, NULL, mircuda_buffer_data(calls[owner].spoiled[index]), array->bytes,
                        array->bytes};
    assert_ok(sweep_once(gpu, worker->stream, &span));
    span.expected = operand->role == SCRATCH ? NULL : mircuda_buffer_data(array->buffer);
    span.visits = 0;
    worker->bindings[owner].at[index] = data + array->first_byte;
    worker->owners[worker->span_count] = owner;
    worker->spans[worker->span_count++] = span;
}

static void prepare_worker(struct worker *worker)
{
    assert_ok(mircuda_stream_create(gpu, &worker->stream));
    for (int owner = 0; owner < CALLS; owner++) {
        worker->bindings[owner] = op_binding(&calls[owner].job);
        worker->bindings[owner].stream = worker->stream;
        for (int i = 0; i < OPERANDS; i++)
            if (calls[owner].spoiled[i])
                add_result(worker, owner, i);
    }
    assert_ok(sweep_open(&worker->sweep, gpu, worker->stream, worker->spans, worker->span_count));
}

// Nothing stands between the calls, so each is chained to another operation. Workers start at
// different ones.
static mircuda_status enqueue_round(void *user, void *stream)
{
    (void)stream;
    const struct worker *worker = user;
    for (int i = 0; i < CALLS; i++) {
        const int which = (i + worker->index * CALLS / THREADS) % CALLS;
        RETURN_IF_FAILED(op_launch(&calls[which].job, &worker->bindings[which]));
    }
    return sweep_launch(&worker->sweep);
}

static mircuda_status take_turn(struct worker *worker, mircuda_graph *graph)
{
    RETURN_IF_FAILED(enqueue_round(worker, worker->stream));
    for (int round = 1; round < TURN_ROUNDS; round++)
        RETURN_IF_FAILED(mircuda_graph_launch(graph));
    worker->rounds += TURN_ROUNDS;
    RETURN_IF_FAILED(mircuda_stream_synchronize(gpu, worker->stream));
    alarm(TURN_SECONDS);
    return MIRCUDA_OK;
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    mircuda_graph *graph = NULL;
    mircuda_status status = mircuda_graph_capture(
        gpu,
        mircuda_graph_params(.stream = worker->stream, .enqueue = enqueue_round, .user = worker),
        &graph);
    for (int64_t turn = 0; turn < worker->turns && !status; turn++)
        status = take_turn(worker, graph);
    worker->verdict = status ? trial_failure(status) : (struct trial_verdict){true};
    mircuda_graph_destroy(graph);
    return NULL;
}

MIRCUDA_EXPORT(occupy, long long cycles;)
static const char occupy_source[] =
    "extern \"C\" __global__ void occupy(occupy_args args) {\n"
    "    for (const long long start = clock64(); clock64() - start < args.cycles;) {}\n"
    "}\n";

static struct {
    struct occupy_kernel kernel;
    void *stream;
    int64_t launches;
    struct trial_verdict verdict;
} foreigner;

// Its blocks hold a few multiprocessors for long and, now and then, all of them for a moment.
static void *keep_busy(void *unused)
{
    const struct mircuda_device_info *info = mircuda_device_get_info(gpu);
    mircuda_status status = MIRCUDA_OK;
    while (soaking && !status) {
        const bool everywhere = ++foreigner.launches % 8 == 0;
        status = occupy_launch(
            foreigner.kernel,
            mircuda_launch(.grid = {howmany(info->multiprocessors, everywhere ? 1 : 8)},
                           .block = {128}, .shared_bytes = info->shared_bytes,
                           .stream = foreigner.stream),
            (struct occupy_args){everywhere ? 20000 : 400000});
        if (!status && everywhere)
            status = mircuda_stream_synchronize(gpu, foreigner.stream);
    }
    foreigner.verdict = status ? trial_failure(status) : (struct trial_verdict){true};
    return unused;
}

static void soak(int64_t turns)
{
    pthread_t threads[THREADS], foreign_thread;
    signal(SIGALRM, bail_out);
    alarm(TURN_SECONDS);
    soaking = true;
    assert_int_equal(pthread_create(&foreign_thread, NULL, keep_busy, NULL), 0);
    for (int i = 0; i < THREADS; i++) {
        workers[i].turns = turns;
        assert_int_equal(pthread_create(&threads[i], NULL, work, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    soaking = false;
    pthread_join(foreign_thread, NULL);
    assert_ok(mircuda_stream_synchronize(gpu, foreigner.stream));
    alarm(0);
    for (int i = 0; i <= THREADS; i++) {
        const struct trial_verdict *verdict =
            i < THREADS ? &workers[i].verdict : &foreigner.verdict;
        if (!verdict->passed)
            stop_test("thread %d: %s", i, verdict->text);
    }
}

static int count_changed_results(struct worker *worker)
{
    assert_ok(sweep_read(&worker->sweep, worker->spans));
    int changed = 0;
    for (int i = 0; i < worker->span_count; i++) {
        const struct span *span = &worker->spans[i];
        if (!span->differences && (int64_t)span->visits == worker->rounds)
            continue;
        job_fail(&calls[worker->owners[i]].job,
                 "thread %d: %llu bytes differed in %llu comparisons of %" PRId64 " calls",
                 worker->index, span->differences, span->visits, worker->rounds);
        changed++;
    }
    return changed;
}

enum meter { HEAP, RESIDENT, GPU, METERS };

static void measure(int64_t bytes[METERS])
{
    const struct mallinfo2 heap = mallinfo2();
    bytes[HEAP] = (int64_t)(heap.uordblks + heap.hblkhd);
    char line[256] = "", *second;
    FILE *file = fopen("/proc/self/statm", "r");
    if (!file || !fgets(line, sizeof line, file) || fclose(file))
        stop_test("cannot read /proc/self/statm");
    (void)strtoll(line, &second, 10);
    bytes[RESIDENT] = strtoll(second, NULL, 10) * sysconf(_SC_PAGESIZE);
    assert_ok(mircuda_device_free_bytes(gpu, &bytes[GPU]));
    bytes[GPU] = mircuda_device_get_info(gpu)->total_bytes - bytes[GPU];
}

static void every_call_gives_the_same_bits_and_memory_stays_level(void **state)
{
    (void)state;
    run_jobs(prepare_call, KERNEL_CASES);
    gpu = calls[0].job.device;
    for (int i = 0; i < THREADS; i++) {
        workers[i].index = i;
        prepare_worker(&workers[i]);
    }
    assert_ok(mircuda_stream_create(gpu, &foreigner.stream));
    assert_ok(occupy_load(gpu, mircuda_kernel_params(.source = {"occupy.cu", occupy_source}),
                          &foreigner.kernel));

    // The driver sizes its queues and graph memory as they are first used.
    int64_t before[METERS], after[METERS];
    soak(WARM_UP_TURNS);
    soak(WARM_UP_TURNS);
    measure(before);
    const int64_t wanted = MAX(test_setting("MIRCUDA_TEST_CALLS", DEFAULT_CALLS), 1);
    soak(howmany(wanted, THREADS * TURN_ROUNDS * CALLS));
    measure(after);

    int changed = 0;
    for (int i = 0; i < THREADS; i++)
        changed += count_changed_results(&workers[i]);
    printf("# %" PRId64 " calls, one in %d eager, beside %" PRId64 " foreign kernels; %d results"
           " changed\n",
           workers[0].rounds * THREADS * CALLS, TURN_ROUNDS, foreigner.launches, changed);
    printf("# growth in bytes: heap %" PRId64 ", resident %" PRId64 ", GPU %" PRId64 "\n",
           after[HEAP] - before[HEAP], after[RESIDENT] - before[RESIDENT],
           after[GPU] - before[GPU]);
    assert_int_equal(changed, 0);

    // In a million calls, the smallest allocation in each eager one would add 8 MB to the heap.
    static const int64_t noise[METERS] = {[HEAP] = 2 << 20, [RESIDENT] = 16 << 20, [GPU] = 2 << 20};
    for (enum meter meter = 0; meter < METERS; meter++)
        assert_true(after[meter] - before[meter] <= noise[meter]);
}

static int release_all(void **state)
{
    for (struct worker *worker = workers; worker < workers + THREADS && worker->stream; worker++) {
        sweep_close(&worker->sweep);
        for (int i = 0; i < LENGTH(worker->results); i++)
            mircuda_buffer_release(worker->results[i]);
        mircuda_stream_destroy(gpu, worker->stream);
    }
    if (foreigner.stream)
        mircuda_stream_destroy(gpu, foreigner.stream);
    for (struct call *call = calls; call < calls + CALLS; call++) {
        for (int i = 0; i < OPERANDS; i++)
            mircuda_buffer_release(call->spoiled[i]);
        op_close(&call->job);
    }
    return close_devices(state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_call_gives_the_same_bits_and_memory_stays_level)};
    return cmocka_run_group_tests(tests, NULL, release_all);
}
