// A whole mixture-of-experts layer in one call:
//     output = sum over slots of weight * down(activation(up(x))) + shared expert + residual
// Routing stays on the GPU, so a captured call replays with new routing.
//
// A layer can be sharded by expert range (the banks' first_expert), by intermediate width (a row
// range of up and the same column range of down), or both. The ranks' outputs add up to the whole:
// only the rank with expert 0 and column 0 adds the residual and a whole shared expert. A shared
// expert that is itself a shard is added by every rank that is given one.
#ifndef MIRCUDA_MOE_H
#define MIRCUDA_MOE_H

#include "bank.h"
#include "linear.h"
#include "router.h"

typedef struct mircuda_moe mircuda_moe;

typedef int32_t mircuda_moe_start;
enum {
    MIRCUDA_MOE_FROM_INPUT = 0,  // the layer's router makes the scores
    MIRCUDA_MOE_FROM_SCORES = 1, // calls pass `scores`
    MIRCUDA_MOE_FROM_IDS = 2,    // calls pass `ids` and `weights`; ids outside the bank are skipped
};

// No layout is kept.
struct mircuda_moe_params {
    uint32_t struct_size;
    mircuda_moe_start start;
    const struct mircuda_routing *routing; // required; from ids, only experts and top_k count
    mircuda_dtype dtype;                   // required: BF16 or F16
    int32_t bank_experts;                  // in this rank's banks; 0 means all
    int64_t max_tokens;                    // 0 means 8,192; times top_k at most 2^30

    // A row for each expert. With `shared_gate`, one more joined to them: the shared expert's gate.
    const mircuda_layout *router;
    const mircuda_layout *up, *down; // `up` is a gated pair, or one matrix for RELU_SQUARED
    const mircuda_layout *shared_up, *shared_down; // optional

    mircuda_activation activation; // required; of the shared expert too
    float activation_limit;        // as in mircuda_linear_params

    // As in mircuda_linear_params. The first is for `input`, wherever it goes. With the second the
    // router has a norm of its own instead.
    bool rms_norm, router_norm;
    float norm_epsilon;

    bool weight_on_input; // a slot's weight scales its expert's input instead of its output
    bool shared_gate;     // the shared expert is multiplied by the sigmoid of its own score
    bool residual;
    // For the experts, as in mircuda_linear_params.
    union {
        mircuda_activations activations, fp8_input;
    };
    bool norm_adds_one;   // as there, for rms_norm and not for router_norm
    bool batch_invariant; // likewise: a token's bits depend on no other token
};
#define mircuda_moe_params(...) MIRCUDA_PARAMS(mircuda_moe_params, __VA_ARGS__)

// Device pointers, and strides as in mircuda_linear_call. Rows of `input` and `router_input` are
// 16-byte aligned if the hidden size is a multiple of 8. What the layer lacks is NULL.
struct mircuda_moe_call {
    uint32_t struct_size;
    int64_t tokens; // 0 succeeds and launches nothing

    const mircuda_weights *router;
    const mircuda_bank *up, *down;
    const mircuda_weights *shared_up, *shared_down;
    const void *choice_bias, *expert_scale;       // see mircuda_routing
    const void *norm_weight, *router_norm_weight; // [hidden], 16-byte aligned

    const void *input; // [tokens][hidden]
    int64_t input_stride;
    const void *router_input; // optional; NULL means `input`; with rms_norm it needs router_norm
    int64_t router_input_stride;
    const float *scores;             // [tokens][experts], from scores
    const float *shared_gate_scores; // [tokens], with a shared gate, unless starting from the input

    // [tokens][top_k]. From ids they are read. Otherwise they are optional, and written.
    int32_t *ids;
    float *weights;

    void *output; // [tokens][hidden]; overlaps nothing, except that it may be the residual or the
                  // input
    int64_t output_stride;
    const void *residual;
    int64_t residual_stride;

    void *scratch; // as in mircuda_linear_call
    size_t scratch_bytes;
    void *stream;

    // [tokens], optional, unless starting from ids. Where it is true, the token's ids are -1: it
    // reads no routed expert, and gets only the shared one and the residual.
    const bool *padding;
};
#define mircuda_moe_call(...) MIRCUDA_PARAMS(mircuda_moe_call, __VA_ARGS__)

MIRCUDA_API mircuda_status mircuda_moe_create(mircuda_device *device,
                                              const struct mircuda_moe_params *params,
                                              mircuda_moe **moe);
MIRCUDA_API void mircuda_moe_destroy(mircuda_moe *moe);
MIRCUDA_API size_t mircuda_moe_scratch_bytes(const mircuda_moe *moe, int64_t tokens);

// As safe under threads and capture as mircuda_linear_run().
MIRCUDA_API mircuda_status mircuda_moe_run(const mircuda_moe *moe,
                                           const struct mircuda_moe_call *call);

#endif
