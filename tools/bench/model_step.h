// One decode step, as an engine would enqueue it.
#ifndef BENCH_MODEL_STEP_H
#define BENCH_MODEL_STEP_H

#include "bench/model_head.h"

enum step_array {
    STEP_EMBEDDING, // without a head it stays random
    STEP_NORM_WEIGHTS,
    STEP_HIDDEN,
    STEP_QKV,
    STEP_ATTENDED,
    STEP_INNER,
    STEP_SCRATCH,
    STEP_ARRAYS
};

// Whether o fetches the weights that follow it during attention.
enum prefetch { PREFETCH_IN_DENSE_BLOCKS, PREFETCH_ALWAYS, PREFETCH_NEVER };

struct model_step {
    const struct model_layers *layers;
    const struct model_head *head; // NULL for the blocks alone
    enum prefetch prefetch;
    struct guarded arrays[STEP_ARRAYS];

    // The caller sets these before enqueueing.
    int64_t tokens;
    enum bench_mode mode;
    bool waits; // for each call, before it makes the next
};

// The caller sets the first three fields and zeroes the rest. Close after a failure too.
mircuda_status model_step_open(struct model_step *step);
void model_step_close(struct model_step *step);

mircuda_status model_step_enqueue(void *user, int call); // for struct bench_work

#endif
