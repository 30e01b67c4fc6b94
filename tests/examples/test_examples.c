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

static void generating_makes_only_valid_calls(void **state)
{
    (void)state;
    for (enum decoder decoder = LLAMA; decoder <= QWEN3_MOE; decoder++) {
        write_decoder(decoder, "");
        expect(GENERATE "3 7 0 319 >ids && wc -w <ids", 0, "3");
        assert_string_equal(text_of("stderr"), "");
    }
    expect(GENERATE "3", 2, "usage");
    expect(GENERATE "0 7", 2, "COUNT: expected 1 to");
    expect(GENERATE "3 7 320", 2, "ID: expected 0 to 319, got \"320\"");
}

static void generating_refuses_other_mathematics_by_name(void **state)
{
    (void)state;
    static const struct {
        const char *setting, *words;
    } cases[] = {
        {", \"model_type\": \"gemma3\"", "model_type: \"gemma3\" is not supported"},
        {", \"model_type\": \"qwen3\"", "self_attn.q_norm.weight"},
        {", \"hidden_act\": \"gelu\"", "hidden_act"},
        {", \"use_sliding_window\": true", "use_sliding_window"},
        {", \"partial_rotary_factor\": 0.5", "partial_rotary_factor"},
        {", \"dual_chunk_attention_config\": {}", "dual_chunk_attention_config"},
        {", \"rope_scaling\": {\"type\": \"yarn\"}", "rope_scaling.type: \"yarn\""},
        {", \"rope_scaling\": null, \"rope_parameters\": {\"rope_type\": \"linear\"}",
         "rope_parameters.rope_type: \"linear\""},
        {", \"num_key_value_heads\": 1", "k_proj: expected 128 inputs and 64 outputs"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_decoder(LLAMA, cases[i].setting);
        expect(GENERATE "1 1", 1, cases[i].words);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        folder_test(the_readme_shows_the_layer_example),
        model_test(the_layer_example_runs_or_says_why_not),
        model_test(the_graph_is_replayed_for_every_token),
        model_test(the_graph_example_refuses_another_width),
        folder_test(the_own_kernel_compiles_with_and_without_chaining),
        folder_test(generating_makes_only_valid_calls),
        folder_test(generating_refuses_other_mathematics_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
