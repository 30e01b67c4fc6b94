// Eight threads prepare and run layers on one device. scripts/sanitize runs this under TSan.
#include <pthread.h>

#include "harness/mock_scenarios.h"
#include "mock/fixture.h"

enum { THREADS = 8, RUNS = 20 };

struct worker {
    pthread_t thread;
    const struct route *route;
    struct tour tour;
    bool prepares;
};

static pthread_barrier_t start;

static void *work(void *argument)
{
    struct worker *worker = argument;
    pthread_barrier_wait(&start);
    mircuda_status status = worker->prepares ? worker->route->prepare(&worker->tour) : MIRCUDA_OK;
    for (int i = 0; i < RUNS && !status; i++)
        status = worker->route->run(&worker->tour);
    if (worker->prepares && !worker->tour.failures)
        tour_end(&worker->tour);
    return NULL;
}

// Each thread gets a copy of `tour` with a stream of its own. Returns the number of launches.
static int race(const struct route *route, const struct tour *tour, bool prepares)
{
    const int launches = mock.launches;
    struct worker workers[THREADS];
    pthread_barrier_init(&start, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.route = route, .tour = *tour, .prepares = prepares};
        assert_ok(mircuda_stream_create(device, &workers[i].tour.stream));
        assert_int_equal(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(workers[i].thread, NULL);
        mircuda_stream_destroy(device, workers[i].tour.stream);
    }
    pthread_barrier_destroy(&start);
    for (int i = 0; i < THREADS; i++)
        assert_string_equal(workers[i].tour.message, "");
    return mock.launches - launches;
}

static void threads_launch_what_one_would(void **state)
{
    const struct route *route = *state;
    struct tour tour = {device, stream};
    const int with_own_layers = race(route, &tour, true); // first, while no kernel is loaded

    mock.launches = 0;
    assert_ok(route->prepare(&tour));
    const int to_prepare = mock.launches;
    assert_ok(route->run(&tour));
    const int to_run = mock.launches - to_prepare;
    assert_int_equal(with_own_layers, THREADS * (to_prepare + RUNS * to_run));
    assert_int_equal(race(route, &tour, false), THREADS * RUNS * to_run);

    struct mircuda_jit_counters counters;
    assert_ok(mircuda_jit_get_counters(device, &counters));
    assert_int_equal(counters.disk_hits + counters.misses, mock.live[MOCK_MODULE]);
    tour_end(&tour);
}

int main(void)
{
    struct CMUnitTest tests[ROUTES];
    for (int i = 0; i < ROUTES; i++)
        tests[i] = (struct CMUnitTest){routes[i].name, threads_launch_what_one_would, open_mock,
                                       close_mock, (void *)&routes[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
