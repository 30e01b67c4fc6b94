// Holds what a mixture of experts left in GPU memory against the reference.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "verify/moe.h"

// The sample of tokens is sized for this many f64 products.
enum { PRODUCT_BUDGET = 1 << 27, FEWEST_SAMPLES = 4 };

// The sampled rows of the mirror, dense. NULL for an array that the call lacks.
static void *gather(const struct guarded *rows, const int64_t *sample, int64_t count)
{
    if (!rows->mirror)
        return NULL;
    const size_t bytes = guarded_row_bytes(rows);
    char *dense = allocate(count, bytes);
    for (int64_t i = 0; i < count; i++)
        memcpy(dense + i * bytes, guarded_row(rows, sample[i]), bytes);
    return dense;
}

// One product that rounds its activations widens the bounds of all.
struct trial_rounding moe_rounding(const struct moe_trial *trial, int64_t tokens)
{
    const struct mircuda_moe_params *params = &trial->plan.params;
    const struct mircuda_expert *experts[] = {trial->block.experts, &trial->block.common.shared};
    struct trial_rounding all = {0};
    for (int i = 0; i < 2; i++) {
        const struct trial_rounding one = trial_rounding(
            trial->device,
            mircuda_weights_params(.matrices = {&experts[i]->gate, &experts[i]->up,
                                                &experts[i]->down}),
            mircuda_linear_params(.input_dtype = params->dtype, .activations = params->activations,
                                  .batch_invariant = params->batch_invariant),
            tokens);
        all.activations = MAX(all.activations, one.activations);
        all.fp8_weights |= one.fp8_weights;
    }
    return all;
}

static struct trial_verdict compare_output(const struct guarded *output,
                                           const struct reference_value *values,
                                           const int64_t *sample, int64_t count, double l2_limit)
{
    struct reference_tally tally = {0};
    for (int64_t token = 0, i = 0; token < output->rows; token++) {
        const bool sampled = i < count && sample[i] == token;
        const void *row = guarded_row(output, token);
        for (int64_t n = 0; n < output->columns; n++) {
            const double got = element_load(row, output->dtype, n);
            if (sampled || !isfinite(got))
                reference_compare(&tally, token, n, got,
                                  sampled ? values[i * output->columns + n]
                                          : (struct reference_value){0, INFINITY});
        }
        i += sampled;
    }
    return trial_summary(&tally, l2_limit);
}

static struct trial_verdict check_range(const struct guarded *ids, int32_t experts)
{
    const int32_t *got = guarded_row(ids, 0);
    struct trial_verdict verdict = {true, .error = NAN};
    for (int64_t pair = 0; verdict.passed && pair < ids->rows * ids->columns; pair++)
        if (got[pair] < 0 || got[pair] >= experts) {
            verdict.passed = false;
            snprintf(verdict.text, sizeof verdict.text, "token %" PRId64 " has the id %d",
                     pair / ids->columns, got[pair]);
        }
    return verdict;
}

struct reference_moe moe_expected(const struct moe_trial *trial,
                                  const struct mircuda_moe_params *options,
                                  void *const rows[MOE_OUTPUT], int64_t tokens)
{
    return reference_moe(
        &trial->block, options,
        mircuda_moe_call(.tokens = tokens, .input = rows[MOE_INPUT],
                         .router_input = rows[MOE_ROUTER_INPUT], .scores = rows[MOE_SCORES],
                         .shared_gate_scores = rows[MOE_GATE_SCORES], .ids = rows[MOE_IDS],
                         .weights = rows[MOE_WEIGHTS], .residual = rows[MOE_RESIDUAL]));
}

static struct trial_verdict compare(const struct moe_trial *trial, const struct moe_run *run)
{
    const struct guarded *arrays = run->arrays, *output = &arrays[MOE_OUTPUT];
    struct mircuda_moe_params options = trial->plan.params;
    const struct trial_rounding rounding = moe_rounding(trial, run->asked.tokens);
    options.activations = rounding.activations;
    const int64_t width = options.routing->top_k * mircuda_layout_inputs(options.down) +
                          mircuda_layout_inputs(options.shared_down);
    const int64_t cost = output->columns * (3 * width + options.routing->experts);
    const int64_t count = MIN(output->rows, MAX(PRODUCT_BUDGET / cost, FEWEST_SAMPLES));
    int64_t *sample = trial_sample(output->rows, count, run->asked.seed);
    void *rows[MOE_OUTPUT];
    for (enum moe_array i = 0; i < MOE_OUTPUT; i++)
        rows[i] = gather(&arrays[i], sample, count);
    struct reference_moe expected = moe_expected(trial, &options, rows, count);
    options.activations = trial_coarsest(rounding);

    struct trial_verdict verdict = {true};
    if (options.start != MIRCUDA_MOE_FROM_IDS) {
        verdict =
            select_compare(&arrays[MOE_IDS], &arrays[MOE_WEIGHTS], &expected.route, sample, count);
        if (verdict.passed)
            verdict = check_range(&arrays[MOE_IDS], options.routing->experts);
    }
    if (verdict.passed)
        verdict = compare_output(
            output, expected.output, sample, count,
            reference_moe_l2_limit(&options, expected.output, count, output->columns));
    reference_moe_free(&expected);
    for (enum moe_array i = 0; i < MOE_OUTPUT; i++)
        free(rows[i]);
    free(sample);
    return verdict;
}

struct trial_verdict moe_judge(const struct moe_trial *trial, struct moe_run *run)
{
    static const char *const names[MOE_ARRAYS] = {
        [MOE_IDS] = "the ids", "the weights", "the output's rows", "the scratch"};
    const bool from_ids = trial->plan.params.start == MIRCUDA_MOE_FROM_IDS;
    const char *overrun = NULL;
    for (enum moe_array i = from_ids ? MOE_OUTPUT : MOE_IDS; i < MOE_ARRAYS; i++) {
        const mircuda_status status = guarded_download(&run->arrays[i]);
        if (status)
            return trial_failure(status);
        if (!guarded_intact(&run->arrays[i]))
            overrun = names[i];
    }
    return trial_overrun(compare(trial, run), overrun);
}

struct trial_verdict moe_check(const struct moe_trial *trial, const struct moe_call *call)
{
    struct moe_run run;
    mircuda_status status = moe_begin(trial, call, &run);
    if (!status)
        status = mircuda_moe_run(trial->moe, &run.call);
    const struct trial_verdict verdict = status ? trial_failure(status) : moe_judge(trial, &run);
    moe_end(&run);
    return verdict;
}
