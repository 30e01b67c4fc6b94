#include "harness/jobs.h"

#include <stdatomic.h>
#include <stdio.h>

#include "support/gpu.h"

struct CMUnitTest gpu_tests[MOST_GPU_TESTS];

enum { NATIVE, PORTABLE, AS_SM_89, DEVICES };
static mircuda_device *devices[DEVICES];
static atomic_int failures, checks, passed_verdicts;

static void print_line(const struct job *job, const char *kind, const char *text)
{
    fprintf(stderr, "%s %d%s: %s%s%s: %s\n", kind, job->index,
            job->device == devices[AS_SM_89] ? " sm_89"
            : job->portable                  ? " portable"
                                             : "",
            op_label(job).text, job->when ? "; " : "", job->when ? job->when : "", text);
}

void job_announce(const struct job *job, const char *step)
{
    if (getenv("MIRCUDA_TEST_VERBOSE"))
        print_line(job, "case", step);
}

bool job_expect(const struct job *job, bool holds, const char *format, ...)
{
    checks++;
    if (holds)
        return true;
    char text[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    print_line(job, "FAILED case", text);
    failures++;
    return false;
}

// Only the environment can ask for sm_89, so no other thread may be running.
static void open_devices(void)
{
    for (int portable = NATIVE; portable <= PORTABLE; portable++)
        assert_ok(
            mircuda_device_open(mircuda_device_params(.portable = portable), &devices[portable]));
    const char *value = getenv("MIRCUDA_PORTABLE");
    char *before = strdup(value ? value : "");
    setenv("MIRCUDA_PORTABLE", "89", true);
    const mircuda_status status = mircuda_device_open(mircuda_device_params(), &devices[AS_SM_89]);
    setenv("MIRCUDA_PORTABLE", before, true);
    free(before);
    assert_ok(status);
}

bool job_take_device_for(struct job *job, mircuda_activations activations)
{
    if (activations != MIRCUDA_ACTIVATIONS_FP8)
        return true;
    if (job->portable)
        job->device = devices[AS_SM_89];
    int32_t version;
    const char *path;
    const int architecture = mircuda_device_get_info(job->device)->architecture;
    return (architecture == 90 && !job->portable) ||
           (architecture >= 89 && !mircuda_compiler_query(&version, &path) && version >= 12040);
}

static void run_pool(void (*body)(struct job *job), int count, bool parallel)
{
    require_gpu();
    if (!devices[AS_SM_89])
        open_devices();
    failures = checks = 0;
    atomic_int lost = 0;
#pragma omp parallel for schedule(dynamic) if (parallel)
    for (int i = 0; i < 2 * count; i++) {
        struct job job = {.index = i / 2, .portable = i % 2, .device = devices[i % 2]};
        // After a fault in a kernel every call fails, and further lines would bury the first.
        int64_t free_bytes;
        if (mircuda_device_free_bytes(job.device, &free_bytes))
            lost++;
        else
            body(&job);
        op_close(&job);
    }
    if (failures || lost)
        stop_test("%d failures, listed on standard error; %d of %d cases found the GPU unusable",
                  (int)failures, (int)lost, 2 * count);
    if (!checks) // every case needs another GPU
        skip();
}

void run_jobs(void (*body)(struct job *job), int count)
{
    run_pool(body, count, true);
}

void run_jobs_alone(void (*body)(struct job *job), int count)
{
    run_pool(body, count, false);
}

int close_devices(void **state)
{
    (void)state;
    int specs = 0;
    for (int i = 0; i < DEVICES; i++) {
        struct mircuda_jit_counters counters = {0};
        if (devices[i] && !mircuda_jit_get_counters(devices[i], &counters))
            specs += (int)counters.entries;
        mircuda_device_close(devices[i]);
    }
    if (specs)
        printf("# %d configurations agreed with the reference, over %d kernel specs\n",
               (int)passed_verdicts, specs);
    return 0;
}

bool job_passed(const struct job *job, struct trial_verdict verdict)
{
    passed_verdicts += verdict.passed;
    return job_expect(job, verdict.passed, "%s", verdict.text);
}

bool job_ok(const struct job *job, mircuda_status status)
{
    checks++;
    return !status || job_passed(job, trial_failure(status));
}

bool job_open_op(struct job *job, struct op_case asked)
{
    op_close(job);
    job->asked = asked;
    job_announce(job, "packing and preparing");
    return job_ok(job, op_open(job, asked));
}

bool job_open(struct job *job, struct trial_case layer, int64_t max_tokens)
{
    return job_open_op(job,
                       (struct op_case){&linear_op, max_tokens, layer.options.input_dtype, layer});
}

bool job_open_moe(struct job *job, struct moe_case layer, int64_t max_tokens)
{
    return job_open_op(job,
                       (struct op_case){&moe_op, max_tokens, layer.options.dtype, .moe = layer});
}

static bool begin(struct job *job, struct trial_call call, const struct moe_call *routed)
{
    const bool begun = job_ok(job, op_begin(job, call, routed));
    job_announce(job, "running");
    return begun;
}

bool job_begin(struct job *job, struct trial_call call)
{
    return begin(job, call, NULL);
}

bool job_begin_moe(struct job *job, struct moe_call call)
{
    return begin(job, (struct trial_call){call.tokens, call.seed}, &call);
}

bool job_upload(struct job *job)
{
    return job_ok(job, op_upload(job));
}

bool job_launch(struct job *job)
{
    const struct binding binding = op_binding(job);
    return job_ok(job, op_launch(job, &binding));
}

bool job_download(struct job *job)
{
    for (int i = 0; i < OPERANDS; i++)
        if (is_result(&job->operands[i]) && !job_ok(job, guarded_download(op_array(job, i))))
            return false;
    return true;
}

bool job_judge(struct job *job)
{
    return job_passed(job, op_judge(job));
}

bool job_check(struct job *job, struct trial_call call)
{
    return job_begin(job, call) && job_launch(job) && job_judge(job);
}

bool job_check_moe(struct job *job, struct moe_call call)
{
    return job_begin_moe(job, call) && job_launch(job) && job_judge(job);
}

bool job_rerun(struct job *job)
{
    return job_upload(job) && job_launch(job) && job_download(job);
}

bool job_recheck(struct job *job)
{
    return job_upload(job) && job_launch(job) && job_judge(job);
}

bool job_keep(struct job *job)
{
    const bool downloaded = job_download(job);
    for (int i = 0; i < OPERANDS; i++) {
        guarded_destroy(&job->kept[i]);
        if (is_result(&job->operands[i]))
            job->kept[i] = guarded_snapshot(op_array(job, i));
    }
    return downloaded;
}

bool job_same_bits(struct job *job)
{
    bool same = job_download(job);
    for (int i = 0; same && i < OPERANDS; i++) {
        const struct guarded *kept = &job->kept[i];
        if (is_result(&job->operands[i]))
            same = job_expect(job, !memcmp(kept->mirror, op_array(job, i)->mirror, kept->bytes),
                              "operand %d has other bits than before", i);
    }
    return same;
}

bool job_judge_shards(struct job *job, const struct reference_value *whole, int roundings,
                      double l2_limit)
{
    const struct guarded *output = op_array(job, OP_OUTPUT);
    struct reference_tally tally = {0};
    for (int64_t at = 0; at < output->rows * output->columns; at++) {
        struct reference_value value = whole[at];
        double sum = 0;
        for (const struct job *shard = job->child; shard; shard = shard->sibling) {
            const double part = op_load(shard, OP_OUTPUT, 0, at);
            sum += part;
            value.allowed += roundings * element_rounding(output->dtype, part);
        }
        reference_compare(&tally, at / output->columns, at % output->columns, sum, value);
    }
    job->when = "the sum of all shards";
    return job_passed(job, trial_summary(&tally, l2_limit));
}

bool is_kept(const struct job *job, enum operand_id id, int64_t row)
{
    return same_row(&job->kept[id], row, op_array(job, id), row);
}

bool same_row(const struct guarded *a, int64_t row_a, const struct guarded *b, int64_t row_b)
{
    return !memcmp(guarded_row(a, row_a), guarded_row(b, row_b), guarded_row_bytes(a));
}

struct random_recipe common_matrix(int64_t inputs, int64_t outputs, enum random_order order)
{
    return (struct random_recipe){
        MIRCUDA_FORMAT_GPTQ_V2, 4, inputs, outputs, 128, MIRCUDA_F16, MIRCUDA_F16, order};
}

struct trial_case common_layer(int64_t inputs, int64_t outputs)
{
    return (struct trial_case){.recipes = {common_matrix(inputs, outputs, ORDER_NONE)},
                               .options.input_dtype = MIRCUDA_BF16};
}

struct moe_case common_moe(mircuda_moe_start start)
{
    return (struct moe_case){.recipe = {192,
                                        160,
                                        {.experts = 16, .top_k = 8, .renormalize = true},
                                        MIRCUDA_ACTIVATION_SILU,
                                        common_matrix(0, 0, ORDER_NONE),
                                        .shared_width = 288,
                                        .shared_gate = true},
                             .options = {.start = start, .dtype = MIRCUDA_BF16, .residual = true}};
}
