#include "harness/launching.h"

mircuda_status enqueue_call(void *job, void *stream)
{
    struct binding binding = op_binding(job);
    binding.stream = stream;
    return op_launch(job, &binding);
}

static mircuda_status capture(const struct job *job, enqueue_function *enqueue, void *user,
                              mircuda_graph **graph)
{
    return mircuda_graph_capture(
        job->device, mircuda_graph_params(.stream = job->stream, .enqueue = enqueue, .user = user),
        graph);
}

bool job_capture(struct job *job, enqueue_function *enqueue, mircuda_graph **graph)
{
    return job_ok(job, capture(job, enqueue, job, graph));
}

bool job_replay(struct job *job, mircuda_graph *graph, int times)
{
    bool launched = true;
    for (int i = 0; launched && i < times; i++)
        launched = job_ok(job, mircuda_graph_launch(graph));
    return launched;
}

// Directly or through a graph. It waits for the work.
static bool submit(const struct job *job, enqueue_function *enqueue, void *user, bool captured)
{
    mircuda_graph *graph = NULL;
    mircuda_status status =
        captured ? capture(job, enqueue, user, &graph) : enqueue(user, job->stream);
    if (!status && captured)
        status = mircuda_graph_launch(graph);
    if (!status)
        status = mircuda_stream_synchronize(job->device, job->stream);
    mircuda_graph_destroy(graph);
    return job_ok(job, status);
}

// Lets the next kernel start at once, and only a millisecond later writes what that one reads. It
// also poisons what that one writes, which would undo a store made too early.
_Static_assert(OPERANDS <= 32, "the kernel takes that many arrays");
MIRCUDA_EXPORT(produce, char *to[32]; const char *from[32]; long long bytes[32];)
static const char produce_source[] =
    "extern \"C\" __global__ void produce(produce_args args) {\n"
    "#if MIRCUDA_ARCH >= 90\n"
    "    asm volatile(\"griddepcontrol.launch_dependents;\");\n"
    "#endif\n"
    "    for (const long long start = clock64(); clock64() - start < 2000000;)\n"
    "        asm volatile(\"nanosleep.u32 1000;\" ::: \"memory\");\n"
    "    const int first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;\n"
    "#pragma unroll\n"
    "    for (int a = 0; a < 32; a++)\n"
    "        for (int i = first; i < args.bytes[a]; i += step)\n"
    "            args.to[a][i] = args.from[a] ? args.from[a][i] : -1;\n"
    "}\n";

struct production {
    const struct job *job;
    struct binding binding;
    struct produce_kernel kernel;
    struct produce_args args;
};

static mircuda_status enqueue_production(void *user, void *stream)
{
    const struct production *production = user;
    RETURN_IF_FAILED(produce_launch(production->kernel,
                                    mircuda_launch(.grid = {8}, .block = {256}, .stream = stream),
                                    production->args));
    return op_launch(production->job, &production->binding);
}

bool job_run_behind_producer(struct job *job, unsigned late, bool captured)
{
    job->when = captured ? "captured behind a producer" : "behind a producer";
    struct production production = {job, op_binding(job)};
    struct guarded copies[OPERANDS] = {0};
    bool right =
        job_upload(job) &&
        job_ok(job, produce_load(job->device,
                                 mircuda_kernel_params(.source = {"produce.cu", produce_source}),
                                 &production.kernel));
    for (int i = 0; right && i < OPERANDS; i++) {
        const struct operand *operand = &job->operands[i];
        const size_t bytes = operand_bytes(operand);
        if (operand->role < WRITTEN) {
            if (!bytes || !(late >> i & 1))
                continue;
            right = job_ok(
                job, upload_poison(&copies[i], job->device, job->stream, MIRCUDA_U8, 1, bytes));
            production.args.from[i] = operand->array->data;
            production.binding.at[i] = copies[i].data;
        }
        production.args.to[i] = production.binding.at[i];
        production.args.bytes[i] = bytes;
    }
    right = right && submit(job, enqueue_production, &production, captured);
    for (int i = 0; i < OPERANDS; i++)
        guarded_destroy(&copies[i]);
    return right;
}

struct chain {
    const struct job *job;
    int calls;
    bool waits;
};

static mircuda_status enqueue_chain(void *user, void *stream)
{
    const struct chain *chain = user;
    struct binding binding = op_binding(chain->job);
    void *const buffers[] = {binding.at[OP_INPUT], binding.at[OP_OUTPUT]};
    for (int i = 0; i < chain->calls; i++) {
        binding.at[OP_INPUT] = buffers[i % 2];
        binding.at[OP_OUTPUT] = buffers[1 - i % 2];
        RETURN_IF_FAILED(op_launch(chain->job, &binding));
        if (chain->waits)
            RETURN_IF_FAILED(mircuda_stream_synchronize(chain->job->device, stream));
    }
    return MIRCUDA_OK;
}

void job_check_chain(struct job *job, int calls)
{
    job->when = "in a chain";
    if (submit(job, enqueue_chain, &(struct chain){job, calls, .waits = true}, false) &&
        job_keep(job) && job_upload(job) &&
        submit(job, enqueue_chain, &(struct chain){job, calls}, true))
        job_same_bits(job);
}

struct job *job_begin_beside(struct job *job)
{
    struct job *beside = op_spawn(job, true);
    if (!job_ok(job, mircuda_stream_create(job->device, &beside->own_stream)))
        return NULL;
    beside->stream = beside->trial.stream = beside->moe.stream = beside->own_stream;
    return job_begin_moe(beside, (struct moe_call){job->call.tokens, .seed = 1}) ? beside : NULL;
}

void job_check_two_streams(struct job *job, int rounds)
{
    struct job *beside = job_begin_beside(job);
    bool running = beside;
    for (int i = 0; running && i < rounds; i++)
        running = job_launch(job) && job_launch(beside);
    if (running) {
        job_judge(job);
        job_judge(beside);
    }
}
