#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "harness/jobs.h"
#include "verify/head.h"

enum { LEADERS = 128, MOST_TOKENS = 40 };

// A head over the job's weights, and its exhaustive twin.
struct heads {
    struct job *job;
    struct mircuda_matrix quantized; // where the job's layer has no recipe
    struct mircuda_matrix original, tokens;
    struct head_trial trials[2];
    struct head_run runs[2];
};

static void close_heads(struct heads *heads)
{
    for (int i = 0; i < 2; i++) {
        head_end(&heads->runs[i]);
        head_close(&heads->trials[i]);
    }
}

#define HEAD_TEST(name, count)                                                                     \
    static void name##_body(struct heads *heads);                                                  \
    GPU_TEST(name, count)                                                                          \
    {                                                                                              \
        struct heads heads = {job};                                                                \
        name##_body(&heads);                                                                       \
        close_heads(&heads);                                                                       \
        random_matrix_free(&heads.quantized);                                                      \
        random_matrix_free(&heads.original);                                                       \
        random_matrix_free(&heads.tokens);                                                         \
    }                                                                                              \
    static void name##_body(struct heads *heads)

static struct mircuda_matrix random_rows(mircuda_dtype dtype, int64_t rows, int64_t columns,
                                         uint64_t seed)
{
    return random_matrix(
        &(struct random_recipe){MIRCUDA_FORMAT_PLAIN, 0, columns, rows, 0, dtype, .seed = seed});
}

// Their elements have unit scale.
static void make_tokens(struct heads *heads, int64_t count)
{
    const int64_t inputs = heads->original.inputs;
    heads->tokens = random_rows(heads->original.codes.dtype, count, inputs, 7);
    for (int64_t i = 0; i < count * inputs; i++)
        plain_store(&heads->tokens, 0, i, plain_load(&heads->tokens, 0, i) * sqrt(inputs));
}

static bool pack_recipe(struct heads *heads, struct random_recipe recipe, mircuda_dtype dtype,
                        int64_t tokens)
{
    if (!job_open(heads->job, (struct trial_case){.recipes = {recipe}}, 0))
        return false;
    heads->original = random_original(heads->job->trial.source.matrices[0], dtype, 0.025);
    make_tokens(heads, tokens);
    return true;
}

static bool pack_quantized(struct heads *heads)
{
    return job_open(heads->job, (struct trial_case){.matrix = &heads->quantized}, 0);
}

static bool open_heads(struct heads *heads, struct mircuda_head_params options)
{
    close_heads(heads);
    struct head_case asked = {&heads->job->trial, &heads->original, NULL, options};
    asked.options.max_tokens = heads->tokens.outputs;
    for (int i = 0; i < 2; i++) {
        asked.options.exhaustive = i;
        if (!job_ok(heads->job, head_open(&heads->trials[i], &asked)))
            return false;
    }
    return true;
}

static int32_t id_at(const struct heads *heads, int64_t token, int rank)
{
    return ((const int32_t *)guarded_row(&heads->runs[0].ids, token))[rank];
}

static int32_t recomputed(const struct head_run *run, int64_t token)
{
    return ((const int32_t *)guarded_row(&run->recomputed, 0))[token];
}

static bool twins_agree(struct heads *heads)
{
    const struct head_run *runs = heads->runs;
    const int64_t rows = heads->trials[0].original.rows;
    for (int64_t token = 0; token < runs[0].call.tokens; token++)
        if (!same_row(&runs[0].ids, token, &runs[1].ids, token) ||
            !same_row(&runs[0].logits, token, &runs[1].logits, token) ||
            recomputed(&runs[0], token) < 1 || recomputed(&runs[0], token) > rows ||
            recomputed(&runs[1], token) != rows) {
            job_fail(heads->job,
                     "token %" PRId64 " differs from the exhaustive head's, or the counts are "
                     "wrong: %d and %d of %" PRId64 " rows",
                     token, recomputed(&runs[0], token), recomputed(&runs[1], token), rows);
            return false;
        }
    return true;
}

