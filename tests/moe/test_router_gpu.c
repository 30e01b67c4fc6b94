// Selecting and normalizing, as operations of their own.
#include <math.h>
#include <stdlib.h>

#include "harness/jobs.h"
#include "reference/known_routes.h"

#define SIGMOID MIRCUDA_SCORING_SIGMOID

static bool open_select(struct job *job, struct mircuda_select_params params, int64_t tokens)
{
    return job_ok(job,
                  select_open(&job->select, job->device, NULL, params, tokens, SPREAD_UNIFORM));
}

static bool check_select(struct job *job)
{
    struct select_trial *trial = &job->select;
    return job_ok(job, select_upload(trial)) &&
           job_ok(job, mircuda_select_run(trial->select, &trial->call)) &&
           job_passed(job, select_judge(trial));
}

GPU_TEST(known_scores_give_known_routes, LENGTH(known_routes))
{
    const struct known_route *known = &known_routes[job->index];
    const struct select_trial *trial = &job->select;
    if (!open_select(job,
                     *mircuda_select_params(MIRCUDA_BF16, &known->routing, known->round_scores), 1))
        return;
    memcpy(guarded_row(&trial->scores, 0), known->scores, guarded_row_bytes(&trial->scores));
    for (int e = 0; e < trial->expert_scale.columns; e++)
        element_store(guarded_row(&trial->expert_scale, 0), MIRCUDA_BF16, e,
                      known->scales[e] ? known->scales[e] : 1);
    if (!check_select(job))
        return;
    for (int slot = 0; slot < known->routing.top_k; slot++) {
        const int32_t id = ((const int32_t *)guarded_row(&trial->ids, 0))[slot];
        const double weight = element_load(guarded_row(&trial->weights, 0), MIRCUDA_BF16, slot);
        if (id != known->ids[slot] || !(fabs(weight - known->weights[slot]) <= known->tolerance))
            job_fail(job, "slot %d: expected %d with %.9g, got %d with %.9g", slot,
                     known->ids[slot], known->weights[slot], id, weight);
    }
}

static const struct router {
    struct mircuda_routing routing;
    mircuda_dtype weight_dtype;
    int64_t tokens;
} routers[] = {
    {{.experts = 1, .top_k = 1}, MIRCUDA_F32, 37},
    {{.experts = 8, .top_k = 4, .renormalize = true}, MIRCUDA_BF16, 4 * 65536 + 1},
    {{.experts = 60, .top_k = 4, .score_scale = 0.3f, .expert_scale_dtype = MIRCUDA_F16},
     MIRCUDA_F16,
     101},
    {{.experts = 160, .top_k = 6, .groups = 8, .top_groups = 3, .weight_scale = 16},
     MIRCUDA_F32,
     101},
    {{.experts = 256,
      .top_k = 8,
      SIGMOID,
      8,
      4,
      .weight_scale = 2.5f,
      MIRCUDA_F32,
      .renormalize = true,
      .groups_by_best_two = true},
     MIRCUDA_F32,
     101},
    {{.experts = 96,
      .top_k = 3,
      .groups = 32,
      .top_groups = 1,
      .choice_bias_dtype = MIRCUDA_BF16,
      .groups_by_best_two = true},
     MIRCUDA_F32,
     101},
    {{.experts = 100, .top_k = 100, SIGMOID}, MIRCUDA_F32, 37},
    {{.experts = 1024, .top_k = 40, .expert_scale_dtype = MIRCUDA_F32, .renormalize = true},
     MIRCUDA_F32,
     37},
};

enum spoiling { ALL_NAN, ONE_NAN, ALL_BELOW, TWO_ABOVE, TIES, LARGE, SPOILINGS };

static void spoil(float *scores, int experts, enum spoiling kind, int64_t token)
{
    for (int e = 0; e < experts; e++) {
        const bool first = e == token % experts, second = e == token * 7 / 3 % experts;
        const float spoiled[SPOILINGS] = {
            [ALL_NAN] = NAN,
            [ONE_NAN] = first ? NAN : scores[e],
            [ALL_BELOW] = -INFINITY,
            [TWO_ABOVE] = first || second ? INFINITY : scores[e],
            [TIES] = floorf(scores[e]) + 0.3f,
            [LARGE] = 50 * scores[e],
        };
        scores[e] = spoiled[kind];
    }
}

GPU_TEST(any_scores_match_the_reference_and_leave_other_tokens_alone, LENGTH(routers))
{
    const struct router *router = &routers[job->index];
    const struct select_trial *trial = &job->select;
    if (!open_select(job, *mircuda_select_params(router->weight_dtype, &router->routing),
                     router->tokens) ||
        !check_select(job))
        return;
    struct guarded ids = guarded_snapshot(&trial->ids), weights = guarded_snapshot(&trial->weights);
    for (int64_t token = 1; token < router->tokens; token += 2)
        spoil(guarded_row(&trial->scores, token), router->routing.experts, token / 2 % SPOILINGS,
              token);
    bool same = check_select(job);
    for (int64_t token = 0; same && token < router->tokens; token += 2)
        if (!(same = same_row(&ids, token, &trial->ids, token) &&
                     same_row(&weights, token, &trial->weights, token)))
            job_fail(job, "token %d changed with its neighbours' scores", (int)token);
    guarded_destroy(&ids);
    guarded_destroy(&weights);
}

