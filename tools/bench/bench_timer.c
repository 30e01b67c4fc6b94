// The stopwatch and the floor.
#include <math.h>

#include "bench/bench.h"
#include "command/command.h"

static const double launch_us = 2;

mircuda_status bench_gpu_open(struct bench_gpu *gpu)
{
    *gpu = (struct bench_gpu){0};
    for (int mode = 0; mode < BENCH_MODES; mode++)
        RETURN_IF_FAILED(mircuda_device_open(mircuda_device_params(.no_chaining = mode == PLAIN),
                                             &gpu->devices[mode]));
    return bench_open_stream(gpu);
}

void bench_gpu_close(struct bench_gpu *gpu)
{
    bench_close_stream(gpu);
    for (int mode = 0; mode < BENCH_MODES; mode++)
        mircuda_device_close(gpu->devices[mode]);
}

double bench_source_bytes(const struct mircuda_weights_params *source)
{
    size_t bytes = 0;
    for (int i = 0; i < MIRCUDA_MAX_JOINED && source->matrices[i]; i++)
        bytes += reference_matrix_bytes(source->matrices[i]);
    return (double)bytes;
}

double bench_expert_bytes(const struct mircuda_expert *expert)
{
    return (double)(reference_matrix_bytes(&expert->gate) + reference_matrix_bytes(&expert->up) +
                    reference_matrix_bytes(&expert->down));
}

// An H100 streams 3.2 of its nominal 3.35 TB/s and sustains 850 TFLOP/s on 132 multiprocessors.
// The rates of other architectures are scaled from their data sheets.
double bench_floor_us(const struct bench_gpu *gpu, double bytes, double operations)
{
    const struct mircuda_device_info *info = mircuda_device_get_info(gpu->devices[PLAIN]);
    const int architecture = info->architecture;
    const double relative = architecture / 10 == 10 ? 2
                            : architecture == 90    ? 1
                            : architecture == 80    ? 0.39
                                                    : 0.3;
    const double operations_per_us = 850e6 / 132 * relative * info->multiprocessors;
    return fmax(bytes / (0.955e-6 * (double)info->bytes_per_second),
                operations / operations_per_us);
}

struct capture {
    const struct bench_work *work;
    int calls;
};

static mircuda_status enqueue_calls(void *user, void *stream)
{
    (void)stream;
    const struct capture *capture = user;
    for (int call = 0; call < capture->calls; call++)
        RETURN_IF_FAILED(capture->work->enqueue(capture->work->user, call));
    return MIRCUDA_OK;
}

mircuda_status bench_replay(const struct bench_gpu *gpu, const struct bench_work *work,
                            double least_us, int replays, double *us)
{
    const double lap_us = work->copies * (work->floor_us + launch_us);
    struct capture capture = {work, work->blocks ? 1 : work->copies * (int)ceil(least_us / lap_us)};
    mircuda_graph *graph;
    RETURN_IF_FAILED(mircuda_graph_capture(
        gpu->devices[PLAIN],
        mircuda_graph_params(.stream = gpu->stream, .enqueue = enqueue_calls, .user = &capture),
        &graph));
    float median_ms = 0;
    const mircuda_status status = mircuda_graph_time(graph, replays, &median_ms);
    *us = 1000.0 * median_ms / capture.calls;
    mircuda_graph_destroy(graph);
    return status;
}
