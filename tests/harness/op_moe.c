// A mixture of experts: the whole layer, and its separate operations.
#include <math.h>

#include "harness/op_harness.h"

static mircuda_status open_moe(struct job *job)
{
    return moe_open(&job->moe, job->device, NULL, &job->asked.moe);
}

static mircuda_status add_vector(struct job *job, enum operand_id id, mircuda_dtype dtype,
                                 int64_t length)
{
    RETURN_IF_FAILED(op_add(job, id, CONSTANT, dtype, 1, dtype ? length : 0));
    moe_randomize(op_array(job, id), ~job->call.seed, SPREAD_UNIFORM);
    return MIRCUDA_OK;
}

// With `bits_only`, a call asks for no ids and weights, and the router's vectors are operands.
static mircuda_status begin_moe(struct job *job)
{
    const struct op_case *asked = &job->asked;
    const struct mircuda_routing *routing = &asked->moe.recipe.routing;
    RETURN_IF_FAILED(moe_begin(&job->moe, &job->moe_call, &job->moe_run));
    enum role roles[MOE_ARRAYS] = {[MOE_OUTPUT] = WRITTEN, [MOE_SCRATCH] = SCRATCH};
    for (enum moe_array i = 0; i < MOE_OUTPUT; i++)
        roles[i] = i < MOE_IDS || asked->moe.options.start == MIRCUDA_MOE_FROM_IDS ? READ
                   : asked->bits_only                                              ? ABSENT
                                                                                   : WRITTEN;
    for (int i = 0; i < MOE_ARRAYS; i++)
        op_borrow(job, i, roles[i], &job->moe_run.arrays[i]);
    if (!asked->bits_only)
        return MIRCUDA_OK;
    RETURN_IF_FAILED(add_vector(job, OP_CHOICE_BIAS, routing->choice_bias_dtype, routing->experts));
    RETURN_IF_FAILED(add_vector(job, OP_SCALES, routing->expert_scale_dtype, routing->experts));
    return add_vector(job, OP_NORM_WEIGHT, asked->moe.recipe.norm_dtype, asked->moe.recipe.hidden);
}

static mircuda_status launch_moe(const struct job *job, const struct binding *to)
{
    struct moe_run moved = job->moe_run;
    for (enum moe_array i = 0; i < MOE_ARRAYS; i++)
        moved.arrays[i].data = to->at[i];
    struct mircuda_moe_call call = moe_batch(&moved, &job->moe.packed, 0);
    call.tokens = to->tokens;
    call.scratch_bytes = to->scratch_bytes;
    call.stream = to->stream;
    if (job->asked.bits_only) {
        call.choice_bias = to->at[OP_CHOICE_BIAS];
        call.expert_scale = to->at[OP_SCALES];
        call.router_norm_weight = to->at[OP_NORM_WEIGHT];
    }
    return mircuda_moe_run(job->moe.moe, &call);
}

static struct trial_verdict judge_moe(struct job *job)
{
    return moe_judge(&job->moe, &job->moe_run);
}

static size_t moe_scratch(const struct job *job, int64_t tokens)
{
    return mircuda_moe_scratch_bytes(job->moe.moe, tokens);
}

const struct op_kind moe_op = {"moe", open_moe, begin_moe, launch_moe, judge_moe, moe_scratch};

static struct mircuda_experts_params experts_params(const struct job *job)
{
    const struct mircuda_moe_params *layer = &job->moe.plan.params;
    const mircuda_experts_kind kind = job->asked.experts;
    const bool gated = kind == MIRCUDA_EXPERTS_GATED;
    return *mircuda_experts_params(kind, kind == MIRCUDA_EXPERTS_REDUCE ? layer->down : layer->up,
                                   layer->bank_experts, layer->routing->top_k, layer->dtype,
                                   gated ? layer->activation : 0,
                                   gated ? layer->activation_limit : 0, layer->max_tokens);
}

