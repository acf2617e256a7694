/* Which weights dropout keeps. Every CPU and GPU kernel asks here, in both passes.
 *
 * Each query and each key of a head gets a random odd word, and a weight is kept if the product of
 * its two words, modulo 2^32, is large enough. Multiplying by an odd word permutes the odd words,
 * so the products along a row, or down a column, are as independent as the words are. A weight then
 * costs one multiplication and one comparison, however a kernel lays out its tile. */
#ifndef CATTN_BASE_DROPOUT_H
#define CATTN_BASE_DROPOUT_H

#include "base/freestanding.h"

typedef struct Dropout {
    uint64_t seed, offset;
    const uint64_t *seed_at, *offset_at; /* added to those, unless NULL */
    uint32_t threshold;                  /* the rate, in units of 2^-32; 0 without dropout */
    float factor;                        /* for the weights that are kept */
} Dropout;

enum { OF_QUERIES, OF_KEYS };

/* A step of SplitMix64 (Steele, Lea and Flood, 2014) that takes in one more number. */
INLINE uint64_t stir(uint64_t state, uint64_t number) {
    uint64_t x = (state ^ number) + 0x9e3779b97f4a7c15U;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
}

/* The call's 64 random bits. This reads the device's memory. */
INLINE uint64_t dropout_state(const Dropout *dropout) {
    uint64_t seed = dropout->seed + (dropout->seed_at ? *dropout->seed_at : 0);
    uint64_t offset = dropout->offset + (dropout->offset_at ? *dropout->offset_at : 0);
    return stir(stir(0, seed), offset);
}

/* What the words OF_QUERIES or OF_KEYS of one query head of one sequence are drawn from. */
INLINE uint64_t dropout_source(uint64_t state, int32_t sequence, int32_t head, int32_t side) {
    return stir(state, (uint64_t)sequence << 32 | (uint32_t)head << 1 | (uint32_t)side);
}

/* The word of the query or key at `index` in its sequence. The multipliers are those of Chris
 * Wellons's hash triple32, and each half of the source joins at another round. */
INLINE uint32_t dropout_word(uint64_t source, uint32_t index) {
    uint32_t x = (index ^ (uint32_t)source) * 0xed5ad4bbU;
    x = ((x ^ x >> 11) + (uint32_t)(source >> 32)) * 0xac4c1b51U;
    x = (x ^ x >> 15) * 0x31848babU;
    return (x ^ x >> 14) | 1;
}

INLINE bool is_kept(uint32_t query_word, uint32_t key_word, uint32_t threshold) {
    return query_word * key_word >= threshold;
}

#endif
