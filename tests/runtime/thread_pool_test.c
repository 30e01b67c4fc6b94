#include <sys/wait.h>
#include <unistd.h>

#include "runtime/thread_pool.h"
#include "support/testing.h"

enum { CHORES = 37, BATCHES = 2000, THREADS = 4, LONGER_THAN_ALERT_US = 3000 };

static void count_run(void *context, int index)
{
    ((int *)context)[index]++;
}

static void each_chore_runs_once_whether_threads_slept_or_not(void **state)
{
    (void)state;
    for (int threads = 0; threads <= THREADS; threads += THREADS) {
        struct mc_thread_pool *pool = mc_thread_pool_start(threads);
        assert_non_null(pool);
        for (int batch = 0; batch < BATCHES; batch++) {
            int runs[CHORES] = {0};
            mc_thread_pool_run(pool, batch % CHORES, count_run, runs);
            for (int i = 0; i < CHORES; i++)
                assert_int_equal(runs[i], i < batch % CHORES);
            if (batch % 100 == 0)
                usleep(LONGER_THAN_ALERT_US);
        }
        mc_thread_pool_stop(pool);
    }
}

static void a_forked_child_can_stop_the_pool(void **state)
{
    (void)state;
    struct mc_thread_pool *pool = mc_thread_pool_start(THREADS);
    usleep(LONGER_THAN_ALERT_US);
    const pid_t child = fork();
    if (!child) {
        alarm(10);
        mc_thread_pool_stop(pool);
        _exit(0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    mc_thread_pool_stop(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_chore_runs_once_whether_threads_slept_or_not),
        cmocka_unit_test(a_forked_child_can_stop_the_pool),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