static mircuda_status open_experts(struct job *job)
{
    job->asked.moe.banks_only = true;
    job->asked.moe.options.start = MIRCUDA_MOE_FROM_IDS;
    RETURN_IF_FAILED(open_moe(job));
    const struct mircuda_experts_params params = experts_params(job);
    return mircuda_experts_create(job->device, &params, &job->experts);
}

// A quarter of the slots are skipped. The second output is a pair's `up_output`.
static mircuda_status begin_experts(struct job *job)
{
    const struct mircuda_experts_params params = experts_params(job);
    const struct moe_call *call = &job->moe_call;
    const int64_t tokens = call->tokens, pairs = tokens * params.slots;
    const int64_t outputs = mircuda_layout_outputs(params.layout);
    const bool reduces = params.kind == MIRCUDA_EXPERTS_REDUCE;
    const mircuda_dtype dtype = params.dtype;
    RETURN_IF_FAILED(op_add(job, OP_INPUT, READ, dtype, reduces ? pairs : tokens,
                            mircuda_layout_inputs(params.layout)));
    RETURN_IF_FAILED(op_add(job, OP_IDS, READ, MIRCUDA_I32, tokens, params.slots));
    RETURN_IF_FAILED(op_add(job, OP_WEIGHTS, READ, dtype, tokens, params.slots));
    moe_randomize(op_array(job, OP_INPUT), call->seed, SPREAD_UNIFORM);
    moe_random_route(op_array(job, OP_IDS), op_array(job, OP_WEIGHTS),
                     job->asked.moe.recipe.routing.experts, ~call->seed, call->spread, true);
    RETURN_IF_FAILED(op_add(job, OP_OUTPUT, WRITTEN, dtype, reduces ? tokens : pairs, outputs));
    return op_add(job, OP_SECOND_OUTPUT, WRITTEN, dtype, pairs,
                  params.kind == MIRCUDA_EXPERTS_PAIR ? outputs : 0);
}

static mircuda_status launch_experts(const struct job *job, const struct binding *to)
{
    const struct mircuda_moe_call *banks = &job->moe.packed.call;
    const bool reduces = job->asked.experts == MIRCUDA_EXPERTS_REDUCE;
    return mircuda_experts_run(
        job->experts,
        mircuda_experts_call(reduces ? banks->down : banks->up, to->tokens, to->at[OP_INPUT],
                             to->at[OP_IDS], reduces ? to->at[OP_WEIGHTS] : NULL, to->at[OP_OUTPUT],
                             to->at[OP_SECOND_OUTPUT], to->at[OP_SCRATCH], to->scratch_bytes,
                             to->stream));
}

// Only a skipped slot allows no error, and it must give +0.
static void refuse_negative_skip(double *got, struct reference_value *value)
{
    if (!value->allowed && signbit(*got))
        *got = NAN;
}

static struct trial_verdict judge_experts_output(const struct job *job, enum operand_id which)
{
    const struct mircuda_experts_params params = experts_params(job);
    const struct guarded *output = op_array(job, which);
    struct reference_value *values =
        reference_experts(&job->moe.block, &params,
                          mircuda_experts_call(.tokens = job->call.tokens, op_row(job, OP_INPUT, 0),
                                               op_row(job, OP_IDS, 0), op_row(job, OP_WEIGHTS, 0)),
                          which == OP_SECOND_OUTPUT);
    const double limit = reference_l2_limit(mircuda_linear_params(.input_dtype = output->dtype),
                                            values, output->rows, output->columns);
    return compare_array(output, values, params.kind == MIRCUDA_EXPERTS_PAIR ? limit : 2 * limit,
                         refuse_negative_skip);
}

static struct trial_verdict judge_experts(struct job *job)
{
    const struct trial_verdict verdict = judge_experts_output(job, OP_OUTPUT);
    return verdict.passed && job->operands[OP_SECOND_OUTPUT].role
               ? judge_experts_output(job, OP_SECOND_OUTPUT)
               : verdict;
}

static size_t experts_scratch(const struct job *job, int64_t tokens)
{
    return mircuda_experts_scratch_bytes(job->experts, tokens);
}

