// Hands out a call's scratch piece by piece. With a NULL base it only counts.
#ifndef MC_ARENA_H
#define MC_ARENA_H

#include "runtime/numbers.h"

enum { MC_SCRATCH_ALIGNMENT = 256 };

struct mc_arena {
    char *base;
    size_t used;
};

static inline void *mc_arena_take(struct mc_arena *arena, int64_t bytes)
{
    void *piece = arena->base ? arena->base + arena->used : NULL;
    arena->used += round_up(bytes, MC_SCRATCH_ALIGNMENT);
    return piece;
}

#endif
