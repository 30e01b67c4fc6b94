// Runs a test's cases on a pool of threads, each case on the default device and on the portable
// one. A failure prints one line, and the other cases go on.
//
// MIRCUDA_TEST_VERBOSE=1 prints each step before it starts. With OMP_NUM_THREADS=1 the last line
// then names a case that hangs or faults.
#ifndef TEST_JOBS_H
#define TEST_JOBS_H

#include "support/testing.h"
#include "verify/moe.h"

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

// The pool closes the trials and ends the runs, so a body may return at any point.
struct job {
    int index;
    bool portable;
    mircuda_device *device;
    struct trial_label label; // if set, it names the case in place of the fields below
    struct trial_case layer;
    struct trial trial;
    struct trial_run run;

    struct moe_case mixture;
    struct moe_trial moe;
    struct moe_run moe_run;
    struct select_trial select;
};

// Fails the test if any job did, and skips it if none checked anything.
// Bodies must not use cmocka's assertions.
void run_jobs(void (*body)(struct job *job), int count);
void run_jobs_alone(void (*body)(struct job *job), int count); // one at a time
int close_devices(void **state);                               // the group's teardown

// The same, after a line with the number of verdicts that passed and of kernels that they took.
int report_and_close_devices(void **state);

// Defines a cmocka test whose body runs for each `job->index` below `count`.
#define GPU_TEST(name, count) GPU_TEST_BY(run_jobs, name, count)
#define GPU_TEST_ALONE(name, count) GPU_TEST_BY(run_jobs_alone, name, count)
#define GPU_TEST_BY(runner, name, count)                                                           \
    static void name##_job(struct job *job);                                                       \
    static void name(void **state)                                                                 \
    {                                                                                              \
        (void)state;                                                                               \
        runner(name##_job, count);                                                                 \
    }                                                                                              \
    static void name##_job(struct job *job)

__attribute__((format(printf, 3, 4))) void job_expect(const struct job *job, bool holds,
                                                      const char *format, ...);
#define job_fail(job, ...) job_expect(job, false, __VA_ARGS__)
void job_announce(const struct job *job, const char *step);

// These report a failure and return false. A new layer or call replaces the job's earlier one.
bool job_ok(const struct job *job, mircuda_status status);
bool job_passed(const struct job *job, struct trial_verdict verdict);
bool job_open(struct job *job, struct trial_case layer, int64_t max_tokens);
bool job_begin(struct job *job, struct trial_call call);
bool job_launch(struct job *job);
bool job_judge(struct job *job);
bool job_check(struct job *job, struct trial_call call); // begin, launch and judge

// The same for a mixture of experts.
bool job_open_moe(struct job *job, struct moe_case layer, int64_t max_tokens);
bool job_begin_moe(struct job *job, struct moe_call call);
bool job_launch_moe(struct job *job);
bool job_judge_moe(struct job *job);
bool job_check_moe(struct job *job, struct moe_call call);

// Moves the job's run, with the output that it last downloaded, to the caller, who must end it.
struct trial_run job_take_run(struct job *job);
bool same_row(const struct guarded *a, int64_t row_a, const struct guarded *b, int64_t row_b);

// Compiling takes most of the time, so tests that are not about formats all use this one: 4 bits,
// groups of 128, F16 scales and a bias. It takes any shape.
struct random_recipe common_matrix(int64_t inputs, int64_t outputs, enum random_order order);
struct trial_case common_layer(int64_t inputs, int64_t outputs); // under BF16 activations

// Sixteen such experts, of which a token takes eight, with a gated shared one and a residual.
struct moe_case common_mixture(mircuda_moe_start start);

#endif
