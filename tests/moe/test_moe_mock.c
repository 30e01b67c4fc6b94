// What the router, the banks and the mixture of experts refuse, and what they launch.
#include <math.h>

#include "harness/jobs.h"
#include "mock/fixture.h"

enum { TOKENS = 3, MAX_TOKENS = 40 };

// Each test defines its own ATTEMPT.
#define REFUSED(words, change) REFUSED_WITH(ATTEMPT, words, change)

static void open_layer(struct moe_trial *trial, struct moe_case layer)
{
    layer.options.max_tokens = MAX_TOKENS;
    assert_ok(moe_open(trial, device, stream, &layer));
}

static void open_banks(struct moe_trial *trial, struct moe_case layer)
{
    layer.banks_only = true;
    open_layer(trial, layer);
}

static void bad_routing_is_refused(void **state)
{
    (void)state;
    mircuda_select *select;
    struct mircuda_routing good =
        *mircuda_routing(.experts = 64, .top_k = 6, .groups = 16, .top_groups = 2);
#define ATTEMPT mircuda_select_create(device, mircuda_select_params(MIRCUDA_F32, &bad), &select)
    REFUSED("experts: expected 1 to 1024, got 0", bad.experts = 0);
    REFUSED("experts: expected 1 to 1024, got 1025", bad.experts = 1025);
    REFUSED("top_k: expected 1 to 64, got 0", bad.top_k = 0);
    REFUSED("top_k: expected 1 to 64, got 65", bad.top_k = 65);
    REFUSED("scoring", bad.scoring = 3);
    REFUSED("groups: expected a divisor", bad.groups = 5);
    REFUSED("groups: expected a divisor", bad.groups = 64);
    REFUSED("groups: expected a divisor", bad.groups = -4);
    REFUSED("top_groups: expected 2 to 16", bad.top_groups = 1);
    REFUSED("top_groups: expected 2 to 16", bad.top_groups = 17);
    REFUSED("score_scale", bad.score_scale = -1);
    REFUSED("score_scale", bad.score_scale = NAN);
    REFUSED("weight_scale", bad.weight_scale = INFINITY);
    REFUSED("choice_bias_dtype", bad.choice_bias_dtype = MIRCUDA_I32);
    REFUSED("expert_scale_dtype", bad.expert_scale_dtype = MIRCUDA_F64);
#undef ATTEMPT
    assert_refused(mircuda_select_create(device, mircuda_select_params(.routing = &good), &select),
                   MIRCUDA_ERROR_ARGUMENT, "weight_dtype");
    assert_refused(mircuda_select_create(device, mircuda_select_params(MIRCUDA_F32), &select),
                   MIRCUDA_ERROR_ARGUMENT, "routing");
}

static void bad_selections_and_empty_ones_launch_nothing(void **state)
{
    (void)state;
    struct select_trial trial;
    const struct mircuda_routing *routing = mircuda_routing(8, 2, .choice_bias_dtype = MIRCUDA_F32);
    assert_ok(select_open(&trial, device, stream, *mircuda_select_params(MIRCUDA_F32, routing),
                          TOKENS, SPREAD_UNIFORM));
    struct mircuda_select_call good = trial.call;
#define ATTEMPT mircuda_select_run(trial.select, &bad)
    REFUSED("tokens", bad.tokens = -1);
    REFUSED("scores", bad.scores = NULL);
    REFUSED("ids", bad.ids = NULL);
    REFUSED("weights: expected alignment", bad.weights = (char *)good.weights + 2);
    REFUSED("choice_bias", bad.choice_bias = NULL);
    REFUSED("expert_scale: expected NULL", bad.expert_scale = good.choice_bias);
    REFUSED("weights overlaps scores", bad.weights = trial.scores.data);
#undef ATTEMPT
    assert_ok(mircuda_select_run(trial.select, mircuda_select_call(.tokens = 0)));
    assert_int_equal(mock.launches, 0);
    select_close(&trial);
}

