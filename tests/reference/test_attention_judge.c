// The judge of attention must notice what a faulty kernel would do. The mock driver runs no kernel,
// so each test writes the output and the cache itself.
#include <math.h>

#include "support/testing.h"
#include "verify/attention.h"

enum { HEADS = 4, KV_HEADS = 2, SIZE = 64 };

static mircuda_device *device;
static struct attention_trial trial;
static struct attention_run run;

static int open_trial(void **state)
{
    (void)state;
    assert_ok(mircuda_device_open(NULL, &device));
    assert_ok(attention_open(&trial, device, NULL,
                             (struct mircuda_attention_params){.dtype = MIRCUDA_BF16,
                                                               .heads = HEADS,
                                                               .kv_heads = KV_HEADS,
                                                               .head_size = SIZE,
                                                               .rotary_size = SIZE}));
    return 0;
}

static int close_trial(void **state)
{
    (void)state;
    attention_end(&run);
    attention_close(&trial);
    mircuda_device_close(device);
    return 0;
}

static void store_head(uint16_t *head, const struct reference_value *values)
{
    for (int i = 0; i < SIZE; i++)
        element_store(head, MIRCUDA_BF16, i, values[i].exact);
}

// A token's key or value in the cache's mirror.
static uint16_t *appended(int64_t token, int32_t head, bool key)
{
    const struct mircuda_attention_call call = attention_host_call(&run);
    const struct reference_attention attention = {&trial.params, &call};
    const struct reference_place place = reference_token_place(&attention, token);
    return (uint16_t *)guarded_row(&run.arrays[ATTENTION_CACHE], 0) +
           (key ? 0 : (uint16_t *)call.value_cache - (uint16_t *)call.key_cache) +
           reference_cache_index(&attention, place.sequence, place.position, head);
}

// Leaves in the mirrors what attention with these settings gives.
static void imitate(const struct mircuda_attention_params *params)
{
    const struct mircuda_attention_call call = attention_host_call(&run);
    const struct reference_attention attention = {params, &call};
    struct reference_value values[SIZE];
    for (int64_t token = 0; token < call.tokens; token++)
        for (int head = 0; head < HEADS; head++) {
            reference_attend(&attention, token, head, values);
            store_head((uint16_t *)guarded_row(&run.arrays[ATTENTION_OUTPUT], token) + head * SIZE,
                       values);
            if (head >= KV_HEADS || reference_token_place(&attention, token).sequence < 0)
                continue;
            reference_new_key(&attention, token, head, values);
            store_head(appended(token, head, true), values);
            reference_new_value(&attention, token, head, values);
            store_head(appended(token, head, false), values);
        }
}

// NULL `words` expect a pass.
static void expect_verdict(const char *words)
{
    for (enum attention_array i = ATTENTION_CACHE; i <= ATTENTION_SCRATCH; i++)
        assert_ok(guarded_upload(&run.arrays[i]));
    const struct trial_verdict verdict = attention_judge(&trial, &run);
    if (verdict.passed != !words || (words && !strstr(verdict.text, words)))
        stop_test("expected %s, got: %s", words ? words : "a pass", verdict.text);
}

static void expect_noticed(void *element, int flipped_bits, const char *words)
{
    *(uint16_t *)element ^= flipped_bits;
    expect_verdict(words);
    *(uint16_t *)element ^= flipped_bits;
}

static void one_wrong_element_or_canary_fails(void **state)
{
    (void)state;
    assert_ok(attention_begin(
        &trial, &(struct attention_call){1, 100, .page_size = 16, .ragged = true, .padded = true},
        &run));
    imitate(&trial.params);
    expect_verdict(NULL);
    const struct guarded *output = &run.arrays[ATTENTION_OUTPUT];
    const struct guarded *cache = &run.arrays[ATTENTION_CACHE];
    uint16_t *token = guarded_row(output, 1);
    expect_noticed(token + 200, 0x8000, "1 of 768 out of bounds, worst [1, 200]");
    expect_noticed(guarded_row(output, 2), 1, "worst [2, 0]"); // padding
    expect_noticed(token + HEADS * SIZE, 1, "outside the output");
    expect_noticed(guarded_row(&run.arrays[ATTENTION_SCRATCH], 1), 1, "outside the scratch");
    expect_noticed(appended(1, 1, true) + 9, 2, "appended keys");
    expect_noticed(appended(1, 0, false), 1, "appended values");
    for (int next = -1; next <= 1; next += 2)
        expect_noticed(appended(1, 0, true) + next * run.call.position_stride, 1,
                       "outside the cache's appended rows");
    expect_noticed(guarded_row(cache, cache->rows), 1, "outside the cache's appended rows");
}

static void one_tile_left_out_of_a_long_context_fails(void **state)
{
    (void)state;
    enum { CONTEXT = 16000 };
    assert_ok(attention_begin(&trial, &(struct attention_call){1, CONTEXT}, &run));
    struct mircuda_attention_params forgetful = trial.params;
    forgetful.window = CONTEXT - 16;
    imitate(&forgetful);
    expect_verdict("out of bounds");
    imitate(&trial.params);
    expect_verdict(NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(one_wrong_element_or_canary_fails, open_trial, close_trial),
        cmocka_unit_test_setup_teardown(one_tile_left_out_of_a_long_context_fails, open_trial,
                                        close_trial),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
