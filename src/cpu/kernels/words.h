/* The operands of a product are 32-bit words. A word is one float, unless the vector header has
 * said otherwise. */
#ifndef CATTN_CPU_KERNELS_WORDS_H
#define CATTN_CPU_KERNELS_WORDS_H

#include "cpu/kernels/kernels.h"

#ifndef WORD_ELEMENTS
#define WORD_ELEMENTS 1

/* Adds to each lane the dot product of that lane's two words. */
VECTOR_INLINE Vector multiply_add_words(Vector a, Vector b, Vector sum) {
    return multiply_add(a, b, sum);
}

/* Each word takes elements that follow one another in x. */
VECTOR_INLINE Vector words_along(const Vector x[WORD_ELEMENTS]) {
    return x[0];
}

/* Each word takes one lane of every vector. */
VECTOR_INLINE Vector words_across(const Vector x[WORD_ELEMENTS]) {
    return x[0];
}

/* Puts x among words that each hold neighbours, from the index-th element on. */
VECTOR_INLINE void store_along(Word *words, int64_t index, Vector x) {
    store(words + index, x);
}
#endif

#ifndef LEVEL_KEY_STEP
#define LEVEL_KEY_STEP KEY_STEP
#endif

/* A tile's weights for one block should stay in L1 while the values stream past them. */
enum { TILE_ROWS = TILE_VECTORS * LANES, BLOCK_KEYS = WORD_ELEMENTS == 1 ? 96 : 192 };
#ifndef BACKWARD_BLOCK_KEYS
#define BACKWARD_BLOCK_KEYS 96
#endif
_Static_assert(TILE_ROWS <= (int)MAX_TILE_ROWS && TILE_VECTORS <= (int)MAX_TILE_VECTORS,
               "a QueryTile must have room for this level's rows");
_Static_assert(BLOCK_KEYS <= (int)MAX_ROWS && BACKWARD_BLOCK_KEYS <= (int)MAX_ROWS,
               "Rows must have room for a block");

#endif
