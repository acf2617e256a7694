/* Deals out memory in whole cache lines. Without memory it only counts the bytes. */
#ifndef CATTN_CPU_ARENA_H
#define CATTN_CPU_ARENA_H

#include "cpu/kernels/kernels.h"

typedef struct Arena {
    const Kernels *kernels;
    char *memory;
    size_t bytes;
} Arena;

static inline void *take(Arena *arena, size_t count, size_t size) {
    size_t offset = arena->bytes;
    arena->bytes += ROUND_UP(count * size, CACHE_LINE);
    return arena->memory ? arena->memory + offset : NULL;
}

#endif
