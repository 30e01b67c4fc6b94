#include "examples/examples.h"
#include "support/gpu.h"

static void the_layer_example_prints_the_product(void **state)
{
    (void)state;
    require_gpu();
    expect(EXAMPLE "layer model layer", 0, "");
    check_printed_layer();
}

static void check_printed_experts(const int32_t ids[TOKENS * TOP_K])
{
    bool varied = false;
    for (int token = 0; token < TOKENS; token++) {
        const int32_t *own = ids + token * TOP_K;
        char line[64];
        snprintf(line, sizeof line, "token %d went to experts %d %d\n", token, own[0], own[1]);
        if (!strstr(text_of("stdout"), line))
            stop_test("expected %sgot: %s", line, text_of("stdout"));
        varied |= own[0] != ids[0];
    }
    assert_true(varied); // or a graph that kept its first routing would pass
}

static void each_replay_routes_its_own_token(void **state)
{
    (void)state;
    require_gpu();
    write_mixture_and_input(K);
    expect(MOE_GRAPH, 0, "");
    uint16_t rows[TOKENS][K];
    FILE *file = fopen("output", "rb");
    if (!file)
        stop_test("the example wrote no output");
    assert_int_equal(fread(rows, sizeof rows, 1, file), 1);
    fclose(file);

    mircuda_checkpoint *input_file;
    struct mircuda_tensor input;
    assert_ok(mircuda_checkpoint_open("input.safetensors", &input_file));
    assert_ok(mircuda_checkpoint_tensor(input_file, "input", &input));
    struct reference_block block = model_block();
    const struct mircuda_moe_params *options = mircuda_moe_params(.dtype = input.dtype);
    struct reference_moe expected =
        reference_moe(&block, options, mircuda_moe_call(TOKENS, .input = input.data));
    check_printed_experts(expected.route.ids);
    struct mircuda_tensor output = input;
    output.data = rows;
    const struct trial_verdict verdict =
        judge_output(&output, expected.output, false,
                     reference_moe_l2_limit(options, expected.output, TOKENS, K));
    reference_moe_free(&expected);
    random_block_free(&block);
    mircuda_checkpoint_close(input_file);
    if (!verdict.passed)
        stop_test("%s", verdict.text);
}

// Every value is a whole number below 2^24, and so exact.
static void the_own_kernel_evaluates_its_polynomial(void **state)
{
    (void)state;
    require_gpu();
    char expected[8192], *end = expected;
    for (int x = 0; x < 200; x++)
        end += sprintf(end, "p(%d) = %d\n", x, x * x * x + 2 * x * x + 3 * x + 4);
    expect(EXAMPLE "own_kernel", 0, expected);
}

// The reference follows the example's ids, so a close call between two of them decides nothing.
static void check_generated(enum decoder decoder)
{
    enum { PROMPT = 12 };
    const double rounding = 0.02; // logits are of unit scale, and F16
    int32_t ids[DECODER_POSITIONS];
    char line[256], *end = line + sprintf(line, GENERATE "%d", DECODER_POSITIONS - PROMPT);
    for (int i = 0; i < PROMPT; i++)
        end += sprintf(end, " %d", ids[i] = (int32_t)(random_bits(0, i) % DECODER_VOCABULARY));
    write_decoder(decoder, "");
    expect(line, 0, "");
    end = (char *)text_of("stdout");
    int changes = 0;
    for (int i = PROMPT; i < DECODER_POSITIONS; i++) {
        ids[i] = (int32_t)strtol(end, &end, 10);
        assert_in_range(ids[i], 0, DECODER_VOCABULARY - 1);
        changes += ids[i] != ids[i - 1];
    }
    assert_string_equal(end, "\n");
    assert_true(changes > PROMPT); // a model that repeats one id would show little

    static double logits[DECODER_POSITIONS][DECODER_VOCABULARY];
    decoder_logits(decoder, ids, logits);
    for (int i = PROMPT; i < DECODER_POSITIONS; i++)
        for (int other = 0; other < DECODER_VOCABULARY; other++)
            if (!(logits[i - 1][other] <= logits[i - 1][ids[i]] + rounding))
                stop_test("position %d: id %d has the logit %g, and id %d has %g", i, ids[i],
                          logits[i - 1][ids[i]], other, logits[i - 1][other]);
}

static void each_generated_id_has_the_largest_logit(void **state)
{
    (void)state;
    require_gpu();
    check_generated(LLAMA);
    check_generated(QWEN3_MOE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        model_test(the_layer_example_prints_the_product),
        model_test(each_replay_routes_its_own_token),
        folder_test(the_own_kernel_evaluates_its_polynomial),
        folder_test(each_generated_id_has_the_largest_logit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
