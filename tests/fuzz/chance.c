#include "chance.h"

#include <cattn.h>

#include <float.h>
#include <math.h>

static uint64_t state;

uint64_t scramble(uint64_t bits) {
    for (int round = 0; round < 2; round++)
        bits = (bits ^ bits >> 32) * 6364136223846793005U + 1442695040888963407U;
    return bits ^ bits >> 32;
}

void seed_chance(uint64_t seed) {
    state = scramble(seed);
}

int64_t between(int64_t least, int64_t most) {
    return least + (int64_t)(scramble(state++) % (uint64_t)(most - least + 1));
}

bool one_in(int64_t count) {
    return between(1, count) == 1;
}

int64_t awkward_integer(void) {
    if (one_in(2))
        return between(-2, 9);
    int64_t limit = ONE_OF(CATTN_MAX_PARTS, CATTN_MAX_TREE, CATTN_MAX_DIM, CATTN_MAX_CACHE_DIM,
                           65536, CATTN_MAX_TOKENS, INT32_MAX, 1LL << 32, 1LL << 48, INT64_MAX - 1);
    limit += between(-1, 1);
    return one_in(4) ? -limit - between(0, 1) : limit;
}

double awkward_real(void) {
    double size = PICK(double, 0, DBL_TRUE_MIN, 1e-44, FLT_MIN, 1e-12, 0.5, 1 - DBL_EPSILON, 1,
                       1 + DBL_EPSILON, 1e10, FLT_MAX, 2.0 * FLT_MAX, DBL_MAX, INFINITY, NAN);
    return one_in(4) ? -size : size;
}
