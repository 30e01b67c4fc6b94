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
        struct mc_crew *crew = mc_crew_start(threads);
        assert_non_null(crew);
        for (int batch = 0; batch < BATCHES; batch++) {
            int runs[CHORES] = {0};
            mc_crew_run(crew, batch % CHORES, count_run, runs);
            for (int i = 0; i < CHORES; i++)
                assert_int_equal(runs[i], i < batch % CHORES);
            if (batch % 100 == 0)
                usleep(LONGER_THAN_ALERT_US);
        }
        mc_crew_stop(crew);
    }
}

static void a_forked_child_can_stop_the_crew(void **state)
{
    (void)state;
    struct mc_crew *crew = mc_crew_start(THREADS);
    usleep(LONGER_THAN_ALERT_US);
    const pid_t child = fork();
    if (!child) {
        alarm(10);
        mc_crew_stop(crew);
        _exit(0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    mc_crew_stop(crew);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_chore_runs_once_whether_threads_slept_or_not),
        cmocka_unit_test(a_forked_child_can_stop_the_crew),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
