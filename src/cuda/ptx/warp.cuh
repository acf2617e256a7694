/* Arithmetic, and moves between registers and shared memory. The variant's -DDTYPE is bf16, f16
 * or f32; pairs exist only of the first two. */
#ifndef CATTN_CUDA_PTX_WARP_CUH
#define CATTN_CUDA_PTX_WARP_CUH

#include "base/freestanding.h"

#define QUOTE_AS_IS(token) #token
#define QUOTE(token) QUOTE_AS_IS(token)

/* Without -DDTYPE, one PTX serves both 16-bit dtypes: the build replaces the words DTYPE and
 * IS_FP16 in its text, and ptxas drops the other dtype's branches. */
#ifdef DTYPE
#define DTYPE_IS_FP16 (QUOTE(DTYPE)[1] == '1')
#else
#define DTYPE_IS_FP16 dtype_is_fp16()
INLINE bool dtype_is_fp16(void) {
    uint32_t is_fp16;
    asm("mov.b32 %0, IS_FP16;" : "=r"(is_fp16));
    return is_fp16;
}
#endif
#define DTYPE_IS_FP32 (QUOTE(DTYPE)[1] == '3')
#define ELEMENT_BYTES (DTYPE_IS_FP32 ? 4 : 2)

/* One instruction each, where exp2f and a division take several to serve subnormal numbers. */
INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Rounds two floats to DTYPE, into the halves of one register. */
INLINE uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn." QUOTE(DTYPE) "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* The same, but a value beyond DTYPE's range becomes its largest. An infinity becomes NaN. */
INLINE uint32_t pack_pair_clamped(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite." QUOTE(DTYPE) "x2.f32 %0, %1, %2;"
        : "=r"(pair)
        : "f"(fmaf(high, 0, high)), "f"(fmaf(low, 0, low)));
    return pair;
}

/* A mean of values is within their range, but the rounding of its weights could carry it past the
 * end of fp16's. */
INLINE uint32_t pack_mean(float low, float high) {
    return DTYPE_IS_FP16 ? pack_pair_clamped(low, high) : pack_pair(low, high);
}

/* For bf16, cvt would take two instructions for the high half. */
INLINE float2 unpack_pair(uint32_t pair) {
    if (!DTYPE_IS_FP16)
        return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
    float2 values;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
}

/* Keeps the compiler from merging an address with the constants that are added to it, which loads
 * and stores would take for free. */
INLINE uint32_t as_it_is(uint32_t address) {
    asm("" : "+r"(address));
    return address;
}

/* A warp moves a 16 x 16 matrix. Each lane points at eight elements of it: row lane % 16, from
 * column lane / 16 * 8. */
INLINE void load_matrix(uint32_t pairs[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
}

/* The same, but each of its four 8 x 8 quarters is transposed where it is. */
INLINE void load_matrix_transposed(uint32_t pairs[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
}

INLINE uint32_t load_word(uint32_t address) {
    uint32_t word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
    return word;
}

INLINE void store_word(uint32_t address, uint32_t word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

INLINE uint2 load_two_words(uint32_t address) {
    uint2 words;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "r"(address)
                 : "memory");
    return words;
}

INLINE uint4 load_piece(uint32_t address) {
    uint4 piece;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(piece.x), "=r"(piece.y), "=r"(piece.z), "=r"(piece.w)
                 : "r"(address)
                 : "memory");
    return piece;
}

INLINE void store_piece(uint32_t address, uint4 piece) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(piece.x),
                 "r"(piece.y), "r"(piece.z), "r"(piece.w)
                 : "memory");
}

/* Adds to global memory, without waiting for the result. */
INLINE void add_float(void *to, float term) {
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(to)), "f"(term));
}

/* What follows needs Hopper. */
INLINE void add_two_floats(void *to, float2 terms) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)),
                 "f"(terms.x), "f"(terms.y));
}

INLINE void store_matrix(uint32_t address, const uint32_t pairs[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(pairs[0]),
                 "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(address)
                 : "memory");
}

/* A whole warpgroup changes its threads' share of the register file. */
#define GIVE_UP_REGISTERS(keep) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(keep))
#define TAKE_REGISTERS(count) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count))

#endif
