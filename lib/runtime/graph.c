#include <stdlib.h>

#include "mircuda/memory.h"
#include "runtime/device.h"
#include "runtime/error.h"

struct mircuda_graph {
    mircuda_device *device;
    void *stream, *executable;
    mircuda_buffer **kept;
    size_t kept_count;
};

static mircuda_status capture(mircuda_graph *graph, const struct mircuda_graph_params *params)
{
    static const int modes[] = {[MIRCUDA_CAPTURE_THREAD_LOCAL] = CU_CAPTURE_THREAD_LOCAL,
                                [MIRCUDA_CAPTURE_GLOBAL] = CU_CAPTURE_GLOBAL,
                                [MIRCUDA_CAPTURE_RELAXED] = CU_CAPTURE_RELAXED};
    mircuda_device *device = graph->device;
    TRY(CU_ON(device, StreamBeginCapture, graph->stream, modes[params->mode]));
    void *recorded = NULL;
    mircuda_status status = params->enqueue(params->user, graph->stream);
    if (status)
        CU_QUIETLY(device, StreamEndCapture, graph->stream, &recorded);
    else
        status = CU_ON(device, StreamEndCapture, graph->stream, &recorded);
    if (!status)
        status = CU_ON(device, GraphInstantiateWithFlags, &graph->executable, recorded, 0);
    if (recorded)
        CU_QUIETLY(device, GraphDestroy, recorded);
    return status;
}

mircuda_status mircuda_graph_capture(mircuda_device *device,
                                     const struct mircuda_graph_params *params,
                                     mircuda_graph **graph)
{
    TRY(mc_require_gpu(device));
    REQUIRE_GIVEN(graph);
    *graph = NULL;
    struct mircuda_graph_params options;
    TRY(READ_PARAMS(options, params));
    REQUIRE(options.stream, "stream: the default stream cannot be captured");
    REQUIRE(options.enqueue, "enqueue: expected a function, got NULL");
    REQUIRE(options.mode >= 0 && options.mode <= MIRCUDA_CAPTURE_RELAXED,
            "mode: expected a MIRCUDA_CAPTURE value, got %d", options.mode);
    mircuda_graph *made = calloc(1, sizeof *made);
    if (!made)
        return OUT_OF_MEMORY;
    made->device = mc_device_retain(device);
    made->stream = options.stream;
    const mircuda_status status = capture(made, &options);
    if (status)
        mircuda_graph_destroy(made);
    else
        *graph = made;
    return status;
}

mircuda_status mircuda_graph_keep(mircuda_graph *graph, mircuda_buffer *buffer)
{
    REQUIRE_GIVEN(graph);
    REQUIRE_GIVEN(buffer);
    mircuda_buffer **kept = reallocarray(graph->kept, graph->kept_count + 1, sizeof *kept);
    if (!kept)
        return OUT_OF_MEMORY;
    graph->kept = kept;
    kept[graph->kept_count++] = mircuda_buffer_retain(buffer);
    return MIRCUDA_OK;
}

mircuda_status mircuda_graph_launch(mircuda_graph *graph)
{
    REQUIRE_GIVEN(graph);
    return CU_ON(graph->device, GraphLaunch, graph->executable, graph->stream);
}

static int compare_floats(const void *a, const void *b)
{
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static mircuda_status time_replays(mircuda_graph *graph, int replays, mircuda_event **marks,
                                   float *median)
{
    for (int i = 0; i <= replays; i++)
        TRY(mircuda_event_create(graph->device, true, &marks[i]));
    for (int i = 0; i <= replays; i++) {
        TRY(mircuda_graph_launch(graph));
        TRY(mircuda_event_record(marks[i], graph->stream));
    }
    TRY(mircuda_event_synchronize(marks[replays]));
    float times[MIRCUDA_MAX_REPLAYS];
    for (int i = 0; i < replays; i++)
        TRY(mircuda_event_elapsed(marks[i], marks[i + 1], &times[i]));
    qsort(times, replays, sizeof *times, compare_floats);
    *median = times[replays / 2];
    return MIRCUDA_OK;
}

mircuda_status mircuda_graph_time(mircuda_graph *graph, int32_t replays, float *milliseconds)
{
    REQUIRE_GIVEN(graph);
    REQUIRE_GIVEN(milliseconds);
    REQUIRE(replays >= 1 && replays <= MIRCUDA_MAX_REPLAYS, "replays: expected 1 to %d, got %d",
            MIRCUDA_MAX_REPLAYS, replays);
    mircuda_event *marks[MIRCUDA_MAX_REPLAYS + 1] = {0};
    const mircuda_status status = time_replays(graph, replays, marks, milliseconds);
    for (int i = 0; i <= replays; i++)
        mircuda_event_destroy(marks[i]);
    return status;
}

void mircuda_graph_destroy(mircuda_graph *graph)
{
    if (!graph)
        return;
    // A kept buffer is freed in order on its own stream, which need not be the graph's.
    if (graph->kept_count)
        CU_QUIETLY(graph->device, StreamSynchronize, graph->stream);
    if (graph->executable)
        CU_QUIETLY(graph->device, GraphExecDestroy, graph->executable);
    for (size_t i = 0; i < graph->kept_count; i++)
        mircuda_buffer_release(graph->kept[i]);
    mircuda_device_close(graph->device);
    free(graph->kept);
    free(graph);
}
