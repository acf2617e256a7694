/* A matrix product is cut into patches whose sums fill the registers: a few rows of the left
 * operand by a run of neighbouring vectors of the right. */
#ifndef CATTN_CPU_KERNELS_PATCHES_H
#define CATTN_CPU_KERNELS_PATCHES_H

#include "cpu/kernels/prefetch.h"

/* ---- Cutting --------------------------------------------------------------------------------- */

/* Moves `run`, which starts as {0, 0}, to the next few of so many vectors. False past the last. A
 * single vector has too few sums to hide the latency of a multiply-add, so none is left over if
 * that can be helped. */
VECTOR_INLINE bool next_vectors(Range *run, int32_t vectors) {
    int32_t left = vectors - run->end;
    run->begin = run->end;
    run->end += min32(left, PATCH_VECTORS - (PATCH_VECTORS > 2 && left == PATCH_VECTORS + 1));
    return left > 0;
}

#define MOST_ROWS(vectors) (6 * (vectors) <= PATCH_SUMS ? 6 : 4)
#define AT_MOST_PATCH(vectors) ((vectors) < PATCH_VECTORS ? (vectors) : PATCH_VECTORS)

/* Two rows are too few as well, so the last 8 are cut into 4 and 4. */
#define DOWN_ROWS(function, vectors, range, ...)                                                   \
    {                                                                                              \
        int64_t row_ = (range).begin, end_ = (range).end;                                          \
        for (; MOST_ROWS(vectors) == 6 && end_ - row_ >= 6 && end_ - row_ != 8; row_ += 6)         \
            function(MOST_ROWS(vectors), vectors, row_, __VA_ARGS__);                              \
        for (; end_ - row_ >= 4; row_ += 4)                                                        \
            function(4, vectors, row_, __VA_ARGS__);                                               \
        if (row_ < end_)                                                                           \
            function(2, vectors, row_, __VA_ARGS__);                                               \
    }

/* Covers an even range of rows with calls of function(rows, vectors, first row, ...), in which both
 * sizes are constants. */
#define FOR_EACH_PATCH(function, vectors, range, ...)                                              \
    do {                                                                                           \
        if ((vectors) == PATCH_VECTORS)                                                            \
            DOWN_ROWS(function, PATCH_VECTORS, range, __VA_ARGS__)                                 \
        else if (PATCH_VECTORS > 3 && (vectors) == 3)                                              \
            DOWN_ROWS(function, AT_MOST_PATCH(3), range, __VA_ARGS__)                              \
        else if (PATCH_VECTORS > 2 && (vectors) == 2)                                              \
            DOWN_ROWS(function, 2, range, __VA_ARGS__)                                             \
        else                                                                                       \
            DOWN_ROWS(function, 1, range, __VA_ARGS__)                                             \
    } while (0)

/* ---- Multiplying ----------------------------------------------------------------------------- */

typedef Vector Patch[6][PATCH_VECTORS];

/* The operands of sums[r][v] = the sum over the words w of a[r][w] * b[w][v]. They are passed by
 * value, so stores cannot alias them. */
typedef struct Product {
    const Word *a, *b;
    int64_t a_stride, b_stride, words;
    bool is_along; /* `a` is [row][word]; or else it is across, [word][row] */
    Upcoming *upcoming;
} Product;

VECTOR_INLINE const Word *element_of(Product product, int64_t row, int64_t word) {
    return product.a +
           (product.is_along ? row * product.a_stride + word : word * product.a_stride + row);
}

/* Adds one word's term to the vectors from `first` on. */
VECTOR_INLINE void add_term(int rows, int first, int vectors, Patch sums, Product product,
                            int64_t word) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        Vector a = splat(*element_of(product, r, word));
        UNROLL
        for (int64_t v = 0; v < vectors; v++)
            if (v >= first)
                sums[r][v] = multiply_add_words(
                    a, load(product.b + word * product.b_stride + v * LANES), sums[r][v]);
    }
}

VECTOR_INLINE void clear_patch(int rows, int vectors, Patch sums) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = splat(0);
    }
}

/* Sets the sums of the rows from `row` on. */
VECTOR_INLINE void multiply_patch(int rows, int vectors, Patch sums, Product product, int64_t row) {
    prefetch_some(product.upcoming);
    uintptr_t stretch = take_stretch(product.upcoming, product.words);
    product.a = element_of(product, row, 0);
#ifdef LOOP_WORDS /* the vector header has a loop of its own for whole patches */
    if (rows == PATCH_ROWS && vectors == PATCH_VECTORS &&
        __builtin_expect(product.words >= LOOP_WORDS, 1)) {
        int64_t word = product.words - product.words % LOOP_WORDS;
        loop_over_patch(sums, product.a, product.a_stride, product.is_along, product.b,
                        product.b_stride, word, stretch);
        for (; __builtin_expect(word < product.words, 0); word++)
            add_term(rows, 0, vectors, sums, product, word);
        return;
    }
#endif
    clear_patch(rows, vectors, sums);
    UNROLL_PRODUCT
    for (int64_t word = 0; word < product.words; word++) {
        prefetch_stretch(stretch, word);
        add_term(rows, 0, vectors, sums, product, word);
    }
}

/* For sums that have left L1, before the product that adds to them. */
VECTOR_INLINE void prefetch_patch(int rows, int vectors, const float *patch, int64_t stride) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int word = 0; word < vectors * LANES; word += LINE_WORDS)
            __builtin_prefetch(patch + r * stride + word);
    }
}

VECTOR_INLINE void store_patch(int rows, int vectors, float *to, int64_t stride, Patch sums,
                               bool add) {
    UNROLL
    for (int r = 0; r < rows; r++, to += stride) {
        UNROLL
        for (int64_t v = 0; v < vectors; v++)
            store(to + v * LANES, add ? load(to + v * LANES) + sums[r][v] : sums[r][v]);
    }
}

#endif
