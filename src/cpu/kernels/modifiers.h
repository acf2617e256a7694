/* What happens between the products, in both passes: the soft cap, ALiBi, the bias and the masks
 * change the scores, and dropout the weights. The scores are taken in squares, of LANES keys by one
 * vector of rows, because that is the unit in which the rows of a bias or a mask are transposed. */
#ifndef CATTN_CPU_KERNELS_MODIFIERS_H
#define CATTN_CPU_KERNELS_MODIFIERS_H

#include "cpu/kernels/pack.h"
#include "cpu/kernels/softmax.h"

#include <math.h>

typedef Vector Square[LANES];

_Static_assert(BLOCK_KEYS % LANES == 0 && BACKWARD_BLOCK_KEYS % LANES == 0,
               "a step's last square must stay inside the scores");
_Static_assert(MAX_ROWS % sizeof(Vector) == 0, "a row of flags must be whole vectors");

VECTOR_INLINE Vector magnitude(Vector x) {
    return (Vector)((Bits)x & 0x7fffffff);
}

/* ---- Soft cap -------------------------------------------------------------------------------- */

/* tanh(x) / x for |x| <= 1, in powers of x^2, highest first: minimax, with an error of 6e-9. */
static const float tanh_terms[] = {-0.000358451245F, 0.00230136211F, -0.00794610288F, 0.0214866549F,
                                   -0.0538798012F,   0.133323446F,   -0.333332956F,   1};

VECTOR_INLINE Vector near_tanh_over(Vector x) {
    Vector y = splat(tanh_terms[0]);
    UNROLL
    for (size_t term = 1; term < sizeof tanh_terms / sizeof *tanh_terms; term++)
        y = multiply_add(y, x * x, splat(tanh_terms[term]));
    return y;
}

/* For |x| >= 1, where nothing cancels. It reaches exactly 1, so the derivative reaches 0. */
VECTOR_INLINE Vector far_tanh(Vector x) {
    Vector power = magnitude(x) * (float)(-2 * LOG2_E);
    raise_two(1, &power);
    Vector size = 1 - 2 * power / (1 + power);
    return (Vector)((Bits)size | ((Bits)x & 0x80000000));
}

/* A score near zero is scaled, not rebuilt from score / cap, which may have underflowed. */
VECTOR_INLINE void cap_square(Square scores, float cap, float *derivatives) {
    Vector largest = splat(0);
    UNROLL
    for (int i = 0; i < LANES; i++)
        largest = maximum(magnitude(scores[i]), largest);
    bool has_far = is_any(largest > cap);
    UNROLL
    for (int i = 0; i < LANES; i++) {
        Vector x = scores[i] / cap, ratio = near_tanh_over(x), tanh = x * ratio;
        Vector capped = scores[i] * ratio;
        if (has_far) {
            Integers is_far = magnitude(scores[i]) > cap;
            tanh = choose(is_far, far_tanh(x), tanh);
            capped = choose(is_far, tanh * cap, capped);
        }
        scores[i] = capped;
        if (derivatives)
            store(derivatives + i * TILE_ROWS, multiply_add(-tanh, tanh, splat(1)));
    }
}

/* ---- ALiBi, bias and masks ------------------------------------------------------------------- */

VECTOR_INLINE void add_alibi(Square scores, const QueryTile *tile, int64_t lane, int32_t key) {
    Vector slope = load(tile->terms->slope + lane);
    Integers position = (Integers)load(tile->terms->position + lane);
    UNROLL
    for (int i = 0; i < LANES; i++) {
        Vector distance = magnitude(__builtin_convertvector(position - (key + i), Vector));
        scores[i] = multiply_add(-slope, distance, scores[i]);
    }
}

/* -infinity hides a key whatever its score is, as a mask does. */
VECTOR_INLINE void add_bias(Square scores, const Rows *rows, int32_t lane, int32_t offset) {
    Square bias;
    WITH_FORMAT(load_transposed, rows->tensor, bias, rows, lane, offset);
    UNROLL
    for (int i = 0; i < LANES; i++)
        scores[i] = choose(bias[i] == -INFINITY, bias[i], scores[i] + bias[i]);
}

VECTOR_INLINE void hide_again(Square scores, const float *before) {
    UNROLL
    for (int i = 0; i < LANES; i++)
        scores[i] = choose(load(before + i * TILE_ROWS) == -INFINITY, splat(-INFINITY), scores[i]);
}

/* Flags are transposed four at a time, as words. */
enum { WORD_FLAGS = sizeof(Word) };

VECTOR_INLINE void transpose_flags(Vector words[], const Flags flags[LANES], int32_t keys) {
    for (int32_t key = 0; key < keys; key += WORD_FLAGS * LANES) {
        Square square;
        UNROLL
        for (int i = 0; i < LANES; i++)
            square[i] = load(flags[i] + key);
        store_transposed((float *)(words + key / WORD_FLAGS), LANES, square);
    }
}

