// The reference's linear layer, its error bounds, and the random matrices.
#include <math.h>
#include <stdlib.h>

#include "support/testing.h"
#include "verify/trial.h"

enum { TOKENS = 8 };

#define assert_near(got, expected)                                                                 \
    do {                                                                                           \
        if (!(fabs((got) - (expected)) < 1e-12))                                                   \
            stop_test("%s: expected %.15g, got %.15g", #got, (double)(expected), got);             \
    } while (0)

static struct mircuda_matrix plain(const float *weights, int64_t outputs, int64_t inputs)
{
    return *mircuda_matrix(.format = MIRCUDA_FORMAT_PLAIN, .inputs = inputs, .outputs = outputs,
                           .codes = {weights, .dtype = MIRCUDA_F32});
}

static void *random_rows(mircuda_dtype dtype, int64_t columns, uint64_t seed)
{
    void *rows = allocate(TOKENS * columns, mircuda_dtype_size(dtype));
    for (int64_t i = 0; i < TOKENS * columns; i++)
        element_store(rows, dtype, i, random_bell(random_bits(seed, i)));
    return rows;
}

static void gating_multiplies_by_the_activation_before_the_residual(void **state)
{
    (void)state;
    const struct mircuda_matrix gate = plain((float[]){1}, 1, 1), up = plain((float[]){2}, 1, 1);
    const double expected[] = {
        [MIRCUDA_ACTIVATION_SILU] = 1.4609375, [MIRCUDA_ACTIVATION_GELU_TANH] = 1.6796875};
    for (mircuda_activation activation = 1; activation <= 2; activation++) {
        struct reference_value *y = reference_linear(
            mircuda_weights_params(.matrices = {&gate, &up}, .gated = true),
            mircuda_linear_params(.input_dtype = MIRCUDA_F32, .activation = activation,
                                  .residual = true),
            mircuda_linear_call(.tokens = 1, .input = (float[]){1}, .residual = (float[]){10}),
            NULL, 1);
        assert_near(element_round(MIRCUDA_BF16, y->exact - 10), expected[activation]);
        free(y);
    }
}

static void alternate_rows_are_clamped_and_one_row_is_squared(void **state)
{
    (void)state;
    struct mircuda_matrix gate = plain((float[]){3, -5, -3, 1}, 4, 1);
    gate.row_step = 2;
    struct mircuda_matrix up = gate;
    up.first_row = 1;
    const struct mircuda_linear_call *call =
        mircuda_linear_call(.tokens = 1, .input = (float[]){1});
    struct mircuda_linear_params options = {.input_dtype = MIRCUDA_F32,
                                            .activation = MIRCUDA_ACTIVATION_CLAMPED_SWIGLU,
                                            .activation_limit = 2};
    struct reference_value *y = reference_linear(
        mircuda_weights_params(.matrices = {&gate, &up}, .gated = true), &options, call, NULL, 2);
    assert_near(y[0].exact, 2 / (1 + exp(-1.702 * 2)) * (-2 + 1));
    assert_near(y[1].exact, -3 / (1 + exp(1.702 * 3)) * (1 + 1));
    free(y);
    options.activation = MIRCUDA_ACTIVATION_CLAMPED_SILU;
    y = reference_linear(mircuda_weights_params(.matrices = {&gate, &up}, .gated = true), &options,
                         call, NULL, 2);
    assert_near(y[0].exact, 2 / (1 + exp(-2)) * -2);
    assert_near(y[1].exact, -3 / (1 + exp(3)));
    free(y);
    options.activation = MIRCUDA_ACTIVATION_RELU_SQUARED;
    y = reference_linear(mircuda_weights_params(.matrices = {&gate}), &options, call, NULL, 2);
    assert_near(y[0].exact, 9);
    assert_near(y[1].exact, 0);
    free(y);
}

// Beside 448, E4M3 makes 16 of 17.
static void only_fp8_input_admits_a_rounded_activation(void **state)
{
    (void)state;
    const struct mircuda_matrix second = plain((float[]){0, 1}, 1, 2);
    for (mircuda_activations kind = 0; kind <= MIRCUDA_ACTIVATIONS_FP8_UE8M0; kind++) {
        struct reference_value *y = reference_linear(
            mircuda_weights_params(.matrices = {&second}),
            mircuda_linear_params(.input_dtype = MIRCUDA_F32, .activations = kind),
            mircuda_linear_call(.tokens = 1, .input = (float[]){448, 17}), NULL, 1);
        assert_int_equal((int)y->allowed, kind > MIRCUDA_ACTIVATIONS_16_BITS);
        free(y);
    }
}

static void joined_row_ranges_follow_each_other_on_normalized_input(void **state)
{
    (void)state;
    struct mircuda_matrix first = plain((float[]){9, 9, 1, 0, 9, 9}, 3, 2);
    first.first_row = first.row_count = 1;
    first.bias = (struct mircuda_tensor){(float[]){9, 100, 9}, .dtype = MIRCUDA_F32};
    struct mircuda_matrix second = plain((float[]){0, 1, 1, 1}, 2, 2);
    second.format = MIRCUDA_FORMAT_PLAIN_TRANSPOSED;
    const struct mircuda_weights_params *source =
        mircuda_weights_params(.matrices = {&first, &second});
    assert_int_equal(reference_outputs(source), 3);

    // The second token's root mean square, with the epsilon, is 4.
    for (int one = 0; one <= 1; one++) {
        struct reference_value *y = reference_linear(
            source,
            mircuda_linear_params(.input_dtype = MIRCUDA_F32, .rms_norm = true,
                                  .norm_epsilon = 3.5f, .norm_adds_one = one),
            mircuda_linear_call(.tokens = 2, .input = (float[]){0, 0, NAN, 3, 4}, .input_stride = 3,
                                .norm_weight = (float[]){2.0f - one, -1.0f - one}),
            (int64_t[]){2, 0, 1}, 3);
        const double expected[] = {0, 100, 0, 0.5, 101.5, -1};
        for (int i = 0; i < 6; i++)
            assert_near(y[i].exact, expected[i]);
        free(y);
    }
}

static void column_shards_add_up_with_bias_and_residual(void **state)
{
    (void)state;
    enum { K = 448, N = 24, CUT = 224 };
    struct mircuda_matrix matrix = random_matrix(&(struct random_recipe){
        MIRCUDA_FORMAT_GPTQ_V2, 4, K, N, 128, MIRCUDA_F16, MIRCUDA_F16, ORDER_SHUFFLED});
    float *x = random_rows(MIRCUDA_F32, K, 1), *residual = random_rows(MIRCUDA_F32, N, 2);
    const int64_t ranges[3][2] = {{0, 0}, {0, CUT}, {CUT, 0}};
    struct reference_value *y[3];
    for (int i = 0; i < 3; i++)
        y[i] = reference_linear(mircuda_weights_params(.matrices = {&matrix},
                                                       .first_input = ranges[i][0],
                                                       .input_count = ranges[i][1]),
                                mircuda_linear_params(.input_dtype = MIRCUDA_F32, .residual = true),
                                mircuda_linear_call(.tokens = TOKENS, .input = x + ranges[i][0],
                                                    .input_stride = K, .residual = residual),
                                NULL, N);
    for (int i = 0; i < TOKENS * N; i++)
        assert_near(y[1][i].exact + y[2][i].exact, y[0][i].exact);
    for (int i = 0; i < 3; i++)
        free(y[i]);
    free(x);
    free(residual);
    random_matrix_free(&matrix);
}

// As a kernel would: weights rounded to the input's type, an f32 sum, and a rounded output.
static struct reference_tally emulate(const struct mircuda_matrix *matrix, mircuda_dtype dtype,
                                      const void *x, int64_t inputs_used,
                                      const struct reference_value *expected)
{
    struct reference_tally tally = {0};
    double *weights = allocate(2 * matrix->inputs, sizeof *weights);
    for (int64_t n = 0; n < matrix->outputs; n++) {
        reference_decode_row(matrix, n, weights, weights + matrix->inputs);
        for (int64_t token = 0; token < TOKENS; token++) {
            float sum =
                matrix->bias.data ? element_load(matrix->bias.data, matrix->bias.dtype, n) : 0;
            for (int64_t k = 0; k < inputs_used; k++)
                sum += element_load(x, dtype, token * matrix->inputs + k) *
                       element_round(dtype, weights[k]);
            reference_compare(&tally, token, n, element_round(dtype, sum),
                              expected[token * matrix->outputs + n]);
        }
    }
    free(weights);
    return tally;
}

static void the_bounds_admit_rounding_but_not_one_lost_input(void **state)
{
    (void)state;
    for (int i = 0; i < 2 * trial_catalog_count; i++) {
        struct trial_case layer = trial_catalog(i / 2);
        layer.recipes[0].extremes = i % 2;
        struct mircuda_matrix matrix = random_matrix(layer.recipes);
        assert_ok(mircuda_matrix_check(&matrix));
        const mircuda_dtype dtype = layer.options.input_dtype;
        void *x = random_rows(dtype, matrix.inputs, i);
        struct reference_value *y = reference_linear(
            mircuda_weights_params(.matrices = {&matrix}), &layer.options,
            mircuda_linear_call(.tokens = TOKENS, .input = x), NULL, matrix.outputs);
        const double limit = reference_l2_limit(&layer.options, y, TOKENS, matrix.outputs);

        const struct reference_tally right = emulate(&matrix, dtype, x, matrix.inputs, y);
        const struct reference_tally wrong = emulate(&matrix, dtype, x, matrix.inputs - 1, y);
        const double scale = sqrt(right.exact_squares / right.count);
        if (right.wrong || !(reference_l2_error(&right) < limit) || scale < 0.5 || scale > 2 ||
            (!layer.recipes[0].extremes && (!wrong.wrong || reference_l2_error(&wrong) < limit)))
            stop_test("%s: scale %g, L2 errors %g and %g against %g, %d and %d out of bounds",
                      trial_label(&layer, NULL).text, scale, reference_l2_error(&right),
                      reference_l2_error(&wrong), limit, (int)right.wrong, (int)wrong.wrong);
        free(y);
        free(x);
        random_matrix_free(&matrix);
    }
}

static void the_l2_limit_needs_enough_values(void **state)
{
    (void)state;
    struct reference_value values[64];
    for (int i = 0; i < 64; i++)
        values[i] = (struct reference_value){1};
    const struct mircuda_linear_params *options =
        mircuda_linear_params(.input_dtype = MIRCUDA_F16, .output_dtype = MIRCUDA_F32);
    assert_near(reference_l2_limit(options, values, 1, 64), 6e-4);
    assert_true(isinf(reference_l2_limit(options, values, 1, 20)));
    assert_true(isinf(reference_l2_limit(options, values, 64, 1)));
    values[5].exact = 100;
    assert_true(isinf(reference_l2_limit(options, values, 1, 64)));
}

static void nan_is_the_worst_error(void **state)
{
    (void)state;
    struct reference_tally tally = {0};
    const double results[] = {0, 5, NAN, 9};
    for (int i = 0; i < 4; i++)
        reference_compare(&tally, 0, i, results[i], (struct reference_value){0, i});
    assert_int_equal(tally.wrong, 3);
    assert_int_equal(tally.worst.column, 2);
}

static void column_orders_differ_in_their_group_sizes(void **state)
{
    (void)state;
    enum { K = 256, GROUP = 32 };
    for (enum random_order order = ORDER_ASCENDING; order <= ORDER_UNEVEN; order++) {
        struct mircuda_matrix matrix = random_matrix(&(struct random_recipe){
            MIRCUDA_FORMAT_GPTQ_V1, 4, K, 8, GROUP, MIRCUDA_F16, .order = order});
        assert_ok(mircuda_matrix_check(&matrix));
        const int32_t *index = matrix.group_index.data;
        int moved = 0, in_group_one = 0;
        for (int k = 0; k < K; k++) {
            moved += index[k] != k / GROUP;
            in_group_one += index[k] == 1;
        }
        assert_int_equal(moved > 0, order != ORDER_ASCENDING);
        assert_int_equal(in_group_one, order == ORDER_UNEVEN ? 0 : GROUP);
        random_matrix_free(&matrix);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gating_multiplies_by_the_activation_before_the_residual),
        cmocka_unit_test(alternate_rows_are_clamped_and_one_row_is_squared),
        cmocka_unit_test(only_fp8_input_admits_a_rounded_activation),
        cmocka_unit_test(joined_row_ranges_follow_each_other_on_normalized_input),
        cmocka_unit_test(column_shards_add_up_with_bias_and_residual),
        cmocka_unit_test(the_bounds_admit_rounding_but_not_one_lost_input),
        cmocka_unit_test(the_l2_limit_needs_enough_values),
        cmocka_unit_test(nan_is_the_worst_error),
        cmocka_unit_test(column_orders_differ_in_their_group_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
