// Tensors past 2^31 elements, and batches past 65,535 tokens.
#include <inttypes.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "harness/kernel_cases.h"
#include "harness/sweep.h"
#include "support/gpu.h"

// A large batch repeats this many tokens. It is prime, so an offset that wraps meets another token.
enum { PERIOD = 67 };

enum { NEEDED_GIB = 40 };

static void run_large_jobs(void (*body)(struct job *job), int count)
{
    require_gpu();
    mircuda_device *device;
    int64_t bytes;
    assert_ok(mircuda_device_open(NULL, &device));
    assert_ok(mircuda_pool_trim(device, 0));
    assert_ok(mircuda_device_free_bytes(device, &bytes));
    mircuda_device_close(device);
    if (bytes >> 30 < NEEDED_GIB) {
        printf("# this test needs %d GiB of GPU memory, and %d are free\n", NEEDED_GIB,
               (int)(bytes >> 30));
        skip();
    }
    omp_set_max_active_levels(2); // jobs are few, and each has gigabytes to generate
    run_jobs(body, count);
}

#define LARGE_TEST(name, count) GPU_TEST_BY(run_large_jobs, cmocka_unit_test, name, count)

// Enough rows of this width that the last thousand lie past 2^31 elements.
static int64_t rows_past_limit(int64_t width)
{
    return (1LL << 31) / width + 1003;
}

static mircuda_status spread_operands(const struct job *job, struct binding *binding,
                                      mircuda_buffer **buffers)
{
    for (int i = 0; i < OPERANDS; i++) {
        const struct operand *operand = &job->operands[i];
        const size_t period = operand_bytes(operand);
        if (operand->role < READ)
            continue;
        const size_t bytes =
            operand->role == SCRATCH ? binding->scratch_bytes : period / PERIOD * binding->tokens;
        RETURN_IF_FAILED(mircuda_buffer_create(
            job->device, mircuda_buffer_params(MIRCUDA_U8, bytes, binding->stream), &buffers[i]));
        binding->at[i] = mircuda_buffer_data(buffers[i]);
        struct span span = {binding->at[i], NULL, operand->array->data, bytes, period};
        RETURN_IF_FAILED(sweep_once(job->device, binding->stream, &span));
    }
    return MIRCUDA_OK;
}

// Every period of the result must have the bits of the first, which goes to the job's array.
static bool collect(const struct job *job, const struct operand *operand,
                    const mircuda_buffer *buffer)
{
    char *data = mircuda_buffer_data(buffer);
    const size_t period = operand_bytes(operand);
    struct span all = {data, data, NULL, mircuda_buffer_count(buffer), period};
    struct span first = {operand->array->data, NULL, data, period, period};
    if (!job_ok(job, sweep_once(job->device, job->stream, &all)) ||
        !job_ok(job, sweep_once(job->device, job->stream, &first)))
        return false;
    const bool same = all.visits && !all.differences;
    if (!same)
        job_fail(job, "repeated to %" PRId64 " tokens, %llu of %llu bytes differ",
                 job->asked.max_tokens, all.differences, all.bytes);
    return same;
}

static bool run_repeated(const struct job *job)
{
    struct binding binding = op_binding(job);
    binding.tokens = job->asked.max_tokens;
    binding.scratch_bytes = op_scratch_bytes(job, binding.tokens);
    mircuda_buffer *buffers[OPERANDS] = {0};
    bool right = job_ok(job, spread_operands(job, &binding, buffers)) &&
                 job_ok(job, op_launch(job, &binding));
    for (int i = 0; i < OPERANDS; i++) {
        const struct operand *operand = &job->operands[i];
        if (right && is_result(operand))
            right = collect(job, operand, buffers[i]);
        mircuda_buffer_release(buffers[i]);
    }
    return job_ok(job, mircuda_stream_synchronize(job->device, binding.stream)) && right;
}

static void check_batch(struct job *job, struct op_case asked)
{
    // Mapping this much memory takes longer than using it, so the cases hand it on.
    if (mircuda_device_get_info(job->device)->has_pools)
        job_ok(job, mircuda_pool_set_threshold(job->device, UINT64_MAX));
    bool ran = job_open_op(job, asked) && job_begin(job, (struct trial_call){PERIOD});
#pragma omp critical(gpu_memory)
    ran = ran && run_repeated(job);
    if (ran)
        job_judge(job);
}

LARGE_TEST(a_linear_layer_takes_any_batch, 4)
{
    const struct op_case square = matrix_op_case(&linear_op, rows_past_limit(256), 256, 256);
    const struct op_case cases[] = {
        square,
        with_norm(gathered(square)), // through scratch
        with_fp8(square),
        with_fp8(matrix_op_case(&linear_op, 65536, 128, 128)),
    };
    check_batch(job, cases[job->index]);
}