static const struct norm {
    struct mircuda_normalize_params params;
    int64_t tokens;
} norms[] = {
    {{.dtype = MIRCUDA_BF16, 2816, 1e-6f, 0.018844f}, 9},
    {{.dtype = MIRCUDA_BF16, 20000, 0, -3}, 5},
    {{.dtype = MIRCUDA_BF16, 8, 0.5f, 1}, 70000},
    {{.dtype = MIRCUDA_BF16, 64, 1e-6f, 0}, 5},
    {{.dtype = MIRCUDA_BF16, 1, 0, 1}, 5},
    {{.dtype = MIRCUDA_BF16, 333, 0.25f, 0.7f}, 9},
    {{.dtype = MIRCUDA_F16, 4096, 1e-5f, 0.3f}, 9},
    {{.dtype = MIRCUDA_F32, 1001, 1e-5f, 0.3f}, 9},
};

enum { INPUT, SCALE, OUTPUT, NORM_ARRAYS };
enum { ZERO_TOKEN = 1, NAN_TOKEN = 3 };

static mircuda_status run_norm(const struct job *job, const mircuda_normalize *normalize,
                               struct guarded *arrays)
{
    const struct norm *norm = &norms[job->index];
    const mircuda_dtype dtype = norm->params.dtype;
    for (int i = 0; i < NORM_ARRAYS; i++)
        RETURN_IF_FAILED(guarded_create(&arrays[i], job->device, NULL, dtype,
                                        i == SCALE ? 1 : norm->tokens, norm->params.width,
                                        (struct placement){0}));
    moe_randomize(&arrays[INPUT], INPUT, SPREAD_UNIFORM);
    moe_randomize(&arrays[SCALE], SCALE, SPREAD_UNIFORM);
    memset(guarded_row(&arrays[INPUT], ZERO_TOKEN), 0, guarded_row_bytes(&arrays[INPUT]));
    element_store(guarded_row(&arrays[INPUT], NAN_TOKEN), dtype, norm->params.width - 1, NAN);
    // Poison would pass for the NaN that some rows must get.
    memset(guarded_row(&arrays[OUTPUT], 0), 0x3c,
           norm->tokens * guarded_row_bytes(&arrays[OUTPUT]));
    for (int i = 0; i < NORM_ARRAYS; i++)
        RETURN_IF_FAILED(guarded_upload(&arrays[i]));
    RETURN_IF_FAILED(mircuda_normalize_run(
        normalize, mircuda_normalize_call(norm->tokens, arrays[INPUT].data, arrays[SCALE].data,
                                          arrays[OUTPUT].data)));
    return guarded_download(&arrays[OUTPUT]);
}

static struct trial_verdict judge_norm(const struct norm *norm, const struct guarded *arrays)
{
    struct reference_value *values = reference_normalize(
        &norm->params, mircuda_normalize_call(norm->tokens, guarded_row(&arrays[INPUT], 0),
                                              guarded_row(&arrays[SCALE], 0)));
    const int64_t width = norm->params.width;
    struct reference_tally tally = {0};
    for (int64_t at = 0; at < norm->tokens * width; at++) {
        const double got = element_load(guarded_row(&arrays[OUTPUT], 0), norm->params.dtype, at);
        if (!isnan(got) || !isnan(values[at].exact))
            reference_compare(&tally, at / width, at % width, got, values[at]);
    }
    free(values);
    return trial_overrun(trial_summary(&tally, INFINITY),
                         guarded_intact(&arrays[OUTPUT]) ? NULL : "the output");
}

GPU_TEST(normalize_matches_the_reference_with_zero_and_nan_rows, LENGTH(norms))
{
    struct mircuda_normalize_params params = norms[job->index].params;
    params.struct_size = sizeof params;
    mircuda_normalize *normalize;
    struct guarded arrays[NORM_ARRAYS] = {0};
    mircuda_status status = mircuda_normalize_create(job->device, &params, &normalize);
    if (!status)
        status = run_norm(job, normalize, arrays);
    const struct trial_verdict verdict =
        status ? trial_failure(status) : judge_norm(&norms[job->index], arrays);
    if (!verdict.passed)
        job_fail(job, "normalize %s of width %d: %s", mircuda_dtype_name(params.dtype),
                 (int)params.width, verdict.text);
    for (int i = 0; i < NORM_ARRAYS; i++)
        guarded_destroy(&arrays[i]);
    mircuda_normalize_destroy(normalize);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_scores_give_known_routes),
        cmocka_unit_test(any_scores_match_the_reference_and_leave_other_tokens_alone),
        cmocka_unit_test(normalize_matches_the_reference_with_zero_and_nan_rows),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
