// The reference's attention on values that can be worked out by hand.
#include <math.h>

#include "reference/attention.h"
#include "support/testing.h"

enum { SIZE = 64, HEADS = 4, KV_HEADS = 2, TOKENS = 4, PAGES = 4, PAGE_SIZE = 2 };

// One sequence with three earlier positions on the pages 2 and 0, and one new token. All is zero
// but column 0 of the values, which is 10 * (position + 1) + key head, and NaN where no position
// is.
static struct {
    struct mircuda_attention_params params;
    struct mircuda_attention_call call;
    uint16_t query[TOKENS][HEADS][SIZE], key[TOKENS][KV_HEADS][SIZE], value[TOKENS][KV_HEADS][SIZE];
    uint16_t keys[PAGES][PAGE_SIZE][KV_HEADS][SIZE], values[PAGES][PAGE_SIZE][KV_HEADS][SIZE];
    int32_t lengths[2], table[2][3];
} rig;
static const struct reference_attention attention = {&rig.params, &rig.call};

static void set(uint16_t *head, int column, float value)
{
    element_store(head, MIRCUDA_BF16, column, value);
}

static int set_up(void **state)
{
    (void)state;
    rig = (__typeof__(rig)){
        {.dtype = MIRCUDA_BF16, .heads = HEADS, .kv_heads = KV_HEADS, .head_size = SIZE},
        {.sequences = 1,
         .tokens = 1,
         .query = rig.query,
         .key = rig.key,
         .value = rig.value,
         .lengths = rig.lengths,
         .key_cache = rig.keys,
         .value_cache = rig.values,
         .page_stride = PAGE_SIZE * KV_HEADS * SIZE,
         .position_stride = KV_HEADS * SIZE,
         .head_stride = SIZE,
         .pages = PAGES,
         .page_size = PAGE_SIZE,
         .page_table = rig.table[0],
         .table_pages = 3},
        .lengths = {4},
        .table = {{2, 0, 3}, {1}}};
    memset(rig.values, 0xff, sizeof rig.values);
    for (int p = 0; p < 3 + TOKENS; p++)
        for (int head = 0; head < KV_HEADS; head++) {
            uint16_t *value = p < 3 ? rig.values[rig.table[0][p / PAGE_SIZE]][p % PAGE_SIZE][head]
                                    : rig.value[p - 3][head];
            memset(value, 0, SIZE * sizeof *value);
            set(value, 0, 10 * (p + 1) + head);
        }
    return 0;
}

static struct reference_value output_of(int64_t token, int32_t head)
{
    struct reference_value output[SIZE];
    reference_attend(&attention, token, head, output);
    return output[0];
}

#define assert_output(token, head, expected)                                                       \
    assert_true(fabs(output_of(token, head).exact - (expected)) < 1e-5)

static void equal_scores_give_the_mean_of_a_heads_values(void **state)
{
    (void)state;
    for (int head = 0; head < HEADS; head++)
        assert_output(0, head, head < 2 ? 25 : 26);
    // A step of BF16 for the weights, their total and the output, and little more.
    assert_in_range(output_of(0, 0).allowed / (25 * 0x1p-8), 1, 3);
}

static void new_tokens_see_only_those_before_them_and_within_the_window(void **state)
{
    (void)state;
    rig.call.tokens = rig.params.max_new_tokens = 3;
    rig.lengths[0] = 6;
    for (int token = 0; token < 3; token++)
        assert_output(token, 0, 25 + 5 * token);
    rig.params.window = 2;
    for (int token = 0; token < 3; token++)
        assert_output(token, 0, 35 + 10 * token);
}

// The product with position 1 is 8, and with the others 0.
static void scores_are_scaled_capped_and_joined_by_the_sink(void **state)
{
    (void)state;
    set(rig.query[0][1], 5, 2);
    set(rig.keys[2][1][0], 5, 4);
    assert_output(0, 1, (80 + 20 * M_E) / (3 + M_E));
    rig.params.scale = logf(7) / 8;
    assert_output(0, 1, (80 + 20 * 7) / 10.0);
    rig.params.scale = 100;
    rig.params.soft_cap = logf(2);
    assert_output(0, 1, (80 + 20 * 2) / 5.0);
    const float sinks[HEADS] = {-INFINITY, logf(3)};
    rig.params.sinks_dtype = MIRCUDA_F32;
    rig.call.sinks = sinks;
    assert_output(0, 1, (80 + 20 * 2) / 8.0);
    assert_output(0, 0, 25);
}

