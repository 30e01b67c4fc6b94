// Lasting threads for batches of jobs that take less time than starting a thread does.
#ifndef MC_RUNTIME_THREAD_POOL_H
#define MC_RUNTIME_THREAD_POOL_H

struct mc_crew;

typedef void mc_chore(void *context, int index);

// Up to this many threads, and one fewer than there are cores. NULL if memory is short.
struct mc_crew *mc_crew_start(int most_threads);
void mc_crew_stop(struct mc_crew *crew); // ignores NULL; safe in a forked child

// Runs chores 0 to count - 1, on the caller's thread too. One caller at a time.
void mc_crew_run(struct mc_crew *crew, int count, mc_chore *chore, void *context);

#endif