static bool run_heads(struct heads *heads, int64_t tokens, struct placement placement)
{
    for (int i = 0; i < 2; i++) {
        struct head_run *run = &heads->runs[i];
        head_end(run);
        if (!job_ok(heads->job,
                    head_begin(&heads->trials[i], &heads->tokens, tokens, placement, run)) ||
            !job_ok(heads->job, mircuda_head_run(heads->trials[i].head, &run->call)) ||
            !job_ok(heads->job, head_download(run)))
            return false;
    }
    return twins_agree(heads);
}

static bool judge(struct heads *heads)
{
    return job_passed(heads->job, head_judge(&heads->trials[0], &heads->runs[0]));
}

// All tokens, against the twin and the reference.
static bool check(struct heads *heads, struct mircuda_head_params options)
{
    return open_heads(heads, options) &&
           run_heads(heads, heads->tokens.outputs, (struct placement){0}) && judge(heads);
}

static void expect_id(const struct heads *heads, int rank, int64_t id)
{
    if (id_at(heads, 0, rank) != id)
        job_fail(heads->job, "rank %d: expected id %" PRId64 ", got %d", rank, id,
                 id_at(heads, 0, rank));
}

static void expect_recomputed(const struct heads *heads, int64_t token, int64_t fewest,
                              int64_t most)
{
    const int32_t count = recomputed(&heads->runs[0], token);
    if (count < fewest || count > most)
        job_fail(heads->job,
                 "token %" PRId64 ": expected %" PRId64 " to %" PRId64 " rows recomputed, got %d",
                 token, fewest, most, count);
}

// Each covers its row's error, and is hardly larger.
static void check_error_norms(const struct heads *heads)
{
    const struct mircuda_matrix *quantized = heads->job->trial.source.matrices[0];
    const int64_t inputs = quantized->inputs;
    const float *norms = guarded_row(&heads->trials[0].error_norms, 0);
    double *weights = allocate(2 * inputs, sizeof *weights), *sizes = weights + inputs;
    for (int64_t row = 0; row < quantized->outputs; row++) {
        reference_decode_row(quantized, row, weights, sizes);
        double error = 0, size = 0;
        for (int64_t k = 0; k < inputs; k++) {
            error += pow(plain_load(&heads->original, row, k) - weights[k], 2);
            size += pow(sizes[k], 2);
        }
        const double least = sqrt(error) + (inputs + 2) * 0x1p-23 * sqrt(size);
        if (!(norms[row] >= least && norms[row] <= 1.001 * least + 3e-4 * sqrt(size))) {
            job_fail(heads->job, "row %" PRId64 ": expected a norm just above %g, got %g", row,
                     least, norms[row]);
            break;
        }
    }
    free(weights);
}

// Gives a row that many others outrank in the first pass an error along the first token, where the
// bound has no slack, and just enough of it to win.
static int64_t plant_winner(struct heads *heads, int outranked_by)
{
    const struct mircuda_matrix *quantized = heads->job->trial.source.matrices[0];
    const int64_t rows = quantized->outputs, inputs = quantized->inputs;
    struct mircuda_matrix biased = heads->original;
    biased.bias = quantized->bias;
    struct reference_value *first = reference_logits(quantized, &heads->tokens, 1);
    struct reference_value *exact = reference_logits(&biased, &heads->tokens, 1);
    int64_t winner = 0;
    double best = -INFINITY, squares = 0;
    for (int64_t row = 0; row < rows; row++) {
        int above = 0;
        for (int64_t other = 0; other < rows; other++)
            above += first[other].exact > first[row].exact;
        winner = above == outranked_by ? row : winner;
        best = fmax(best, exact[row].exact);
    }
    for (int64_t k = 0; k < inputs; k++)
        squares += pow(plain_load(&heads->tokens, 0, k), 2);
    const double factor = (best + 0.02 - first[winner].exact) / squares;
    double *weights = allocate(2 * inputs, sizeof *weights);
    reference_decode_row(quantized, winner, weights, weights + inputs);
    for (int64_t k = 0; k < inputs; k++)
        plain_store(&heads->original, winner, k,
                    weights[k] + factor * plain_load(&heads->tokens, 0, k));
    free(weights);
    free(exact);
    free(first);
    return winner;
}

#define FP8(inputs, outputs, ...)                                                                  \
    {                                                                                              \
        MIRCUDA_FORMAT_FP8, 0, inputs, outputs, 128, MIRCUDA_F32, __VA_ARGS__                      \
    }
