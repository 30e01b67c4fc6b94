#ifndef MC_PARALLEL_H
#define MC_PARALLEL_H

#include "mircuda/base.h"

int mc_usable_cores(void);

typedef mircuda_status mc_job(void *context, int index);

// Runs jobs 0 to count - 1 on new threads with large stacks, one thread per core at most. After a
// failure no further job starts, and the first failure's status and message become the caller's.
mircuda_status mc_parallel_for(int count, mc_job *job, void *context);

#endif
