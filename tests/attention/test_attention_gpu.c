// Attention against the reference: families, edges and bad input.
#include <math.h>

#include "harness/kernel_cases.h"

// Sequence s of the job's call.
#define LENGTH_OF(s) attention_integers(&job->attention_run, ATTENTION_LENGTHS, 0)[s]
#define START_OF(s) attention_integers(&job->attention_run, ATTENTION_STARTS, 0)[s]
#define PAGES_OF(s) attention_integers(&job->attention_run, ATTENTION_TABLE, s)

static bool open_path(struct job *job, int32_t new_tokens)
{
    return job_open_op(job, with_new_tokens(new_tokens, attention_op_case(job->index, 0)));
}

GPU_TEST(every_family_matches_the_reference, attention_catalog_count)
{
    const struct attention_case family = attention_catalog(job->index);
    bool right = job_open_op(
        job, (struct op_case){&attention_op, .dtype = family.params.dtype, .attention = family});
    for (int sequences = 1; right && sequences <= 36; sequences *= 6)
        right = job_check(job, (struct trial_call){sequences, sequences});
}

// Tiles have 16 positions, and a block takes four at a time.
GPU_TEST(every_length_and_window_ends_where_it_should, ATTENTION_PATHS)
{
    static const int32_t windows[] = {0, 1, 2, 16, 17, 33};
    static const int32_t lengths[] = {1, 2, 3, 16, 17, 18, 33, 48, 49, 50, 65, 66, 129, 257, 258};
    for (int i = 0; i < LENGTH(windows); i++) {
        struct op_case asked = with_new_tokens(1 + i % 2 * 2, attention_op_case(job->index, 0));
        const int32_t longest = asked.attention.call.context;
        asked.attention.params.window = windows[i];
        bool right = job_open_op(job, asked);
        for (int j = 0; right && j < LENGTH(lengths) && lengths[j] <= longest; j++) {
            job->asked.attention.call.context = lengths[j];
            right = job_check(job, (struct trial_call){1, j});
        }
    }
}

// With four heads for a key head, these fill row groups of every size, in part and more than once.
GPU_TEST(a_sequence_has_1_to_16_new_tokens, ATTENTION_PATHS)
{
    bool right = open_path(job, MIRCUDA_ATTENTION_MAX_NEW_TOKENS);
    for (int count = 1; right && count <= MIRCUDA_ATTENTION_MAX_NEW_TOKENS; count++) {
        struct attention_call *call = &job->asked.attention.call;
        call->new_tokens = count;
        call->ragged = count % 3 == 0;
        call->layout = count % CACHE_LAYOUTS;
        call->distinct = count % 4 == 0;
        right = job_check(job, (struct trial_call){3, count});
    }
}

// One position then has nearly all the weight, and most exponentials underflow.
GPU_TEST(huge_scores_stay_finite, 2 * ATTENTION_PATHS)
{
    struct op_case asked = of_type(MIRCUDA_F16, attention_op_case(job->index / 2, 0));
    asked.attention.params = (struct mircuda_attention_params){
        .heads = 6, .kv_heads = 2, .head_size = 64, .scale = job->index % 2 ? 10 : -10};
    if (job_open_op(job, asked))
        job_check(job, (struct trial_call){3});
}

GPU_TEST(a_length_out_of_range_gives_zeros_and_appends_nothing, ATTENTION_PATHS)
{
    enum { NEW_TOKENS = 2, SEQUENCES = 3 };
    if (!open_path(job, NEW_TOKENS))
        return;
    const struct attention_call *call = &job->asked.attention.call;
    const int32_t wrong[] = {0, NEW_TOKENS - 1, -1, INT32_MIN, call->capacity + 1, INT32_MAX};
    for (int i = 0; i < LENGTH(wrong) && job_begin(job, (struct trial_call){SEQUENCES, i}); i++) {
        LENGTH_OF(i % SEQUENCES) = wrong[i];
        job_recheck(job);
    }
    if (job_begin(job, (struct trial_call){SEQUENCES})) {
        job->when = "all empty";
        for (int s = 0; s < SEQUENCES; s++)
            LENGTH_OF(s) = 0;
        job_recheck(job);
    }
}

