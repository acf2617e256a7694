/* How the rows of a problem are dealt out to threads.
 *
 * The rows that read one KV head of one sequence are numbered query by query, and within a query
 * head by head, so a group of heads shares each pass over its keys. They are cut into tiles by the
 * shape alone. Threads claim strips of neighbouring tiles, and as no tile's arithmetic depends on
 * its strip, the result does not depend on the threads. */
#ifndef CATTN_CPU_SCHEDULE_H
#define CATTN_CPU_SCHEDULE_H

#include "base/problem.h"

#include <stdatomic.h>

typedef struct Schedule {
    const Problem *problem;
    int32_t tile_rows, strip_tiles, threads;
    int64_t tiles;
    _Atomic int64_t claimed;
} Schedule;

/* A thread's latest claim. Zero it before the first. */
typedef struct Strip {
    Span queries, keys;
    int32_t kv_head, tiles;
    int64_t first_row;

    /* Claims only move forward, so the search for the next one's sequence resumes here. */
    int32_t sequence;
    int64_t tiles_before_sequence;
} Strip;

static inline int32_t group_size(const Problem *problem) {
    return problem->heads / problem->kv_heads;
}

/* The most threads that can be of use, judged by the shapes alone. */
int32_t cattn_most_useful_threads(const Problem *problem, int32_t tile_rows, int32_t threads);

/* Counts the tiles, and lowers schedule->threads to what the actual lengths are worth. */
void cattn_start_schedule(Schedule *schedule);

/* False once every tile is claimed. */
bool cattn_claim_strip(Schedule *schedule, Strip *strip);

#endif
