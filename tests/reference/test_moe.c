// The reference's router and mixture of experts, and the harness that holds a GPU against them.
#include <stdlib.h>

#include "reference/known_routes.h"
#include "support/testing.h"
#include "verify/moe.h"

static void known_scores_give_known_routes(void **state)
{
    (void)state;
    for (size_t i = 0; i < sizeof known_routes / sizeof *known_routes; i++) {
        const struct known_route *known = &known_routes[i];
        uint16_t scales[KNOWN_EXPERTS];
        for (int e = 0; e < KNOWN_EXPERTS; e++)
            element_store(scales, MIRCUDA_BF16, e, known->scales[e] ? known->scales[e] : 1);
        struct reference_value *scores =
            reference_values(known->scores, MIRCUDA_F32, KNOWN_EXPERTS);
        struct reference_route route = reference_select(
            mircuda_select_params(MIRCUDA_BF16, &known->routing, known->round_scores),
            mircuda_select_call(.tokens = 1,
                                .expert_scale = known->routing.expert_scale_dtype ? scales : NULL),
            scores, 0);
        for (int slot = 0; slot < known->routing.top_k; slot++) {
            const double weight = element_round(MIRCUDA_BF16, route.weights[slot].exact);
            if (route.ids[slot] != known->ids[slot] ||
                !(fabs(weight - known->weights[slot]) <= known->tolerance))
                stop_test("case %zu, slot %d: got %d with %.9g", i, slot, route.ids[slot], weight);
        }
        reference_route_free(&route);
        free(scores);
    }
}

// Eight scores that each allow `error`. Offered two ids, the reference must choose these two.
static void expect_choice(struct mircuda_routing routing, const double *exact, double error,
                          const int32_t *offered, int32_t first, int32_t second)
{
    struct reference_value scores[8];
    for (int e = 0; e < 8; e++)
        scores[e] = (struct reference_value){exact[e], error};
    routing.experts = 8;
    routing.top_k = 2;
    struct reference_route route =
        reference_select(mircuda_select_params(MIRCUDA_F32, &routing),
                         mircuda_select_call(.tokens = 1, .ids = (int32_t *)offered), scores, 0);
    if (route.ids[0] != first || route.ids[1] != second)
        stop_test("offered %d and %d: expected %d and %d, got %d and %d", offered[0], offered[1],
                  first, second, route.ids[0], route.ids[1]);
    reference_route_free(&route);
}

#define IDS(...) ((const int32_t[]){__VA_ARGS__})

static void only_near_ties_follow_the_kernel(void **state)
{
    (void)state;
    const struct mircuda_routing flat = {0}, grouped = {.groups = 4, .top_groups = 1};
    const double scores[] = {5, 1, 4.99, 2, 4.9, 0, 3, 3};
    expect_choice(flat, scores, 0.01, IDS(2, 0), 2, 0);
    expect_choice(flat, scores, 0.001, IDS(2, 0), 0, 2);
    expect_choice(flat, scores, 0.01, IDS(0, 4), 0, 2);
    expect_choice(flat, scores, 9, IDS(0, 0), 0, 2);
    expect_choice(flat, scores, 9, IDS(0, 8), 0, 2);
    expect_choice(flat, scores, 9, IDS(-1, 0), 0, 2);
    expect_choice(flat, (const double[8]){0}, 0, IDS(0, 2), 0, 1);

    expect_choice(grouped, scores, 0.01, IDS(2, 3), 2, 3);
    expect_choice(grouped, scores, 0.001, IDS(2, 3), 0, 1);
    expect_choice(grouped, scores, 0.01, IDS(0, 2), 0, 1);
    expect_choice(grouped, scores, 0.01, IDS(4, 5), 0, 1);
    struct mircuda_routing by_two = grouped;
    by_two.scoring = MIRCUDA_SCORING_SIGMOID;
    by_two.groups_by_best_two = true;
    expect_choice(by_two, scores, 0, IDS(0, 1), 6, 7);
}

static void normalize_rounds_its_scale_but_not_its_input(void **state)
{
    (void)state;
    // BF16 for 3, 4, 0, 0 and for 1, 2. The multiplier rounds to 1.
    const uint16_t input[] = {0x4040, 0x4080, 0, 0}, scale[] = {0x3f80, 0x4000};
    for (int i = 0; i < 2; i++) {
        struct reference_value *y =
            reference_normalize(mircuda_normalize_params(MIRCUDA_BF16, 2, 3.5f * i, 1.003f),
                                mircuda_normalize_call(2, input, scale));
        const double rms = i ? 4 : sqrt(12.5);
        assert_true(y[0].exact == 3 / rms && y[1].exact == 8 / rms);
        assert_true(i ? y[3].exact == 0 : isnan(y[3].exact));
        free(y);
    }
}

enum { TOKENS = 5, HIDDEN = 96 };

static const struct random_block_recipe recipe = {
    HIDDEN,
    80,
    {.experts = 6, .top_k = 2, .renormalize = true},
    MIRCUDA_ACTIVATION_SILU,
    {MIRCUDA_FORMAT_GPTQ_V2, 4, .group_size = 32, MIRCUDA_F16, MIRCUDA_F16},
    .shared_width = 48,
    .shared_gate = true};

