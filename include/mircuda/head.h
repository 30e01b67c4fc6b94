// An output head whose top k is provably exact, at the speed of quantized weights.
//
// A first pass over quantized weights gives every logit within a known bound. Each row that could
// still be among the top k is then computed again from the original weights. The result is always
// that of computing every row that way; at worst, every row is.
//
// The original weights stay on the GPU beside the quantized ones, and there are no
// log-probabilities over the whole vocabulary.
#ifndef MIRCUDA_HEAD_H
#define MIRCUDA_HEAD_H

#include "weights.h"

enum { MIRCUDA_HEAD_MAX_TOP_K = 64 };

typedef struct mircuda_head mircuda_head;

struct mircuda_head_params {
    uint32_t struct_size;
    mircuda_dtype dtype;          // required: BF16 or F16, of the input and the original weights
    const mircuda_layout *layout; // required: one matrix with all its columns, in any format
    int64_t max_tokens;           // per call; 0 means 64
    int32_t top_k;                // 1 to 64, and at most N; 0 means 1
    int32_t vocabulary_offset; // from 0; added to every id, so that ranks can merge their results
    bool exhaustive;           // computes every row from the original weights, for checking
};
#define mircuda_head_params(...) MIRCUDA_PARAMS(mircuda_head_params, __VA_ARGS__)

// All arrays are in device memory and aligned for their type. Where K is a multiple of 8, the rows
// of the original weights and of the input must be aligned to 16 bytes.
struct mircuda_head_weights {
    const mircuda_weights *quantized; // its bias, if any, is the head's
    const void *original;             // [N][K]
    float *error_norms;               // [N], written by mircuda_head_measure()
    uint64_t reserved[5];
};

struct mircuda_head_call {
    uint32_t struct_size;
    struct mircuda_head_weights weights;
    int64_t tokens;       // 0 succeeds and launches nothing
    const void *input;    // [tokens][K]
    int64_t input_stride; // in elements; 0 means K

    // [tokens][top_k], best first. On a tie the lower id comes first; NaN ranks as -infinity.
    // A token's result does not depend on its batch.
    int32_t *ids;
    float *logits;

    // [tokens], optional: how many rows were computed from the original weights. That includes the
    // 128 that set the threshold.
    int32_t *recomputed;

    void *scratch; // as in mircuda_linear_call
    size_t scratch_bytes;
    void *stream;
};
#define mircuda_head_call(...) MIRCUDA_PARAMS(mircuda_head_call, __VA_ARGS__)

MIRCUDA_API mircuda_status mircuda_head_create(mircuda_device *device,
                                               const struct mircuda_head_params *params,
                                               mircuda_head **head);
MIRCUDA_API void mircuda_head_destroy(mircuda_head *head);

// Enough for any call of up to `tokens` tokens: about 12 bytes for each token and row.
MIRCUDA_API size_t mircuda_head_scratch_bytes(const mircuda_head *head, int64_t tokens);

// Enqueues the comparison of the two sets of weights. Needed once, and after either changes:
// with stale norms the ids are valid, but may not be the best.
MIRCUDA_API mircuda_status mircuda_head_measure(const mircuda_head *head,
                                                const struct mircuda_head_weights *weights,
                                                void *stream);

// As safe under threads and capture as mircuda_linear_run().
MIRCUDA_API mircuda_status mircuda_head_run(const mircuda_head *head,
                                            const struct mircuda_head_call *call);

#endif