#define SIX_BITS(inputs, outputs, ...)                                                             \
    {                                                                                              \
        MIRCUDA_FORMAT_COMPRESSED_TENSORS, 6, inputs, outputs, 128, MIRCUDA_BF16, __VA_ARGS__,     \
            .symmetric = true                                                                      \
    }

static const struct first_pass {
    mircuda_dtype dtype;
    struct random_recipe recipe;
} first_passes[] = {
    {MIRCUDA_BF16, FP8(512, 3000, 0)},
    {MIRCUDA_BF16, FP8(333, 2501, MIRCUDA_F16)},
    {MIRCUDA_BF16, FP8(4096 + 264, 1100, 0)},
    {MIRCUDA_BF16, SIX_BITS(576, 3000, MIRCUDA_BF16)},
    {MIRCUDA_F16, {MIRCUDA_FORMAT_FP8, 0, 256, 2049, -1, MIRCUDA_F32}},
    {MIRCUDA_BF16, {MIRCUDA_FORMAT_MLX_AFFINE, 6, 256, 3000, 64, MIRCUDA_BF16}},
    {MIRCUDA_F16,
     {MIRCUDA_FORMAT_GPTQ_V2, 4, 384, 2400, 128, MIRCUDA_F16, MIRCUDA_F32, ORDER_SHUFFLED}},
};

HEAD_TEST(every_first_pass_finds_a_winner_that_it_ranks_low, LENGTH(first_passes))
{
    const struct first_pass *pass = &first_passes[heads->job->index];
    if (!pack_recipe(heads, pass->recipe, pass->dtype, 1))
        return;
    const int64_t winner = plant_winner(heads, (int)pass->recipe.outputs / 2);
    if (!check(heads, (struct mircuda_head_params){0}))
        return;
    expect_id(heads, 0, winner);
    expect_recomputed(heads, 0, LEADERS + 1, pass->recipe.outputs / 2);
    check_error_norms(heads);
    check(heads, (struct mircuda_head_params){.top_k = 9});
}

// With a scale of 1, the odd rows' 17.25 rounds to 18, and the winner's 16.75 + 1 to 17.
HEAD_TEST(thousands_of_rows_outrank_the_winner_in_real_fp8, 1)
{
    enum { ROWS = 4096, WINNER = 3000 };
    heads->original = plain_matrix(MIRCUDA_BF16, ROWS, 128);
    heads->tokens = plain_matrix(MIRCUDA_BF16, 1, 128);
    for (int row = 0; row < ROWS; row++) {
        plain_store(&heads->original, row, 0, 448);
        plain_store(&heads->original, row, 1, row == WINNER ? 16.75F : row % 2 ? 17.25F : 0);
    }
    plain_store(&heads->original, WINNER, 2, 1);
    plain_store(&heads->tokens, 0, 1, 1);
    plain_store(&heads->tokens, 0, 2, 1);
    heads->quantized = reference_fp8_quantize(&heads->original);
    if (!pack_quantized(heads) || !check(heads, (struct mircuda_head_params){.top_k = 3}))
        return;
    expect_id(heads, 0, WINNER);
    expect_id(heads, 1, 1);
    expect_id(heads, 2, 3);
    expect_recomputed(heads, 0, ROWS / 2 + 1, ROWS / 2 + 1);
}

static const struct {
    int inputs, rows, top_k;
} sizes[] = {{1, 1, 1},       {8, 7, 7},      {129, 64, 64},   {64, 500, 64},   {136, 1025, 2},
             {128, 5003, 33}, {96, 5003, 64}, {16, 140001, 1}, {24, 280003, 40}};

HEAD_TEST(any_size_and_top_k, LENGTH(sizes))
{
    const struct random_recipe recipe =
        FP8(sizes[heads->job->index].inputs, sizes[heads->job->index].rows, MIRCUDA_F32);
    if (pack_recipe(heads, recipe, MIRCUDA_BF16, 1))
        check(heads, (struct mircuda_head_params){.top_k = sizes[heads->job->index].top_k,
                                                  .vocabulary_offset = heads->job->index * 1000});
}

