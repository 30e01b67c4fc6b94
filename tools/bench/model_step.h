// One decode step, as an engine would enqueue it, with attention.cu in the place of attention.
#ifndef BENCH_MODEL_STEP_H
#define BENCH_MODEL_STEP_H

#include "bench/attention_args.h"
#include "bench/model_layers.h"
#include "mircuda/jit.h"

MIRCUDA_EXPORT_STRUCT(attention, attention_args, NULL)

enum step_array {
    STEP_EMBEDDING, // never written, so that every replay computes the same
    STEP_NORM_WEIGHTS,
    STEP_HIDDEN,
    STEP_QKV,
    STEP_ATTENDED,
    STEP_INNER,
    STEP_SCRATCH,
    STEP_ARRAYS
};

struct model_step {
    const struct model_layers *layers;
    struct attention_kernel attention[BENCH_MODES];
    struct guarded arrays[STEP_ARRAYS];

    // The caller sets these before enqueueing.
    int64_t tokens;
    enum bench_mode mode;
    bool attention_triggers;
};

// Close it after a failure too.
mircuda_status model_step_open(struct model_step *step, const struct model_layers *layers);
void model_step_close(struct model_step *step);

// The whole step, and its attention kernels alone, for struct bench_work.
mircuda_status model_step_enqueue(void *user, int call);
mircuda_status model_step_enqueue_attention(void *user, int call);

#endif
