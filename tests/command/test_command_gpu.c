#include "command/mixture.h"
#include "support/gpu.h"

static void apply_runs_on_the_gpu(void **state)
{
    (void)state;
    require_gpu();
    apply_to_all_inputs(false);
}

static void check_passes_a_checkpoint(void **state)
{
    (void)state;
    require_gpu();
    expect(MIRCUDA "check model", 0, "1 of 1 layers passed");
}

static void a_block_is_applied_and_checked(void **state)
{
    (void)state;
    require_gpu();
    apply_mixture_to_all_inputs(false);
    expect(MIRCUDA "check mixture", 0, "1 of 1 layers passed");
}

static void a_model_with_dense_and_moe_blocks_is_timed(void **state)
{
    (void)state;
    require_gpu();
    expect(SMALL_MODEL(QWEN2_MOE ", \"mlp_only_layers\": [0]") BENCH_MODEL " --tokens 1,5 --csv", 0,
           "\nmodel,128x6,5,");
}

// At the longer context, later sequences share pages in the call that is checked.
static void attention_is_timed(void **state)
{
    (void)state;
    require_gpu();
    expect(MIRCUDA "bench attention --shape 8x2x128 --tokens 1,9 --context 100,9000 --csv", 0,
           ",9000\nattention,8x2x128,9,");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        model_test(apply_runs_on_the_gpu),
        model_test(check_passes_a_checkpoint),
        model_test(a_block_is_applied_and_checked),
        model_test(a_model_with_dense_and_moe_blocks_is_timed),
        model_test(attention_is_timed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