GPU_TEST(a_page_out_of_range_is_neither_read_nor_written, ATTENTION_PATHS)
{
    bool right = open_path(job, 2);
    for (int i = 0; right && i < 4 && job_begin(job, (struct trial_call){3, i}); i++) {
        const struct mircuda_attention_call *call = &job->attention_run.call;
        const int32_t wrong = (const int32_t[]){-1, call->pages, INT32_MAX, INT32_MIN}[i];
        const int32_t last = (LENGTH_OF(0) - 1) / call->page_size;
        PAGES_OF(0)[1] = PAGES_OF(1)[last] = wrong;
        for (int32_t page = 0; page <= last; page++)
            PAGES_OF(2)[page] = wrong;
        right = job_recheck(job);
    }
}

// The reference has NaN for such a token and those that see its key, and for no other.
GPU_TEST(a_position_without_angles_spoils_only_its_sequence, ATTENTION_PATHS)
{
    if (!open_path(job, 2) || !job_begin(job, (struct trial_call){3}))
        return;
    struct attention_run *run = &job->attention_run;
    run->call.angle_rows--;
    LENGTH_OF(1)--;
    bool right = job_recheck(job);
    for (int i = 0; right && i < 2; i++) {
        job->asked.attention.call.angle_id_dtype = i ? MIRCUDA_I64 : MIRCUDA_I32;
        if (!job_begin(job, (struct trial_call){4}))
            return;
        const double wrong[] = {-1, (double)run->call.angle_rows, i ? 0x1p32 : INT32_MAX};
        for (int j = 0; j < LENGTH(wrong); j++)
            op_store(job, attention_operand(ATTENTION_ANGLE_IDS), (const int[]){0, 3, 7}[j], 0,
                     wrong[j]);
        right = job_recheck(job);
    }
}

GPU_TEST(a_sequence_with_too_many_rows_or_rows_that_do_not_exist_is_empty, ATTENTION_PATHS)
{
    enum { SEQUENCES = 3, TOKENS = 2 * SEQUENCES + 2 };
    static const int32_t starts[][SEQUENCES + 1] = {{0, 2, 5, 7},
                                                    {-1, 1, 3, 5},
                                                    {2, 4, 6, TOKENS + 1},
                                                    {INT32_MIN, 2, 4, INT32_MAX},
                                                    {3, 3, 3, 3}};
    bool right = open_path(job, 2);
    job->asked.attention.call.ragged = true;
    for (int i = 0; right && i < LENGTH(starts); i++) {
        if (!job_begin(job, (struct trial_call){SEQUENCES, i}))
            return;
        for (int s = 0; s <= SEQUENCES; s++)
            START_OF(s) = starts[i][s];
        for (int s = 0; s < SEQUENCES; s++)
            LENGTH_OF(s) -= 2; // so that no earlier position is one that was left for a new token
        right = job_recheck(job);
    }
}

// Every other test has NaN there.
GPU_TEST(stale_contents_past_a_sequences_end_change_no_bit, ATTENTION_PATHS)
{
    static const float stale[] = {0, 3e38f, -INFINITY};
    if (!open_path(job, 2))
        return;
    job->asked.attention.call.lengths = LENGTHS_RANDOM;
    if (!job_check(job, (struct trial_call){5}) || !job_keep(job))
        return;
    const struct guarded *before = &job->attention_run.cache_before;
    const enum operand_id cache = attention_operand(ATTENTION_CACHE);
    for (int i = 0; i < LENGTH(stale); i++) {
        for (int64_t at = 0; at < before->rows * before->columns; at++)
            if (isnan(element_load(guarded_row(before, 0), before->dtype, at)))
                op_store(job, cache, 0, at, stale[i]);
        bool right = job_rerun(job);
        for (int64_t row = 0; right && row < op_array(job, OP_OUTPUT)->rows; row++)
            right = job_expect(job, is_kept(job, OP_OUTPUT, row), "%g reached row %d", stale[i],
                               (int)row);
    }
}

GPU_TEST(nan_in_one_sequence_changes_no_bit_of_another, ATTENTION_PATHS)
{
    enum { SEQUENCES = 3 };
    bool right =
        open_path(job, 1) && job_check(job, (struct trial_call){SEQUENCES}) && job_keep(job);
    for (enum attention_array i = ATTENTION_QUERY; right && i <= ATTENTION_VALUE; i++)
        op_store(job, attention_operand(i), 1, 0, NAN);
    right = right && job_rerun(job);
    for (int s = 0; right && s < SEQUENCES; s++)
        job_expect(job, is_kept(job, OP_OUTPUT, s) == (s != 1), "sequence %d", s);
}
