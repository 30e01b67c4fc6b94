// Ways to launch a job's call among other work. They report as those of jobs.h do.
#ifndef TEST_LAUNCHING_H
#define TEST_LAUNCHING_H

#include "harness/jobs.h"

typedef mircuda_status enqueue_function(void *user, void *stream);

mircuda_status enqueue_call(void *job, void *stream); // on the job's own arrays

// On the job's stream. `enqueue` is given the job.
bool job_capture(struct job *job, enqueue_function *enqueue, mircuda_graph **graph);
bool job_replay(struct job *job, mircuda_graph *graph, int times);

// Uploads, runs the call directly or through a graph, and waits. It reads each operand in `late`, a
// set of bits, from a copy that holds NaN until a slow kernel before the call fills it.
bool job_run_behind_producer(struct job *job, unsigned late, bool captured);

// An odd number of calls that each read the output of the one before, and overwrite its input and
// its scratch. In one graph they must give the bits that they give with waits between them.
void job_check_chain(struct job *job, int calls);

// Begins another call of the job's weights and operation, on another stream. NULL after a failure.
struct job *job_begin_beside(struct job *job);

// Launches the job's call and such another in turn, with no waits, and judges both.
void job_check_two_streams(struct job *job, int rounds);

#endif
