// Layers that are prepared for both modes, with copies of their weights for calls to rotate
// through.
#ifndef BENCH_LAYERS_H
#define BENCH_LAYERS_H

#include "bench/bench.h"
#include "verify/moe.h"

// The first copy and the plain operation are the trial's.
struct bench_linear {
    struct trial trial;
    mircuda_linear *linears[BENCH_MODES];
    mircuda_weights **copies;
    int copy_count;
};
struct cold_moe {
    struct moe_trial trial;
    const mircuda_moe *layers[BENCH_MODES];
    mircuda_moe *chained;
    struct packed_block *copies;
    int copy_count;
};

// `blocks` is how many blocks of a model have the layer. With 0 there are enough copies to keep
// each of them cold. The layer starts as zeros, and is closed after a failure too.
mircuda_status bench_linear_open(struct bench_linear *layer, const struct bench_gpu *gpu,
                                 struct trial_case asked, int blocks);
mircuda_status cold_moe_open(struct cold_moe *layer, const struct bench_gpu *gpu,
                             struct moe_case asked, int blocks);
void bench_linear_close(struct bench_linear *layer);
void cold_moe_close(struct cold_moe *layer);

// As those two count them, for a layer of `bytes` of which a call reads only a part.
int bench_count_copies(int blocks, double bytes, double bytes_of_a_call);

// A view of the trial with the operation of that mode.
struct trial bench_linear_trial(const struct bench_linear *layer, enum bench_mode mode);

// A head's first pass, without a shape: FP8 at 8 bits, and else integers. In both formats a row of
// the matrix is a row of each tensor. Then weights that such a matrix could have been rounded from.
struct random_recipe bench_first_pass(int bits, int64_t group_size, mircuda_dtype dtype);
struct mircuda_matrix bench_original(const struct mircuda_matrix *first_pass, mircuda_dtype dtype);

#endif
