// The exercises of a mixture of experts: the whole layer, and its separate operations.
#include <math.h>

#include "harness/op_harness.h"

static mircuda_status open_moe(struct exercise *exercise)
{
    return moe_open(&exercise->moe, exercise->device, NULL, &exercise->asked.mixture);
}

static mircuda_status begin_moe(struct exercise *exercise, uint64_t seed)
{
    RETURN_IF_FAILED(
        moe_begin(&exercise->moe, &(struct moe_call){exercise->tokens, seed}, &exercise->moe_run));
    const bool from_ids = exercise->asked.mixture.options.start == MIRCUDA_MOE_FROM_IDS;
    for (enum moe_array i = 0; i < MOE_ARRAYS; i++)
        exercise_borrow(exercise, i,
                        i == MOE_SCRATCH                        ? SCRATCH
                        : i < (from_ids ? MOE_OUTPUT : MOE_IDS) ? READ
                                                                : WRITTEN,
                        &exercise->moe_run.arrays[i]);
    return MIRCUDA_OK;
}

static mircuda_status launch_moe(const struct exercise *exercise, const struct binding *to)
{
    struct moe_run moved = {.asked.tokens = to->tokens};
    for (enum moe_array i = 0; i < MOE_ARRAYS; i++)
        moved.arrays[i].data = to->at[i];
    struct mircuda_moe_call call = moe_batch(&moved, &exercise->moe.packed, 0);
    call.scratch_bytes = to->scratch_bytes;
    call.stream = to->stream;
    return mircuda_moe_run(exercise->moe.moe, &call);
}

static struct trial_verdict judge_moe(struct exercise *exercise)
{
    return moe_judge(&exercise->moe, &exercise->moe_run);
}

static size_t moe_scratch(const struct exercise *exercise, int64_t tokens)
{
    return mircuda_moe_scratch_bytes(exercise->moe.moe, tokens);
}

const struct exercise_kind moe_kind = {"moe",      open_moe,  begin_moe,
                                       launch_moe, judge_moe, moe_scratch};

enum { INPUT, SCALE, CHOICE_BIAS, IDS, WEIGHTS, OUTPUT, UP_OUTPUT, WORKSPACE };

static struct mircuda_experts_params experts_params(const struct exercise *exercise)
{
    const struct mircuda_moe_params *layer = &exercise->moe.plan.params;
    const mircuda_experts_kind kind = exercise->asked.experts;
    const bool gated = kind == MIRCUDA_EXPERTS_GATED;
    return *mircuda_experts_params(kind, kind == MIRCUDA_EXPERTS_REDUCE ? layer->down : layer->up,
                                   layer->bank_experts, layer->routing->top_k, layer->dtype,
                                   gated ? layer->activation : 0,
                                   gated ? layer->activation_limit : 0, layer->max_tokens);
}

static mircuda_status open_experts(struct exercise *exercise)
{
    exercise->asked.mixture.banks_only = true;
    exercise->asked.mixture.options.start = MIRCUDA_MOE_FROM_IDS;
    RETURN_IF_FAILED(open_moe(exercise));
    const struct mircuda_experts_params params = experts_params(exercise);
    return mircuda_experts_create(exercise->device, &params, &exercise->experts);
}

static size_t experts_scratch(const struct exercise *exercise, int64_t tokens)
{
    return mircuda_experts_scratch_bytes(exercise->experts, tokens);
}

// A quarter of the slots are skipped.
static mircuda_status begin_experts(struct exercise *exercise, uint64_t seed)
{
    const struct mircuda_experts_params params = experts_params(exercise);
    const int64_t tokens = exercise->tokens, pairs = tokens * params.slots;
    const int64_t outputs = mircuda_layout_outputs(params.layout);
    const bool reduces = params.kind == MIRCUDA_EXPERTS_REDUCE;
    const mircuda_dtype dtype = params.dtype;
    RETURN_IF_FAILED(exercise_add(exercise, INPUT, READ, dtype, reduces ? pairs : tokens,
                                  mircuda_layout_inputs(params.layout)));
    RETURN_IF_FAILED(exercise_add(exercise, IDS, READ, MIRCUDA_I32, tokens, params.slots));
    RETURN_IF_FAILED(exercise_add(exercise, WEIGHTS, READ, dtype, tokens, params.slots));
    RETURN_IF_FAILED(
        exercise_add(exercise, OUTPUT, WRITTEN, dtype, reduces ? tokens : pairs, outputs));
    RETURN_IF_FAILED(exercise_add(exercise, UP_OUTPUT, WRITTEN, dtype, pairs,
                                  params.kind == MIRCUDA_EXPERTS_PAIR ? outputs : 0));
    moe_randomize(&exercise->arrays[INPUT], seed, SPREAD_UNIFORM);
    moe_random_route(&exercise->arrays[IDS], &exercise->arrays[WEIGHTS], params.experts, ~seed,
                     seed % SPREADS, true);
    return exercise_add(exercise, WORKSPACE, SCRATCH, MIRCUDA_U8, 1,
                        experts_scratch(exercise, tokens));
}

static mircuda_status launch_experts(const struct exercise *exercise, const struct binding *to)
{
    const bool reduces = exercise->asked.experts == MIRCUDA_EXPERTS_REDUCE;
    return mircuda_experts_run(
        exercise->experts,
        mircuda_experts_call(exercise->moe.packed.banks[reduces ? BLOCK_DOWN : BLOCK_UP],
                             to->tokens, to->at[INPUT], to->at[IDS],
                             reduces ? to->at[WEIGHTS] : NULL, to->at[OUTPUT], to->at[UP_OUTPUT],
                             to->at[WORKSPACE], to->scratch_bytes, to->stream));
}

