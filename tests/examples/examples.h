// Runs the programs in the folder $EXAMPLES.
#ifndef TEST_EXAMPLES_H
#define TEST_EXAMPLES_H

#include <math.h>

#include "command/mixture.h"
#include "examples/decoder.h"

#define EXAMPLE "\"$EXAMPLES\"/"
#define GENERATE EXAMPLE "generate decoder "
#define MOE_GRAPH EXAMPLE "moe_graph mixture block input.safetensors output"

enum { TOKENS = 6 };

static inline void write_mixture_and_input(int64_t width)
{
    write_mixture();
    write_input((struct mircuda_tensor){.dtype = MIRCUDA_F16, .rank = 2, .shape = {TOKENS, width}});
}

// Holds what the example "layer" printed for the checkpoint "model" against the reference.
static inline void check_printed_layer(void)
{
    const int64_t outputs[] = {0, N - 1};
    uint16_t ones[K];
    for (int k = 0; k < K; k++)
        element_store(ones, MIRCUDA_BF16, k, 1);
    struct mircuda_matrix matrix = model_matrix();
    struct reference_value *values =
        reference_linear(mircuda_weights_params(.matrices = {&matrix}),
                         mircuda_linear_params(.input_dtype = MIRCUDA_BF16),
                         mircuda_linear_call(.tokens = 1, .input = ones), outputs, 2);
    double printed[2];
    assert_int_equal(sscanf(text_of("stdout"), "%lf ... %lf", printed, printed + 1), 2);
    for (int i = 0; i < 2; i++) // six digits are printed
        if (!(fabs(printed[i] - values[i].exact) <= values[i].allowed + 1e-5 * fabs(printed[i])))
            stop_test("output %d: expected %g, got %g", (int)outputs[i], values[i].exact,
                      printed[i]);
    free(values);
    random_matrix_free(&matrix);
}

#endif
