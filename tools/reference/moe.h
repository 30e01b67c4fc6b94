// The reference's selected experts and its whole mixture-of-experts layer. Calls have dense rows.
#ifndef REFERENCE_MOE_H
#define REFERENCE_MOE_H

#include "mircuda/checkpoint.h"
#include "mircuda/experts.h"
#include "reference/router.h"

// A count of 0 means all from `first` on.
struct reference_range {
    int64_t first, count;
};

// One rank's part of a layer. All zeros is the whole.
struct reference_shard {
    struct reference_range experts, width, shared_width;
};

struct reference_block {
    struct mircuda_block common;
    struct mircuda_expert *experts; // all of the layer's; several may have the same tensors
    struct reference_shard shard;
    struct mircuda_tensor norm_weight; // of the input; optional
};

// The router's rows, and the shared expert's gate after them.
struct mircuda_weights_params reference_router_source(const struct reference_block *block);

// The call's `output`, or with `up_output` that, on the block's up or down bank. Free it.
struct reference_value *reference_experts(const struct reference_block *block,
                                          const struct mircuda_experts_params *options,
                                          const struct mircuda_experts_call *call, bool up_output);

struct reference_moe {
    struct reference_route route;
    struct reference_value *output; // [tokens][hidden]
};

// Of `options` it reads start, dtype (F32 too), residual and activations, and the block says the
// rest. Unless the layer starts from them, `call->ids` are optional, and followed as
// reference_select() does.
struct reference_moe reference_moe(const struct reference_block *block,
                                   const struct mircuda_moe_params *options,
                                   const struct mircuda_moe_call *call);
void reference_moe_free(struct reference_moe *result);

// As reference_l2_limit(): 1e-2 for BF16.
double reference_moe_l2_limit(const struct mircuda_moe_params *options,
                              const struct reference_value *values, int64_t tokens, int64_t hidden);

#endif
