// Selecting and normalizing, as operations of their own.
#include <math.h>

#include "harness/kernel_cases.h"
#include "reference/known_routes.h"

#define SIGMOID MIRCUDA_SCORING_SIGMOID
#define SQRT_SOFTPLUS MIRCUDA_SCORING_SQRT_SOFTPLUS

static bool begin_select(struct job *job, struct mircuda_routing routing, mircuda_dtype dtype,
                         bool round_scores, int64_t tokens)
{
    return job_open_op(job,
                       (struct op_case){&select_op, tokens, dtype, .moe.recipe.routing = routing,
                                        .round_scores = round_scores}) &&
           job_begin(job, (struct trial_call){tokens});
}

GPU_TEST(known_scores_give_known_routes, LENGTH(known_routes))
{
    const struct known_route *known = &known_routes[job->index];
    if (!begin_select(job, known->routing, MIRCUDA_BF16, known->round_scores, 1))
        return;
    memcpy(op_row(job, OP_SCORES, 0), known->scores, operand_bytes(&job->operands[OP_SCORES]));
    for (int e = 0; e < op_array(job, OP_SCALES)->columns; e++)
        op_store(job, OP_SCALES, 0, e, known->scales[e] ? known->scales[e] : 1);
    if (!job_recheck(job))
        return;
    for (int slot = 0; slot < known->routing.top_k; slot++) {
        const int32_t id = (int32_t)op_load(job, OP_IDS, 0, slot);
        const double weight = op_load(job, OP_WEIGHTS, 0, slot);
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
    {{.experts = 256,
      .top_k = 6,
      SQRT_SOFTPLUS,
      .weight_scale = 1.5f,
      MIRCUDA_F32,
      .renormalize = true},
     MIRCUDA_F32,
     101},
    {{.experts = 100, .top_k = 100, SQRT_SOFTPLUS}, MIRCUDA_F32, 37},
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
    if (!begin_select(job, router->routing, router->weight_dtype, false, router->tokens) ||
        !job_launch(job) || !job_judge(job) || !job_keep(job))
        return;
    for (int64_t token = 1; token < router->tokens; token += 2)
        spoil(op_row(job, OP_SCORES, token), router->routing.experts, token / 2 % SPOILINGS, token);
    bool same = job_recheck(job);
    for (int64_t token = 0; same && token < router->tokens; token += 2)
        same = job_expect(job, is_kept(job, OP_IDS, token) && is_kept(job, OP_WEIGHTS, token),
                          "token %d changed with its neighbours' scores", (int)token);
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

GPU_TEST(normalize_matches_the_reference_with_zero_and_nan_rows, LENGTH(norms))
{
    enum { ZERO_TOKEN = 1, NAN_TOKEN = 3 };
    const struct norm *norm = &norms[job->index];
    struct op_case asked = of_type(
        norm->params.dtype, matrix_op_case(&normalize_op, norm->tokens, norm->params.width, 0));
    asked.layer.options.norm_epsilon = norm->params.epsilon;
    asked.multiplier = norm->params.multiplier;
    if (!job_open_op(job, asked) || !job_begin(job, (struct trial_call){norm->tokens}))
        return;
    const struct guarded *input = op_array(job, OP_INPUT), *output = op_array(job, OP_OUTPUT);
    memset(guarded_row(input, ZERO_TOKEN), 0, guarded_row_bytes(input));
    op_store(job, OP_INPUT, NAN_TOKEN, norm->params.width - 1, NAN);
    // Poison would pass for the NaN that some rows must get.
    memset(guarded_row(output, 0), 0x3c, norm->tokens * guarded_row_bytes(output));
    if (job_ok(job, guarded_upload(input)) && job_ok(job, guarded_upload(output)) &&
        job_launch(job))
        job_judge(job);
}
