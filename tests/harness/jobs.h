// Runs a test's cases on a pool of threads, each case on the default device and on the portable
// one. A failure prints one line, and the other cases go on.
//
// MIRCUDA_TEST_VERBOSE=1 prints each step before it starts. With OMP_NUM_THREADS=1 the last line
// then names a case that hangs or faults.
#ifndef TEST_JOBS_H
#define TEST_JOBS_H

#include "harness/op_harness.h"
#include "support/watchdog.h"

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

// Fails the test if any job did, and skips it if none checked anything.
// The pool closes each job, so a body may return at any point. It must not use cmocka's assertions.
void run_jobs(void (*body)(struct job *job), int count);
void run_jobs_alone(void (*body)(struct job *job), int count); // one at a time

// The group's teardown. It prints the number of verdicts that passed and of kernels that they took.
int close_devices(void **state);

// Defines a cmocka test whose body runs for each `job->index` below `count`, and lists it for
// gpu_main.c, which runs a file's tests in their order. A watched test fails when it hangs.
#define GPU_TEST(name, count) GPU_TEST_BY(run_jobs, cmocka_unit_test, name, count)
#define WATCHED_GPU_TEST(name, count) GPU_TEST_BY(run_jobs, watched_test, name, count)
#define GPU_TEST_BY(runner, entry, name, count)                                                    \
    static void name##_job(struct job *job);                                                       \
    static void name(void **state)                                                                 \
    {                                                                                              \
        (void)state;                                                                               \
        runner(name##_job, count);                                                                 \
    }                                                                                              \
    __attribute__((constructor)) static void list_##name(void)                                     \
    {                                                                                              \
        enum { NUMBER = __COUNTER__ };                                                             \
        _Static_assert(NUMBER < (int)MOST_GPU_TESTS, "too many tests in one file");                \
        gpu_tests[NUMBER] = (struct CMUnitTest)entry(name);                                        \
    }                                                                                              \
    static void name##_job(struct job *job)

enum { MOST_GPU_TESTS = 64 };
extern struct CMUnitTest gpu_tests[MOST_GPU_TESTS];

__attribute__((format(printf, 3, 4))) bool job_expect(const struct job *job, bool holds,
                                                      const char *format, ...);
#define job_fail(job, ...) job_expect(job, false, __VA_ARGS__)
void job_announce(const struct job *job, const char *step);

// Before the job opens anything: moves a portable one to sm_89's kernels if these activations need
// them. False if the GPU or its compiler lacks them.
bool job_take_device_for(struct job *job, mircuda_activations activations);

// These report a failure and return false. Most are the steps of op_harness.h.
bool job_ok(const struct job *job, mircuda_status status);
bool job_passed(const struct job *job, struct trial_verdict verdict);
bool job_open_op(struct job *job, struct op_case asked);
bool job_open(struct job *job, struct trial_case layer, int64_t max_tokens);
bool job_open_moe(struct job *job, struct moe_case layer, int64_t max_tokens);
bool job_begin(struct job *job, struct trial_call call);
bool job_begin_moe(struct job *job, struct moe_call call);
bool job_upload(struct job *job);
bool job_launch(struct job *job);
bool job_download(struct job *job); // the results
bool job_judge(struct job *job);

// Begin, launch and judge.
bool job_check(struct job *job, struct trial_call call);
bool job_check_moe(struct job *job, struct moe_call call);

// On the mirrors as they now are: upload, launch, and then download or judge.
bool job_rerun(struct job *job);
bool job_recheck(struct job *job);

// Both download the results. The first copies them to `job->kept`, and the second expects those
// bits, canaries included.
bool job_keep(struct job *job);
bool job_same_bits(struct job *job);
bool is_kept(const struct job *job, enum operand_id id, int64_t row); // the mirror has those bits

// The judged outputs of the jobs that this one spawned must add up to `whole`, within what that
// allows and `roundings` of each of them.
bool job_judge_shards(struct job *job, const struct reference_value *whole, int roundings,
                      double l2_limit);

bool same_row(const struct guarded *a, int64_t row_a, const struct guarded *b, int64_t row_b);

// Compiling takes most of the time, so tests that are not about formats all use this one: 4 bits,
// groups of 128, F16 scales and a bias. It takes any shape.
struct random_recipe common_matrix(int64_t inputs, int64_t outputs, enum random_order order);
struct trial_case common_layer(int64_t inputs, int64_t outputs); // under BF16 activations

// Sixteen such experts, of which a token takes eight, with a gated shared one and a residual.
struct moe_case common_moe(mircuda_moe_start start);

#endif