LARGE_TEST(a_moe_layer_takes_any_batch, 4)
{
    const struct op_case pairs =
        moe_op_case(&experts_op, rows_past_limit(2 * 256), 256, 256, 16, 2);
    const struct op_case cases[] = {
        moe_op_case(&moe_op, rows_past_limit(256), 256, 256, 16, 1),
        from_input(moe_op_case(&moe_op, rows_past_limit(8 * 4096), 4096, 128, 16, 8)),
        of_kind(MIRCUDA_EXPERTS_PAIR, pairs),
        of_kind(MIRCUDA_EXPERTS_REDUCE, pairs),
    };
    check_batch(job, cases[job->index]);
}

LARGE_TEST(the_other_operations_take_any_batch, 7)
{
    enum { WIDE = 32768 };
    const struct op_case cases[] = {
        matrix_op_case(&head_op, rows_past_limit(WIDE), 128, WIDE),
        matrix_op_case(&head_op, rows_past_limit(WIDE), WIDE, 136),
        matrix_op_case(&refine_op, rows_past_limit(WIDE), 128, WIDE),
        matrix_op_case(&quantize_op, rows_past_limit(4096), 4096, 0),
        matrix_op_case(&dequantize_op, rows_past_limit(4096), 4096, 136),
        matrix_op_case(&normalize_op, rows_past_limit(4096), 4096, 0),
        moe_op_case(&select_op, rows_past_limit(256), 0, 0, 256, 8),
    };
    check_batch(job, cases[job->index]);
}

// The FP8 codes also pass 2^32 bytes. The sample that is judged includes the last row.
LARGE_TEST(a_matrix_may_have_any_size, 3)
{
    enum { INPUTS = 16384, TOKENS = 70 };
    const struct op_case cases[] = {
        with_fp8(matrix_op_case(&linear_op, TOKENS, INPUTS, 2 * rows_past_limit(INPUTS))),
        matrix_op_case(&linear_op, TOKENS, INPUTS, rows_past_limit(INPUTS)),
        with_fp8(matrix_op_case(&dequantize_op, TOKENS, INPUTS, rows_past_limit(INPUTS))),
    };
    bool right = job_open_op(job, cases[job->index]);
    for (int tokens = 1; right && tokens <= TOKENS; tokens *= TOKENS)
        right = job_check(job, (struct trial_call){tokens});
}

// On the direct path and on the grouped one.
LARGE_TEST(the_last_expert_of_a_large_bank_is_found, 1)
{
    enum { EXPERTS = 130, SIZE = 4096, TOKENS = 20 };
    struct moe_case layer = with_fp8(moe_op_case(&moe_op, TOKENS, SIZE, SIZE, EXPERTS, 1)).moe;
    layer.options.start = MIRCUDA_MOE_FROM_IDS;
    layer.recipe.distinct = 3;
    layer.from_device = true;
    bool right = job_open_moe(job, layer, TOKENS);
    for (int tokens = 1; right && tokens <= TOKENS; tokens *= TOKENS) {
        right = job_begin_moe(job, (struct moe_call){tokens});
        for (int token = 0; right && token < tokens; token++)
            op_store(job, OP_IDS, token, 0, EXPERTS - 1);
        right = right && job_recheck(job);
    }
}

// A copy of the tensor behind so many rows of zeros that it has `rows` in all.
static struct mircuda_tensor behind_zeros(struct mircuda_tensor tensor, int64_t rows)
{
    const size_t bytes = tensor.bytes / tensor.shape[0] * rows;
    char *data = allocate(bytes, 1);
    memcpy(data + bytes - tensor.bytes, tensor.data, tensor.bytes);
    tensor.data = data;
    tensor.bytes = bytes;
    tensor.shape[0] = rows;
    return tensor;
}

