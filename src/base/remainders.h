/* What rounding takes from the forward's results, and the backward pass needs back. */
#ifndef CATTN_BASE_REMAINDERS_H
#define CATTN_BASE_REMAINDERS_H

#include "base/freestanding.h"

#include <float.h>
#include <math.h>

/* ---- Of the LSE ---------------------------------------------------------------------------------
 *
 * The LSE is row_max + ln(row_sum), and a large row_max leaves a float no room for the second term.
 * Where a bias of -1e9 hides all n keys, each would get the weight exp(score - lse) = 1, not 1 / n.
 * So in such a row both passes round a score to fp32 before they use it, and a weight is
 * exp((score - lse) - remainder). */

INLINE bool is_large_lse(float lse) {
    return fabsf(lse) > 256 && fabsf(lse) <= FLT_MAX;
}

/* A GPU's forward pass subtracts the maximum before it scales, and so rounds no score. Its backward
 * pass does not either, and the remainder has the maximum's last bits too, up to a size at which
 * those would drown ln(row_sum). */
INLINE bool has_exact_scores(float lse) {
    return fabsf(lse) < 0x1p20F;
}

typedef struct Lse {
    float value, remainder;
} Lse;

/* `rounded` is the sum of the two terms, however precisely the caller has it. */
INLINE Lse lse_of(float rounded, float row_max, float log_sum) {
    float value = row_max + log_sum;
    Lse small = {rounded, 0}, large = {value, (row_max - value) + log_sum};
    return is_large_lse(rounded) ? large : small;
}

/* ---- Of a 16-bit output -------------------------------------------------------------------------
 *
 * delta = dout . out cancels most of dout . v, so the output's rounding error goes straight into
 * dQ and dK. An element's remainder is one byte of its fp32 bits: the last bit that the 16 keep,
 * and the seven after it. Of the numbers that end so, the nearest to the output is meant. */

INLINE int bits_after_remainder(bool is_fp16) {
    return is_fp16 ? 6 : 9;
}

/* In the low byte of the result. It must not shift left: CUDA 13.0's ptxas takes that for a
 * multiplication, and merges it with the floating-point one that gave `unrounded`. */
INLINE uint32_t remainder_of(uint32_t unrounded, bool is_fp16) {
    int after = bits_after_remainder(is_fp16);
    return (unrounded + (1U << (after - 1))) >> after;
}

/* `rounded` is 16 bits as a float. Zeros, infinities and NaNs stay as they are. Only the
 * remainder's low byte counts. */
INLINE uint32_t with_remainder(uint32_t rounded, uint32_t remainder, bool is_fp16) {
    int after = bits_after_remainder(is_fp16);
    int32_t step = (int32_t)((remainder << 24) - (rounded << (24 - after))) >> (24 - after);
    bool is_normal = (rounded >> 23 & 0xff) - 1 < 0xfe;
    return is_normal ? rounded + (uint32_t)step : rounded;
}

#endif
