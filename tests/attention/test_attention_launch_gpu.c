// Attention in graphs, from step to step and behind a slow producer.
#include "harness/kernel_cases.h"
#include "harness/launching.h"

WATCHED_GPU_TEST(one_graph_serves_other_lengths_and_tables, 2 * ATTENTION_PATHS)
{
    struct op_case asked =
        with_new_tokens(1 + job->index % 2, attention_op_case(job->index / 2, 0));
    asked.attention.params.follows_projection = true;
    asked.attention.call.lengths = LENGTHS_RANDOM;
    asked.attention.call.ragged = job->index % 2;
    mircuda_graph *graph;
    if (!job_open_op(job, asked) || !job_begin(job, (struct trial_call){5}) ||
        !job_capture(job, enqueue_call, &graph))
        return;
    struct attention_run *run = &job->attention_run;
    job->when = "in a replay";
    for (bool right = true; right && run->asked.context >= 2; run->asked.context /= 2) {
        run->asked.seed++;
        attention_draw(run);
        right = job_ok(job, attention_upload(run)) && job_replay(job, graph, 1) && job_judge(job);
    }
    mircuda_graph_destroy(graph);
}

enum { STEPS = MIRCUDA_ATTENTION_MAX_NEW_TOKENS, SEQUENCES = 3 };

// The job's call has STEPS new tokens for each sequence. This makes a call of each, which must add
// up to the same. With `follows_projection` the job's child stands between them.
static mircuda_status enqueue_steps(void *user, void *stream)
{
    const struct job *job = user;
    const struct guarded *arrays = job->attention_run.arrays;
    for (int step = 0; step < STEPS; step++) {
        struct mircuda_attention_call call = job->attention_run.call;
        const int64_t width = arrays[ATTENTION_QUERY].columns;
        const int64_t kv_width = arrays[ATTENTION_KEY].columns;
        call.tokens = SEQUENCES;
        call.lengths = (const int32_t *)op_array(job, OP_IDS)->data + step * SEQUENCES;
        call.query = (const uint16_t *)call.query + step * width;
        call.key = (const uint16_t *)call.key + step * kv_width;
        call.value = (const uint16_t *)call.value + step * kv_width;
        call.output = (uint16_t *)call.output + step * width;
        call.query_stride = call.output_stride = STEPS * width;
        call.key_stride = call.value_stride = STEPS * kv_width;
        if (job->child)
            RETURN_IF_FAILED(enqueue_call(job->child, stream));
        RETURN_IF_FAILED(mircuda_attention_run(job->attention.attention, &call));
    }
    return MIRCUDA_OK;
}

static bool begin_steps(struct job *job, uint64_t seed)
{
    if (!job_begin(job, (struct trial_call){SEQUENCES, seed}) ||
        !job_ok(job, op_add(job, OP_IDS, CONSTANT, MIRCUDA_I32, STEPS, SEQUENCES)))
        return false;
    for (int step = 0; step < STEPS; step++)
        for (int s = 0; s < SEQUENCES; s++)
            op_store(job, OP_IDS, step, s,
                     attention_integers(&job->attention_run, ATTENTION_LENGTHS, 0)[s] -
                         (STEPS - 1 - step));
    return job_upload(job);
}

WATCHED_GPU_TEST(each_step_reads_what_the_one_before_appended, 2 * ATTENTION_PATHS)
{
    const bool follows = job->index % 2;
    struct op_case asked = with_new_tokens(STEPS, attention_op_case(job->index / 2, 0));
    asked.attention.params.follows_projection = follows;
    asked.attention.call.lengths = LENGTHS_FALLING;
    if (!job_open_op(job, asked))
        return;
    struct job *projection = follows ? op_spawn(job, false) : NULL;
    if (follows && !(job_open_op(projection, matrix_op_case(&linear_op, 1, 256, 256)) &&
                     job_begin(projection, (struct trial_call){1})))
        return;
    job->when = "a token at a time";
    mircuda_graph *graph = NULL;
    if (begin_steps(job, 0) && job_ok(job, enqueue_steps(job, job->stream)) && job_judge(job) &&
        begin_steps(job, 1) && job_capture(job, enqueue_steps, &graph) && job_replay(job, graph, 1))
        job_judge(job);
    mircuda_graph_destroy(graph);
}

// With `follows_projection` the producer writes q, k and v, and without it everything.
WATCHED_GPU_TEST(nothing_that_a_producer_may_write_is_read_early, 2 * ATTENTION_PATHS)
{
    const bool follows = job->index % 2;
    struct op_case asked = with_new_tokens(3, attention_op_case(job->index / 2, 0));
    asked.attention.params.follows_projection = follows;
    asked.attention.call.ragged = true;
    asked.attention.call.angle_id_dtype = MIRCUDA_I32;
    unsigned late = 0;
    for (enum attention_array i = 0; i < (follows ? ATTENTION_ANGLES : ATTENTION_CACHE); i++)
        late |= 1U << attention_operand(i);
    bool right = job_open_op(job, asked);
    for (int captured = 0; right && captured < 2; captured++) {
        right = job_begin(job, (struct trial_call){3, captured}) &&
                job_run_behind_producer(job, late, captured) && job_judge(job);
        // A late cache is a copy, which the judge does not see.
        if (!follows)
            right = right && job_keep(job) && job_run_behind_producer(job, ~0U, captured) &&
                    job_same_bits(job);
    }
}
