// The harness must notice what a faulty kernel would do. The mock driver runs no kernel, so each
// test writes the output itself.
#include <math.h>
#include <stdlib.h>

#include "support/testing.h"
#include "verify/trial.h"

enum { TOKENS = 40 };

struct rig {
    mircuda_device *device;
    struct trial trial;
    struct trial_run run;
};

// Leaves the right result in the output's mirror.
static void begin(struct rig *rig, int64_t inputs, int64_t outputs)
{
    const struct trial_case layer = {
        .recipes = {{MIRCUDA_FORMAT_GPTQ_V2, 4, inputs, outputs, 128, MIRCUDA_F16}},
        .options = {.input_dtype = MIRCUDA_BF16, .max_tokens = 1, .unaligned_input = true},
        .own_memory = true};
    assert_ok(mircuda_device_open(NULL, &rig->device));
    assert_ok(trial_open(&rig->trial, rig->device, &layer));
    assert_ok(trial_begin(&rig->trial, &(struct trial_call){TOKENS, .output = {3, 1}}, &rig->run));
    const struct mircuda_linear_call call = trial_host_call(&rig->run);
    struct reference_value *values =
        reference_linear(&rig->trial.source, &layer.options, &call, NULL, outputs);
    for (int64_t token = 0; token < TOKENS; token++)
        for (int64_t n = 0; n < outputs; n++)
            element_store(guarded_row(&rig->run.output, token), MIRCUDA_BF16, n,
                          values[trial_original_token(token) * outputs + n].exact);
    free(values);
}

static void end(struct rig *rig)
{
    trial_end(&rig->run);
    trial_close(&rig->trial);
    mircuda_device_close(rig->device);
}

// With one 16-bit element replaced the verdict is a failure that says `words`, and without it none.
static void expect_noticed(struct rig *rig, struct guarded *rows, int64_t row, int64_t column,
                           float value, const char *words)
{
    uint16_t *element = (uint16_t *)guarded_row(rows, row) + column;
    const uint16_t kept = *element;
    element_store(element, MIRCUDA_BF16, 0, value);
    for (int restored = 0; restored < 2; restored++) {
        assert_ok(guarded_upload(rows));
        assert_ok(guarded_upload(&rig->run.output));
        const struct trial_verdict verdict = trial_judge(&rig->trial, &rig->run);
        if (verdict.passed != restored || (!restored && !strstr(verdict.text, words)))
            stop_test("expected %s, got: %s", restored ? "a pass" : words, verdict.text);
        *element = kept;
    }
}

static void one_wrong_element_or_canary_fails(void **state)
{
    (void)state;
    enum { N = 50 };
    struct rig rig;
    begin(&rig, 256, N);
    struct guarded *output = &rig.run.output, *scratch = &rig.run.scratch;
    expect_noticed(&rig, output, TOKENS - 1, 7, 100, "1 of 2000 out of bounds, worst [39, 7]");
    expect_noticed(&rig, output, 0, -1, NAN, "outside the output");
    expect_noticed(&rig, output, 5, N, 0, "outside the output");
    expect_noticed(&rig, output, TOKENS, 0, 0, "outside the output");
    expect_noticed(&rig, scratch, 1, 0, 0, "outside the scratch");
    expect_noticed(&rig, &rig.trial.memory, 1, 0, 0, "outside the packed weights");
    end(&rig);
}

static void a_sample_includes_the_edges_and_the_rest_must_be_finite(void **state)
{
    (void)state;
    enum { N = 2000 };
    struct rig rig;
    begin(&rig, 4096, N);
    expect_noticed(&rig, &rig.run.output, 3, N - 1, 100, "worst [3, 1999]");
    for (int token = 0; token < TOKENS; token++)
        for (int n = 0; n < N; n++)
            element_store(guarded_row(&rig.run.output, token), MIRCUDA_BF16, n, NAN);
    assert_ok(guarded_upload(&rig.run.output));
    assert_non_null(strstr(trial_judge(&rig.trial, &rig.run).text, "80000 of 80000"));
    end(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_wrong_element_or_canary_fails),
        cmocka_unit_test(a_sample_includes_the_edges_and_the_rest_must_be_finite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
