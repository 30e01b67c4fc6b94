// The bounds for 8-bit operands, and the exact data for their kernels, against a model of the
// rounding.
#include <math.h>
#include <stdlib.h>

#include "harness/exact_bytes.h"
#include "support/testing.h"

enum { TOKENS = 32, INPUTS = 672, OUTPUTS = 64 };

static void round_row(double *row, double peak, double top, bool int8)
{
    for (int k = 0; peak && k < INPUTS; k++) {
        const float scaled = row[k] * top / peak;
        row[k] = (int8 ? rintf(scaled) : element_round(MIRCUDA_F8_E4M3, scaled)) * peak / top;
    }
}

static void round_weights(const struct mircuda_matrix *m, int n, bool int8, double *weights)
{
    double sizes[INPUTS];
    reference_decode_row(m, n, weights, sizes);
    const double peak = reference_row_peak(m, n);
    for (int k = 0; k < INPUTS; k++)
        assert_true(sizes[k] <= peak * (1 + 1e-9));
    if (!int8 || m->bits != 8 || m->group_size > 0)
        round_row(weights, peak, is_fp4(m->format) ? int8 ? 120 : 384 : int8 ? 127 : 448, int8);
}

static struct reference_tally emulate(const struct mircuda_matrix *m, const struct guarded *tokens,
                                      mircuda_activations type)
{
    const bool int8 = type == MIRCUDA_ACTIVATIONS_INT8;
    struct reference_value *values = reference_linear(
        mircuda_weights_params(.matrices = {m}),
        mircuda_linear_params(.input_dtype = MIRCUDA_BF16, .activations = type),
        mircuda_linear_call(.tokens = TOKENS, .input = guarded_row(tokens, 0)), NULL, OUTPUTS);
    static double x[TOKENS][INPUTS];
    for (int t = 0; t < TOKENS; t++) {
        double peak = 0;
        for (int k = 0; k < INPUTS; k++)
            peak =
                fmax(peak, fabs(x[t][k] = element_load(guarded_row(tokens, t), MIRCUDA_BF16, k)));
        round_row(x[t], peak, int8 ? 127 : 448, int8);
    }
    struct reference_tally tally = {0};
    for (int n = 0; n < OUTPUTS; n++) {
        double weights[INPUTS];
        round_weights(m, n, int8, weights);
        for (int t = 0; t < TOKENS; t++) {
            double sum = 0;
            for (int k = 0; k < INPUTS; k++)
                sum += x[t][k] * weights[k];
            reference_compare(&tally, t, n, sum, values[t * OUTPUTS + n]);
        }
    }
    free(values);
    return tally;
}

static void rounding_costs_what_is_expected_and_nothing_on_exact_data(void **state)
{
    (void)state;
    for (int i = 0; i < 2 * BYTE_KINDS; i++) {
        if (i / 2 == FP8_BLOCKS)
            continue;
        const mircuda_activations type = i % 2 ? MIRCUDA_ACTIVATIONS_INT8 : MIRCUDA_ACTIVATIONS_FP8;
        struct random_recipe recipe = byte_weights[i / 2].recipe;
        recipe.inputs = INPUTS;
        recipe.outputs = OUTPUTS;
        const struct mircuda_tensor x = random_vector(MIRCUDA_BF16, TOKENS * INPUTS, 0, 1, i);
        struct guarded tokens = {.mirror = (void *)x.data,
                                 .dtype = MIRCUDA_BF16,
                                 .rows = TOKENS,
                                 .columns = INPUTS,
                                 .stride = INPUTS};
        struct mircuda_matrix matrix = random_matrix(&recipe);
        const struct reference_tally random = emulate(&matrix, &tokens, type);
        recipe.extremes = true;
        struct mircuda_matrix uneven = random_matrix(&recipe);
        const struct reference_tally extreme = emulate(&uneven, &tokens, type);
        make_weights_exact(&matrix, type, 0, INPUTS, i);
        make_tokens_exact(&tokens, type, 1, NULL);
        const struct reference_tally exact = emulate(&matrix, &tokens, type);

        const struct error_range range = expected_error(i / 2, type);
        const double error = reference_l2_error(&random);
        if (random.wrong || extreme.wrong || error < range.least || error > range.most ||
            !exact.exact_squares || reference_l2_error(&exact) > 1e-12)
            stop_test("case %d: errors %g and %g, %d out of bounds", i, error,
                      reference_l2_error(&exact), (int)(random.wrong + extreme.wrong));
        random_matrix_free(&matrix);
        random_matrix_free(&uneven);
        free(tokens.mirror);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rounding_costs_what_is_expected_and_nothing_on_exact_data),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
