// The products of selected experts, as separate operations. moe.h joins them into a layer.
// Below, D(v) is the product of the slot's expert with v, its bias included, and r() rounds to the
// operation's type. A slot whose id is outside the bank, -1 too, is skipped. Repeats count each
// time.
#ifndef MIRCUDA_EXPERTS_H
#define MIRCUDA_EXPERTS_H

#include "bank.h"
#include "linear.h"

typedef struct mircuda_experts mircuda_experts;

typedef int32_t mircuda_experts_kind;
enum {
    // A gated bank; input [tokens][K]. `output` gets r(D_gate(x)) and `up_output` r(D_up(x)), each
    // [tokens][slots][N]. A skipped slot gets zeros.
    MIRCUDA_EXPERTS_PAIR = 1,

    // The same, but `output` gets r(activation(r(D_gate(x))) * r(D_up(x))).
    MIRCUDA_EXPERTS_GATED = 2,

    // A bank of single matrices; input [tokens][slots][K]. `output`, [tokens][N], gets
    // r(sum of weight * r(D(x))), added in slot order. A skipped slot's input and weight are
    // unused.
    MIRCUDA_EXPERTS_REDUCE = 3,
};

struct mircuda_experts_params {
    uint32_t struct_size;
    mircuda_experts_kind kind;
    const mircuda_layout *layout;  // of the bank; not kept
    int32_t experts;               // in the bank
    int32_t slots;                 // per token, 1 to MIRCUDA_MAX_EXPERTS
    mircuda_dtype dtype;           // BF16 or F16: of input, weights and output
    mircuda_activation activation; // for MIRCUDA_EXPERTS_GATED
    float activation_limit;        // as in mircuda_linear_params
    int64_t max_tokens;            // 0 means 8,192; times `slots` at most 2^30
};
#define mircuda_experts_params(...) MIRCUDA_PARAMS(mircuda_experts_params, __VA_ARGS__)

// Device pointers to dense arrays that do not overlap. `input` is 16-byte aligned.
struct mircuda_experts_call {
    uint32_t struct_size;
    const mircuda_bank *bank;
    int64_t tokens; // 0 succeeds and launches nothing
    const void *input;
    const int32_t *ids;  // [tokens][slots]
    const void *weights; // [tokens][slots], for MIRCUDA_EXPERTS_REDUCE
    void *output, *up_output;
    void *scratch; // as in mircuda_linear_call
    size_t scratch_bytes;
    void *stream;
};
#define mircuda_experts_call(...) MIRCUDA_PARAMS(mircuda_experts_call, __VA_ARGS__)

MIRCUDA_API mircuda_status mircuda_experts_create(mircuda_device *device,
                                                  const struct mircuda_experts_params *params,
                                                  mircuda_experts **experts);
MIRCUDA_API void mircuda_experts_destroy(mircuda_experts *experts);
MIRCUDA_API size_t mircuda_experts_scratch_bytes(const mircuda_experts *experts, int64_t tokens);
MIRCUDA_API mircuda_status mircuda_experts_run(const mircuda_experts *experts,
                                               const struct mircuda_experts_call *call);

#endif
