// The planner's choices, against the survey's timings and on cards that cannot be run here.
#include <stdlib.h>

#include "gemm/search.h"
#include "support/testing.h"
#include "tune/cases.h"

static void expect_regret(const char *path, int least_cases, struct regret bound)
{
    struct cases cases;
    assert_int_equal(read_cases(path, &cases), 0);
    assert_true(cases.count >= least_cases);
    const struct regret found = measure_regret(&cases, NULL);
    free_cases(&cases);
    if (found.median > bound.median || found.percentile_95 > bound.percentile_95 ||
        found.worst > bound.worst)
        stop_test("%s: median %.3f, 95th percentile %.3f, worst %.3f", path, found.median,
                  found.percentile_95, found.worst);
}

static void choices_are_near_the_best_on_the_survey(void **state)
{
    (void)state;
    expect_regret(TUNE_FOLDER "/survey.csv", 500, (struct regret){1.01, 1.08, 1.2});
}

static void choices_are_near_the_best_on_random_shapes_outside_the_fit(void **state)
{
    (void)state;
    expect_regret(TUNE_FOLDER "/held_out.csv", 90, (struct regret){1.05, 1.1, 1.15});
}

static void choices_are_near_the_best_on_fewer_multiprocessors(void **state)
{
    (void)state;
    expect_regret(TUNE_FOLDER "/small_cards.csv", 24, (struct regret){1.02, 1.05, 1.1});
}

static void choices_for_other_formats_keep_their_regret(void **state)
{
    (void)state;
    expect_regret(TUNE_FOLDER "/other_formats.csv", 96, (struct regret){1.04, 1.25, 1.4});
}

static struct mc_plan_query int4_query(const struct mc_hardware *hardware, int features,
                                       int k_tiles, int rows, int tokens)
{
    return (struct mc_plan_query){hardware,
                                  {.format = {TYPE_U4, 128, TYPE_BF16, 4},
                                   .k_tiles = k_tiles,
                                   .rows = rows,
                                   .features = features,
                                   .input_type = TYPE_BF16,
                                   .output_type = TYPE_BF16},
                                  tokens};
}

// The rates of decode kernels would have a batch convert its weights once for every 8 tokens.
static void batches_get_wide_tiles_on_gpus_without_wgmma(void **state)
{
    (void)state;
    const struct mc_hardware card = {.multiprocessors = 170,
                                     .block_bytes = 99 << 10,
                                     .multiprocessor_bytes = 100 << 10,
                                     .bytes_per_us = 1.7e6,
                                     .clusters = {0, 170}};
    static const int architectures[] = {80, 89, 100, 120};
    for (int i = 0; i < 4; i++)
        for (int tokens = 256; tokens <= 4096; tokens *= 4) {
            struct mc_launch_set best;
            const struct mc_plan_query query =
                int4_query(&card, architectures[i], 32, 14336, tokens);
            assert_ok(mc_best_launches(&query, NULL, &best));
            assert_in_range(best.plans->config.kernel.tokens, 48, 64);
            assert_int_equal(mc_mma_sync.cost_class(&query, &best.plans->config.kernel),
                             MC_COST_BATCH);
        }
}

static const struct mc_hardware h100 = {
    132, 227 << 10, 228 << 10, 3.2e6, {0, 132, 66, 39, 30, 22, 17, 15, 15}};

static void rows_just_past_a_wave_get_a_second_launch(void **state)
{
    (void)state;
    struct mc_launch_set best;
    const struct mc_plan_query query = int4_query(&h100, 90, 32, 141 * 128, 256);
    assert_ok(mc_best_launches(&query, NULL, &best));
    assert_int_equal(best.count, 2);
    const struct mc_plan *first = &best.plans[0], *second = &best.plans[1];
    const int first_rows =
        first->tiling.row_blocks * mc_block_tiles(&first->config.kernel) * TILE_ROWS;
    assert_int_equal(second->tiling.first_band * BAND_ROWS, first_rows);
    assert_true(first_rows + second->tiling.row_blocks * mc_block_tiles(&second->config.kernel) *
                                 TILE_ROWS >=
                query.problem.rows);
}

static void an_invariant_layer_adds_in_one_order_at_every_count(void **state)
{
    (void)state;
    struct mc_gemm gemm = {int4_query(&h100, 90, 112, 1024, 1).problem,
                           .ranges = calloc(MC_MAX_RANGES, sizeof *gemm.ranges)};
    gemm.problem.invariant = true;
    assert_ok(mc_plan_ranges(&gemm, &h100, NULL, 1 << 20));
    assert_int_equal(gemm.ranges[gemm.range_count - 1].max_tokens, 1 << 20);
    const struct mc_launch_config *first = &gemm.ranges->launches.plans->config;
    for (const struct mc_token_range *range = gemm.ranges; range < gemm.ranges + gemm.range_count;
         range++)
        for (int i = 0; i < range->launches.count; i++) {
            const struct mc_launch_config *config = &range->launches.plans[i].config;
            assert_true(config->split_k == first->split_k &&
                        config->kernel.k_slices == first->kernel.k_slices &&
                        config->kernel.family == first->kernel.family);
        }
    free(gemm.ranges);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(choices_are_near_the_best_on_the_survey),
        cmocka_unit_test(choices_are_near_the_best_on_random_shapes_outside_the_fit),
        cmocka_unit_test(choices_are_near_the_best_on_fewer_multiprocessors),
        cmocka_unit_test(choices_for_other_formats_keep_their_regret),
        cmocka_unit_test(batches_get_wide_tiles_on_gpus_without_wgmma),
        cmocka_unit_test(rows_just_past_a_wave_get_a_second_launch),
        cmocka_unit_test(an_invariant_layer_adds_in_one_order_at_every_count),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
