// The mock driver's streams, events and graphs.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "objects.h"

enum { MAX_ENTRIES = 1 << 14 };

// A place in a stream: its work up to and including that ticket.
struct place {
    struct stream *stream;
    long ticket;
};

struct entry {
    struct place place, awaited;
    struct work work;
    bool due;
};

struct graph {
    struct object object;
    int count;
    struct work nodes[MAX_ENTRIES];
};

struct stream {
    struct object object;
    long needed; // the ticket up to which its work is due
    struct graph *capture;
    pthread_t capturer;
    int mode;
    bool invalidated;
};

struct event {
    struct object object;
    struct place place;
    bool timing;
};

static struct stream default_streams[GPUS];
static struct entry queue[MAX_ENTRIES];
static int queued;
static long last_ticket;
static _Thread_local int thread_mode = CU_CAPTURE_GLOBAL;

static cu_result find_stream(const char *function, void *handle, struct stream **stream)
{
    const bool is_default = (uintptr_t)handle <= 2;
    *stream = is_default ? &default_streams[current_gpu()] : handle;
    return is_default ? CU_SUCCESS : check_handle(function, handle, MOCK_STREAM);
}

#define STREAM(function, handle)                                                                   \
    struct stream *stream;                                                                         \
    PASS(find_stream(function, handle, &stream))

static void run_due_entries(void)
{
    int kept = 0;
    for (int i = 0; i < queued; i++) {
        const struct work work = queue[i].work;
        if (!queue[i].due)
            queue[kept++] = queue[i];
        else if (work.from)
            memmove(work.to, work.from, work.bytes);
        else if (work.bytes)
            memset(work.to, work.value, work.bytes);
    }
    queued = kept;
}

void finish_all(void)
{
    for (int i = 0; i < queued; i++)
        queue[i].due = true;
    run_due_entries();
}

// The stream may be gone, if nothing of its work is left.
static bool is_pending(struct place place)
{
    for (int i = 0; i < queued && queue[i].place.ticket <= place.ticket; i++)
        if (queue[i].place.stream == place.stream)
            return true;
    return false;
}

static void need(struct place place)
{
    if (is_pending(place))
        place.stream->needed = MAX(place.stream->needed, place.ticket);
}

// Runs the work before `place` and whatever that waits for, and nothing else.
static void finish(struct place place)
{
    need(place);
    for (int i = queued - 1; i >= 0; i--)
        if ((queue[i].due = queue[i].place.ticket <= queue[i].place.stream->needed))
            need(queue[i].awaited);
    run_due_entries();
}

static void append(struct stream *stream, struct work work, struct place awaited)
{
    if (queued == MAX_ENTRIES)
        finish_all();
    last_ticket += 1 + work.further_us;
    queue[queued++] = (struct entry){{stream, last_ticket}, awaited, work};
}

cu_result enqueue(const char *function, void *handle, struct work work)
{
    STREAM(function, handle);
    if (stream->invalidated)
        return CU_CAPTURE_INVALIDATED;
    if (!stream->capture) {
        append(stream, work, (struct place){0});
        return CU_SUCCESS;
    }
    RULE(stream->capture->count < MAX_ENTRIES);
    stream->capture->nodes[stream->capture->count++] = work;
    return CU_SUCCESS;
}

cu_result finish_stream(const char *function, void *handle)
{
    STREAM(function, handle);
    if (stream->capture) {
        stream->invalidated = true;
        return CU_CAPTURE_UNSUPPORTED;
    }
    finish((struct place){stream, last_ticket});
    return CU_SUCCESS;
}

bool is_capturing(void *handle)
{
    struct stream *stream;
    return !find_stream(__func__, handle, &stream) && stream->capture;
}

bool spoils_capture(void)
{
    bool spoiled = false;
    for (struct object *object = objects; object; object = object->next) {
        struct stream *stream = (struct stream *)object;
        if (object->kind != MOCK_STREAM || !stream->capture || thread_mode == CU_CAPTURE_RELAXED)
            continue;
        if (pthread_equal(stream->capturer, pthread_self())
                ? stream->mode != CU_CAPTURE_RELAXED
                : stream->mode == CU_CAPTURE_GLOBAL && thread_mode == CU_CAPTURE_GLOBAL)
            spoiled = stream->invalidated = true;
    }
    return spoiled;
}

cu_result mock_StreamCreate(void **stream, unsigned flags)
{
    CALL(0);
    RULE(flags == CU_STREAM_NON_BLOCKING);
    *stream = create_object(MOCK_STREAM, sizeof(struct stream));
    return CU_SUCCESS;
}

cu_result mock_StreamDestroy(void *stream)
{
    CALL(SPARED);
    HANDLE(stream, MOCK_STREAM);
    RULE(!is_capturing(stream));
    finish((struct place){stream, last_ticket});
    destroy_object(stream);
    return CU_SUCCESS;
}

cu_result mock_StreamSynchronize(void *stream)
{
    CALL(UNSAFE);
    mock.synchronizations++;
    return finish_stream(__func__, stream);
}

