// What a token's result may and may not depend on, and where tokens may lie in memory.
#include <inttypes.h>
#include <math.h>

#include "harness/jobs.h"

enum { MAX_TOKENS = 300 };
enum variant { SPLIT, RAGGED, GATHERED, NORMALIZED, VARIANTS };

static struct trial_case variant(enum variant which)
{
    struct trial_case layer = which == RAGGED ? common_layer(333, 150) : common_layer(4096, 256);
    layer.recipes[0].order = which == GATHERED ? ORDER_SHUFFLED : ORDER_NONE;
    layer.options.rms_norm = layer.options.residual = which == NORMALIZED;
    return layer;
}

// Against the kept output. `spoiled` is a token to leave out, or -1.
static void expect_same_bits(struct job *job, int64_t spoiled, const char *cause)
{
    const struct guarded *output = &job->run.output, *kept = &job->kept[OP_OUTPUT];
    for (int64_t token = 0; token < output->rows; token++)
        if (token != spoiled && !same_row(output, token, kept, trial_original_token(token))) {
            job_fail(job, "the bits of token %" PRId64 " changed with %s", token, cause);
            return;
        }
}

static void spoil_one_token(struct job *job, float value)
{
    if (!job_begin(job, job->call))
        return;
    const struct guarded *input = &job->run.input, *output = &job->run.output;
    // Padding is most likely to pick up a row's first or last input.
    const int64_t token = input->rows / 2;
    op_store(job, OP_INPUT, token, isnan(value) ? 0 : input->columns - 1, value);
    if (!job_rerun(job))
        return;
    expect_same_bits(job, token, "another token's values");
    int64_t finite = 0;
    for (int64_t n = 0; n < output->columns; n++)
        finite += isfinite(op_load(job, OP_OUTPUT, token, n));
    if (finite != (isfinite(value) ? output->columns : 0))
        job_fail(job, "an input of %g left %" PRId64 " outputs finite", value, finite);
}

GPU_TEST(a_token_depends_neither_on_its_position_nor_on_its_neighbours, VARIANTS)
{
    static const int64_t token_counts[] = {1, 4, 16, 64, 257};
    if (!job_open(job, variant(job->index), MAX_TOKENS))
        return;
    for (int i = 0; i < LENGTH(token_counts); i++) {
        if (!job_check(job, (struct trial_call){token_counts[i]}) || !job_keep(job))
            continue;
        expect_same_bits(job, -1, "its position in the batch");
        spoil_one_token(job, NAN);
        spoil_one_token(job, -INFINITY);
        spoil_one_token(job, 60000);
    }
}

// The repeats are on other memory than the first call.
GPU_TEST(equal_inputs_give_equal_bits, 3)
{
    const struct trial_call call = {(int64_t[]){1, 16, 100}[job->index]};
    bool same = job_open(job, variant(SPLIT), MAX_TOKENS) && job_check(job, call) && job_keep(job);
    struct trial_run first = job->run;
    job->run = (struct trial_run){0};
    same = same && job_begin(job, call);
    for (int i = 0; same && i < 200; i++)
        same = job_launch(job) && job_same_bits(job);
    trial_end(&first);
}

GPU_TEST(batch_invariance_pins_the_bits, 3)
{
    static const int64_t token_counts[] = {1, 4, 8, 16, 17, 33, 64, 130, 257};
    struct trial_case layer = job->index < 2 ? variant(job->index) : common_layer(1024, 6144);
    layer.options.batch_invariant = true;
    if (!job_open(job, layer, MAX_TOKENS) || !job_check(job, (struct trial_call){MAX_TOKENS}) ||
        !job_keep(job))
        return;
    for (int i = 0; i < LENGTH(token_counts); i++)
        if (job_check(job, (struct trial_call){token_counts[i]}))
            expect_same_bits(job, -1, "the number of tokens");
}

GPU_TEST(rows_may_be_strided_and_unaligned, 2)
{
    static const struct trial_call calls[] = {
        {.input = {64}}, {.input = {1}},     {.input = {0, 1}},
        {.output = {1}}, {.output = {0, 1}}, {.input = {7, 3}, .output = {5, 3}},
    };
    struct trial_case layer = common_layer(256, 192);
    layer.options.unaligned_input = true;
    if (!job_open(job, layer, MAX_TOKENS))
        return;
    for (int i = 0; i < LENGTH(calls); i++) {
        struct trial_call call = calls[i];
        call.tokens = job->index ? 150 : 3;
        job_check(job, call);
    }
}

// Copies rows between the mirror and a buffer in which they lie `stride` elements apart.
static mircuda_status move_rows(const struct guarded *rows, mircuda_buffer *wide, int64_t stride,
                                bool to_gpu)
{
    for (int64_t row = 0; row < rows->rows; row++) {
        mircuda_buffer *view;
        RETURN_IF_FAILED(
            mircuda_buffer_view(wide, row * stride, rows->dtype, rows->columns, &view));
        void *host = guarded_row(rows, row);
        const size_t bytes = guarded_row_bytes(rows);
        const mircuda_status status = to_gpu ? mircuda_buffer_write(view, host, bytes)
                                             : mircuda_buffer_read(view, host, bytes);
        mircuda_buffer_release(view);
        RETURN_IF_FAILED(status);
    }
    return MIRCUDA_OK;
}

static mircuda_status run_with_wide(struct job *job, bool output, mircuda_buffer *wide,
                                    int64_t stride)
{
    struct trial_run *run = &job->run;
    RETURN_IF_FAILED(move_rows(output ? &run->output : &run->input, wide, stride, true));
    if (!output) {
        run->call.input = mircuda_buffer_data(wide);
        run->call.input_stride = stride;
        return mircuda_linear_run(job->trial.linear, &run->call);
    }
    run->call.output = mircuda_buffer_data(wide);
    run->call.output_stride = stride;
    RETURN_IF_FAILED(mircuda_linear_run(job->trial.linear, &run->call));
    RETURN_IF_FAILED(move_rows(&run->output, wide, stride, false));
    return guarded_upload(&run->output);
}

GPU_TEST(offsets_may_exceed_32_bits, 1)
{
    enum { WIDTH = 256 };
    const int64_t span = 1LL << 31; // elements from the first row to the last
    if (!job_open(job, common_layer(WIDTH, WIDTH), MAX_TOKENS))
        return;
        // One device at a time, so that a small card has room.
#pragma omp critical
    {
        mircuda_buffer *wide;
        job_ok(job, mircuda_buffer_create(job->device,
                                          mircuda_buffer_params(.dtype = MIRCUDA_BF16,
                                                                .count = span + WIDTH,
                                                                .stream = job->trial.stream),
                                          &wide));
        for (int i = 0; wide && i < 4; i++) {
            const int64_t tokens = i < 2 ? 3 : 65;
            if (job_begin(job, (struct trial_call){tokens, .seed = i}) &&
                job_ok(job, run_with_wide(job, i % 2, wide, span / (tokens - 1))))
                job_judge(job);
        }
        mircuda_buffer_release(wide);
        job_ok(job, mircuda_stream_synchronize(job->device, job->trial.stream));
    }
}

GPU_TEST(tokens_may_exceed_a_grid_dimension, 2)
{
    enum { TOKENS = 70000 };
    if (job_open(job, common_layer(job->index ? 131 : 256, 24), TOKENS))
        job_check(job, (struct trial_call){TOKENS});
}
