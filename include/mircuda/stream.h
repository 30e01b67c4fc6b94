// Streams, events and graphs, for callers that have none of their own.
// Wherever mircuda takes a stream it is a plain CUstream or cudaStream_t; NULL is the default one.
#ifndef MIRCUDA_STREAM_H
#define MIRCUDA_STREAM_H

#include "device.h"

typedef struct mircuda_event mircuda_event;
typedef struct mircuda_graph mircuda_graph;
typedef struct mircuda_buffer mircuda_buffer;

// A non-blocking stream. Destroy it after the buffers allocated on it.
MIRCUDA_API mircuda_status mircuda_stream_create(mircuda_device *device, void **stream);
MIRCUDA_API void mircuda_stream_destroy(mircuda_device *device, void *stream);
MIRCUDA_API mircuda_status mircuda_stream_synchronize(mircuda_device *device, void *stream);

// Later work on `stream` waits, on the GPU, for the event's latest recording.
MIRCUDA_API mircuda_status mircuda_stream_wait(void *stream, mircuda_event *event);

MIRCUDA_API mircuda_status mircuda_event_create(mircuda_device *device, bool timing,
                                                mircuda_event **event);
MIRCUDA_API void mircuda_event_destroy(mircuda_event *event);
MIRCUDA_API mircuda_status mircuda_event_record(mircuda_event *event, void *stream);
MIRCUDA_API mircuda_status mircuda_event_synchronize(mircuda_event *event);

// Both events need timing, and must have completed.
MIRCUDA_API mircuda_status mircuda_event_elapsed(mircuda_event *start, mircuda_event *end,
                                                 float *milliseconds);

// Which threads are barred from unsafe CUDA calls during a capture.
typedef int32_t mircuda_capture_mode;
enum { MIRCUDA_CAPTURE_THREAD_LOCAL = 0, MIRCUDA_CAPTURE_GLOBAL = 1, MIRCUDA_CAPTURE_RELAXED = 2 };

struct mircuda_graph_params {
    uint32_t struct_size;
    mircuda_capture_mode mode;
    void *stream;                                        // required; the graph replays on it
    mircuda_status (*enqueue)(void *user, void *stream); // required; the work to capture
    void *user;
};
#define mircuda_graph_params(...) MIRCUDA_PARAMS(mircuda_graph_params, __VA_ARGS__)

// Ends the capture even when `enqueue` fails, and then returns that failure.
MIRCUDA_API mircuda_status mircuda_graph_capture(mircuda_device *device,
                                                 const struct mircuda_graph_params *params,
                                                 mircuda_graph **graph);

// The graph keeps `buffer` alive until it is destroyed.
MIRCUDA_API mircuda_status mircuda_graph_keep(mircuda_graph *graph, mircuda_buffer *buffer);
MIRCUDA_API mircuda_status mircuda_graph_launch(mircuda_graph *graph);
MIRCUDA_API void mircuda_graph_destroy(mircuda_graph *graph);

// Replays the graph once to warm up and then `replays` times back to back, waits, and gives the
// median replay's time.
enum { MIRCUDA_MAX_REPLAYS = 63 };
MIRCUDA_API mircuda_status mircuda_graph_time(mircuda_graph *graph, int32_t replays,
                                              float *milliseconds);

#endif
