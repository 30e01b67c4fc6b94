// Every operation behind a slow producer, in graphs, on a few multiprocessors and beside a kernel
// that does not end.
#include <dlfcn.h>

#include "harness/rigs.h"
#include "jit/sleeper.h"
#include "runtime/device.h"
#include "support/gpu.h"
#include "support/watchdog.h"

typedef void call_check(struct job *job, struct rig_call *call);

// These counts take both kinds of matrix kernel, and both paths through the experts.
static void check_calls(struct job *job, call_check *check)
{
    static const int64_t token_counts[] = {1, 7, RIG_MAX_TOKENS};
    struct rig rig;
    const bool opened = rig_open(&rig, job);
    for (int i = 0; opened && i < LENGTH(token_counts); i++) {
        struct rig_call call;
        if (rig_begin(&call, &rig, token_counts[i], 0))
            check(job, &call);
        rig_end(&call);
    }
    rig_close(&rig);
}

static void run_late(struct job *job, struct rig_call *call)
{
    const struct late_operand late = {&call->inputs, &call->read_from, &call->outputs,
                                      &call->scratch, call};
    for (int captured = 0; captured < 2; captured++)
        if (job_ok(job, submit_behind_producer(job, &late, rig_enqueue, captured)))
            rig_judge(call, captured ? "captured behind a producer" : "behind a producer");
}

GPU_TEST(no_operand_is_touched_before_the_producer_ends, RIGS)
{
    check_calls(job, run_late);
}

static void run_other_work(struct job *job, const struct rig *rig)
{
    struct rig_call larger;
    rig_begin(&larger, rig, RIG_MAX_TOKENS, 1);
    rig_end(&larger);
    struct trial_case layer = common_layer(512, 512);
    layer.options.input_dtype = MIRCUDA_DTYPE_NONE;
    struct trial other;
    job_ok(job, trial_open(&other, job->device, &layer));
    trial_close(&other);
    job_ok(job, mircuda_pool_trim(job->device, 0));
}

static void replay_later(struct job *job, struct rig_call *call)
{
    mircuda_graph *graph;
    if (!job_ok(job, capture(job, rig_enqueue, call, &graph)))
        return;
    run_other_work(job, call->rig);
    bool right = job_ok(job, mircuda_graph_launch(graph)) && rig_judge(call, "in a first replay") &&
                 rig_poison(call);
    for (int i = 0; right && i < 100; i++)
        right = job_ok(job, mircuda_graph_launch(graph));
    if (right)
        rig_judge(call, "in later replays");
    mircuda_graph_destroy(graph);
}

GPU_TEST(a_graph_outlives_other_layers_and_needs_nothing_of_its_scratch, RIGS)
{
    check_calls(job, replay_later);
}

// A mircuda_graph replays only where it was captured.
static mircuda_status instantiate(const struct job *job, struct rig_call *call, void **executable)
{
    void *graph = NULL;
    TRY(CU_ON(job->device, StreamBeginCapture, job_stream(job), CU_CAPTURE_THREAD_LOCAL));
    const mircuda_status enqueued = rig_enqueue(call, job_stream(job));
    TRY(CU_ON(job->device, StreamEndCapture, job_stream(job), &graph));
    const mircuda_status status =
        enqueued ? enqueued : CU_ON(job->device, GraphInstantiateWithFlags, executable, graph, 0);
    CU_QUIETLY(job->device, GraphDestroy, graph);
    return status;
}

static void replay_on_two_streams(struct job *job, struct rig_call *first)
{
    enum { ROUNDS = 20, REPLAYS = 10 };
    struct rig_call second, *const calls[] = {first, &second};
    void *streams[] = {job_stream(job), NULL}, *graphs[2] = {0};
    bool right = rig_begin(&second, first->rig, first->tokens, 1) &&
                 job_ok(job, mircuda_stream_create(job->device, &streams[1]));
    for (int i = 0; right && i < 2; i++)
        right = job_ok(job, instantiate(job, calls[i], &graphs[i]));
    for (int round = 0; right && round < ROUNDS; round++) {
        for (int i = 0; right && i < 2 * REPLAYS; i++)
            right = job_ok(job, CU_ON(job->device, GraphLaunch, graphs[i % 2], streams[i % 2]));
        right &= job_ok(job, mircuda_stream_synchronize(job->device, streams[1]));
        for (int i = 0; right && i < 2; i++)
            right = rig_judge(calls[i], "beside another graph");
    }
    for (int i = 0; i < 2 && graphs[i]; i++)
        CU_QUIETLY(job->device, GraphExecDestroy, graphs[i]);
    mircuda_stream_destroy(job->device, streams[1]);
    rig_end(&second);
}

