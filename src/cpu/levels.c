#include "cpu/levels.h"

#include "base/error.h"
#include "cpu/system.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#if defined(__x86_64__)
#include <cpuid.h>

enum { PORTABLE, AVX2, AVX512, AVX512_BF16, AMX, LEVELS };

static const Level levels[LEVELS] = {
    [PORTABLE] = {"portable", &cattn_portable_kernels, &cattn_portable_kernels},
    [AVX2] = {"avx2", &cattn_avx2_kernels, &cattn_avx2_kernels},
    [AVX512] = {"avx512", &cattn_avx512_kernels, &cattn_avx512_kernels},
    [AVX512_BF16] = {"avx512-bf16", &cattn_avx512_kernels, &cattn_avx512_bf16_kernels},
    [AMX] = {"amx", &cattn_avx512_kernels, &cattn_amx_kernels},
};

static bool has_all(uint32_t bits, uint32_t wanted) {
    return (bits & wanted) == wanted;
}

/* The processor must have the instructions, and the operating system must save their registers. */
static int32_t highest_runnable_level(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6, TILE_STATE = 0x60000 };
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24 }; /* gcc and clang name these differently */
    uint32_t a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return PORTABLE;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, YMM_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
        return PORTABLE;
    if (!has_all(saved, ZMM_STATE) ||
        !has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
        return AVX2;
    bool has_amx = has_all(saved, TILE_STATE) && has_all(d, AMX_BF16 | AMX_TILE);
    if (a < 1 || !__get_cpuid_count(7, 1, &a, &b, &c, &d) || !(a & bit_AVX512BF16))
        return AVX512;
    return has_amx ? AMX : AVX512_BF16;
}
#elif defined(__aarch64__)
enum { PORTABLE, NEON, NEON_BF16, LEVELS };

static const Level levels[LEVELS] = {
    [PORTABLE] = {"portable", &cattn_portable_kernels, &cattn_portable_kernels},
    [NEON] = {"neon", &cattn_neon_kernels, &cattn_neon_kernels},
    [NEON_BF16] = {"neon-bf16", &cattn_neon_kernels, &cattn_neon_bf16_kernels},
};

static int32_t highest_runnable_level(void) {
    return cattn_has_arm_bf16() ? NEON_BF16 : NEON;
}
#else
enum { PORTABLE, LEVELS };

static const Level levels[LEVELS] = {
    [PORTABLE] = {"portable", &cattn_portable_kernels, &cattn_portable_kernels},
};

static int32_t highest_runnable_level(void) {
    return PORTABLE;
}
#endif

const Level *cattn_cpu_level(int32_t index) {
    return index < LEVELS ? &levels[index] : NULL;
}

/* Every build knows every name, so that one setting serves a mixed fleet. */
static bool is_known(const char *cap) {
    static const char *const names[] = {"",    "portable", "avx2",     "avx512", "avx512-bf16",
                                        "amx", "neon",     "neon-bf16"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strcmp(cap, names[i]) == 0)
            return true;
    return false;
}

cattn_status cattn_choose_cpu_level(const char *cap, int32_t runnable, const Level **level) {
    if (cap && !is_known(cap))
        return FAIL(CATTN_INVALID,
                    "CATTN_CPU_LEVEL is \"%s\"; it must be portable, avx2, avx512, avx512-bf16, "
                    "amx, neon or neon-bf16",
                    cap);
    int32_t index = 0;
    while (index < runnable - 1 && !(cap && strcmp(cap, levels[index].name) == 0))
        index++;
    *level = &levels[index];
    return CATTN_OK;
}

static char process_cap[64];
static atomic_int process_runnable;

static void inspect_process(void) {
    const char *cap = getenv("CATTN_CPU_LEVEL");
    (void)snprintf(process_cap, sizeof process_cap, "%s", cap ? cap : "");
    process_runnable = highest_runnable_level() + 1;
}

cattn_status cattn_current_cpu_level(const Level **level) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, inspect_process);
    return cattn_choose_cpu_level(process_cap, process_runnable, level);
}

#ifdef __x86_64__
static void request_amx(void) {
    if (!cattn_request_amx())
        process_runnable = AVX512_BF16 + 1;
}
#endif

cattn_status cattn_current_cpu_kernels(int32_t dtype, const Kernels **kernels) {
    const Level *level;
    TRY(cattn_current_cpu_level(&level));
#ifdef __x86_64__
    if (kernels_for(level, dtype) == &cattn_amx_kernels) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, request_amx);
        TRY(cattn_current_cpu_level(&level));
    }
#endif
    *kernels = kernels_for(level, dtype);
    return CATTN_OK;
}
