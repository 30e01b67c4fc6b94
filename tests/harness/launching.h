// Ways to launch work on the stream of a job's layer.
#ifndef TEST_LAUNCHING_H
#define TEST_LAUNCHING_H

#include "harness/jobs.h"

typedef mircuda_status enqueue_function(void *user, void *stream);

void *job_stream(const struct job *job);

mircuda_status capture(const struct job *job, enqueue_function *enqueue, void *user,
                       mircuda_graph **graph);

// Directly or through a graph. It waits for the work.
mircuda_status submit(const struct job *job, enqueue_function *enqueue, void *user, bool captured);

struct late_operand {
    const struct guarded *ready; // dense
    const void **argument;       // the field of the call that points to it
    const struct guarded *output, *scratch;
    void *user; // for `enqueue`; NULL means the job
};

// The call reads the operand from a copy, which holds NaN until a slow kernel before it fills it.
mircuda_status submit_behind_producer(struct job *job, const struct late_operand *operand,
                                      enqueue_function *enqueue, bool captured);

#endif