GPU_TEST(two_graphs_of_one_stream_replay_on_two, RIGS)
{
    check_calls(job, replay_on_two_streams);
}

// The second call is chained to the first.
static mircuda_status run_twice(struct rig_call *call, void *stream)
{
    TRY(rig_enqueue(call, stream));
    TRY(rig_enqueue(call, stream));
    return mircuda_stream_synchronize(call->rig->job->device, stream);
}

static void run_beside_sleeper(struct job *job, struct rig_call *call)
{
    struct sleeper sleeper;
    mircuda_status status = sleeper_begin(&sleeper, job->device);
    if (!status)
        status = run_twice(call, job_stream(job));
    if (job_ok(job, status) && !sleeper_sleeps(&sleeper))
        job_fail(job, "%d tokens waited for the sleeping kernel to end", (int)call->tokens);
    sleeper_end(&sleeper);
    if (!status)
        rig_judge(call, "beside a sleeping kernel");
}

// Loading or freeing in another job could wait for the sleeper.
GPU_TEST_ALONE(no_call_needs_the_multiprocessors_of_a_sleeping_kernel, RIGS)
{
    check_calls(job, run_beside_sleeper);
}

// CUdevResource
struct resource {
    _Alignas(8) char opaque[96];
    unsigned multiprocessors;
    char more[44];
};

// Green contexts came with CUDA 12.4, and their streams with 12.5.
static struct {
    cu_result (*DeviceGetDevResource)(int device, struct resource *whole, int type);
    cu_result (*DevSmResourceSplitByCount)(struct resource *parts, unsigned *count,
                                           const struct resource *whole, struct resource *rest,
                                           unsigned flags, unsigned multiprocessors);
    cu_result (*DevResourceGenerateDesc)(void **description, struct resource *parts,
                                         unsigned count);
    cu_result (*GreenCtxCreate)(void **context, void *description, int device, unsigned flags);
    cu_result (*GreenCtxStreamCreate)(void **stream, void *context, unsigned flags, int priority);
    cu_result (*GreenCtxDestroy)(void *context);
} green;
#define GREEN(function, ...) mc_driver_status("cu" #function, green.function(__VA_ARGS__))

static bool find_green_functions(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(function) (*(void **)&green.function = dlsym(driver, "cu" #function))
    return FIND(DeviceGetDevResource) && FIND(DevSmResourceSplitByCount) &&
           FIND(DevResourceGenerateDesc) && FIND(GreenCtxCreate) && FIND(GreenCtxStreamCreate) &&
           FIND(GreenCtxDestroy);
}

static void *green_stream;

static void run_confined(struct job *job, struct rig_call *call)
{
    if (job_ok(job, run_twice(call, green_stream)))
        rig_judge(call, "in a green context");
}

static void check_confined(struct job *job)
{
    check_calls(job, run_confined);
}

// The plans are still those for the whole card.
static void eight_multiprocessors_are_enough(void **state)
{
    (void)state;
    enum { MULTIPROCESSORS = 8, RESOURCE_MULTIPROCESSORS = 1, WITH_DEFAULT_STREAM = 1 };
    require_gpu();
    if (!find_green_functions())
        skip();
    mircuda_device *device;
    struct resource whole = {0}, part = {0};
    void *description, *context;
    assert_ok(mircuda_device_open(NULL, &device));
    assert_ok(GREEN(DeviceGetDevResource, device->handle, &whole, RESOURCE_MULTIPROCESSORS));
    assert_ok(
        GREEN(DevSmResourceSplitByCount, &part, &(unsigned){1}, &whole, NULL, 0, MULTIPROCESSORS));
    assert_in_range(part.multiprocessors, MULTIPROCESSORS, 2 * MULTIPROCESSORS);
    assert_ok(GREEN(DevResourceGenerateDesc, &description, &part, 1));
    assert_ok(GREEN(GreenCtxCreate, &context, description, device->handle, WITH_DEFAULT_STREAM));
    assert_ok(GREEN(GreenCtxStreamCreate, &green_stream, context, CU_STREAM_NON_BLOCKING, 0));
    run_jobs(check_confined, RIGS);
    assert_ok(CU_ON(device, StreamDestroy, green_stream));
    assert_ok(GREEN(GreenCtxDestroy, context));
    mircuda_device_close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        watched_test(no_operand_is_touched_before_the_producer_ends),
        watched_test(a_graph_outlives_other_layers_and_needs_nothing_of_its_scratch),
        watched_test(two_graphs_of_one_stream_replay_on_two),
        watched_test(no_call_needs_the_multiprocessors_of_a_sleeping_kernel),
        watched_test(eight_multiprocessors_are_enough),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