// The event may be another GPU's. Events within a capture are not modelled.
cu_result mock_StreamWaitEvent(void *handle, void *event, unsigned flags)
{
    CALL(0);
    STREAM(__func__, handle);
    RULE(event && flags == 0 && !stream->capture);
    append(stream, (struct work){0}, ((struct event *)event)->place);
    return CU_SUCCESS;
}

cu_result mock_EventCreate(void **handle, unsigned flags)
{
    CALL(0);
    struct event *event = *handle = create_object(MOCK_EVENT, sizeof *event);
    event->timing = !(flags & CU_EVENT_NO_TIMING);
    return CU_SUCCESS;
}

cu_result mock_EventDestroy(void *event)
{
    CALL(SPARED);
    HANDLE(event, MOCK_EVENT);
    destroy_object(event);
    return CU_SUCCESS;
}

cu_result mock_EventRecord(void *event, void *handle)
{
    CALL(0);
    HANDLE(event, MOCK_EVENT);
    STREAM(__func__, handle);
    RULE(!stream->capture);
    append(stream, (struct work){0}, (struct place){0});
    ((struct event *)event)->place = (struct place){stream, last_ticket};
    return CU_SUCCESS;
}

cu_result mock_EventSynchronize(void *event)
{
    CALL(UNSAFE);
    HANDLE(event, MOCK_EVENT);
    mock.synchronizations++;
    finish(((struct event *)event)->place);
    return CU_SUCCESS;
}

// Everything that enters a stream takes a microsecond, unless it is an uneven kernel.
cu_result mock_EventElapsedTime(float *milliseconds, void *start, void *end)
{
    CALL(0);
    HANDLE(start, MOCK_EVENT);
    HANDLE(end, MOCK_EVENT);
    const struct event *first = start, *last = end;
    if (!first->timing || !last->timing || !first->place.ticket || !last->place.ticket)
        return CU_INVALID_HANDLE;
    if (is_pending(first->place) || is_pending(last->place))
        return CU_NOT_READY;
    *milliseconds = 1e-3f * (float)(last->place.ticket - first->place.ticket);
    return CU_SUCCESS;
}

cu_result mock_ThreadExchangeStreamCaptureMode(int *mode)
{
    CALL(NO_CONTEXT | SPARED);
    const int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CU_SUCCESS;
}

cu_result mock_StreamBeginCapture(void *handle, int mode)
{
    CALL(0);
    HANDLE(handle, MOCK_STREAM);
    struct stream *stream = handle;
    RULE(!stream->capture);
    stream->capture = create_object(MOCK_GRAPH, sizeof(struct graph));
    stream->capturer = pthread_self();
    stream->mode = mock.capture_mode = mode;
    return CU_SUCCESS;
}

cu_result mock_StreamGetCtx(void *handle, void **context)
{
    CALL(0);
    STREAM(__func__, handle);
    if (mock.streams_are_green)
        return CU_NOT_SUPPORTED;
    *context = current_context();
    return CU_SUCCESS;
}

cu_result mock_StreamIsCapturing(void *handle, int *capturing)
{
    CALL(0);
    STREAM(__func__, handle);
    *capturing = stream->capture != NULL;
    return CU_SUCCESS;
}

cu_result mock_StreamEndCapture(void *handle, void **graph)
{
    CALL(SPARED);
    HANDLE(handle, MOCK_STREAM);
    struct stream *stream = handle;
    RULE(stream->capture);
    *graph = stream->invalidated ? NULL : stream->capture;
    if (stream->invalidated)
        destroy_object(stream->capture);
    stream->capture = NULL;
    stream->invalidated = false;
    return *graph ? CU_SUCCESS : CU_CAPTURE_INVALIDATED;
}

cu_result mock_GraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags)
{
    CALL(0);
    HANDLE(graph, MOCK_GRAPH);
    RULE(flags == 0);
    const struct graph *from = graph;
    struct graph *to = *executable = create_object(MOCK_EXECUTABLE, sizeof *to);
    to->count = from->count;
    memcpy(to->nodes, from->nodes, from->count * sizeof *to->nodes);
    return CU_SUCCESS;
}

cu_result mock_GraphLaunch(void *executable, void *stream)
{
    CALL(0);
    HANDLE(executable, MOCK_EXECUTABLE);
    const struct graph *graph = executable;
    for (int i = 0; i < graph->count; i++)
        PASS(enqueue(__func__, stream, graph->nodes[i]));
    return CU_SUCCESS;
}

cu_result mock_GraphDestroy(void *graph)
{
    CALL(SPARED);
    HANDLE(graph, MOCK_GRAPH);
    destroy_object(graph);
    return CU_SUCCESS;
}

cu_result mock_GraphExecDestroy(void *executable)
{
    CALL(SPARED);
    HANDLE(executable, MOCK_EXECUTABLE);
    destroy_object(executable);
    return CU_SUCCESS;
}
