#include "harness/launching.h"

void *job_stream(const struct job *job)
{
    return job->moe.stream ? job->moe.stream : job->trial.stream;
}

mircuda_status capture(const struct job *job, enqueue_function *enqueue, void *user,
                       mircuda_graph **graph)
{
    return mircuda_graph_capture(
        job->device,
        mircuda_graph_params(.stream = job_stream(job), .enqueue = enqueue, .user = user), graph);
}

mircuda_status submit(const struct job *job, enqueue_function *enqueue, void *user, bool captured)
{
    mircuda_graph *graph = NULL;
    mircuda_status status =
        captured ? capture(job, enqueue, user, &graph) : enqueue(user, job_stream(job));
    if (!status && captured)
        status = mircuda_graph_launch(graph);
    if (!status)
        status = mircuda_stream_synchronize(job->device, job_stream(job));
    mircuda_graph_destroy(graph);
    return status;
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
    void *user;
    enqueue_function *consume;
    struct produce_kernel kernel;
    struct produce_args args;
};

static mircuda_status enqueue_production(void *user, void *stream)
{
    const struct production *production = user;
    RETURN_IF_FAILED(produce_launch(production->kernel,
                                    mircuda_launch(.grid = {8}, .block = {256}, .stream = stream),
                                    production->args));
    return production->consume(production->user, stream);
}

mircuda_status submit_behind_producer(struct job *job, const struct late_operand *operand,
                                      enqueue_function *enqueue, bool captured)
{
    struct production production = {operand->user ? operand->user : job, enqueue};
    RETURN_IF_FAILED(produce_load(job->device,
                                  mircuda_kernel_params(.source = {"produce.cu", produce_source}),
                                  &production.kernel));
    const struct guarded *ready = operand->ready;
    struct guarded late;
    mircuda_status status = guarded_create(&late, job->device, job_stream(job), ready->dtype,
                                           ready->rows, ready->columns, (struct placement){0});
    if (!status)
        status = guarded_upload(&late);
    *operand->argument = late.data;
    production.args = (struct produce_args){
        .to = late.data,
        .from = ready->data,
        .output = operand->output->data,
        .scratch = operand->scratch->data,
        .bytes = ready->rows * guarded_row_bytes(ready),
        .output_bytes = operand->output->rows * guarded_row_bytes(operand->output),
        .scratch_bytes = operand->scratch->columns,
    };
    if (!status)
        status = submit(job, enqueue_production, &production, captured);
    *operand->argument = ready->data;
    guarded_destroy(&late);
    return status;
}
