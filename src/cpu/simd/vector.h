/* What every vector header provides. Each defines LANES, the type Vector of that many floats (which
 * takes + - * / directly) and TILE_VECTORS before it includes this file. */
#ifndef CATTN_CPU_SIMD_VECTOR_H
#define CATTN_CPU_SIMD_VECTOR_H

#include "base/quant_blocks.h"

/* Arrays of vectors stay in registers only if every index is a constant. Under a sanitizer they do
 * not anyway, and inlining would make the build ten times as long. */
#ifdef CATTN_SANITIZED
#define VECTOR_INLINE static inline
#else
#define VECTOR_INLINE static inline __attribute__((always_inline))
#endif
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

/* The registers hold a patch of sums, one row of operands and a broadcast. A header may define
 * another shape, with 4 or 6 rows. */
#ifndef PATCH_ROWS
#define PATCH_ROWS 6
#define PATCH_VECTORS TILE_VECTORS
#endif
enum { PATCH_SUMS = PATCH_ROWS * PATCH_VECTORS };

/* For the innermost loop of a product. A header may define it, if its loop is short. */
#ifndef UNROLL_PRODUCT
#define UNROLL_PRODUCT
#endif

typedef int32_t Integers __attribute__((vector_size(sizeof(Vector))));
typedef uint32_t Bits __attribute__((vector_size(sizeof(Vector))));
typedef uint16_t Halves __attribute__((vector_size(sizeof(Vector) / 2)));

VECTOR_INLINE Vector splat(float value);
VECTOR_INLINE Vector multiply_add(Vector a, Vector b, Vector c);
VECTOR_INLINE Vector maximum(Vector a, Vector b); /* b, if either is NaN */
VECTOR_INLINE Vector minimum(Vector a, Vector b); /* likewise */

/* `inside` in the lanes where begin <= index < end, and `outside` in the others. */
VECTOR_INLINE Vector select_in_range(int32_t index, Integers begin, Integers end, Vector inside,
                                     Vector outside);

/* For x <= 0: x - floor(x), and y * 2^floor(x) for y in [1, 2]. Used together they give 0 for an x
 * of -infinity, and NaN for NaN. */
VECTOR_INLINE Vector fraction(Vector x);
VECTOR_INLINE Vector times_power_of_two(Vector y, Vector x);

VECTOR_INLINE void transpose(Vector square[LANES]);

/* Lane i is the sum of the lanes of x[i], in an order that is the same for every i. */
VECTOR_INLINE Vector sum_each(const Vector x[LANES]);

/* LANES 16-bit elements at any alignment. Narrowing rounds to nearest even and keeps a NaN. */
VECTOR_INLINE Vector load_bf16(const void *from);
VECTOR_INLINE Vector load_f16(const void *from);
VECTOR_INLINE void store_bf16(void *to, Vector x);
VECTOR_INLINE void store_f16(void *to, Vector x);

/* LANES bytes, each extended with its sign. */
VECTOR_INLINE Halves sign_extend_bytes(const void *from);
VECTOR_INLINE Integers load_bytes(const void *from);

/* One fp16 in every lane. */
VECTOR_INLINE Vector splat_f16(const void *from);

/* The rest is the same everywhere. */

typedef Vector UnalignedVector __attribute__((aligned(4), may_alias));

VECTOR_INLINE Vector load(const void *from) {
    return *(const UnalignedVector *)from;
}

VECTOR_INLINE void store(void *to, Vector x) {
    *(UnalignedVector *)to = x;
}

/* LANES elements of FP8. Shifted into an fp16, each is 256 times too small. The shift leaves a copy
 * of the sign in the exponent's highest bit, which must be set only for a NaN: just then does
 * adding 1 to the last place carry into it. */
VECTOR_INLINE Vector load_f8(const void *from) {
    Halves halves = sign_extend_bytes(from) << 7;
    halves ^= (halves + 0x80) & 0x4000;
    return load_f16(&halves) * 256;
}

/* The q4_0 elements in the lowest four bits of each lane. A header may have a shorter way. */
VECTOR_INLINE Vector scale_nibbles(Integers nibbles, Vector scale);
#ifndef HAS_SCALE_NIBBLES
VECTOR_INLINE Vector scale_nibbles(Integers nibbles, Vector scale) {
    return __builtin_convertvector((nibbles & 15) - Q4_0_ZERO, Vector) * scale;
}
#endif

/* LANES elements of one quantised block, from `column` on, which should be a constant. */
VECTOR_INLINE Vector load_quants(const char *block, int32_t dtype, int64_t column) {
    const char *quants = block + QUANT_SCALE_BYTES;
    if (dtype == CATTN_Q8_0)
        return __builtin_convertvector(load_bytes(quants + column), Vector) * splat_f16(block);
    Integers bytes = load_bytes(quants + column % Q4_0_BYTES);
    return scale_nibbles(column < Q4_0_BYTES ? bytes : bytes >> 4, splat_f16(block));
}

/* Each lane of `condition` is the result of a comparison: all ones or all zeros. */
VECTOR_INLINE Vector choose(Integers condition, Vector yes, Vector no) {
    return (Vector)((condition & (Integers)yes) | (~condition & (Integers)no));
}

VECTOR_INLINE bool is_any(Integers condition) {
    uint64_t pairs[LANES / 2], any = 0;
    memcpy(pairs, &condition, sizeof pairs);
    UNROLL
    for (int i = 0; i < LANES / 2; i++)
        any |= pairs[i];
    return any;
}

/* The nearest bf16, in the low half of each lane. */
VECTOR_INLINE Bits round_to_bf16(Vector x) {
    Bits bits = (Bits)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    Integers is_nan = (Integers)(bits & 0x7fffffff) > 0x7f800000;
    return (Bits)choose(is_nan, (Vector)(bits | 0x400000), (Vector)rounded) >> 16;
}

#endif