// All rows but the last few are zeros, so the winners lie past the limit.
LARGE_TEST(a_head_finds_its_winners_in_the_last_rows, 1)
{
    enum { INPUTS = 4096, LIVE_ROWS = 500, TOKENS = 2 };
    const int64_t rows = rows_past_limit(INPUTS);
    struct mircuda_matrix original = random_plain(MIRCUDA_BF16, LIVE_ROWS, INPUTS, 0);
    struct mircuda_matrix tokens = random_plain(MIRCUDA_BF16, TOKENS, INPUTS, 1);
    memset(plain_row(&original, 0), 0, original.codes.bytes / LIVE_ROWS);
    struct mircuda_matrix live = reference_fp8_quantize(&original), quantized = live;
    quantized.outputs = rows;
    quantized.codes = behind_zeros(live.codes, rows);
    quantized.scales = behind_zeros(live.scales, rows);
    int32_t *sources = allocate(rows, sizeof *sources);
    for (int i = 0; i < LIVE_ROWS; i++)
        sources[rows - LIVE_ROWS + i] = i;

    const struct head_case asked = {
        &job->trial, &original, sources, {.max_tokens = TOKENS, .top_k = 5}};
    struct head_trial trial = {0};
    struct head_run run = {0};
    if (job_open(job, (struct trial_case){.matrix = &quantized}, 0) &&
        job_ok(job, head_open(&trial, &asked)) &&
        job_ok(job, head_begin(&trial, &tokens, TOKENS, (struct placement){0}, &run)) &&
        job_ok(job, mircuda_head_run(trial.head, &run.call)))
        job_passed(job, head_judge(&trial, &run));
    head_end(&run);
    head_close(&trial);
    free(sources);
    random_matrix_free(&quantized);
    random_matrix_free(&live);
    random_matrix_free(&tokens);
    random_matrix_free(&original);
}

// Runs the call with its cache, canaries included, behind more than 2^32 elements of other pages.
static mircuda_status attend_far_away(const struct job *job, mircuda_buffer **all,
                                      mircuda_buffer **own)
{
    const struct attention_run *run = &job->attention_run;
    const struct guarded *cache = &run->arrays[ATTENTION_CACHE];
    const struct guarded *table = &run->arrays[ATTENTION_TABLE];
    const int32_t first_page = (int32_t)((1LL << 32) / run->call.page_stride + 1003);
    const int64_t skipped = first_page * run->call.page_stride * 2 - (int64_t)cache->first_byte;
    RETURN_IF_FAILED(mircuda_buffer_create(
        job->device, mircuda_buffer_params(MIRCUDA_U8, skipped + cache->bytes, job->stream), all));
    RETURN_IF_FAILED(mircuda_buffer_view(*all, skipped, MIRCUDA_U8, cache->bytes, own));
    RETURN_IF_FAILED(mircuda_buffer_copy(*own, cache->buffer));

    struct guarded moved = guarded_snapshot(table);
    for (int64_t i = 0; i < table->rows * table->columns; i++)
        ((int32_t *)guarded_row(&moved, 0))[i] += first_page;
    const mircuda_status status = mircuda_buffer_write(table->buffer, moved.mirror, moved.bytes);
    guarded_destroy(&moved);
    RETURN_IF_FAILED(status);

    struct mircuda_attention_call call = run->call;
    call.pages += first_page;
    call.key_cache = mircuda_buffer_data(*all);
    call.value_cache =
        (char *)call.key_cache + ((char *)run->call.value_cache - (char *)cache->data);
    RETURN_IF_FAILED(mircuda_attention_run(job->attention.attention, &call));
    return mircuda_buffer_copy(cache->buffer, *own);
}

LARGE_TEST(attention_finds_the_last_pages_of_a_large_cache, ATTENTION_PATHS)
{
    bool ran = job_open_op(job, with_new_tokens(2, attention_op_case(job->index, 0))) &&
               job_begin(job, (struct trial_call){3});
#pragma omp critical(gpu_memory)
    if (ran) {
        mircuda_buffer *all = NULL, *own = NULL;
        ran = job_ok(job, attend_far_away(job, &all, &own));
        mircuda_buffer_release(own);
        mircuda_buffer_release(all);
        ran &= job_ok(job, mircuda_stream_synchronize(job->device, job->stream));
    }
    if (ran)
        job_judge(job);
}

LARGE_TEST(attention_takes_the_longest_contexts_and_the_most_sequences, 6)
{
    enum { MOST = MIRCUDA_ATTENTION_MAX_SEQUENCES, LONG = 128000 };
    static const struct attention_call calls[] = {
        {1, LONG, 1, .layout = CACHE_BY_HEAD},
        {8, LONG, 4, LENGTHS_FALLING, 16},
        {1, MIRCUDA_ATTENTION_MAX_POSITIONS, 1, .page_size = 256},
        {MOST, LONG, 1, LENGTHS_FALLING, 16},
        {MOST, 400, 16, LENGTHS_RANDOM, 16, .ragged = true},
        {MOST, 2000, 16, LENGTHS_RANDOM, 16, LONG, .ragged = true},
    };
    struct op_case asked =
        with_new_tokens(calls[job->index].new_tokens, attention_op_case(BY_STREAM_K, 0));
    asked.attention.call = calls[job->index];
    if (job_open_op(job, asked))
        job_check(job, (struct trial_call){asked.attention.call.sequences});
}
