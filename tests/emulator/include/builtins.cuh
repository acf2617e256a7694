/* What nvcc gives a kernel without being asked, as far as the kernels use it. */
#ifndef CATTN_TESTS_EMULATOR_BUILTINS_CUH
#define CATTN_TESTS_EMULATOR_BUILTINS_CUH

#include "../gpu/instructions.h"

#include <math.h>
#include <string.h>

/* emulator.py rewrites __shared__ and __grid_constant__, which no macro can. */
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx gpu_position.thread
#define blockIdx gpu_position.block
#define blockDim gpu_position.threads
#define gridDim gpu_position.blocks

#define BUILTIN static inline

/* The bounds of the static shared variables, if there are any. */
extern char __start_gpu_static[] __attribute__((weak, visibility("hidden"))),
    __stop_gpu_static[] __attribute__((weak, visibility("hidden")));
char *gpu_variables[] = {__start_gpu_static, __stop_gpu_static};

#define VECTORS(name, type)                                                                        \
    struct __align__(8) name##2 {                                                                  \
        type x, y;                                                                                 \
    };                                                                                             \
    struct __align__(16) name##4 {                                                                 \
        type x, y, z, w;                                                                           \
    };                                                                                             \
    BUILTIN name##2 make_##name##2(type x, type y) {                                               \
        return {x, y};                                                                             \
    }                                                                                              \
    BUILTIN name##4 make_##name##4(type x, type y, type z, type w) {                               \
        return {x, y, z, w};                                                                       \
    }
VECTORS(float, float)
VECTORS(int, int32_t)
VECTORS(uint, uint32_t)

/* ---- Arithmetic ------------------------------------------------------------------------------ */

#define __float_as_uint(x) __builtin_bit_cast(uint32_t, (float)(x))
#define __float_as_int(x) __builtin_bit_cast(int32_t, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (uint32_t)(x))
#define __int_as_float(x) __uint_as_float(x)
#define __vimax3_s32(a, b, c) max(max(a, b), c)
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __popc __builtin_popcount
#define __ffs __builtin_ffs

/* Where signed meets unsigned, nvcc's overloads also compare as unsigned. */
#define EXTREMES(A, B)                                                                             \
    BUILTIN auto min(A a, B b) {                                                                   \
        return a < b ? a : b;                                                                      \
    }                                                                                              \
    BUILTIN auto max(A a, B b) {                                                                   \
        return a > b ? a : b;                                                                      \
    }
#define EXTREMES_OF_WIDTH(type)                                                                    \
    EXTREMES(type, type)                                                                           \
    EXTREMES(unsigned type, type)                                                                  \
    EXTREMES(type, unsigned type)                                                                  \
    EXTREMES(unsigned type, unsigned type)
EXTREMES_OF_WIDTH(int)
EXTREMES_OF_WIDTH(long)

BUILTIN float __fmul_rn(float a, float b) {
    return a * b;
}

BUILTIN uint32_t __float2uint_rn(float x) {
    return x >= 0x1p32F ? UINT32_MAX : x > 0 ? (uint32_t)rintf(x) : 0;
}

BUILTIN int __clz(uint32_t word) {
    return word ? __builtin_clz(word) : 32;
}

BUILTIN uint32_t __funnelshift_lc(uint32_t low, uint32_t high, uint32_t shift) {
    return ((uint64_t)high << 32 | low) << min(shift, 32U) >> 32;
}

BUILTIN uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choices) {
    uint64_t bytes = (uint64_t)high << 32 | low;
    uint32_t word = 0;
    for (int i = 0; i < 4; i++)
        word |= (uint32_t)(bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
    return word;
}

/* ---- Memory. Only one thread runs at a time, and all see its stores at once ------------------ */

#define __ldg(pointer) (*(pointer))
#define __ldcs(pointer) (*(pointer))
#define __ldcg(pointer) (*(pointer))
#define __stcs(pointer, value) (void)(*(pointer) = (value))
#define __threadfence()
#define __cvta_shared_to_generic gpu_shared_pointer

#define ATOMICS(type)                                                                              \
    BUILTIN type atomicExch(type *at, type value) {                                                \
        type old = *at;                                                                            \
        *at = value;                                                                               \
        return old;                                                                                \
    }                                                                                              \
    BUILTIN type atomicAdd(type *at, type x) {                                                     \
        return atomicExch(at, *at + x);                                                            \
    }                                                                                              \
    BUILTIN type atomicMin(type *at, type x) {                                                     \
        return atomicExch(at, min(*at, x));                                                        \
    }                                                                                              \
    BUILTIN type atomicMax(type *at, type x) {                                                     \
        return atomicExch(at, max(*at, x));                                                        \
    }
ATOMICS(int32_t)
ATOMICS(uint32_t)

/* ---- Warps and blocks ------------------------------------------------------------------------ */

BUILTIN void __syncthreads(void) {
    gpu_numbered_barrier(0, 0, true, false);
}

BUILTIN int __syncthreads_or(int vote) {
    return gpu_numbered_barrier(0, 0, true, vote);
}

BUILTIN void __syncwarp(uint32_t lanes = ~0U) {
    gpu_gather(lanes, "__syncwarp", 0, NULL);
}

BUILTIN uint32_t __ballot_sync(uint32_t lanes, int vote) {
    uint64_t all[32];
    uint32_t present = gpu_gather(lanes, "vote.sync", vote != 0, all), votes = 0;
    for (int lane = 0; lane < 32; lane++)
        votes |= (uint32_t)(all[lane] & 1) << lane;
    return votes & present;
}

BUILTIN int __any_sync(uint32_t lanes, int vote) {
    return __ballot_sync(lanes, vote) != 0;
}

BUILTIN int __all_sync(uint32_t lanes, int vote) {
    return __ballot_sync(lanes, !vote) == 0;
}

#define SHUFFLES(type)                                                                             \
    BUILTIN type __shfl_sync(uint32_t lanes, type value, int lane) {                               \
        uint64_t own = 0, all[32];                                                                 \
        memcpy(&own, &value, sizeof value);                                                        \
        gpu_gather(lanes, "shfl.sync", own, all);                                                  \
        memcpy(&value, &all[lane & 31], sizeof value);                                             \
        return value;                                                                              \
    }                                                                                              \
    BUILTIN type __shfl_xor_sync(uint32_t lanes, type value, int distance) {                       \
        return __shfl_sync(lanes, value, threadIdx.x ^ distance);                                  \
    }                                                                                              \
    BUILTIN type __shfl_up_sync(uint32_t lanes, type value, uint32_t distance) {                   \
        return __shfl_sync(lanes, value,                                                           \
                           threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance));            \
    }
SHUFFLES(int32_t)
SHUFFLES(uint32_t)
SHUFFLES(int64_t)
SHUFFLES(uint64_t)
SHUFFLES(float)
SHUFFLES(double)

#define REDUCTION(name, type)                                                                      \
    BUILTIN type __reduce_##name##_sync(uint32_t lanes, type value) {                              \
        uint64_t all[32];                                                                          \
        for (lanes = gpu_gather(lanes, "redux.sync", value, all); lanes; lanes &= lanes - 1)       \
            value = name(value, (type)all[__ffs(lanes) - 1]);                                      \
        return value;                                                                              \
    }
REDUCTION(min, int32_t)
REDUCTION(min, uint32_t)
REDUCTION(max, int32_t)
REDUCTION(max, uint32_t)

#endif
