// The CPU reference, in f64. It reads each checkpoint's own layout and shares no decoding with the
// library, so that one mistake cannot pass in both. It takes the library's own structs, with every
// pointer in host memory, and expects what the library would accept.
#ifndef REFERENCE_H
#define REFERENCE_H

#include "mircuda/linear.h"
#include "reference/elements.h"

// Decodes all K weights of one row of the whole matrix, whatever its row range. `sizes` receives
// what an f32 sum may handle in place of each weight: |weight|, or |code * scale| + |offset|.
// A matrix that is to be quantized gives its original weights.
void reference_decode_row(const struct mircuda_matrix *matrix, int64_t row, double *weights,
                          double *sizes);

// The largest magnitude that a row's codes can stand for, to which 8-bit operands are scaled. 0 for
// plain and tabled weights.
double reference_row_peak(const struct mircuda_matrix *matrix, int64_t row);

// Of all its tensors but the group_index.
size_t reference_matrix_bytes(const struct mircuda_matrix *matrix);

// The shape that joining, gating and sharding give.
int64_t reference_inputs(const struct mircuda_weights_params *source);
int64_t reference_outputs(const struct mircuda_weights_params *source);

// The matrix that holds a row counted through all the joined row ranges, or NULL past their end.
// `*row` becomes the row within that whole matrix.
const struct mircuda_matrix *reference_find_row(const struct mircuda_weights_params *source,
                                                int64_t *row);

// A result with no intermediate rounded, and how far from it a correct kernel may land.
struct reference_value {
    double exact, allowed;
};

// Computes [call->tokens][count] values, for the outputs listed or, if `outputs` is NULL, the first
// `count`. Of `call` it reads the input, the residual and the norm's weight. Free the result.
// An `options->activations` that names 8 bits widens the bounds, here and below, whatever the
// token count and the matrices say: see trial_rounding().
struct reference_value *reference_linear(const struct mircuda_weights_params *source,
                                         const struct mircuda_linear_params *options,
                                         const struct mircuda_linear_call *call,
                                         const int64_t *outputs, int64_t count);

// The same for all outputs, of dense inputs that may each be off by what they allow. It has no norm
// and no residual.
struct reference_value *reference_product(const struct mircuda_weights_params *source,
                                          const struct mircuda_linear_params *options,
                                          const struct reference_value *inputs, int64_t tokens);

// The largest relative L2 error of such a result, or infinity if too few values carry its norm.
double reference_l2_limit(const struct mircuda_linear_params *options,
                          const struct reference_value *values, int64_t tokens, int64_t count);

// Sums up the comparison of many elements. Start from zeros.
struct reference_tally {
    int64_t count, wrong;
    double error_squares, exact_squares;
    struct reference_element {
        double share; // of the allowed error; infinite for NaN
        int64_t row, column;
        double got;
        struct reference_value value;
    } worst;
};
void reference_compare(struct reference_tally *tally, int64_t row, int64_t column, double got,
                       struct reference_value value);
double reference_l2_error(const struct reference_tally *tally);

// Whether it takes an activation_limit.
static inline bool is_clamped(mircuda_activation activation)
{
    return activation == MIRCUDA_ACTIVATION_CLAMPED_SWIGLU ||
           activation == MIRCUDA_ACTIVATION_CLAMPED_SILU;
}

#endif