static struct trial_verdict judge_experts_output(const struct exercise *exercise, int which)
{
    const struct mircuda_experts_params params = experts_params(exercise);
    const struct guarded *arrays = exercise->arrays, *output = &arrays[which];
    struct reference_value *values = reference_experts(
        &exercise->moe.block, &params,
        mircuda_experts_call(.tokens = exercise->tokens, guarded_row(&arrays[INPUT], 0),
                             guarded_row(&arrays[IDS], 0), guarded_row(&arrays[WEIGHTS], 0)),
        which == UP_OUTPUT);
    const double limit = reference_l2_limit(mircuda_linear_params(.input_dtype = output->dtype),
                                            values, output->rows, output->columns);
    return compare_array(output, values, params.kind == MIRCUDA_EXPERTS_PAIR ? limit : 2 * limit);
}

static struct trial_verdict judge_experts(struct exercise *exercise)
{
    const struct trial_verdict verdict = judge_experts_output(exercise, OUTPUT);
    return verdict.passed && exercise->operands[UP_OUTPUT].role
               ? judge_experts_output(exercise, UP_OUTPUT)
               : verdict;
}

const struct exercise_kind experts_kind = {"experts",      open_experts,  begin_experts,
                                           launch_experts, judge_experts, experts_scratch};

// Its trial prepares along with each call.
static mircuda_status open_select(struct exercise *exercise)
{
    (void)exercise;
    return MIRCUDA_OK;
}

static mircuda_status begin_select(struct exercise *exercise, uint64_t seed)
{
    const struct exercise_case *asked = &exercise->asked;
    struct select_trial *trial = &exercise->select;
    RETURN_IF_FAILED(
        select_open(trial, exercise->device, exercise->stream,
                    *mircuda_select_params(asked->dtype, &asked->mixture.recipe.routing),
                    exercise->tokens, SPREAD_UNIFORM));
    moe_randomize(&trial->scores, seed, seed % SPREADS);
    exercise_borrow(exercise, INPUT, READ, &trial->scores);
    exercise_borrow(exercise, CHOICE_BIAS, CONSTANT, &trial->choice_bias);
    exercise_borrow(exercise, SCALE, CONSTANT, &trial->expert_scale);
    exercise_borrow(exercise, IDS, WRITTEN, &trial->ids);
    exercise_borrow(exercise, WEIGHTS, WRITTEN, &trial->weights);
    return select_upload(trial);
}

static mircuda_status launch_select(const struct exercise *exercise, const struct binding *to)
{
    return mircuda_select_run(exercise->select.select,
                              mircuda_select_call(to->tokens, to->at[INPUT], to->at[CHOICE_BIAS],
                                                  to->at[SCALE], to->at[IDS], to->at[WEIGHTS],
                                                  to->stream));
}

static struct trial_verdict judge_select(struct exercise *exercise)
{
    return select_judge(&exercise->select);
}

const struct exercise_kind select_kind = {"select", open_select, begin_select, launch_select,
                                          judge_select};

static struct mircuda_normalize_params normalize_params(const struct exercise_case *asked)
{
    return *mircuda_normalize_params(asked->dtype, asked->layer.recipes[0].inputs,
                                     asked->layer.options.norm_epsilon, asked->multiplier);
}

static mircuda_status open_normalize(struct exercise *exercise)
{
    const struct mircuda_normalize_params params = normalize_params(&exercise->asked);
    return mircuda_normalize_create(exercise->device, &params, &exercise->normalize);
}

static mircuda_status begin_normalize(struct exercise *exercise, uint64_t seed)
{
    const mircuda_dtype dtype = exercise->asked.dtype;
    const int64_t width = normalize_params(&exercise->asked).width;
    RETURN_IF_FAILED(exercise_add(exercise, INPUT, READ, dtype, exercise->tokens, width));
    RETURN_IF_FAILED(exercise_add(exercise, SCALE, CONSTANT, dtype, 1, width));
    moe_randomize(&exercise->arrays[INPUT], seed, SPREAD_UNIFORM);
    moe_randomize(&exercise->arrays[SCALE], ~seed, SPREAD_UNIFORM);
    return exercise_add(exercise, OUTPUT, WRITTEN, dtype, exercise->tokens, width);
}

static mircuda_status launch_normalize(const struct exercise *exercise, const struct binding *to)
{
    return mircuda_normalize_run(exercise->normalize,
                                 mircuda_normalize_call(to->tokens, to->at[INPUT], to->at[SCALE],
                                                        to->at[OUTPUT], to->stream));
}

static struct trial_verdict judge_normalize(struct exercise *exercise)
{
    const struct guarded *arrays = exercise->arrays;
    const struct mircuda_normalize_params params = normalize_params(&exercise->asked);
    struct reference_value *values = reference_normalize(
        &params, mircuda_normalize_call(exercise->tokens, guarded_row(&arrays[INPUT], 0),
                                        guarded_row(&arrays[SCALE], 0)));
    return compare_array(&arrays[OUTPUT], values, INFINITY);
}

const struct exercise_kind normalize_kind = {"normalize", open_normalize, begin_normalize,
                                             launch_normalize, judge_normalize};
