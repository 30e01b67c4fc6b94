// The two ends of a model with random weights: its embedding, and its final norm and output head.
#ifndef BENCH_MODEL_HEAD_H
#define BENCH_MODEL_HEAD_H

#include "bench/model_layers.h"
#include "mircuda/dequantize.h"
#include "verify/head.h"

// Every row is drawn by itself, so the logits are normally distributed and the head recomputes as
// many rows as its bound really admits. The embedding has the head's original weights.
struct model_head {
    const struct model_layers *layers;
    struct mircuda_matrix original;
    struct trial first_pass, embedding; // only their weights
    struct head_trial trial;            // with the plain head
    mircuda_head *chained;
    mircuda_dequantize *embeds[BENCH_MODES];
    mircuda_normalize *norms[BENCH_MODES];
    struct guarded token_ids; // never written, so that every replay computes the same

    struct mircuda_matrix normalized; // on the host
    struct head_run run;              // whose input the final norm writes
};

// `bits` are those of the first pass, as in `bench head`. Close the head after a failure too.
mircuda_status model_head_open(struct model_head *head, const struct model_layers *layers,
                               int bits);
void model_head_close(struct model_head *head);

mircuda_status model_head_embed(const struct model_head *head, enum bench_mode mode, int64_t tokens,
                                void *hidden);
mircuda_status model_head_predict(const struct model_head *head, enum bench_mode mode,
                                  int64_t tokens, const void *hidden, const void *norm_weight);

// Holds the latest prediction's first few tokens against the reference, and gives the mean number
// of rows that were recomputed.
struct trial_verdict model_head_judge(struct model_head *head, int64_t tokens, double *recomputed);

// From a row of the embedding for each token, and the first pass.
double model_head_floor_us(const struct model_head *head, int64_t tokens);

#endif
