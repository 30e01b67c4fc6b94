// The layers of a model's blocks with random weights, packed and prepared for both modes.
#ifndef BENCH_MODEL_LAYERS_H
#define BENCH_MODEL_LAYERS_H

#include "bench/bench_layers.h"
#include "bench/cold_attention.h"
#include "bench/model_shape.h"

enum projection { QKV, ATTENTION_OUT, GATE_UP, DOWN, PROJECTIONS };

struct model_layers {
    const struct bench_gpu *gpu;
    const struct model_shape *shape;
    struct random_recipe recipe; // without a shape
    mircuda_dtype dtype;
    int64_t max_tokens;

    // Block i has copy i % copy_count of the weights.
    struct bench_linear projections[PROJECTIONS];
    struct cold_moe moe;
    mircuda_weights *routers[MOST_BLOCKS]; // all different, so that blocks choose other experts
    struct cold_attention attentions[2];   // without and with the window, if any block is so
};

// The caller sets the first five fields and zeroes the rest. Close after a failure too.
mircuda_status model_layers_open(struct model_layers *layers);
void model_layers_close(struct model_layers *layers);

// Gives every block a cache of these sequences, in place of its earlier one.
mircuda_status model_layers_begin(struct model_layers *layers, struct attention_call sequences);

static inline const struct cold_attention *model_layers_attention(const struct model_layers *layers,
                                                                  int block)
{
    return &layers->attentions[layers->shape->has_window[block]];
}

// Holds each distinct layer against the reference, in both modes. The error is the largest.
struct trial_verdict model_layers_check(struct model_layers *layers, int64_t tokens);

// The sum of the floors of all blocks' layers.
double model_layers_floor_us(const struct model_layers *layers, int64_t tokens);

size_t model_layers_scratch_bytes(const struct model_layers *layers);

#endif