static void bad_norms_are_refused(void **state)
{
    (void)state;
    mircuda_normalize *normalize;
    {
        struct mircuda_normalize_params good = *mircuda_normalize_params(MIRCUDA_BF16, 8, 0, 1);
#define ATTEMPT mircuda_normalize_create(device, &bad, &normalize)
        REFUSED("dtype", bad.dtype = MIRCUDA_I8);
        REFUSED("width", bad.width = 0);
        REFUSED("width", bad.width = (1 << 24) + 1);
        REFUSED("epsilon", bad.epsilon = -1e-6f);
        REFUSED("epsilon", bad.epsilon = INFINITY);
        REFUSED("multiplier", bad.multiplier = NAN);
#undef ATTEMPT
        assert_ok(mircuda_normalize_create(device, &good, &normalize));
    }
    _Alignas(16) uint16_t rows[3][TOKENS * 8] = {0};
    struct mircuda_normalize_call good = *mircuda_normalize_call(TOKENS, rows[0], rows[1], rows[2]);
#define ATTEMPT mircuda_normalize_run(normalize, &bad)
    REFUSED("tokens", bad.tokens = -1);
    REFUSED("scale", bad.scale = NULL);
    REFUSED("input: expected rows aligned", bad.input = rows[0] + 1);
    REFUSED("output overlaps input", bad.output = rows[0]);
#undef ATTEMPT
    assert_ok(mircuda_normalize_run(normalize, mircuda_normalize_call(.tokens = 0)));
    assert_int_equal(mock.launches, 0);
    mircuda_normalize_destroy(normalize);
}

static void a_bank_takes_only_experts_that_fit(void **state)
{
    (void)state;
    struct random_recipe recipe = common_matrix(256, 64, ORDER_NONE);
    struct mircuda_matrix ordered = random_matrix(&recipe);
    recipe.order = ORDER_SHUFFLED;
    struct mircuda_matrix shuffled = random_matrix(&recipe);
    recipe.bits = 8;
    struct mircuda_matrix wider = random_matrix(&recipe);
    const struct mircuda_weights_params sources[] = {*mircuda_weights_params({&ordered}),
                                                     *mircuda_weights_params({&shuffled}),
                                                     *mircuda_weights_params({&wider})};
    mircuda_layout *layouts[LENGTH(sources)];
    for (int i = 0; i < LENGTH(sources); i++)
        assert_ok(mircuda_layout_create(NULL, &sources[i], &layouts[i]));

    mircuda_bank *bank;
    struct mircuda_bank_params good = *mircuda_bank_params(layouts[0], 4, 2, .stream = stream);
    _Alignas(256) static char memory[256];
#define ATTEMPT mircuda_bank_create(device, &bad, &bank)
    REFUSED("layout", bad.layout = NULL);
    REFUSED("first_expert", bad.first_expert = -1);
    REFUSED("experts", bad.experts = 0);
    REFUSED("experts: expected 1 to 1020", bad.experts = 1021);
    REFUSED("memory_bytes",
            (bad.memory = memory, bad.memory_bytes = mircuda_layout_bytes(layouts[0])));
#undef ATTEMPT
    assert_ok(mircuda_bank_create(device, &good, &bank));
    assert_refused(mircuda_bank_fill(bank, 3, sources), MIRCUDA_ERROR_ARGUMENT,
                   "expected 4 to 5, got 3");
    assert_refused(mircuda_bank_fill(bank, 6, sources), MIRCUDA_ERROR_ARGUMENT,
                   "expected 4 to 5, got 6");
    assert_refused(mircuda_bank_fill(bank, 4, &sources[1]), MIRCUDA_ERROR_ARGUMENT,
                   "mircuda_layout_merge");
    assert_int_equal(mock.launches, 0);
    mircuda_bank_destroy(bank);

    assert_refused(mircuda_layout_merge(layouts[0], layouts[2]), MIRCUDA_ERROR_UNSUPPORTED,
                   "8-bit");
    assert_ok(mircuda_layout_merge(layouts[0], layouts[1]));
    assert_ok(mircuda_bank_create(device, &good, &bank));
    for (int i = 0; i < 2; i++)
        assert_ok(mircuda_bank_fill(bank, 4 + i, &sources[i]));
    mircuda_bank_destroy(bank);
    for (int i = 0; i < LENGTH(sources); i++) {
        mircuda_layout_destroy(layouts[i]);
        random_matrix_free((struct mircuda_matrix *)sources[i].matrices[0]);
    }
}

