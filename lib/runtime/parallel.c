#include "runtime/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "runtime/error.h"
#include "runtime/numbers.h"

// NVRTC recurses deeply, and is told not to raise the process's stack limit itself.
enum { MAX_THREADS = 64, STACK_BYTES = 32 << 20 };

struct queue {
    mc_job *job;
    void *context;
    int count;
    atomic_int next;
    _Atomic mircuda_status status;
    char message[MC_MESSAGE_BYTES];
};

static void *work(void *argument)
{
    struct queue *queue = argument;
    for (int index; !queue->status && (index = queue->next++) < queue->count;) {
        const mircuda_status status = queue->job(queue->context, index);
        mircuda_status none = MIRCUDA_OK;
        if (status && atomic_compare_exchange_strong(&queue->status, &none, status))
            snprintf(queue->message, sizeof queue->message, "%s", mircuda_last_error());
    }
    return NULL;
}

int mc_usable_cores(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? MAX_THREADS : CPU_COUNT(&cores);
}

mircuda_status mc_parallel_for(int count, mc_job *job, void *context)
{
    struct queue queue = {.job = job, .context = context, .count = count};
    const int cores = mc_usable_cores(), wanted = MIN(count, MIN(cores, MAX_THREADS));
    pthread_t threads[MAX_THREADS];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int started = 0, error = 0;
    while (started < wanted &&
           !(error = pthread_create(&threads[started], &attributes, work, &queue)))
        started++;
    pthread_attr_destroy(&attributes);
    for (int i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    if (error && !started)
        return FAIL(MIRCUDA_ERROR_MEMORY, "cannot start a thread: %s", strerror(error));
    return queue.status ? FAIL(queue.status, "%s", queue.message) : MIRCUDA_OK;
}
