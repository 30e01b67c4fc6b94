#ifndef MC_CLOCK_H
#define MC_CLOCK_H

#include <time.h>

// Since some moment in the past.
static inline double mc_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
