// Lasting threads for batches of jobs that take less time than starting a thread does.
#ifndef MC_RUNTIME_THREAD_POOL_H
#define MC_RUNTIME_THREAD_POOL_H

struct mc_thread_pool;

typedef void mc_task(void *context, int index);

// Up to this many threads, and one fewer than there are cores. NULL if memory is short.
struct mc_thread_pool *mc_thread_pool_start(int most_threads);
void mc_thread_pool_stop(struct mc_thread_pool *pool); // ignores NULL; safe in a forked child

// Runs tasks 0 to count - 1, on the caller's thread too. One caller at a time.
void mc_thread_pool_run(struct mc_thread_pool *pool, int count, mc_task *task, void *context);

#endif
