/* AMX: eight registers that each hold a square of 16 by 16 words, and an instruction that adds the
 * product of two squares of bf16 to one of floats. All else is left to AVX-512. */
#ifndef CATTN_CPU_SIMD_AMX_H
#define CATTN_CPU_SIMD_AMX_H

#include "cpu/simd/avx512_bf16.h"

/* A square sums this many elements at once. */
#define LEVEL_KEY_STEP (WORD_ELEMENTS * LANES)

/* The products are so quick that fetching a tile shows, so it should serve many keys. */
#define BACKWARD_BLOCK_KEYS 192

/* gcc's intrinsics do not tell it which memory they read or write. */
VECTOR_INLINE void memory_barrier(void) {
    __asm__ volatile("" ::: "memory");
}

static void configure_squares(void) {
    enum { BYTES = sizeof(Vector) };
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1,
                .row_bytes = {BYTES, BYTES, BYTES, BYTES, BYTES, BYTES, BYTES, BYTES},
                .rows = {LANES, LANES, LANES, LANES, LANES, LANES, LANES, LANES}};
    _tile_loadconfig(&shapes);
}

/* Otherwise each switch of threads would go on saving 8 KiB of registers. */
static void release_squares(void) {
    _tile_release();
}

/* Registers 0 to 3 hold a patch of sums, of two squares by two. It may lack its lower squares, or
 * those on the right. Strides are in words. */
typedef struct PatchShape {
    bool is_tall, is_wide;
} PatchShape;

/* Applies a load or a store to each square of a patch. Register numbers must be literals. */
#define MOVE_PATCH(move, shape, sums, stride)                                                      \
    do {                                                                                           \
        memory_barrier();                                                                          \
        move(0, sums, (stride) * sizeof(float));                                                   \
        if ((shape).is_wide)                                                                       \
            move(1, (sums) + LANES, (stride) * sizeof(float));                                     \
        if ((shape).is_tall)                                                                       \
            move(2, (sums) + LANES * (stride), (stride) * sizeof(float));                          \
        if ((shape).is_tall && (shape).is_wide)                                                    \
            move(3, (sums) + LANES * (stride) + LANES, (stride) * sizeof(float));                  \
        memory_barrier();                                                                          \
    } while (0)

VECTOR_INLINE void load_patch(PatchShape shape, const float *from, int64_t stride) {
    MOVE_PATCH(_tile_loadd, shape, from, stride);
}

VECTOR_INLINE void store_patch(PatchShape shape, float *to, int64_t stride) {
    MOVE_PATCH(_tile_stored, shape, to, stride);
}

VECTOR_INLINE void clear_patch(void) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

/* patch += a b, where a is [the patch's rows][16 words] and b is [16 words][its columns]. The
 * lower square of a starts `to_lower` words after the upper. */
VECTOR_INLINE void add_to_patch(PatchShape shape, const float *a, int64_t a_stride,
                                int64_t to_lower, const float *b, int64_t b_stride) {
    memory_barrier();
    _tile_loadd(4, a, a_stride * sizeof(float));
    _tile_loadd(6, b, b_stride * sizeof(float));
    _tile_dpbf16ps(0, 4, 6);
    if (shape.is_wide) {
        _tile_loadd(7, b + LANES, b_stride * sizeof(float));
        _tile_dpbf16ps(1, 4, 7);
    }
    if (shape.is_tall) {
        _tile_loadd(5, a + to_lower, a_stride * sizeof(float));
        _tile_dpbf16ps(2, 5, 6);
        if (shape.is_wide)
            _tile_dpbf16ps(3, 5, 7);
    }
}

/* A sum of only two squares is better made one row of squares at a time, with all of b held in
 * registers 4 to 7. These take the index-th 16 words of b, and of a. */
VECTOR_INLINE void hold_right(PatchShape shape, int index, const float *b, int64_t stride) {
    memory_barrier();
    if (index == 0) {
        _tile_loadd(4, b, stride * sizeof(float));
        if (shape.is_wide)
            _tile_loadd(5, b + LANES, stride * sizeof(float));
    } else {
        _tile_loadd(6, b + LANES * stride, stride * sizeof(float));
        if (shape.is_wide)
            _tile_loadd(7, b + LANES * stride + LANES, stride * sizeof(float));
    }
}

VECTOR_INLINE void add_times_held(PatchShape shape, int index, const float *a, int64_t stride) {
    memory_barrier();
    if (index == 0) {
        _tile_loadd(2, a, stride * sizeof(float));
        _tile_dpbf16ps(0, 2, 4);
        if (shape.is_wide)
            _tile_dpbf16ps(1, 2, 5);
    } else {
        _tile_loadd(3, a + LANES, stride * sizeof(float));
        _tile_dpbf16ps(0, 3, 6);
        if (shape.is_wide)
            _tile_dpbf16ps(1, 3, 7);
    }
}

#endif