// Rows repeat with a period of 19, or are all equal.
HEAD_TEST(ties_go_to_the_lowest_id, 2)
{
    enum { ROWS = 3000, TOP_K = 20 };
    const int period = heads->job->index ? 1 : 19;
    heads->original = random_rows(MIRCUDA_BF16, ROWS, 256, 1);
    for (int row = period; row < ROWS; row++)
        memcpy(plain_row(&heads->original, row), plain_row(&heads->original, row % period), 512);
    heads->quantized = reference_fp8_quantize(&heads->original);
    make_tokens(heads, 1);
    if (pack_quantized(heads) && check(heads, (struct mircuda_head_params){.top_k = TOP_K}))
        for (int rank = 0; rank < TOP_K; rank++)
            expect_id(heads, rank, id_at(heads, 0, 0) % period + rank * period);
}

HEAD_TEST(a_useless_first_pass_means_recomputing_every_row, 1)
{
    enum { ROWS = 6000 };
    if (!pack_recipe(heads, (struct random_recipe)FP8(256, ROWS, 0), MIRCUDA_BF16, 1))
        return;
    random_matrix_free(&heads->original);
    heads->original = random_rows(MIRCUDA_BF16, ROWS, 256, 1);
    if (check(heads, (struct mircuda_head_params){.top_k = 64}))
        expect_recomputed(heads, 0, ROWS, ROWS);
}

HEAD_TEST(a_token_gives_the_same_bits_in_any_batch, 2)
{
    const struct random_recipe recipes[] = {FP8(512, 3000, MIRCUDA_BF16), SIX_BITS(577, 3000, 0)};
    if (!pack_recipe(heads, recipes[heads->job->index], MIRCUDA_BF16, MOST_TOKENS) ||
        !check(heads, (struct mircuda_head_params){.top_k = 5}))
        return;
    struct head_run whole = heads->runs[0];
    heads->runs[0] = (struct head_run){0};
    for (int tokens = 1; tokens < MOST_TOKENS; tokens = 2 * tokens + 1) {
        if (!run_heads(heads, tokens, (struct placement){8 * tokens, 8}))
            break;
        for (int token = 0; token < tokens; token++)
            if (!same_row(&whole.ids, token, &heads->runs[0].ids, token) ||
                !same_row(&whole.logits, token, &heads->runs[0].logits, token))
                job_fail(heads->job, "token %d changes in a batch of %d", token, tokens);
    }
    head_end(&whole);
}

static void scale_token(const struct heads *heads, int64_t token, double factor)
{
    for (int64_t k = 0; k < heads->tokens.inputs; k++)
        plain_store(&heads->tokens, token, k, plain_load(&heads->tokens, token, k) * factor);
}

HEAD_TEST(special_tokens_stay_apart_and_exact, 1)
{
    enum { ROWS = 3000, TOP_K = 4 };
    enum { WITH_NAN, ORDINARY, ZEROS, WITH_INFINITY, SMALL, LARGE, SUBNORMAL, OVERFLOWING, TOKENS };
    if (!pack_recipe(heads, (struct random_recipe)FP8(512, ROWS, 0), MIRCUDA_BF16, TOKENS))
        return;
    plain_store(&heads->tokens, WITH_NAN, 300, NAN);
    plain_store(&heads->tokens, WITH_INFINITY, 5, INFINITY);
    scale_token(heads, ZEROS, 0);
    scale_token(heads, SMALL, 0x1p-80); // f32 holds the squares of neither
    scale_token(heads, LARGE, 0x1p70);
    scale_token(heads, SUBNORMAL, 0x1p-132);
    scale_token(heads, OVERFLOWING, 0x1p126);
    // The reference's bounds know neither underflow nor overflow.
    if (!open_heads(heads, (struct mircuda_head_params){.top_k = TOP_K}) ||
        !run_heads(heads, TOKENS, (struct placement){0}) ||
        !run_heads(heads, SUBNORMAL, (struct placement){0}) || !judge(heads))
        return;
    // Padding tokens must not cost the worst case.
    expect_recomputed(heads, WITH_NAN, LEADERS, LEADERS + 8 * TOP_K);
    expect_recomputed(heads, ZEROS, LEADERS, LEADERS + 8 * TOP_K);
    expect_recomputed(heads, ORDINARY, LEADERS, ROWS / 2);
}

