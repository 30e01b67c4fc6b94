// Eight threads prepare and run layers on one device. scripts/sanitize runs this under TSan.
#include <pthread.h>
#include <stdio.h>

#include "harness/mock_scenarios.h"
#include "mock/fixture.h"

enum { THREADS = 8, RUNS = 20 };

struct worker {
    pthread_t thread;
    struct job own;
    const struct job *shared; // if not NULL, in place of `own`
    void *stream;
    char message[1024];
};

static pthread_barrier_t start;

static void *work(void *argument)
{
    struct worker *worker = argument;
    pthread_barrier_wait(&start);
    mircuda_status status = worker->shared ? MIRCUDA_OK : scenario_open(&worker->own);
    for (int i = 0; i < RUNS && !status; i++)
        status = worker->shared ? scenario_run(worker->shared, worker->stream)
                                : scenario_run(&worker->own, worker->own.stream);
    snprintf(worker->message, sizeof worker->message, "%s", status ? mircuda_last_error() : "");
    op_close(&worker->own);
    return NULL;
}

// Each thread has a stream of its own. Returns the number of launches.
static int race(int index, const struct job *shared)
{
    const int launches = mock.launches;
    struct worker workers[THREADS];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.own = {index, .device = device}, shared};
        assert_ok(mircuda_stream_create(device, &workers[i].stream));
        assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(workers[i].thread, NULL);
        mircuda_stream_destroy(device, workers[i].stream);
    }
    pthread_barrier_destroy(&start);
    for (int i = 0; i < THREADS; i++)
        assert_string_equal(workers[i].message, "");
    return mock.launches - launches;
}

static void threads_launch_what_one_would(void **state)
{
    struct job job = {*(int *)*state, .device = device};
    const int with_own_layers = race(job.index, NULL); // first, while no kernel is loaded

    mock.launches = 0;
    assert_ok(scenario_open(&job));
    const int to_prepare = mock.launches;
    assert_ok(scenario_run(&job, job.stream));
    const int to_run = mock.launches - to_prepare;
    assert_int_equal(with_own_layers, THREADS * (to_prepare + RUNS * to_run));
    assert_int_equal(race(job.index, &job), THREADS * RUNS * to_run);

    struct mircuda_jit_counters counters;
    assert_ok(mircuda_jit_get_counters(device, &counters));
    assert_int_equal(counters.disk_hits + counters.misses, mock.live[MOCK_MODULE]);
    op_close(&job);
}

int main(void)
{
    struct CMUnitTest tests[OPERATION_CASES];
    list_scenarios(tests, (struct CMUnitTest)mock_test(threads_launch_what_one_would));
    return cmocka_run_group_tests(tests, NULL, NULL);
}
