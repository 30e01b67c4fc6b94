// Optional tuning: timing the likely plans of an operation on this GPU, and keeping the winners in
// the kernel cache. Operations that any process prepares later, with that cache, on that model of
// GPU and from the same shapes, formats, types and fusions, use them. See docs/c-api.md.
#ifndef MIRCUDA_TUNE_H
#define MIRCUDA_TUNE_H

#include "moe.h"

enum { MIRCUDA_TUNE_MAX_TOKENS = 8192 };

// One matrix product at one token count. Its strings last until the callback returns.
struct mircuda_tune_result {
    uint32_t struct_size;
    const char *product; // "linear", or a part of an MoE layer, such as "router" or "experts down"
    int64_t inputs, outputs; // as packed
    int64_t tokens;

    const char *planned, *winner; // names of plans; `winner` is NULL if the planner's stays
    double planned_us, winner_us; // of a call of the operation, with cold weights

    int32_t timed; // other plans
    int32_t wrong; // faster ones that gave another result. Please report any.
};

struct mircuda_tune_params {
    uint32_t struct_size;

    // NULL means 1, 2, 4, 8, 16, 24, 32, 48, 64, 128 and 256. Those past the operation's max_tokens
    // are left out. A winner also serves the counts just below its own: that for 16 serves 9 to 16.
    const int64_t *tokens;
    int32_t token_count;

    void (*report)(void *user, const struct mircuda_tune_result *result); // optional
    void *user;
};
#define mircuda_tune_params(...) MIRCUDA_PARAMS(mircuda_tune_params, __VA_ARGS__)

// These compile, take seconds, and allocate about four times the L2's size besides the calls'
// arrays. They read the weights, make their own inputs, and work on a stream of their own. Keep the
// GPU idle meanwhile. `params` may be NULL. A cache that cannot be written is a failure.
MIRCUDA_API mircuda_status mircuda_linear_tune(mircuda_device *device,
                                               const struct mircuda_linear_params *layer,
                                               const mircuda_weights *weights,
                                               const struct mircuda_tune_params *params);

// Of `weights` only the packed ones, choice_bias and expert_scale count, as
// mircuda_moe_layer_get_call() gives them.
MIRCUDA_API mircuda_status mircuda_moe_tune(mircuda_device *device,
                                            const struct mircuda_moe_params *layer,
                                            const struct mircuda_moe_call *weights,
                                            const struct mircuda_tune_params *params);

// Removes all winners from the cache in `cache_dir`, or the default one for NULL. Kernels stay.
MIRCUDA_API mircuda_status mircuda_tune_undo(const char *cache_dir);

#endif
