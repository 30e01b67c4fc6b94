// Holds results against the reference: each element by its bound, and all of them by L2 error.
#include <math.h>

#include "reference/reference.h"

enum { FEWEST_OUTPUTS = 16, FEWEST_EFFECTIVE_VALUES = 24 };

double reference_l2_limit(const struct mircuda_linear_params *options,
                          const struct reference_value *values, int64_t tokens, int64_t count)
{
    double squares = 0, fourths = 0;
    for (int64_t i = 0; i < tokens * count; i++) {
        const double square = values[i].exact * values[i].exact;
        squares += square;
        fourths += square * square;
    }
    // squares^2 / fourths is the number of equal values that would make up such a norm.
    if (count < FEWEST_OUTPUTS || squares * squares <= FEWEST_EFFECTIVE_VALUES * fourths)
        return INFINITY;
    const mircuda_dtype dtype = options->input_dtype;
    const bool activated = options->activation;
    const int stages = 1 + options->rms_norm + activated;
    // A norm's weight raises a token's peak, and int8's step with it.
    if (options->activations == MIRCUDA_ACTIVATIONS_INT8)
        return (1 + activated) * (2 + options->rms_norm) * 1e-2;
    // Rounding both operands to E4M3 costs 3.75e-2 on average, around which a small sample
    // scatters.
    if (options->activations == MIRCUDA_ACTIVATIONS_FP8)
        return (1 + activated) * fmax(4e-2, 3.75e-2 * (1 + 3 * sqrt(fourths) / squares));
    if (options->activations > MIRCUDA_ACTIVATIONS_16_BITS)
        return (1 + activated) * 4e-2;
    return stages * (dtype == MIRCUDA_BF16 ? 4e-3 : dtype == MIRCUDA_F16 ? 6e-4 : 1e-5);
}

void reference_compare(struct reference_tally *tally, int64_t row, int64_t column, double got,
                       struct reference_value value)
{
    const double error = fabs(got - value.exact);
    const double share = !isfinite(error) ? INFINITY : error ? error / value.allowed : 0;
    tally->wrong += share > 1;
    tally->error_squares += error * error;
    tally->exact_squares += value.exact * value.exact;
    if (!tally->count++ || share > tally->worst.share)
        tally->worst = (struct reference_element){share, row, column, got, value};
}

double reference_l2_error(const struct reference_tally *tally)
{
    return tally->error_squares ? sqrt(tally->error_squares / tally->exact_squares) : 0;
}
