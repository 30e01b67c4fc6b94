// Calls among other work: dependent launches, graphs, and several streams.
#include <inttypes.h>

#include "ops/jobs.h"

enum { MAX_TOKENS = 100 };
static const int64_t token_counts[] = {1, 16, MAX_TOKENS};

typedef mircuda_status enqueue_function(void *user, void *stream);

static mircuda_status capture(const struct job *job, enqueue_function *enqueue, void *user,
                              mircuda_graph **graph)
{
    return mircuda_graph_capture(
        job->device,
        mircuda_graph_params(.stream = job->trial.stream, .enqueue = enqueue, .user = user), graph);
}

static mircuda_status submit(const struct job *job, enqueue_function *enqueue, void *user,
                             bool captured)
{
    mircuda_graph *graph = NULL;
    mircuda_status status =
        captured ? capture(job, enqueue, user, &graph) : enqueue(user, job->trial.stream);
    if (!status && captured)
        status = mircuda_graph_launch(graph);
    if (!status)
        status = mircuda_stream_synchronize(job->device, job->trial.stream);
    mircuda_graph_destroy(graph);
    return status;
}

static mircuda_status enqueue_layer(void *user, void *stream)
{
    (void)stream;
    const struct job *job = user;
    return mircuda_linear_run(job->trial.linear, &job->run.call);
}

// Lets the next kernel start at once, and only a millisecond later writes what that one reads. It
// also poisons what that one writes, which would undo a store made too early.
MIRCUDA_EXPORT(produce, char *to; const char *from; char *output; char *scratch; long long bytes;
               long long output_bytes; long long scratch_bytes;)
static const char produce_source[] =
    "extern \"C\" __global__ void produce(produce_args args) {\n"
    "#if MIRCUDA_ARCH >= 90\n"
    "    asm volatile(\"griddepcontrol.launch_dependents;\");\n"
    "#endif\n"
    "    for (const long long start = clock64(); clock64() - start < 2000000;)\n"
    "        asm volatile(\"nanosleep.u32 1000;\" ::: \"memory\");\n"
    "    const int first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;\n"
    "    for (int i = first; i < args.bytes; i += step) args.to[i] = args.from[i];\n"
    "    for (int i = first; i < args.output_bytes; i += step) args.output[i] = -1;\n"
    "    for (int i = first; i < args.scratch_bytes; i += step) args.scratch[i] = -1;\n"
    "}\n";

struct production {
    struct job *job;
    struct produce_kernel kernel;
    struct produce_args args;
};

static mircuda_status enqueue_production(void *user, void *stream)
{
    const struct production *production = user;
    RETURN_IF_FAILED(produce_launch(production->kernel,
                                    mircuda_launch(.grid = {8}, .block = {256}, .stream = stream),
                                    production->args));
    return enqueue_layer(production->job, stream);
}

enum operand { INPUT, RESIDUAL, NORM_WEIGHT };

// The layer reads the operand from `late`, which holds NaN until the producer fills it.
static mircuda_status run_behind_producer(struct job *job, enum operand operand, bool captured,
                                          struct guarded *late)
{
    struct production production = {job};
    RETURN_IF_FAILED(produce_load(job->device,
                                  mircuda_kernel_params(.source = {"produce.cu", produce_source}),
                                  &production.kernel));
    struct trial_run *run = &job->run;
    const struct guarded *ready =
        (const struct guarded *[]){&run->input, &run->residual, &run->norm_weight}[operand];
    RETURN_IF_FAILED(guarded_create(late, job->device, job->trial.stream, ready->dtype, ready->rows,
                                    ready->columns, (struct placement){0}));
    RETURN_IF_FAILED(guarded_upload(late));
    *(const void **[]){&run->call.input, &run->call.residual, &run->call.norm_weight}[operand] =
        late->data;
    production.args = (struct produce_args){
        .to = late->data,
        .from = ready->data,
        .output = run->output.data,
        .scratch = run->scratch.data,
        .bytes = ready->rows * guarded_row_bytes(ready),
        .output_bytes = run->output.rows * guarded_row_bytes(&run->output),
        .scratch_bytes = run->call.scratch_bytes,
    };
    return submit(job, enqueue_production, &production, captured);
}

static const struct late_case {
    const char *name;
    enum operand operand;
    bool fused;
    enum random_order order;
} late_cases[] = {
    {"input", INPUT},
    {"input", INPUT, .order = ORDER_SHUFFLED},
    {"input", INPUT, true},
    {"residual", RESIDUAL, true},
    {"norm weight", NORM_WEIGHT, true},
};

GPU_TEST(nothing_is_read_or_written_before_the_producer_ends, LENGTH(late_cases))
{
    const struct late_case *chosen = &late_cases[job->index];
    struct trial_case layer = common_layer(2048, 512);
    layer.recipes[0].order = chosen->order;
    layer.options.rms_norm = layer.options.residual = chosen->fused;
    if (!job_open(job, layer, MAX_TOKENS))
        return;
    for (int i = 0; i < 2 * LENGTH(token_counts); i++) {
        const bool captured = i % 2;
        struct guarded late = {0};
        if (job_begin(job, (struct trial_call){token_counts[i / 2], .seed = i}) &&
            job_ok(job, run_behind_producer(job, chosen->operand, captured, &late))) {
            const struct trial_verdict verdict = trial_judge(&job->trial, &job->run);
            if (!verdict.passed)
                job_fail(job, "late %s, %s: %s", chosen->name, captured ? "captured" : "eager",
                         verdict.text);
        }
        guarded_destroy(&late);
    }
}