static void expect_key(int column, double expected)
{
    struct reference_value key[SIZE];
    reference_new_key(&attention, 0, 1, key);
    if (isnan(expected) ? !isnan(key[column].exact)
                        : key[column].exact != expected || key[column].allowed != 0)
        stop_test("column %d: expected %g, got %g +- %g", column, expected, key[column].exact,
                  key[column].allowed);
}

static void a_key_is_normalized_and_rounded(void **state)
{
    (void)state;
    uint16_t weight[SIZE] = {0};
    set(weight, 3, 0.5f);
    set(rig.key[0][1], 3, 16);
    rig.call.key_norm_weight = weight;
    rig.params.qk_norm = true;
    expect_key(3, 4);
    rig.params.norm_epsilon = 5;
    expect_key(3, 171 / 64.0); // the BF16 next to 8 / 3
    rig.params.norm_adds_one = true;
    expect_key(3, 8);
}

// At position 3 every angle has the cosine 0.5 and the sine 2.
static void a_key_is_rotated_in_halves_or_pairs(void **state)
{
    (void)state;
    enum { ROTATED = 16 };
    float angles[4][ROTATED] = {{0}};
    for (int i = 0; i < ROTATED; i++)
        angles[3][i] = i < ROTATED / 2 ? 0.5f : 2;
    for (int i = 0; i < SIZE; i++)
        set(rig.key[0][1], i, i);
    rig.params.rotary_size = ROTATED;
    rig.call.angles = angles;
    rig.call.angle_rows = 4;
    expect_key(2, 0.5 * 2 - 2 * 10);
    expect_key(10, 0.5 * 10 + 2 * 2);
    expect_key(ROTATED, ROTATED);
    rig.params.rotary_pairs = true;
    expect_key(2, 0.5 * 2 - 2 * 3);
    expect_key(3, 0.5 * 3 + 2 * 2);

    int64_t id = 0;
    rig.call.angle_ids = &id;
    rig.call.angle_id_dtype = MIRCUDA_I64;
    expect_key(2, 0);
    id = (1LL << 32) + 3;
    expect_key(2, NAN);
    expect_key(ROTATED, ROTATED);
}

static void a_missing_page_is_left_out(void **state)
{
    (void)state;
    rig.table[0][0] = PAGES;
    assert_output(0, 0, 35);
    rig.table[0][1] = -1;
    assert_output(0, 0, 40);
    assert_int_equal(reference_cache_index(&attention, 0, 3, 0), -1);
    assert_int_equal(reference_cache_index(&attention, 0, 5, 1),
                     rig.keys[3][1][1] - rig.keys[0][0][0]);
}

static void padding_and_empty_sequences_give_zeros(void **state)
{
    (void)state;
    int32_t starts[] = {1, 2, 3};
    rig.call.sequences = 2;
    rig.call.tokens = TOKENS;
    rig.call.token_starts = starts;
    rig.lengths[1] = 1;
    const double expected[TOKENS] = {0, (10 + 20 + 30 + 50) / 4.0, 60, 0};
    for (int token = 0; token < TOKENS; token++)
        assert_output(token, 0, expected[token]);
    static const int32_t wrong_lengths[] = {0, -1, 3 * PAGE_SIZE + 1};
    for (int i = 0; i < 3; i++) {
        rig.lengths[1] = wrong_lengths[i];
        assert_int_equal(reference_token_place(&attention, 2).sequence, -1);
    }
    rig.lengths[1] = 2;
    starts[2] = 4; // more new tokens than it was prepared for
    assert_output(2, 0, 0);
    assert_true(output_of(2, 0).allowed == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(equal_scores_give_the_mean_of_a_heads_values, set_up),
        cmocka_unit_test_setup(new_tokens_see_only_those_before_them_and_within_the_window, set_up),
        cmocka_unit_test_setup(scores_are_scaled_capped_and_joined_by_the_sink, set_up),
        cmocka_unit_test_setup(a_key_is_normalized_and_rounded, set_up),
        cmocka_unit_test_setup(a_key_is_rotated_in_halves_or_pairs, set_up),
        cmocka_unit_test_setup(a_missing_page_is_left_out, set_up),
        cmocka_unit_test_setup(padding_and_empty_sequences_give_zeros, set_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
