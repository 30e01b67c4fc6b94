#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/clock.h"
#include "runtime/numbers.h"
#include "runtime/parallel.h"

// Waking up is slow beside a batch, so threads look for the next one this long before they sleep.
static const double alert_seconds = 1e-3;

struct mc_thread_pool {
    pid_t process;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    atomic_bool stopping;

    // Only a thread that has claimed a task reads the first three.
    mc_task *task;
    void *context;
    int count;
    atomic_int unclaimed, unfinished;

    int thread_count;
    pthread_t threads[];
};

static void run_tasks(struct mc_thread_pool *pool)
{
    for (int left; (left = pool->unclaimed);)
        if (atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) {
            pool->task(pool->context, pool->count - left);
            pool->unfinished--;
        }
}

static bool is_wanted(const struct mc_thread_pool *pool)
{
    return pool->unclaimed || pool->stopping;
}

static void wait_until_wanted(struct mc_thread_pool *pool)
{
    for (const double end = mc_seconds() + alert_seconds; mc_seconds() < end; sched_yield())
        if (is_wanted(pool))
            return;
    pthread_mutex_lock(&pool->lock);
    // A thread that wakes too late for one batch is then alert for the next.
    if (!is_wanted(pool))
        pthread_cond_wait(&pool->woken, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

static void wake(struct mc_thread_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->woken);
    pthread_mutex_unlock(&pool->lock);
}

static void *serve(void *argument)
{
    struct mc_thread_pool *pool = argument;
    while (!pool->stopping) {
        run_tasks(pool);
        wait_until_wanted(pool);
    }
    return NULL;
}

struct mc_thread_pool *mc_thread_pool_start(int most_threads)
{
    const int others = mc_usable_cores() - 1, wanted = MIN(most_threads, others);
    struct mc_thread_pool *pool = calloc(1, sizeof *pool + wanted * sizeof *pool->threads);
    if (!pool)
        return NULL;
    pool->process = getpid();
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->woken, NULL);
    // The threads inherit the mask, which leaves the program's signals to its own threads.
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool->thread_count < wanted &&
           !pthread_create(&pool->threads[pool->thread_count], NULL, serve, pool))
        pool->thread_count++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pool;
}

void mc_thread_pool_stop(struct mc_thread_pool *pool)
{
    // A forked child has none of the threads, and one of them may have held the lock.
    if (pool && pool->process == getpid()) {
        pool->stopping = true;
        wake(pool);
        for (int i = 0; i < pool->thread_count; i++)
            pthread_join(pool->threads[i], NULL);
        pthread_cond_destroy(&pool->woken);
        pthread_mutex_destroy(&pool->lock);
    }
    free(pool);
}

void mc_thread_pool_run(struct mc_thread_pool *pool, int count, mc_task *task, void *context)
{
    pool->task = task;
    pool->context = context;
    pool->count = count;
    pool->unfinished = count;
    pool->unclaimed = count;
    wake(pool);
    run_tasks(pool);
    while (pool->unfinished)
        sched_yield();
}
