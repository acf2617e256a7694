#include "cpu/levels.h"

#include "base/error.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __x86_64__
#include <cpuid.h>
#define ON_X86(kernels) (&(kernels))
#else
#define ON_X86(kernels) NULL
#endif

enum { PORTABLE, AVX2, AVX512, AVX512_BF16, LEVELS };

/* Every build knows every name, so that one setting serves a mixed fleet. */
static const Level levels[LEVELS] = {
    [PORTABLE] = {"portable", &cattn_portable_kernels, &cattn_portable_kernels},
    [AVX2] = {"avx2", ON_X86(cattn_avx2_kernels), ON_X86(cattn_avx2_kernels)},
    [AVX512] = {"avx512", ON_X86(cattn_avx512_kernels), ON_X86(cattn_avx512_kernels)},
    [AVX512_BF16] = {"avx512-bf16", ON_X86(cattn_avx512_kernels),
                     ON_X86(cattn_avx512_bf16_kernels)},
};

#ifdef __x86_64__
static bool has_all(uint32_t bits, uint32_t wanted) {
    return (bits & wanted) == wanted;
}

/* The processor must have the instructions, and the operating system must save their registers. */
static int32_t highest_runnable_level(void) {
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
    uint32_t a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return PORTABLE;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, YMM_STATE) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2))
        return PORTABLE;
    if (!has_all(saved, ZMM_STATE) ||
        !has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
        return AVX2;
    bool has_bf16 = a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVX512BF16;
    return has_bf16 ? AVX512_BF16 : AVX512;
}
#else
static int32_t highest_runnable_level(void) {
    return PORTABLE;
}
#endif

const Level *cattn_cpu_level(int32_t index) {
    return index < LEVELS && levels[index].kernels ? &levels[index] : NULL;
}

cattn_status cattn_choose_cpu_level(const char *cap, int32_t runnable, const Level **level) {
    for (int32_t index = LEVELS - 1; index >= 0; index--) {
        if (!cap || !*cap || strcmp(cap, levels[index].name) == 0) {
            *level = &levels[min32(index, runnable - 1)];
            return CATTN_OK;
        }
    }
    return FAIL(CATTN_INVALID,
                "CATTN_CPU_LEVEL is \"%s\"; it must be portable, avx2, avx512 or avx512-bf16", cap);
}

static char process_cap[64];
static int32_t process_runnable;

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
