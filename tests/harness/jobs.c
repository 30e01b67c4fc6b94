#include "harness/jobs.h"

#include <stdatomic.h>
#include <stdio.h>

#include "support/gpu.h"

static mircuda_device *devices[2]; // by `portable`
static atomic_int failures, checks, passed_verdicts;

static struct trial_label label_of(const struct job *job)
{
    if (*job->label.text)
        return job->label;
    if (job->mixture.options.dtype)
        return moe_label(&job->mixture, job->moe_run.call.up ? &job->moe_run.asked : NULL);
    if (job->select.routing.experts)
        return select_label(&job->select.routing);
    return trial_label(&job->layer, job->run.call.weights ? &job->run.asked : NULL);
}

static void print_line(const struct job *job, const char *kind, const char *text)
{
    fprintf(stderr, "%s %d%s: %s: %s\n", kind, job->index, job->portable ? " portable" : "",
            label_of(job).text, text);
}

void job_announce(const struct job *job, const char *step)
{
    if (getenv("MIRCUDA_TEST_VERBOSE"))
        print_line(job, "case", step);
}

void job_expect(const struct job *job, bool holds, const char *format, ...)
{
    checks++;
    if (holds)
        return;
    char text[1024];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    print_line(job, "FAILED case", text);
    failures++;
}

static void run_pool(void (*body)(struct job *job), int count, bool parallel)
{
    require_gpu();
    for (int portable = 0; portable < 2; portable++)
        if (!devices[portable])
            assert_ok(mircuda_device_open(mircuda_device_params(.portable = portable),
                                          &devices[portable]));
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
        trial_end(&job.run);
        trial_close(&job.trial);
        moe_end(&job.moe_run);
        moe_close(&job.moe);
        select_close(&job.select);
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
    mircuda_device_close(devices[0]);
    mircuda_device_close(devices[1]);
    return 0;
}

int report_and_close_devices(void **state)
{
    struct mircuda_jit_counters counters[2] = {0};
    if (devices[1] && !mircuda_jit_get_counters(devices[0], &counters[0]) &&
        !mircuda_jit_get_counters(devices[1], &counters[1]))
        printf("# %d configurations agreed with the reference, over %d kernel specs\n",
               (int)passed_verdicts, (int)(counters[0].entries + counters[1].entries));
    return close_devices(state);
}

bool job_passed(const struct job *job, struct trial_verdict verdict)
{
    job_expect(job, verdict.passed, "%s", verdict.text);
    passed_verdicts += verdict.passed;
    return verdict.passed;
}

bool job_ok(const struct job *job, mircuda_status status)
{
    checks++;
    return !status || job_passed(job, trial_failure(status));
}

bool job_open(struct job *job, struct trial_case layer, int64_t max_tokens)
{
    struct trial_run run = job_take_run(job);
    trial_end(&run);
    trial_close(&job->trial);
    job->layer = layer;
    job->layer.options.max_tokens = max_tokens;
    job_announce(job, "packing and preparing");
    return job_ok(job, trial_open(&job->trial, job->device, &job->layer));
}

bool job_begin(struct job *job, struct trial_call call)
{
    trial_end(&job->run);
    const bool begun = job_ok(job, trial_begin(&job->trial, &call, &job->run));
    job_announce(job, "running");
    return begun;
}

bool job_launch(struct job *job)
{
    return job_ok(job, mircuda_linear_run(job->trial.linear, &job->run.call));
}

bool job_judge(struct job *job)
{
    return job_passed(job, trial_judge(&job->trial, &job->run));
}

bool job_check(struct job *job, struct trial_call call)
{
    return job_begin(job, call) && job_launch(job) && job_judge(job);
}

bool job_open_moe(struct job *job, struct moe_case layer, int64_t max_tokens)
{
    moe_end(&job->moe_run);
    moe_close(&job->moe);
    job->mixture = layer;
    job->mixture.options.max_tokens = max_tokens;
    job_announce(job, "packing and preparing");
    return job_ok(job, moe_open(&job->moe, job->device, NULL, &job->mixture));
}

bool job_begin_moe(struct job *job, struct moe_call call)
{
    moe_end(&job->moe_run);
    const bool begun = job_ok(job, moe_begin(&job->moe, &call, &job->moe_run));
    job_announce(job, "running");
    return begun;
}

bool job_launch_moe(struct job *job)
{
    return job_ok(job, mircuda_moe_run(job->moe.moe, &job->moe_run.call));
}

bool job_judge_moe(struct job *job)
{
    return job_passed(job, moe_judge(&job->moe, &job->moe_run));
}

bool job_check_moe(struct job *job, struct moe_call call)
{
    return job_begin_moe(job, call) && job_launch_moe(job) && job_judge_moe(job);
}

struct trial_run job_take_run(struct job *job)
{
    const struct trial_run run = job->run;
    job->run = (struct trial_run){0};
    return run;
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

struct moe_case common_mixture(mircuda_moe_start start)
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