static void bad_expert_operations_are_refused(void **state)
{
    (void)state;
    struct moe_trial trial;
    open_banks(&trial, common_moe(MIRCUDA_MOE_FROM_IDS));
    const struct mircuda_moe_params *layer = &trial.plan.params;
    mircuda_experts *experts;
    {
        struct mircuda_experts_params good =
            *mircuda_experts_params(MIRCUDA_EXPERTS_GATED, layer->up, layer->bank_experts, 1,
                                    MIRCUDA_BF16, MIRCUDA_ACTIVATION_SILU, .max_tokens = 1);
#define ATTEMPT mircuda_experts_create(device, &bad, &experts)
        REFUSED("kind", bad.kind = 4);
        REFUSED("layout: expected a gated pair", bad.layout = layer->down);
        REFUSED("layout: expected one matrix", bad.kind = MIRCUDA_EXPERTS_REDUCE);
        REFUSED("activation", bad.kind = MIRCUDA_EXPERTS_PAIR);
        REFUSED("activation", bad.activation = MIRCUDA_ACTIVATION_NONE);
        REFUSED("activation", bad.activation = 99);
        REFUSED("activation_limit", bad.activation = MIRCUDA_ACTIVATION_CLAMPED_SWIGLU);
        REFUSED("activation_limit", bad.activation = MIRCUDA_ACTIVATION_CLAMPED_SILU);
        REFUSED("experts", bad.experts = 0);
        REFUSED("slots", bad.slots = 0);
        REFUSED("dtype", bad.dtype = MIRCUDA_F32);
        REFUSED("max_tokens", (bad.slots = 8, bad.max_tokens = (1 << 27) + 1));
#undef ATTEMPT
        assert_ok(mircuda_experts_create(device, &good, &experts));
    }
    _Alignas(256) static char memory[3][1024], scratch[1 << 16];
    struct mircuda_experts_call good = *mircuda_experts_call(
        trial.packed.call.up, 1, memory[0], (int32_t *)memory[1], .output = memory[2],
        .scratch = scratch, .scratch_bytes = sizeof scratch, .stream = stream);
#define ATTEMPT mircuda_experts_run(experts, &bad)
    REFUSED("layout", bad.bank = trial.packed.call.down);
    REFUSED("tokens", bad.tokens = 2);
    REFUSED("ids", bad.ids = NULL);
    REFUSED("weights: expected NULL", bad.weights = memory[1]);
    REFUSED("up_output: expected NULL", bad.up_output = memory[1]);
    REFUSED("input: expected rows aligned", bad.input = memory[0] + 2);
    REFUSED("output overlaps input", bad.output = memory[0]);
    REFUSED("scratch_bytes", bad.scratch_bytes = 0);
#undef ATTEMPT
    mock.launches = 0;
    assert_ok(mircuda_experts_run(experts, mircuda_experts_call(.tokens = 0)));
    assert_ok(mircuda_experts_run(experts, &good));
    assert_int_equal(mock.launches, 1);
    mircuda_experts_destroy(experts);
    moe_close(&trial);
}

