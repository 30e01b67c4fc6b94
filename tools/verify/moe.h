// What trial.h does for a linear layer, for a mixture of experts and for selecting alone.
#ifndef VERIFY_MOE_H
#define VERIFY_MOE_H

#include "reference/random_block.h"
#include "verify/trial.h"

// Reads and checks every expert. Free `block->experts`, after a failure too.
mircuda_status block_read(const mircuda_checkpoint *checkpoint, const char *name,
                          struct reference_block *block);

// The earliest that the block allows.
mircuda_moe_start block_start(const struct mircuda_block *block);

enum block_part { BLOCK_UP, BLOCK_DOWN, BLOCK_BANKS };

struct packed_block {
    mircuda_moe_layer *layer;
    struct mircuda_moe_call call; // with only the layer's fields, and the stream
    const mircuda_bank *banks[BLOCK_BANKS];
};

// Packs one of the banks' experts again.
mircuda_status block_fill(const struct packed_block *packed, const struct reference_block *block,
                          int32_t expert);

struct moe_case {
    struct random_block_recipe recipe;
    const struct reference_block *block; // in place of the recipe
    struct reference_shard shard;
    struct mircuda_moe_params options; // as in mircuda_moe_layer_params, without struct_size
    bool from_device; // each distinct expert is uploaded once, and packed from there
    bool banks_only;  // the layer is not prepared
};

struct moe_trial {
    mircuda_device *device;
    void *stream;
    struct reference_block block;
    struct {
        struct mircuda_moe_params params;
        const mircuda_layout *layouts[BLOCK_BANKS];
    } plan;
    struct packed_block packed;
    const mircuda_moe *moe;

    bool generated, own_stream;
    struct reference_block source; // to pack from: `block`, or its experts on the GPU
    struct device_matrix *uploads;
    int upload_count;
};

// A NULL `stream` makes one. Close the trial after a failure too, and do not move it in between.
mircuda_status moe_open(struct moe_trial *trial, mircuda_device *device, void *stream,
                        const struct moe_case *layer);
void moe_close(struct moe_trial *trial);

// Other weights with the same values, for the trial's operation. Destroy `copy->layer`.
mircuda_status moe_pack_copy(const struct moe_trial *trial, struct packed_block *copy);

// How much the tokens' scores, or the router's inputs, have in common. From ids, all on one means
// that every slot names the same expert. Otherwise the tokens agree, from their input nearly, on
// their top k.
enum moe_spread { SPREAD_UNIFORM, SPREAD_SKEWED, SPREAD_ALL_ON_ONE, SPREADS };

// Fills the mirror with values of unit scale. A row depends only on its number, seed and spread.
void moe_randomize(struct guarded *rows, uint64_t seed, enum moe_spread spread);

// Fills two mirrors with ids below `experts` and their weights. `skips` replaces a quarter of the
// ids by ones outside the layer, whose weight is NaN.
void moe_random_route(struct guarded *ids, struct guarded *weights, int32_t experts, uint64_t seed,
                      enum moe_spread spread, bool skips);

struct moe_call {
    int64_t tokens;
    uint64_t seed;
    enum moe_spread spread;
    struct placement input, output, residual;
    bool in_place;     // the output is the residual
    bool over_input;   // and the input as well, so it must be placed like one
    bool router_input; // from the input: the router has one of its own
    bool skips;        // from ids
    int64_t batches;   // the arrays hold this many calls, one after another; 0 means 1
};

// The ids and weights are written by the call, unless it starts from them.
enum moe_array {
    MOE_INPUT,
    MOE_ROUTER_INPUT,
    MOE_RESIDUAL,
    MOE_SCORES,
    MOE_GATE_SCORES,
    MOE_IDS,
    MOE_WEIGHTS,
    MOE_OUTPUT,
    MOE_SCRATCH,
    MOE_ARRAYS
};

struct moe_run {
    struct mircuda_moe_call call; // of the first batch
    struct moe_call asked;
    struct guarded arrays[MOE_ARRAYS]; // all zeros where the call has none
};

// Every token is compared or, in a large layer, an even sample of them. The others must have finite
// outputs and ids in range, and all canaries must be intact.
struct trial_verdict moe_check(const struct moe_trial *trial, const struct moe_call *call);

// Its steps: begin, launch, judge, end. End the run after a failure too.
mircuda_status moe_begin(const struct moe_trial *trial, const struct moe_call *call,
                         struct moe_run *run);
struct trial_verdict moe_judge(const struct moe_trial *trial, struct moe_run *run);
void moe_end(struct moe_run *run);

// For another launch on the same memory. The first draws new mirrors from `run->asked`. The second
// poisons all that the call writes, and uploads every mirror.
void moe_draw(const struct moe_trial *trial, struct moe_run *run);
mircuda_status moe_upload(const struct moe_trial *trial, struct moe_run *run);

// The call for one batch, on these weights.
struct mircuda_moe_call moe_batch(const struct moe_run *run, const struct packed_block *packed,
                                  int64_t batch);

struct trial_rounding moe_rounding(const struct moe_trial *trial, int64_t tokens);

// The reference's result for dense arrays in host memory.
struct reference_moe moe_expected(const struct moe_trial *trial,
                                  const struct mircuda_moe_params *options,
                                  void *const rows[MOE_OUTPUT], int64_t tokens);

// Selecting, with random scores and vectors. The mirrors may be changed before select_upload().
struct select_trial {
    struct mircuda_routing routing;
    struct mircuda_select_params params;
    mircuda_select *select;
    struct mircuda_select_call call;
    struct guarded scores, choice_bias, expert_scale, ids, weights;
};

// `params` and its routing need no struct_size. Close the trial after a failure too.
mircuda_status select_open(struct select_trial *trial, mircuda_device *device, void *stream,
                           struct mircuda_select_params params, int64_t tokens,
                           enum moe_spread spread);
mircuda_status select_upload(struct select_trial *trial); // also poisons the ids and weights
struct trial_verdict select_judge(struct select_trial *trial);
void select_close(struct select_trial *trial);

// Holds downloaded ids and weights against a route of `count` tokens: those listed or, if `tokens`
// is NULL, the first. The error is that of the weights.
struct trial_verdict select_compare(const struct guarded *ids, const struct guarded *weights,
                                    const struct reference_route *route, const int64_t *tokens,
                                    int64_t count);

struct trial_label moe_label(const struct moe_case *layer, const struct moe_call *call);
struct trial_label select_label(const struct mircuda_routing *routing);

// Small layers in the manner of each model family. Each lacks `options.max_tokens`.
extern const int moe_catalog_count;
struct moe_case moe_catalog(int index);

#endif
