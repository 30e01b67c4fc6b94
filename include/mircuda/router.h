// The router of a mixture of experts, as separate operations: normalize, then a projection to f32
// scores (a linear layer), then select. moe.h does all of it within one call.
#ifndef MIRCUDA_ROUTER_H
#define MIRCUDA_ROUTER_H

#include "device.h"

enum { MIRCUDA_MAX_EXPERTS = 1024, MIRCUDA_MAX_EXPERT_GROUPS = 32 };

typedef int32_t mircuda_scoring;
enum {
    MIRCUDA_SCORING_SOFTMAX = 0,
    MIRCUDA_SCORING_SIGMOID = 1,
    MIRCUDA_SCORING_SQRT_SOFTPLUS = 2, // sqrt(log(1 + e^x)), and at most 2^63
};

// From a token's scores (logits) to its experts and their weights:
//   1. p = the scoring of score * score_scale.
//   2. Experts rank by p + choice_bias; on a tie the lower index comes first. NaN counts as
//      -infinity, which gets the weight 0. Under softmax, scores of +infinity share all weight.
//   3. With groups, only the experts of the best `top_groups` compete.
//   4. Slot j gets the expert of rank j, and its p.
//   5. Renormalizing divides by the slots' sum (plus 1e-20, except for softmax).
//   6. Each weight is multiplied by weight_scale and by its expert's expert_scale.
// The ids of a token are always distinct and in range.
struct mircuda_routing {
    uint32_t struct_size;
    int32_t experts; // of the whole layer, 1 to MIRCUDA_MAX_EXPERTS
    int32_t top_k;
    mircuda_scoring scoring;
    int32_t groups, top_groups; // equal runs of experts; 0 for none
    float score_scale;          // positive; 0 means 1
    float weight_scale;         // 0 means 1

    // BF16, F16 or F32 where calls pass that vector of `experts` numbers.
    mircuda_dtype choice_bias_dtype, expert_scale_dtype;

    bool renormalize;
    bool groups_by_best_two; // a group ranks by the sum of its best two, not by its best
    uint32_t reserved[21];
};
#define mircuda_routing(...) MIRCUDA_PARAMS(mircuda_routing, __VA_ARGS__)

typedef struct mircuda_select mircuda_select;

struct mircuda_select_params {
    uint32_t struct_size;
    mircuda_dtype weight_dtype;            // required: BF16, F16 or F32
    const struct mircuda_routing *routing; // required; not kept
    bool round_scores; // the chosen scores are rounded to BF16 before step 4, as libmir does
};
#define mircuda_select_params(...) MIRCUDA_PARAMS(mircuda_select_params, __VA_ARGS__)

// Device pointers to dense arrays.
struct mircuda_select_call {
    uint32_t struct_size;
    int64_t tokens;      // 0 succeeds and launches nothing
    const float *scores; // [tokens][experts]
    const void *choice_bias, *expert_scale;
    int32_t *ids;  // [tokens][top_k]
    void *weights; // [tokens][top_k]
    void *stream;
};
#define mircuda_select_call(...) MIRCUDA_PARAMS(mircuda_select_call, __VA_ARGS__)

MIRCUDA_API mircuda_status mircuda_select_create(mircuda_device *device,
                                                 const struct mircuda_select_params *params,
                                                 mircuda_select **select);
MIRCUDA_API void mircuda_select_destroy(mircuda_select *select);

// Like every run call, as safe under threads and capture as mircuda_linear_run().
MIRCUDA_API mircuda_status mircuda_select_run(const mircuda_select *select,
                                              const struct mircuda_select_call *call);

typedef struct mircuda_normalize mircuda_normalize;

// output = x / sqrt(mean(x^2) + epsilon) * c, where c is scale * multiplier rounded to `dtype`.
struct mircuda_normalize_params {
    uint32_t struct_size;
    mircuda_dtype dtype; // required: BF16, F16 or F32
    int64_t width;       // 1 to 2^24
    float epsilon;       // finite, at least 0
    float multiplier;    // finite, and taken as it is: 0 gives zeros
};
#define mircuda_normalize_params(...) MIRCUDA_PARAMS(mircuda_normalize_params, __VA_ARGS__)

struct mircuda_normalize_call {
    uint32_t struct_size;
    int64_t tokens;
    const void *input; // [tokens][width]
    const void *scale; // [width]
    void *output;      // [tokens][width]; overlaps neither
    void *stream;
};
#define mircuda_normalize_call(...) MIRCUDA_PARAMS(mircuda_normalize_call, __VA_ARGS__)

MIRCUDA_API mircuda_status mircuda_normalize_create(mircuda_device *device,
                                                    const struct mircuda_normalize_params *params,
                                                    mircuda_normalize **normalize);
MIRCUDA_API void mircuda_normalize_destroy(mircuda_normalize *normalize);
MIRCUDA_API mircuda_status mircuda_normalize_run(const mircuda_normalize *normalize,
                                                 const struct mircuda_normalize_call *call);

#endif
