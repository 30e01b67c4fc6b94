// The linear layer: output = input * transpose(W) + bias, with f32 sums in a fixed order.
#ifndef MIRCUDA_LINEAR_H
#define MIRCUDA_LINEAR_H

#include "weights.h"

typedef struct mircuda_linear mircuda_linear;

// All but RELU_SQUARED need a gated pair, which in turn needs one of them.
typedef int32_t mircuda_activation;
enum {
    MIRCUDA_ACTIVATION_NONE = 0,
    MIRCUDA_ACTIVATION_SILU = 1,      // silu(gate) * up
    MIRCUDA_ACTIVATION_GELU_TANH = 2, // gelu(gate) * up
    // gpt-oss: g * sigmoid(1.702 * g) * (clamp(up, -limit, limit) + 1), with g = min(gate, limit)
    MIRCUDA_ACTIVATION_CLAMPED_SWIGLU = 3,
    MIRCUDA_ACTIVATION_RELU_SQUARED = 4, // max(x, 0)^2
    // DeepSeek-V4: silu(min(gate, limit)) * clamp(up, -limit, limit)
    MIRCUDA_ACTIVATION_CLAMPED_SILU = 5,
};

struct mircuda_linear_params {
    uint32_t struct_size;
    const mircuda_layout *layout; // required; not kept
    mircuda_dtype input_dtype;    // required: BF16, F16 or F32
    mircuda_dtype output_dtype;   // the input's type (the default), or F32
    int64_t max_tokens;           // per call; at most 2^30, and 0 means 8,192

    mircuda_activation activation; // refused on a column shard
    float activation_limit;        // positive, for the clamped ones
    bool residual;                 // calls add a residual, last of all

    // Calls first replace each token x by x / sqrt(mean(x^2) + norm_epsilon) * norm_weight, rounded
    // to the input's type. Refused on a column shard.
    bool rms_norm;
    float norm_epsilon;

    // Calls may pass input rows that are not 16-byte aligned, at the price of a copy into scratch.
    // Implied when K is no multiple of 8.
    bool unaligned_input;

    // A token's output bits do not depend on the number of tokens. See docs/performance.md.
    bool batch_invariant;

    // Overrides the matrix's. Batch invariance and F32 input mean 16_BITS.
    union {
        mircuda_activations activations, fp8_input;
    };

    bool norm_adds_one; // the norm multiplies by 1 + norm_weight, as in Gemma
};
#define mircuda_linear_params(...) MIRCUDA_PARAMS(mircuda_linear_params, __VA_ARGS__)

// All pointers are device pointers, aligned for their type. Strides count elements from one token
// to the next, and 0 means dense rows.
struct mircuda_linear_call {
    uint32_t struct_size;
    const mircuda_weights *weights; // keep alive until the work has finished
    int64_t tokens;                 // 0 succeeds and launches nothing

    const void *input; // [tokens][K]
    int64_t input_stride;
    void *output; // [tokens][N]; overlaps nothing, except that it may be the residual
    int64_t output_stride;
    const void *residual; // [tokens][N], of the output's type
    int64_t residual_stride;
    const void *norm_weight; // [K], of the input's type, 16-byte aligned

    // In any condition, aligned to 256 bytes. Calls that may overlap need separate scratch.
    void *scratch;
    size_t scratch_bytes;

    void *stream;

    // Optional, and without effect on the result: weights that a later call will use. While this
    // call waits for the kernel before it, part of them is fetched into L2. See docs/deployment.md.
    const mircuda_weights *prefetch;
};
#define mircuda_linear_call(...) MIRCUDA_PARAMS(mircuda_linear_call, __VA_ARGS__)

// Chooses the kernels for every token count, and compiles or loads them in parallel.
MIRCUDA_API mircuda_status mircuda_linear_create(mircuda_device *device,
                                                 const struct mircuda_linear_params *params,
                                                 mircuda_linear **linear);
MIRCUDA_API void mircuda_linear_destroy(mircuda_linear *linear);

// The scratch that is enough for any call of up to `tokens` tokens. On Hopper it is 0 for most
// layers; on other GPUs, batches take up to 16 MiB for split-K.
MIRCUDA_API size_t mircuda_linear_scratch_bytes(const mircuda_linear *linear, int64_t tokens);

// Enqueues the layer. Never compiles, allocates, locks or synchronizes, so it is safe from any
// thread, on several streams at once and under graph capture.
MIRCUDA_API mircuda_status mircuda_linear_run(const mircuda_linear *linear,
                                              const struct mircuda_linear_call *call);

#endif