static void shards_add_up_with_biases_residual_and_shared_expert(void **state)
{
    (void)state;
    static const struct reference_shard shards[][3] = {
        {{{0, 2}}, {{2}, {0, 33}}, {{2}, {33}}},
        {{{0, 2}, .shared_width = {0, 7}}, {{2}, {0, 33}, {7, 30}}, {{2}, {33}, {37}}},
    };
    struct reference_block block = random_block(&recipe);
    const struct mircuda_tensor input = random_vector(MIRCUDA_F32, TOKENS * HIDDEN, 0, 1, 0);
    const struct mircuda_moe_params *options =
        mircuda_moe_params(.dtype = MIRCUDA_F32, .residual = true);
    const struct mircuda_moe_call *call =
        mircuda_moe_call(TOKENS, .input = input.data, .residual = input.data);
    for (int split = 0; split < 2; split++) {
        block.shard = (struct reference_shard){0};
        struct reference_moe rest = reference_moe(&block, options, call);
        for (int rank = 0; rank < 3; rank++) {
            block.shard = shards[split][rank];
            struct reference_moe part = reference_moe(&block, options, call);
            for (int i = 0; i < TOKENS * HIDDEN; i++)
                rest.output[i].exact -= part.output[i].exact;
            reference_moe_free(&part);
        }
        for (int i = 0; i < TOKENS * HIDDEN; i++)
            assert_true(fabs(rest.output[i].exact) < 1e-12);
        reference_moe_free(&rest);
    }
    free((void *)input.data);
    random_block_free(&block);
}

// Only what the mirrors hold has to reach the mock, which runs no kernel.
static void expect_verdict(const struct moe_trial *trial, struct moe_run *run, bool passed,
                           const char *words)
{
    for (enum moe_array i = 0; i < MOE_ARRAYS; i++)
        assert_ok(guarded_upload(&run->arrays[i]));
    const struct trial_verdict verdict = moe_judge(trial, run);
    if (verdict.passed != passed || !strstr(verdict.text, words))
        stop_test("expected %s with \"%s\", got: %s", passed ? "a pass" : "a failure", words,
                  verdict.text);
}

// Writes the right result, with the output times `factor`.
static void write_result(const struct moe_trial *trial, struct moe_run *run, double factor)
{
    void *rows[MOE_OUTPUT];
    for (enum moe_array i = 0; i < MOE_OUTPUT; i++)
        rows[i] = guarded_row(&run->arrays[i], 0);
    struct reference_moe result = moe_expected(trial, &trial->plan.params, rows, TOKENS);
    memcpy(rows[MOE_IDS], result.route.ids, TOKENS * guarded_row_bytes(&run->arrays[MOE_IDS]));
    for (int i = 0; i < TOKENS * recipe.routing.top_k; i++)
        element_store(rows[MOE_WEIGHTS], MIRCUDA_F32, i, result.route.weights[i].exact);
    for (int i = 0; i < TOKENS * HIDDEN; i++)
        element_store(guarded_row(&run->arrays[MOE_OUTPUT], 0), MIRCUDA_BF16, i,
                      factor * result.output[i].exact);
    reference_moe_free(&result);
}

static void a_wrong_id_weight_element_or_canary_fails(void **state)
{
    (void)state;
    mircuda_device *device;
    struct moe_trial trial;
    struct moe_run run;
    assert_ok(mircuda_device_open(NULL, &device));
    assert_ok(moe_open(&trial, device, NULL,
                       &(struct moe_case){recipe, .options = {.start = MIRCUDA_MOE_FROM_SCORES,
                                                              .dtype = MIRCUDA_BF16,
                                                              .max_tokens = 1}}));
    assert_ok(moe_begin(&trial, &(struct moe_call){TOKENS}, &run));
    int32_t *ids = guarded_row(&run.arrays[MOE_IDS], 3);
    float *weights = guarded_row(&run.arrays[MOE_WEIGHTS], 3);
    void *output = guarded_row(&run.arrays[MOE_OUTPUT], 3);
    expect_verdict(&trial, &run, false, "id [0, 0] is -1");
    write_result(&trial, &run, 1);
    expect_verdict(&trial, &run, true, "limit 1.0e-02");
    ids[1] = ids[0];
    expect_verdict(&trial, &run, false, "id [3, 1]");
    write_result(&trial, &run, 1);
    weights[1] *= 1.001f;
    expect_verdict(&trial, &run, false, "1 of 10 out of bounds, worst [3, 1]");
    write_result(&trial, &run, 1.012);
    expect_verdict(&trial, &run, false, " 0 of 480 out of bounds");
    write_result(&trial, &run, 1);
    element_store(output, MIRCUDA_BF16, 7, element_load(output, MIRCUDA_BF16, 7) + 1);
    expect_verdict(&trial, &run, false, "1 of 480 out of bounds, worst [3, 7]");
    write_result(&trial, &run, 1);
    *(int32_t *)guarded_row(&run.arrays[MOE_IDS], TOKENS) = 0;
    expect_verdict(&trial, &run, false, "outside the ids");
    moe_end(&run);
    moe_close(&trial);
    mircuda_device_close(device);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_scores_give_known_routes),
        cmocka_unit_test(only_near_ties_follow_the_kernel),
        cmocka_unit_test(normalize_rounds_its_scale_but_not_its_input),
        cmocka_unit_test(shards_add_up_with_biases_residual_and_shared_expert),
        cmocka_unit_test(a_wrong_id_weight_element_or_canary_fails),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
