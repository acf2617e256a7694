/* Stands for src/cuda/ptx/warp.cuh, which says what each of these does. */
#ifndef CATTN_CUDA_PTX_WARP_CUH
#define CATTN_CUDA_PTX_WARP_CUH

#include "base/freestanding.h"

/* A kernel that has no DTYPE may not use what depends on it. */
#define GPU_TYPE_AS_IS(name) GPU_##name
#define GPU_TYPE(name) GPU_TYPE_AS_IS(name)
#ifdef DTYPE
#define GPU_DTYPE GPU_TYPE(DTYPE)
#else
#define GPU_DTYPE GPU_bf16
#endif

#define DTYPE_IS_FP16 (GPU_DTYPE == GPU_f16)
#define DTYPE_IS_FP32 (GPU_DTYPE == GPU_f32)
#define ELEMENT_BYTES (DTYPE_IS_FP32 ? 4 : 2)

INLINE float flush_to_zero(float x) {
    return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x;
}

INLINE float fast_exp2(float x) {
    return flush_to_zero(exp2f(x));
}

INLINE float fast_reciprocal(float x) {
    return flush_to_zero(1 / flush_to_zero(x));
}

INLINE uint32_t pack_pair(float low, float high) {
    return gpu_round(GPU_DTYPE, low, false) | gpu_round(GPU_DTYPE, high, false) << 16;
}

INLINE uint32_t pack_pair_clamped(float low, float high) {
    return gpu_round(GPU_DTYPE, fmaf(low, 0, low), true) |
           gpu_round(GPU_DTYPE, fmaf(high, 0, high), true) << 16;
}

INLINE uint32_t pack_mean(float low, float high) {
    return DTYPE_IS_FP16 ? pack_pair_clamped(low, high) : pack_pair(low, high);
}

INLINE float2 unpack_pair(uint32_t pair) {
    return {gpu_widen(GPU_DTYPE, pair), gpu_widen(GPU_DTYPE, pair >> 16)};
}

INLINE uint32_t as_it_is(uint32_t address) {
    return address;
}

INLINE void load_matrix(uint32_t pairs[4], uint32_t address) {
    gpu_load_matrix(pairs, address, false);
}

INLINE void load_matrix_transposed(uint32_t pairs[4], uint32_t address) {
    gpu_load_matrix(pairs, address, true);
}

INLINE uint32_t load_word(uint32_t address) {
    uint32_t word;
    gpu_load_shared(&word, address, sizeof word);
    return word;
}

INLINE void store_word(uint32_t address, uint32_t word) {
    gpu_store_shared(address, &word, sizeof word);
}

INLINE uint2 load_two_words(uint32_t address) {
    uint2 words;
    gpu_load_shared(&words, address, sizeof words);
    return words;
}

INLINE uint4 load_piece(uint32_t address) {
    uint4 piece;
    gpu_load_shared(&piece, address, sizeof piece);
    return piece;
}

INLINE void store_piece(uint32_t address, uint4 piece) {
    gpu_store_shared(address, &piece, sizeof piece);
}

INLINE void add_float(void *to, float term) {
    *(float *)to += term;
}

INLINE void add_two_floats(void *to, float2 terms) {
    add_float(to, terms.x);
    add_float((float *)to + 1, terms.y);
}

INLINE void store_matrix(uint32_t address, const uint32_t pairs[4]) {
    gpu_store_matrix(address, pairs);
}

#define GIVE_UP_REGISTERS(keep) gpu_set_registers(keep, false)
#define TAKE_REGISTERS(count) gpu_set_registers(count, true)

#endif
