// Runs a linear layer on the GPU under hostile conditions and holds it against the reference. The
// check command, the GPU tests and the benchmark all go through here.
#ifndef VERIFY_TRIAL_H
#define VERIFY_TRIAL_H

#include "reference/random.h"
#include "reference/reference.h"
#include "verify/guarded.h"

#define RETURN_IF_FAILED(call)                                                                     \
    do {                                                                                           \
        const mircuda_status failure = (call);                                                     \
        if (failure)                                                                               \
            return failure;                                                                        \
    } while (0)

static inline bool trial_is_gated(mircuda_activation activation)
{
    return activation && activation != MIRCUDA_ACTIVATION_RELU_SQUARED;
}

// A layer to make, pack and prepare.
struct trial_case {
    struct random_recipe recipes[MIRCUDA_MAX_JOINED]; // joined; most activations make them gated
    const struct mircuda_matrix *matrix;              // in host memory, in place of the recipes
    int64_t first_input, input_count;
    struct mircuda_linear_params options; // without struct_size and layout
    bool from_device; // pack from GPU memory that has no more than its type's alignment
    bool own_memory;  // pack into the caller's memory, between canaries
    void *stream;     // NULL makes one
};

// A prepared layer. A caller with its own weights and operation sets the first six fields, and
// neither opens nor closes it.
struct trial {
    mircuda_device *device;
    void *stream;
    struct mircuda_weights_params source; // with every tensor in host memory
    struct mircuda_linear_params options;
    mircuda_weights *weights;
    mircuda_linear *linear;

    struct mircuda_matrix generated[MIRCUDA_MAX_JOINED];
    struct guarded memory;
    bool own_stream;
};

// Packs, and prepares unless `options.input_dtype` is none. Close the trial
// after a failure too, and do not move it in between.
mircuda_status trial_open(struct trial *trial, mircuda_device *device,
                          const struct trial_case *layer);
void trial_close(struct trial *trial);

// A matrix whose tensors are in GPU memory, with no more than their types' alignment.
struct device_matrix {
    struct mircuda_matrix matrix;
    struct guarded copies[MATRIX_TENSOR_COUNT];
};
mircuda_status trial_upload_matrix(struct device_matrix *to, mircuda_device *device, void *stream,
                                   const struct mircuda_matrix *matrix);
void trial_release_matrix(struct device_matrix *matrix); // also after a failure

// One call on random input. An input value depends only on the seed, its token and its column in
// the whole layer, so shards and batches of different sizes see the same tokens.
struct trial_call {
    int64_t tokens;
    uint64_t seed;
    struct placement input, output, residual;
    bool in_place;   // the output is the residual
    bool unit_scale; // F32 elements must also be within 1e-5 + 1e-4 * |exact|
};

struct trial_verdict {
    bool passed;
    mircuda_status status; // of a library call that failed
    double error;          // relative L2
    char text[512];        // one line: the failure, or the L2 error and the worst element
};

// Every token is compared, on all outputs or, in a large layer, on an even sample of them. The
// others must be finite, and all canaries intact.
struct trial_verdict trial_check(const struct trial *trial, const struct trial_call *call);

// The steps of trial_check(), for callers that launch in their own way: begin, run `run->call`,
// judge, end. End the run after a failure too.
struct trial_run {
    struct mircuda_linear_call call;
    struct trial_call asked;
    struct guarded input, residual, norm_weight, output, scratch;
};
mircuda_status trial_begin(const struct trial *trial, const struct trial_call *call,
                           struct trial_run *run);
mircuda_status trial_poison(struct trial_run *run); // output and scratch, for another launch
struct trial_verdict trial_judge(const struct trial *trial, struct trial_run *run);
void trial_end(struct trial_run *run);

// The reference costs time by the token, so all but the first few repeat a random one of those.
enum { TRIAL_DISTINCT_TOKENS = 32 };
int64_t trial_original_token(int64_t token);

// One index from each of `count` equal ranges below `end`, the very first and last among them.
int64_t *trial_sample(int64_t end, int64_t count, uint64_t seed);

// The call for the reference: the distinct tokens, from the run's mirrors.
struct mircuda_linear_call trial_host_call(const struct trial_run *run);

// What the library may round the activations of such a call to, for one of the matrices at least.
struct trial_rounding {
    mircuda_activations activations;
    bool fp8_weights;
};
struct trial_rounding trial_rounding(const mircuda_device *device,
                                     const struct mircuda_weights_params *source,
                                     const struct mircuda_linear_params *options, int64_t tokens);

// Whose L2 limit applies. FP8 weights may take FP8 activations in place of int8 ones.
static inline mircuda_activations trial_coarsest(struct trial_rounding rounding)
{
    return rounding.activations == MIRCUDA_ACTIVATIONS_INT8 && rounding.fp8_weights
               ? MIRCUDA_ACTIVATIONS_FP8
               : rounding.activations;
}

struct trial_verdict trial_failure(mircuda_status status); // with the library's message
struct trial_verdict trial_summary(const struct reference_tally *tally, double l2_limit);

// The verdict as it is or, if `overrun` names memory whose canaries were hit, a failure.
struct trial_verdict trial_overrun(struct trial_verdict compared, const char *overrun);

// One line with all that tells the case from others. `call` may be NULL.
struct trial_label {
    char text[768];
};
struct trial_label trial_label(const struct trial_case *layer, const struct trial_call *call);

// Small layers that cover every format, width and kind of group. Each lacks `options.max_tokens`.
extern const int trial_catalog_count;
struct trial_case trial_catalog(int index);

#endif
