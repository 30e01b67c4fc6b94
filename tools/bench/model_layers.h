// The layers of a model's blocks with random weights, packed and prepared for both modes.
#ifndef BENCH_MODEL_LAYERS_H
#define BENCH_MODEL_LAYERS_H

#include "bench/bench.h"
#include "bench/model_shape.h"
#include "verify/moe.h"

enum projection { QKV, ATTENTION_OUT, GATE_UP, DOWN, PROJECTIONS };

// Block i has copy i % copy_count of the weights. The first copy is the trial's.
struct model_projection {
    struct trial trial;
    mircuda_linear *linears[BENCH_MODES];
    mircuda_weights *copies[MOST_BLOCKS];
    int copy_count, uses;
};

struct model_mixture {
    struct moe_trial trial;
    mircuda_moe *layers[BENCH_MODES];
    struct packed_block *copies;
    int copy_count;
    mircuda_weights *routers[MOST_BLOCKS]; // all different, so that blocks choose other experts
};

struct model_layers {
    const struct bench_gpu *gpu;
    const struct model_shape *shape;
    struct random_recipe recipe; // without a shape
    mircuda_dtype dtype;
    int64_t max_tokens;

    struct model_projection projections[PROJECTIONS];
    struct model_mixture mixture;
};

// The caller sets the first five fields and zeroes the rest. Close after a failure too.
mircuda_status model_layers_open(struct model_layers *layers);
void model_layers_close(struct model_layers *layers);

// Holds each distinct layer against the reference, in both modes. The error is the largest.
struct trial_verdict model_layers_check(const struct model_layers *layers, int64_t tokens);

// The sum of the floors of all blocks' layers.
double model_layers_floor_us(const struct model_layers *layers, int64_t tokens);

size_t model_layers_scratch_bytes(const struct model_layers *layers);

#endif