static void bad_layers_are_refused(void **state)
{
    (void)state;
    struct moe_trial trial;
    open_banks(&trial, common_moe(MIRCUDA_MOE_FROM_INPUT));
    mircuda_moe *moe;
    struct mircuda_moe_params good = trial.plan.params;
#define ATTEMPT mircuda_moe_create(device, &bad, &moe)
    REFUSED("start", bad.start = 3);
    REFUSED("routing", bad.routing = NULL);
    REFUSED("top_k", bad.routing = mircuda_routing(16, 17));
    REFUSED("dtype", bad.dtype = MIRCUDA_F32);
    REFUSED("bank_experts: expected 0 to 16, got 17", bad.bank_experts = 17);
    REFUSED("max_tokens", bad.max_tokens = (1 << 27) + 1);
    REFUSED("activations", bad.activations = 6);
    REFUSED("up: expected a layout", bad.up = NULL);
    REFUSED("down: expected 160 inputs and 192 outputs, got 288", bad.down = good.shared_down);
    REFUSED("down: expected one matrix", bad.down = good.up);
    REFUSED("shared_down: expected a layout", bad.shared_down = NULL);
    REFUSED("shared_down: expected 288 inputs", bad.shared_down = good.down);
    REFUSED("shared_gate", bad.shared_up = bad.shared_down = NULL);
    REFUSED("router", bad.router = NULL);
    REFUSED("16 outputs, got 192 and 17", bad.shared_gate = false);
    REFUSED("router: expected none", bad.start = MIRCUDA_MOE_FROM_SCORES);
    REFUSED("activation", bad.activation = MIRCUDA_ACTIVATION_NONE);
    REFUSED("activation", bad.activation = MIRCUDA_ACTIVATION_RELU_SQUARED);
    REFUSED("activation_limit",
            (bad.activation = MIRCUDA_ACTIVATION_CLAMPED_SWIGLU, bad.activation_limit = NAN));
    REFUSED("norm_epsilon", (bad.rms_norm = true, bad.norm_epsilon = -1));
#undef ATTEMPT
    moe_close(&trial);
}

#define ATTEMPT mircuda_moe_run(trial.moe, &bad)

static void bad_calls_and_empty_ones_launch_nothing(void **state)
{
    (void)state;
    struct moe_trial trial;
    struct moe_run run;
    open_layer(&trial, common_moe(MIRCUDA_MOE_FROM_INPUT));
    assert_ok(moe_begin(&trial, &(struct moe_call){TOKENS}, &run));
    struct mircuda_moe_call good = run.call;
    REFUSED("tokens", bad.tokens = -1);
    REFUSED("tokens", bad.tokens = MAX_TOKENS + 1);
    REFUSED("up: ", bad.up = NULL);
    REFUSED("down: ", bad.down = good.up);
    REFUSED("router: ", bad.router = NULL);
    REFUSED("shared_up: ", bad.shared_up = good.shared_down);
    REFUSED("shared_down: ", bad.shared_down = NULL);
    REFUSED("choice_bias: expected NULL", bad.choice_bias = good.input);
    REFUSED("norm_weight: expected NULL", bad.norm_weight = good.input);
    REFUSED("router_norm_weight: expected NULL", bad.router_norm_weight = good.input);
    REFUSED("scores: expected NULL", bad.scores = good.input);
    REFUSED("input", bad.input = NULL);
    REFUSED("input: expected rows aligned", bad.input = (const char *)good.input + 2);
    REFUSED("input_stride", bad.input_stride = 8);
    REFUSED("router", bad.router_input = (const char *)good.input + 2);
    REFUSED("output", bad.output = NULL);
    REFUSED("overflow", bad.output_stride = INT64_MAX / 2);
    REFUSED("output overlaps input", bad.input = (const char *)good.output + 16);
    REFUSED("output overlaps residual", bad.residual = (const char *)good.output + 16);
    REFUSED("ids overlaps weights", bad.ids = (int32_t *)good.weights);
    REFUSED("residual", bad.residual = NULL);
    REFUSED("scratch_bytes", bad.scratch_bytes--);
    REFUSED("scratch", bad.scratch = (char *)good.scratch + 16);

    mircuda_bank *empty;
    for (int32_t experts = 15; experts <= 16; experts++) {
        assert_ok(mircuda_bank_create(device, mircuda_bank_params(trial.plan.params.up, 0, experts),
                                      &empty));
        REFUSED(experts == 16 ? "16 of its 16 experts have not been filled"
                              : "expected 16 experts, got 15",
                bad.up = empty);
        mircuda_bank_destroy(empty);
    }
    mock.launches = 0;
    assert_ok(mircuda_moe_run(trial.moe, mircuda_moe_call(.tokens = 0)));
    assert_int_equal(mock.launches, 0);
    moe_end(&run);
    moe_close(&trial);
}

