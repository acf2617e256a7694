/* The most arithmetic that the CPU can do: independent multiply-adds on registers, on every thread.
 * The compiler's -m flags choose the instruction. */
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 24 };
#elif defined(__AVX2__)
enum { LANES = 8, CHAINS = 12 };
#elif defined(__aarch64__)
enum { LANES = 4, CHAINS = 24 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif

enum { STEPS = 10000, MAX_THREADS = 1024 };

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

#if defined(__AVX512BF16__)
#include <immintrin.h>
enum { FLOP_PER_LANE = 4 };
static inline vector multiply_add(vector sum, vector operand) {
    return _mm512_dpbf16_ps(sum, (__m512bh)operand, (__m512bh)operand);
}
#else
enum { FLOP_PER_LANE = 2 };
static inline vector multiply_add(vector sum, vector operand) {
    return sum * operand + operand;
}
#endif

/* Threads draw pieces from one counter, so that a late or interrupted one holds nobody up. The
 * volatile accesses keep the compiler from folding the chains or dropping them. */
static void *work(void *pieces_left) {
    volatile vector opaque = (vector){0} + 0.5F;
    while (atomic_fetch_sub((atomic_int *)pieces_left, 1) > 0) {
        vector operand = opaque;
        vector sums[CHAINS];
        for (int chain = 0; chain < CHAINS; chain++)
            sums[chain] = opaque;
        for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
            for (int chain = 0; chain < CHAINS; chain++)
                sums[chain] = multiply_add(sums[chain], operand);
        }
        for (int chain = 0; chain < CHAINS; chain++)
            opaque = sums[chain];
        opaque = operand;
    }
    return NULL;
}

/* Does `pieces` pieces of work on `threads` threads. Returns the FLOP done, or 0 if the threads
 * could not all be started. */
double peak_run(int threads, int pieces) {
    pthread_t others[MAX_THREADS];
    atomic_int pieces_left = pieces;
    int started = 0;
    while (started < threads - 1 && started < MAX_THREADS &&
           pthread_create(&others[started], NULL, work, &pieces_left) == 0)
        started++;
    work(&pieces_left);
    for (int thread = 0; thread < started; thread++)
        pthread_join(others[thread], NULL);
    return started == threads - 1 ? (double)pieces * STEPS * CHAINS * LANES * FLOP_PER_LANE : 0;
}
