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

static void require_memory(void)
{
    require_gpu();
    mircuda_device *device;
    int64_t bytes;
    assert_ok(mircuda_device_open(NULL, &device));
    assert_ok(mircuda_pool_trim(device, 0));
    assert_ok(mircuda_device_free_bytes(device, &bytes));
    mircuda_device_close(device);
    if (bytes >> 30 >= NEEDED_GIB)
        return;
    printf("# this test needs %d GiB of GPU memory, and %d are free\n", NEEDED_GIB,
           (int)(bytes >> 30));
    skip();
}

#define LARGE_TEST(name, count)                                                                    \
    GPU_TEST(name##_cases, count);                                                                 \
    static void name(void **state)                                                                 \
    {                                                                                              \
        require_memory();                                                                          \
        name##_cases(state);                                                                       \
    }                                                                                              \
    static void name##_cases_job(struct job *job)

// Enough rows of this width that the last thousand lie past 2^31 elements.
static int64_t rows_past_limit(int64_t width)
{
    return (1LL << 31) / width + 1003;
}

static mircuda_status spread_operands(const struct exercise *exercise, struct binding *binding,
                                      mircuda_buffer **buffers)
{
    for (int i = 0; i < MOST_OPERANDS; i++) {
        const struct operand *operand = &exercise->operands[i];
        const size_t period = operand_bytes(operand);
        if (operand->role < READ)
            continue;
        const size_t bytes =
            operand->role == SCRATCH ? binding->scratch_bytes : period / PERIOD * binding->tokens;
        RETURN_IF_FAILED(mircuda_buffer_create(
            exercise->device, mircuda_buffer_params(MIRCUDA_U8, bytes, binding->stream),
            &buffers[i]));
        binding->at[i] = mircuda_buffer_data(buffers[i]);
        struct span span = {binding->at[i], NULL, operand->array->data, bytes, period};
        RETURN_IF_FAILED(sweep_once(exercise->device, binding->stream, &span));
    }
    return MIRCUDA_OK;
}

// Every period of the result must have the bits of the first, which goes to the exercise's array.
static bool collect(const struct exercise *exercise, const struct operand *operand,
                    const mircuda_buffer *buffer)
{
    char *data = mircuda_buffer_data(buffer);
    const size_t period = operand_bytes(operand);
    struct span all = {data, data, NULL, mircuda_buffer_count(buffer), period};
    struct span first = {operand->array->data, NULL, data, period, period};
    if (!job_ok(exercise->job, sweep_once(exercise->device, exercise->stream, &all)) ||
        !job_ok(exercise->job, sweep_once(exercise->device, exercise->stream, &first)))
        return false;
    const bool same = all.visits && !all.differences;
    if (!same)
        job_fail(exercise->job, "repeated to %" PRId64 " tokens, %llu of %llu bytes differ",
                 exercise->asked.max_tokens, all.differences, all.bytes);
    return same;
}

static bool run_repeated(const struct exercise *exercise)
{
    struct binding binding = exercise_binding(exercise);
    binding.tokens = exercise->asked.max_tokens;
    binding.scratch_bytes = exercise_scratch_bytes(exercise, binding.tokens);
    mircuda_buffer *buffers[MOST_OPERANDS] = {0};
    bool right = job_ok(exercise->job, spread_operands(exercise, &binding, buffers)) &&
                 exercise_launch(exercise, &binding);
    for (int i = 0; i < MOST_OPERANDS; i++) {
        const struct operand *operand = &exercise->operands[i];
        if (right && (operand->role == UPDATED || operand->role == WRITTEN))
            right = collect(exercise, operand, buffers[i]);
        mircuda_buffer_release(buffers[i]);
    }
    return job_ok(exercise->job, mircuda_stream_synchronize(exercise->device, binding.stream)) &&
           right;
}

static void check_batch(struct job *job, struct exercise_case asked)
{
    // Mapping this much memory takes longer than using it, so the cases hand it on.
    if (mircuda_device_get_info(job->device)->has_pools)
        job_ok(job, mircuda_pool_set_threshold(job->device, UINT64_MAX));
    struct exercise exercise;
    bool ran = exercise_open(&exercise, job, asked) && exercise_begin(&exercise, PERIOD, 0);
#pragma omp critical(gpu_memory)
    ran = ran && run_repeated(&exercise);
    if (ran)
        exercise_judge(&exercise);
    exercise_close(&exercise);
}

LARGE_TEST(a_linear_layer_takes_any_batch, 4)
{
    const struct exercise_case square = matrix_case(&linear_kind, rows_past_limit(256), 256, 256);
    const struct exercise_case cases[] = {
        square,
        with_norm(gathered(square)), // through scratch
        with_fp8(square),
        with_fp8(matrix_case(&linear_kind, 65536, 128, 128)),
    };
    check_batch(job, cases[job->index]);
}

LARGE_TEST(a_mixture_takes_any_batch, 4)
{
    const struct exercise_case pairs =
        mixture_case(&experts_kind, rows_past_limit(2 * 256), 256, 256, 16, 2);
    const struct exercise_case cases[] = {
        mixture_case(&moe_kind, rows_past_limit(256), 256, 256, 16, 1),
        from_input(mixture_case(&moe_kind, rows_past_limit(8 * 4096), 4096, 128, 16, 8)),
        of_kind(MIRCUDA_EXPERTS_PAIR, pairs),
        of_kind(MIRCUDA_EXPERTS_REDUCE, pairs),
    };
    check_batch(job, cases[job->index]);
}

LARGE_TEST(the_other_operations_take_any_batch, 7)
{
    enum { WIDE = 32768 };
    const struct exercise_case cases[] = {
        matrix_case(&head_kind, rows_past_limit(WIDE), 128, WIDE),
        matrix_case(&head_kind, rows_past_limit(WIDE), WIDE, 136),
        matrix_case(&refine_kind, rows_past_limit(WIDE), 128, WIDE),
        matrix_case(&quantize_kind, rows_past_limit(4096), 4096, 0),
        matrix_case(&dequantize_kind, rows_past_limit(4096), 4096, 136),
        matrix_case(&normalize_kind, rows_past_limit(4096), 4096, 0),
        mixture_case(&select_kind, rows_past_limit(256), 0, 0, 256, 8),
    };
    check_batch(job, cases[job->index]);
}

// The FP8 codes also pass 2^32 bytes. The sample that is judged includes the last row.
LARGE_TEST(a_matrix_may_have_any_size, 3)
{
    enum { INPUTS = 16384, TOKENS = 70 };
    const struct exercise_case cases[] = {
        with_fp8(matrix_case(&linear_kind, TOKENS, INPUTS, 2 * rows_past_limit(INPUTS))),
        matrix_case(&linear_kind, TOKENS, INPUTS, rows_past_limit(INPUTS)),
        with_fp8(matrix_case(&dequantize_kind, TOKENS, INPUTS, rows_past_limit(INPUTS))),
    };
    struct exercise exercise;
    bool right = exercise_open(&exercise, job, cases[job->index]);
    for (int tokens = 1; right && tokens <= TOKENS; tokens *= TOKENS)
        right = exercise_begin(&exercise, tokens, 0) && exercise_check(&exercise);
    exercise_close(&exercise);
}

// On the direct path and on the sorted one.
LARGE_TEST(the_last_expert_of_a_large_bank_is_found, 1)
{
    enum { EXPERTS = 130, SIZE = 4096, TOKENS = 20 };
    struct moe_case layer =
        with_fp8(mixture_case(&moe_kind, TOKENS, SIZE, SIZE, EXPERTS, 1)).mixture;
    layer.options.start = MIRCUDA_MOE_FROM_IDS;
    layer.recipe.distinct = 3;
    layer.from_device = true;
    bool right = job_open_moe(job, layer, TOKENS);
    for (int tokens = 1; right && tokens <= TOKENS; tokens *= TOKENS) {
        right = job_begin_moe(job, (struct moe_call){tokens});
        for (int token = 0; right && token < tokens; token++)
            *(int32_t *)guarded_row(&job->moe_run.arrays[MOE_IDS], token) = EXPERTS - 1;
        right = right && job_ok(job, moe_upload(&job->moe, &job->moe_run)) && job_launch_moe(job) &&
                job_judge_moe(job);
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

int main(void)
{
    omp_set_max_active_levels(2); // jobs are few, and each has gigabytes to generate
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_linear_layer_takes_any_batch),
        cmocka_unit_test(a_mixture_takes_any_batch),
        cmocka_unit_test(the_other_operations_take_any_batch),
        cmocka_unit_test(a_matrix_may_have_any_size),
        cmocka_unit_test(the_last_expert_of_a_large_bank_is_found),
        cmocka_unit_test(a_head_finds_its_winners_in_the_last_rows),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
