// Attention, whose tokens are sequences.
#include "harness/op_harness.h"

enum operand_id attention_operand(enum attention_array array)
{
    return array == ATTENTION_OUTPUT    ? OP_OUTPUT
           : array == ATTENTION_SCRATCH ? OP_SCRATCH
                                        : OP_ATTENTION + array;
}

static mircuda_status open_attention(struct job *job)
{
    struct mircuda_attention_params params = job->asked.attention.params;
    params.dtype = job->asked.dtype;
    return attention_open(&job->attention, job->device, NULL, params);
}

static mircuda_status begin_attention(struct job *job)
{
    struct attention_call asked = job->asked.attention.call;
    asked.sequences = (int32_t)job->call.tokens;
    asked.seed = job->call.seed;
    RETURN_IF_FAILED(attention_begin(&job->attention, &asked, &job->attention_run));
    for (enum attention_array i = 0; i < ATTENTION_ARRAYS; i++)
        op_borrow(job, attention_operand(i),
                  i <= ATTENTION_VALUE    ? READ
                  : i < ATTENTION_CACHE   ? CONSTANT
                  : i == ATTENTION_CACHE  ? UPDATED
                  : i == ATTENTION_OUTPUT ? WRITTEN
                                          : SCRATCH,
                  &job->attention_run.arrays[i]);
    return MIRCUDA_OK;
}

static mircuda_status launch_attention(const struct job *job, const struct binding *to)
{
    void *at[ATTENTION_ARRAYS];
    for (enum attention_array i = 0; i < ATTENTION_ARRAYS; i++)
        at[i] = to->at[attention_operand(i)];
    struct mircuda_attention_call call = attention_bind(&job->attention_run, at);
    call.tokens -= (call.sequences - to->tokens) * job->attention_run.asked.new_tokens;
    call.sequences = (int32_t)to->tokens;
    call.stream = to->stream;
    return mircuda_attention_run(job->attention.attention, &call);
}

static struct trial_verdict judge_attention(struct job *job)
{
    return attention_judge(&job->attention, &job->attention_run);
}

const struct op_kind attention_op = {"attention", open_attention, begin_attention, launch_attention,
                                     judge_attention};
