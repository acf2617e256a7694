/* dk or dv of the keys that a slice owns, or of some of them, in fp32, while the tiles of a head
 * add to it. */
#ifndef CATTN_CPU_KEY_SUMS_H
#define CATTN_CPU_KEY_SUMS_H

#include "cpu/tiles.h"

/* One running sum over very many tiles would lose digits that an fp32 result has room for. So the
 * tiles are added up in runs of this many, and then the runs. */
enum { RUN_TILES = 64 };

typedef struct KeySums {
    Panel run, total; /* the same memory, where one sum is enough */
    Range keys;
} KeySums;

/* Where a tile adds its terms, from those of `key` on. */
static inline Panel sums_from(const KeySums *sums, int32_t key) {
    Panel run = sums->run;
    run.words += (int64_t)(key - sums->keys.begin) * run.stride;
    return run;
}

/* Starts the sums of these keys. */
void cattn_clear_sums(KeySums *sums, Range keys);

/* Moves a run, whose tiles saw these keys, into the total. */
void cattn_end_run(const KeySums *sums, Range seen);

/* Writes total * factor to the head's rows of `tensor`. */
void cattn_store_sums(const KeySums *sums, const Kernels *kernels, const Head *head,
                      const cattn_tensor *tensor, float factor);

#endif