// Fewer rows than top_k are left by the bias, and some of those have weights that are not finite.
HEAD_TEST(masked_and_nan_logits_rank_last, 1)
{
    enum { ROWS = 2500, OPEN = 500, INFINITE = 1000, NOT_A_NUMBER = 1500, SPOILED = 2000 };
    heads->original = random_rows(MIRCUDA_BF16, ROWS, 256, 1);
    make_tokens(heads, 1);
    plain_store(&heads->tokens, 0, 9, 1);
    plain_store(&heads->original, INFINITE, 9, INFINITY);
    heads->quantized = reference_fp8_quantize(&heads->original);
    plain_store(&heads->original, NOT_A_NUMBER, 9, NAN);
    ((uint8_t *)heads->quantized.codes.data)[SPOILED * 256] = 0x7f;
    heads->quantized.bias = random_vector(MIRCUDA_F32, ROWS, 0, 1, 2);
    for (int row = 0; row < ROWS; row++)
        if (row == 0 || row % OPEN)
            ((float *)heads->quantized.bias.data)[row] = row % 3 ? -INFINITY : NAN;
    if (!pack_quantized(heads) || !check(heads, (struct mircuda_head_params){.top_k = 8}))
        return;
    expect_id(heads, 0, INFINITE);
    for (int rank = 3; rank < 8; rank++)
        expect_id(heads, rank, rank - 3);
}

HEAD_TEST(row_shards_merge_into_the_whole, 1)
{
    enum { ROWS = 3000, CUT = 1301, TOP_K = 6 };
    struct random_recipe recipe = FP8(512, ROWS, MIRCUDA_F32, .block_rows = 128);
    if (!pack_recipe(heads, recipe, MIRCUDA_BF16, 1) ||
        !check(heads, (struct mircuda_head_params){.top_k = TOP_K}))
        return;
    int32_t ids[TOP_K];
    memcpy(ids, guarded_row(&heads->runs[0].ids, 0), sizeof ids);
    const struct mircuda_matrix whole = heads->original;
    for (int second = 0; second < 2; second++) {
        recipe.first_row = second ? CUT : 0;
        recipe.row_count = second ? ROWS - CUT : CUT;
        heads->original.codes.data = plain_row(&whole, recipe.first_row);
        heads->original.outputs = recipe.row_count;
        close_heads(heads);
        if (!job_open(heads->job, (struct trial_case){.recipes = {recipe}}, 0) ||
            !check(heads, (struct mircuda_head_params){.top_k = TOP_K,
                                                       .vocabulary_offset = recipe.first_row}))
            break;
        for (int i = 0, rank = 0; i < TOP_K; i++)
            if ((ids[i] >= CUT) == second)
                expect_id(heads, rank++, ids[i]);
    }
    heads->original = whole;
}

static mircuda_status enqueue_twice(void *user, void *stream)
{
    const struct heads *heads = user;
    struct mircuda_head_call call = heads->runs[0].call;
    call.stream = stream;
    RETURN_IF_FAILED(mircuda_head_measure(heads->trials[0].head, &call.weights, stream));
    RETURN_IF_FAILED(mircuda_head_run(heads->trials[0].head, &call));
    call.recomputed = NULL;
    return mircuda_head_run(heads->trials[0].head, &call);
}

HEAD_TEST(a_graph_replays_on_scratch_in_any_condition, 1)
{
    mircuda_graph *graph;
    if (!pack_recipe(heads, (struct random_recipe)FP8(512, 3000, 0), MIRCUDA_BF16, 2) ||
        !check(heads, (struct mircuda_head_params){.top_k = 3}) ||
        !job_ok(heads->job,
                mircuda_graph_capture(heads->job->device,
                                      mircuda_graph_params(.stream = heads->job->trial.stream,
                                                           .enqueue = enqueue_twice, .user = heads),
                                      &graph)))
        return;
    struct head_run *run = &heads->runs[0];
    for (int filler = 0; filler < 256; filler += 51) {
        memset(guarded_row(&run->scratch, 0), filler, guarded_row_bytes(&run->scratch));
        guarded_poison(&run->ids);
        if (!job_ok(heads->job, guarded_upload(&run->scratch)) ||
            !job_ok(heads->job, guarded_upload(&run->ids)) ||
            !job_ok(heads->job, mircuda_graph_launch(graph)) || !judge(heads) ||
            !twins_agree(heads))
            break;
    }
    mircuda_graph_destroy(graph);
}
