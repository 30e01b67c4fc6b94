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

struct mc_crew {
    pid_t process;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    atomic_bool stopping;

    // Only a thread that has claimed a chore reads the first three.
    mc_chore *chore;
    void *context;
    int count;
    atomic_int unclaimed, unfinished;

    int thread_count;
    pthread_t threads[];
};

static void do_chores(struct mc_crew *crew)
{
    for (int left; (left = crew->unclaimed);)
        if (atomic_compare_exchange_weak(&crew->unclaimed, &left, left - 1)) {
            crew->chore(crew->context, crew->count - left);
            crew->unfinished--;
        }
}

static bool is_wanted(const struct mc_crew *crew)
{
    return crew->unclaimed || crew->stopping;
}

static void wait_until_wanted(struct mc_crew *crew)
{
    for (const double end = mc_seconds() + alert_seconds; mc_seconds() < end; sched_yield())
        if (is_wanted(crew))
            return;
    pthread_mutex_lock(&crew->lock);
    // A thread that wakes too late for one batch is then alert for the next.
    if (!is_wanted(crew))
        pthread_cond_wait(&crew->woken, &crew->lock);
    pthread_mutex_unlock(&crew->lock);
}

static void wake(struct mc_crew *crew)
{
    pthread_mutex_lock(&crew->lock);
    pthread_cond_broadcast(&crew->woken);
    pthread_mutex_unlock(&crew->lock);
}

static void *serve(void *argument)
{
    struct mc_crew *crew = argument;
    while (!crew->stopping) {
        do_chores(crew);
        wait_until_wanted(crew);
    }
    return NULL;
}

struct mc_crew *mc_crew_start(int most_threads)
{
    const int others = mc_usable_cores() - 1, wanted = MIN(most_threads, others);
    struct mc_crew *crew = calloc(1, sizeof *crew + wanted * sizeof *crew->threads);
    if (!crew)
        return NULL;
    crew->process = getpid();
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->woken, NULL);
    // The threads inherit the mask, which leaves the program's signals to its own threads.
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (crew->thread_count < wanted &&
           !pthread_create(&crew->threads[crew->thread_count], NULL, serve, crew))
        crew->thread_count++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return crew;
}

void mc_crew_stop(struct mc_crew *crew)
{
    // A forked child has none of the threads, and one of them may have held the lock.
    if (crew && crew->process == getpid()) {
        crew->stopping = true;
        wake(crew);
        for (int i = 0; i < crew->thread_count; i++)
            pthread_join(crew->threads[i], NULL);
        pthread_cond_destroy(&crew->woken);
        pthread_mutex_destroy(&crew->lock);
    }
    free(crew);
}

void mc_crew_run(struct mc_crew *crew, int count, mc_chore *chore, void *context)
{
    crew->chore = chore;
    crew->context = context;
    crew->count = count;
    crew->unfinished = count;
    crew->unclaimed = count;
    wake(crew);
    do_chores(crew);
    while (crew->unfinished)
        sched_yield();
}