static void a_later_start_needs_its_arrays_and_banks_of_one_range(void **state)
{
    (void)state;
    for (mircuda_moe_start start = MIRCUDA_MOE_FROM_SCORES; start <= MIRCUDA_MOE_FROM_IDS;
         start++) {
        struct moe_case layer = common_moe(start);
        struct moe_trial trial, other;
        struct moe_run run;
        layer.shard.experts = (struct reference_range){0, 8};
        open_layer(&trial, layer);
        layer.shard.experts.first = 8;
        open_banks(&other, layer);
        assert_ok(moe_begin(&trial, &(struct moe_call){TOKENS}, &run));
        struct mircuda_moe_call good = run.call;
        REFUSED("first_expert", bad.down = other.packed.call.down);
        REFUSED("shared_gate_scores", bad.shared_gate_scores = NULL);
        REFUSED("router: expected NULL", bad.router = good.shared_up);
        REFUSED("router_input: expected NULL", bad.router_input = good.input);
        if (start == MIRCUDA_MOE_FROM_SCORES) {
            REFUSED("scores", bad.scores = NULL);
            REFUSED("output overlaps padding", bad.padding = good.output);
        } else {
            REFUSED("ids", bad.ids = NULL);
            REFUSED("weights", bad.weights = NULL);
            REFUSED("padding: expected NULL", bad.padding = good.input);
        }
        moe_end(&run);
        moe_close(&other);
        moe_close(&trial);
    }
}

static void one_token_takes_three_launches_and_no_call_waits_or_compiles(void **state)
{
    (void)state;
    for (mircuda_moe_start start = 0; start <= MIRCUDA_MOE_FROM_IDS; start++) {
        struct moe_trial trial;
        struct moe_run run;
        struct mircuda_jit_counters before, after;
        open_layer(&trial, common_moe(start));
        assert_ok(moe_begin(&trial, &(struct moe_call){MAX_TOKENS}, &run));
        assert_ok(mircuda_jit_get_counters(device, &before));
        const int live = mock_live_total();
        mock.synchronizations = 0;
        for (run.call.tokens = MAX_TOKENS; run.call.tokens; run.call.tokens--) {
            mock.launches = 0;
            assert_ok(mircuda_moe_run(trial.moe, &run.call));
        }
        assert_int_equal(mock.launches, start == MIRCUDA_MOE_FROM_INPUT ? 3 : 2);
        assert_int_equal(mock.synchronizations, 0);
        assert_int_equal(mock_live_total(), live);
        assert_ok(mircuda_jit_get_counters(device, &after));
        assert_int_equal(after.hits + after.misses, before.hits + before.misses);
        moe_end(&run);
        moe_close(&trial);
    }
}

static void batch_invariance_launches_alike_at_every_count(void **state)
{
    (void)state;
    struct moe_case layer = common_moe(MIRCUDA_MOE_FROM_INPUT);
    layer.options.batch_invariant = true;
    struct moe_trial trial;
    struct moe_run run;
    open_layer(&trial, layer);
    assert_ok(moe_begin(&trial, &(struct moe_call){MAX_TOKENS}, &run));
    mock.launches = 0;
    assert_ok(mircuda_moe_run(trial.moe, &run.call));
    const int launches = mock.launches;
    while (--run.call.tokens) {
        mock.launches = 0;
        assert_ok(mircuda_moe_run(trial.moe, &run.call));
        assert_int_equal(mock.launches, launches);
    }
    moe_end(&run);
    moe_close(&trial);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        mock_test(bad_routing_is_refused),
        mock_test(bad_selections_and_empty_ones_launch_nothing),
        mock_test(bad_norms_are_refused),
        mock_test(a_bank_takes_only_experts_that_fit),
        mock_test(bad_expert_operations_are_refused),
        mock_test(bad_layers_are_refused),
        mock_test(bad_calls_and_empty_ones_launch_nothing),
        mock_test(a_later_start_needs_its_arrays_and_banks_of_one_range),
        mock_test(one_token_takes_three_launches_and_no_call_waits_or_compiles),
        mock_test(batch_invariance_launches_alike_at_every_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
