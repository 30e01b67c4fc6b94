// The examples against the mock driver, which checks their calls but computes nothing.
#include "examples/examples.h"

static void the_readme_shows_the_layer_example(void **state)
{
    (void)state;
    expect("sed -n '/^```c$/,/^```$/{/^```/!p}' \"$SOURCE/README.md\" >shown && "
           "diff shown \"$SOURCE/tools/examples/layer.c\" >&2",
           0, "");
}

static void the_layer_example_runs_or_says_why_not(void **state)
{
    (void)state;
    expect(EXAMPLE "layer model", 0, " ... ");
    expect(EXAMPLE "layer", 1, "path");
    expect(EXAMPLE "layer model absent", 1, "absent");
    expect("MOCK_CUDA_GPUS=0 " EXAMPLE "layer model", 1, "no GPU");
}

static void the_graph_is_replayed_for_every_token(void **state)
{
    (void)state;
    write_mixture_and_input(K);
    expect(MOE_GRAPH, 0, "token 5 went to experts");
    assert_string_equal(text_of("stderr"), ""); // where the mock reports a misuse
    struct stat output;
    assert_int_equal(stat("output", &output), 0);
    assert_int_equal(output.st_size, TOKENS * K * sizeof(uint16_t));
}

static void the_graph_example_refuses_another_width(void **state)
{
    (void)state;
    write_mixture_and_input(K / 2);
    expect(MOE_GRAPH, 1, "expected the shape [tokens][256]");
}

static void the_own_kernel_compiles_with_and_without_chaining(void **state)
{
    (void)state;
    expect(EXAMPLE "own_kernel", 0, "p(199) = ");
    expect("MOCK_CUDA_ARCH=80 " EXAMPLE "own_kernel", 0, "p(199) = ");
    assert_string_equal(text_of("stderr"), "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(the_readme_shows_the_layer_example),
        model_test(the_layer_example_runs_or_says_why_not),
        model_test(the_graph_is_replayed_for_every_token),
        model_test(the_graph_example_refuses_another_width),
        folder_test(the_own_kernel_compiles_with_and_without_chaining),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
