/* How the forward pass is dealt out to threads. They claim strips of neighbouring tiles, and as no
 * tile's arithmetic depends on its strip, the result does not depend on the threads. */
#ifndef CATTN_CPU_SCHEDULE_H
#define CATTN_CPU_SCHEDULE_H

#include "cpu/tiles.h"

#include <stdatomic.h>

typedef struct Schedule {
    const Problem *problem;
    int32_t tile_rows, strip_tiles, threads;
    int32_t decoded_queries; /* it leaves out the sequences with no more than these */
    int64_t tiles;
    _Atomic int64_t claimed;
} Schedule;

/* A thread's latest claim. Zero it before the first. */
typedef struct Strip {
    Head head;
    int64_t first_tile;
    int32_t tiles;

    /* Claims only move forward, so the search for the next one's sequence resumes here. */
    int32_t sequence;
    int64_t tiles_before_sequence;
} Strip;

/* Costs are counted in multiply-adds, and this is some ten microseconds of them. With less to do, a
 * thread costs more than it saves. */
#define COST_PER_THREAD 1e6

/* A tile counts as full, and its prologue and epilogue as a few more keys. */
static inline double tile_cost(const Problem *problem, int32_t tile_rows, int32_t keys) {
    return (double)tile_rows * (keys + 16) * (problem->dim + problem->value_dim);
}

/* How many threads are worth starting for a job of this cost that has so many separate claims. */
static inline int32_t useful_threads(int32_t threads, double claims, double cost) {
    double useful = cost / COST_PER_THREAD < claims ? cost / COST_PER_THREAD : claims;
    return useful < threads ? max32((int32_t)useful, 1) : threads;
}

/* The most threads that can be of use, judged by the shapes alone. */
int32_t cattn_most_useful_threads(const Problem *problem, int32_t tile_rows, int32_t threads);

/* Counts the tiles, and lowers schedule->threads to what the actual lengths are worth. */
void cattn_start_schedule(Schedule *schedule);

/* False once every tile is claimed. */
bool cattn_claim_strip(Schedule *schedule, Strip *strip);

#endif