const struct op_kind experts_op = {"experts",      open_experts,  begin_experts,
                                   launch_experts, judge_experts, experts_scratch};

// Its trial prepares along with each call.
static mircuda_status open_select(struct job *job)
{
    (void)job;
    return MIRCUDA_OK;
}

static mircuda_status begin_select(struct job *job)
{
    const struct op_case *asked = &job->asked;
    struct select_trial *trial = &job->select;
    RETURN_IF_FAILED(select_open(
        trial, job->device, job->stream,
        *mircuda_select_params(asked->dtype, &asked->moe.recipe.routing, asked->round_scores),
        job->call.tokens, SPREAD_UNIFORM));
    moe_randomize(&trial->scores, job->call.seed, job->moe_call.spread);
    op_borrow(job, OP_SCORES, READ, &trial->scores);
    op_borrow(job, OP_CHOICE_BIAS, CONSTANT, &trial->choice_bias);
    op_borrow(job, OP_SCALES, CONSTANT, &trial->expert_scale);
    op_borrow(job, OP_IDS, WRITTEN, &trial->ids);
    op_borrow(job, OP_WEIGHTS, WRITTEN, &trial->weights);
    return guarded_upload(&trial->scores);
}

static mircuda_status launch_select(const struct job *job, const struct binding *to)
{
    return mircuda_select_run(job->select.select,
                              mircuda_select_call(to->tokens, to->at[OP_SCORES],
                                                  to->at[OP_CHOICE_BIAS], to->at[OP_SCALES],
                                                  to->at[OP_IDS], to->at[OP_WEIGHTS], to->stream));
}

static struct trial_verdict judge_select(struct job *job)
{
    return select_judge(&job->select);
}

const struct op_kind select_op = {"select", open_select, begin_select, launch_select, judge_select};

static struct mircuda_normalize_params normalize_params(const struct op_case *asked)
{
    return *mircuda_normalize_params(asked->dtype, asked->layer.recipes[0].inputs,
                                     asked->layer.options.norm_epsilon, asked->multiplier);
}

static mircuda_status open_normalize(struct job *job)
{
    const struct mircuda_normalize_params params = normalize_params(&job->asked);
    return mircuda_normalize_create(job->device, &params, &job->normalize);
}

static mircuda_status begin_normalize(struct job *job)
{
    const mircuda_dtype dtype = job->asked.dtype;
    const int64_t width = normalize_params(&job->asked).width;
    RETURN_IF_FAILED(op_add(job, OP_INPUT, READ, dtype, job->call.tokens, width));
    moe_randomize(op_array(job, OP_INPUT), job->call.seed, SPREAD_UNIFORM);
    RETURN_IF_FAILED(add_vector(job, OP_NORM_WEIGHT, dtype, width));
    return op_add(job, OP_OUTPUT, WRITTEN, dtype, job->call.tokens, width);
}

static mircuda_status launch_normalize(const struct job *job, const struct binding *to)
{
    return mircuda_normalize_run(
        job->normalize, mircuda_normalize_call(to->tokens, to->at[OP_INPUT], to->at[OP_NORM_WEIGHT],
                                               to->at[OP_OUTPUT], to->stream));
}

static void accept_expected_nan(double *got, struct reference_value *value)
{
    if (isnan(*got) && isnan(value->exact))
        *got = value->exact = 0;
}

static struct trial_verdict judge_normalize(struct job *job)
{
    const struct mircuda_normalize_params params = normalize_params(&job->asked);
    struct reference_value *values = reference_normalize(
        &params, mircuda_normalize_call(job->call.tokens, op_row(job, OP_INPUT, 0),
                                        op_row(job, OP_NORM_WEIGHT, 0)));
    return compare_array(op_array(job, OP_OUTPUT), values, INFINITY, accept_expected_nan);
}

const struct op_kind normalize_op = {"normalize", open_normalize, begin_normalize, launch_normalize,
                                     judge_normalize};