struct chain {
    struct job *job;
    bool waits;
};

// A square layer reads its own output, so each call overwrites what the one before it reads.
static mircuda_status enqueue_chain(void *user, void *stream)
{
    const struct chain *chain = user;
    const struct job *job = chain->job;
    struct mircuda_linear_call call = job->run.call;
    void *const buffers[] = {job->run.input.data, job->run.output.data};
    for (int i = 0; i < 9; i++) {
        call.input = buffers[i % 2];
        call.output = buffers[1 - i % 2];
        RETURN_IF_FAILED(mircuda_linear_run(job->trial.linear, &call));
        if (chain->waits)
            RETURN_IF_FAILED(mircuda_stream_synchronize(job->device, stream));
    }
    return MIRCUDA_OK;
}

static bool run_chain(struct job *job, bool waits)
{
    return job_begin(job, (struct trial_call){token_counts[job->index / 2]}) &&
           job_ok(job, submit(job, enqueue_chain, &(struct chain){job, waits}, !waits)) &&
           job_ok(job, guarded_download(&job->run.output));
}

GPU_TEST(chained_layers_give_the_bits_of_separate_ones, 2 * LENGTH(token_counts))
{
    struct trial_case layer = common_layer(2048, 2048);
    layer.recipes[0].order = job->index % 2 ? ORDER_SHUFFLED : ORDER_NONE;
    if (!job_open(job, layer, MAX_TOKENS) || !run_chain(job, true))
        return;
    struct trial_run separate = job_take_run(job);
    if (run_chain(job, false) &&
        memcmp(separate.output.mirror, job->run.output.mirror, separate.output.bytes) != 0)
        job_fail(job, "a chain of calls gave other bits than calls with waits between them");
    trial_end(&separate);
}

static bool replay(struct job *job, mircuda_graph *graph, const char *when)
{
    bool launched = job_ok(job, trial_poison(&job->run));
    for (int i = 0; launched && i < 20; i++)
        launched = job_ok(job, mircuda_graph_launch(graph));
    if (!launched)
        return false;
    const struct trial_verdict verdict = trial_judge(&job->trial, &job->run);
    if (!verdict.passed)
        job_fail(job, "replay %s: %s", when, verdict.text);
    return verdict.passed;
}

// A larger call, another layer's life, and new values in the graph's own weights.
static bool disturb(struct job *job)
{
    struct trial *trial = &job->trial;
    if (!job_passed(job, trial_check(trial, &(struct trial_call){MAX_TOKENS})))
        return false;
    struct trial other;
    const bool opened = job_ok(job, trial_open(&other, job->device, &job->layer));
    trial_close(&other);

    struct random_recipe recipe = job->layer.recipes[0];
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
        !job_ok(job, capture(job, enqueue_layer, job, &graph)))
        return;
    if (replay(job, graph, "of a first call") && disturb(job))
        replay(job, graph, "after repacking");
    mircuda_graph_destroy(graph);
}

GPU_TEST(two_streams_share_weights_and_operation, LENGTH(token_counts))
{
    const int64_t tokens = token_counts[job->index];
    if (!job_open(job, common_layer(8192, 128), MAX_TOKENS) ||
        !job_begin(job, (struct trial_call){tokens}))
        return;
    struct trial beside = job->trial;
    if (!job_ok(job, mircuda_stream_create(job->device, &beside.stream)))
        return;
    struct trial_run run;
    bool running = job_ok(job, trial_begin(&beside, &(struct trial_call){tokens, .seed = 1}, &run));
    for (int i = 0; running && i < 1000; i++)
        running = job_launch(job) && job_ok(job, mircuda_linear_run(beside.linear, &run.call));
    if (running) {
        job_judge(job);
        job_passed(job, trial_judge(&beside, &run));
    }
    trial_end(&run);
    mircuda_stream_destroy(job->device, beside.stream);
}

GPU_TEST(no_token_count_needs_another_kernel, 1)
{
    // Other jobs would move a shared device's counters.
    if (!job_ok(job, mircuda_device_open(mircuda_device_params(.portable = job->portable),
                                         &job->device)))
        return;
    struct mircuda_jit_counters before, after;
    if (job_open(job, common_layer(1024, 1024), MAX_TOKENS) &&
        job_ok(job, mircuda_jit_get_counters(job->device, &before)) &&
        job_begin(job, (struct trial_call){MAX_TOKENS})) {
        bool running = true;
        for (job->run.call.tokens = 1; running && job->run.call.tokens <= MAX_TOKENS;
             job->run.call.tokens++)
            running = job_launch(job);
        if (running && job_judge(job) &&
            job_ok(job, mircuda_jit_get_counters(job->device, &after)) &&
            after.hits + after.misses != before.hits + before.misses)
            job_fail(job, "running looked up %" PRId64 " kernels",
                     after.hits + after.misses - before.hits - before.misses);
    }
    mircuda_device_close(job->device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_is_read_or_written_before_the_producer_ends),
        cmocka_unit_test(chained_layers_give_the_bits_of_separate_ones),
        cmocka_unit_test(a_graph_survives_other_work_and_repacking),
        cmocka_unit_test(two_streams_share_weights_and_operation),
        cmocka_unit_test(no_token_count_needs_another_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
