/* Adds up the copies of a captured tensor's gradient. A thread takes one element. */
#include "cuda/abi/functions.h"
#include "cuda/ptx/barrier.cuh"

#include <math.h>

INLINE float add_floats(const CapturedSums *sums, int64_t element) {
    double total = 0;
    for (int copy = 0; copy < sums->copies; copy++)
        total += ((const float *)sums->data)[copy * sums->elements + element];
    return total;
}

/* Which copy got which terms differs between runs, so a limb's copies are added exactly: in two
 * halves, which cannot overflow. */
INLINE float add_limbs(const CapturedSums *sums, int64_t element) {
    double total = 0, unit = 0x1p-150; /* the last place of a float with an exponent of 0 */
    ROLLED_FOR (int limb = 0; limb < LIMBS; limb++, unit *= 1 << LIMB_BITS) {
        int64_t high = 0, low = 0;
        for (int copy = 0; copy < sums->copies; copy++) {
            int64_t own =
                ((const int64_t *)sums->data)[(copy * sums->elements + element) * LIMBS + limb];
            high += own >> 32;
            low += (uint32_t)own;
        }
        double sum = (double)high * 0x1p32 + (double)low;
        total += limb < LIMBS - 1 ? sum * unit : sum != 0 ? NAN : 0;
    }
    return total;
}

extern "C" __global__ void __launch_bounds__(ADD_COPIES_THREADS)
    KERNEL(const __grid_constant__ AddCopiesParams params) {
    let_next_kernel_start();
    await_previous_kernel();
    int64_t element = (int64_t)blockIdx.x * ADD_COPIES_THREADS + threadIdx.x;
    if (element < params.from.elements)
        params.to[element] =
            params.has_limbs ? add_limbs(&params.from, element) : add_floats(&params.from, element);
}
