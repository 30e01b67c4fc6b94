#include "bench/bench.h"

// Long enough to hide the launch of the graph itself.
static const double shortest_replay_us = 2000;

mircuda_status bench_open_stream(struct bench_gpu *gpu)
{
    return mircuda_stream_create(gpu->devices[PLAIN], &gpu->stream);
}

void bench_close_stream(struct bench_gpu *gpu)
{
    mircuda_stream_destroy(gpu->devices[PLAIN], gpu->stream);
}

mircuda_status bench_time(const struct bench_gpu *gpu, const struct bench_work *work, double *us)
{
    return bench_replay(gpu, work, shortest_replay_us, BENCH_REPLAYS, us);
}
