/* Hands out a workspace from its start. With a NULL base it only counts. */
#ifndef CATTN_CUDA_HOST_ARENA_H
#define CATTN_CUDA_HOST_ARENA_H

#include "base/backend.h"

typedef struct Arena {
    char *base;
    size_t used;
} Arena;

static inline void *take(Arena *arena, int64_t bytes) {
    void *start = arena->base ? arena->base + arena->used : NULL;
    arena->used += ROUND_UP((size_t)bytes, WORKSPACE_ALIGNMENT);
    return start;
}

#endif