VECTOR_INLINE void hide_by_flags(Square scores, const Vector words[]) {
    UNROLL
    for (int i = 0; i < LANES; i++) {
        uint8_t bytes[WORD_FLAGS] = {0};
        uint32_t its_byte;
        bytes[i % WORD_FLAGS] = 0xff;
        memcpy(&its_byte, bytes, sizeof its_byte);
        Integers is_hidden = ((Bits)words[i / WORD_FLAGS] & its_byte) == 0;
        scores[i] = choose(is_hidden, splat(-INFINITY), scores[i]);
    }
}

/* `score` has hidden these keys already, but a cap or a bias may have brought them back. The last
 * square also runs past the step's `end`. */
VECTOR_INLINE void hide_by_range(Square scores, const QueryTile *tile, int64_t lane, int32_t key,
                                 int32_t end) {
    if (key >= tile->seen.all.begin && key + LANES <= min32(tile->seen.all.end, end))
        return;
    Integers begins = (Integers)load(tile->begin + lane), ends = (Integers)load(tile->end + lane);
    UNROLL
    for (int i = 0; i < LANES; i++)
        scores[i] = key + i < end
                        ? select_in_range(key + i, begins, ends, scores[i], splat(-INFINITY))
                        : splat(-INFINITY);
}

VECTOR_INLINE void modify_vector(QueryTile *tile, const Step *step, Changes changes, int32_t lane) {
    int32_t keys = step->keys[lane / LANES], first_key = step->first_key;
    Vector flags[MAX_ROWS / WORD_FLAGS], largest = load(tile->row_max + lane);
    if (changes.flags)
        transpose_flags(flags, changes.flags + lane, keys);
    for (int32_t offset = 0; offset < keys; offset += LANES) {
        int64_t at = (int64_t)offset * TILE_ROWS + lane;
        float *stored = step->scores + at;
        Square scores;
        UNROLL
        for (int i = 0; i < LANES; i++)
            scores[i] = load(stored + i * TILE_ROWS) * changes.scale;

        if (changes.cap != 0)
            cap_square(scores, changes.cap, changes.dcaps ? changes.dcaps + at : NULL);
        if (changes.has_alibi)
            add_alibi(scores, tile, lane, first_key + offset);
        if (changes.bias)
            add_bias(scores, changes.bias, lane, offset);
        if (changes.keeps_hidden)
            hide_again(scores, stored);
        if (changes.flags)
            hide_by_flags(scores, flags + offset / WORD_FLAGS);
        hide_by_range(scores, tile, lane, first_key + offset, first_key + keys);

        UNROLL
        for (int i = 0; i < LANES; i++) {
            largest = maximum(scores[i], largest);
            store(stored + i * TILE_ROWS, scores[i]);
        }
    }
    store(tile->next_max + lane, largest);
}

static void modify(QueryTile *tile, const Step *step, const Changes *changes) {
    for (int32_t v = 0; v < tile->vectors; v++)
        modify_vector(tile, step, *changes, v * LANES);
}

/* ---- Dropout --------------------------------------------------------------------------------- */

static void draw_words(uint32_t *restrict words, const uint64_t *restrict sources, Range keys) {
    for (int32_t key = keys.begin; key < keys.end; key++, words += TILE_ROWS)
        for (int i = 0; i < TILE_ROWS; i++)
            words[i] = dropout_word(sources[i], (uint32_t)key);
}

/* is_kept, for the vector of rows and the key that lie at `at` in the step's scores. */
VECTOR_INLINE Integers are_kept(const QueryTile *tile, Changes changes, int64_t lane, int64_t at) {
    Bits products =
        (Bits)load(tile->terms->dropout_word + lane) * (Bits)load(changes.key_words + at);
    return products >= changes.threshold;
}

static void drop(const QueryTile *tile, const Step *step, const Changes *changes) {
    enum { ELEMENT_BITS = 32 / WORD_ELEMENTS };
    Changes copy = *changes; /* which stores cannot alias */
    for (int64_t v = 0; v < tile->vectors; v++) {
        int64_t lane = v * LANES, keys = step->keys[v];
        Word *weights = step->scores + lane;
        for (int64_t key = 0; key < keys; key += WORD_ELEMENTS, weights += TILE_ROWS) {
            Bits kept = {0};
            UNROLL
            for (int i = 0; i < WORD_ELEMENTS; i++) {
                uint32_t element = UINT32_MAX >> (32 - ELEMENT_BITS) << i * ELEMENT_BITS;
                kept |= (Bits)are_kept(tile, copy, lane, (key + i) * TILE_ROWS + lane) & element;
            }
            store(weights, (Vector)((Bits)load(weights) & kept));
        }
    }
}

#endif
