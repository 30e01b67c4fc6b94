// Attention that is prepared for both modes, with copies of its cache for calls to rotate through.
#ifndef BENCH_COLD_ATTENTION_H
#define BENCH_COLD_ATTENTION_H

#include "bench/bench.h"
#include "verify/attention.h"

// The run has the pages of only a few sequences, which the rest share: gigabytes would take long to
// draw and to compare. A copy repeats the run's cache until no page is shared.
struct cold_attention {
    struct attention_trial trials[BENCH_MODES];
    struct attention_run run;
    mircuda_buffer *caches, *table;
    int repeats, copy_count;
};

// The layer starts as zeros, and is closed after a failure too.
mircuda_status cold_attention_open(struct cold_attention *layer, const struct bench_gpu *gpu,
                                   struct mircuda_attention_params params);
void cold_attention_close(struct cold_attention *layer);

// Replaces the run and the copies. Pages have 16 positions. `blocks` is as in bench_layers.h.
mircuda_status cold_attention_begin(struct cold_attention *layer, struct attention_call asked,
                                    int blocks);

// The run's call, on copy `index` % copy_count of the cache.
struct mircuda_attention_call cold_attention_call(const struct cold_attention *layer, int index);

// Holds a chained call on the last copy against the reference.
struct trial_verdict cold_attention_check(struct cold_attention *layer);

// From the keys and values that a call reads.
double cold_attention_floor_us(const struct cold_attention *layer, const struct bench_gpu *gpu);

#endif
