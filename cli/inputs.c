#include "inputs.h"

#include "rows.h"

#include <math.h>

/* A row is a slice from a pool of normal numbers, since drawing each afresh would take longer than
 * attention over a million tokens does. Each tensor has its own pool, so no key equals a query. */
enum { POOL_STARTS = 1 << 18, POOL_SIZE = POOL_STARTS + CATTN_MAX_CACHE_DIM };

/* The high 53 bits of a linear congruential generator, from 0 up to but without 1. */
static double random_fraction(uint64_t *state) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (double)(*state >> 11) * 0x1p-53;
}

int64_t random_below(uint64_t *state, int64_t bound) {
    return smaller((int64_t)(random_fraction(state) * (double)bound), bound - 1);
}

static const float *normal_pool(int which) {
    static float pools[DLSE + 1][POOL_SIZE];
    static bool filled[DLSE + 1];
    uint64_t state = (uint64_t)which;
    for (int i = 0; !filled[which] && i < POOL_SIZE; i += 2) { /* the Box-Muller transform */
        double radius = sqrt(-2 * log(1 - random_fraction(&state)));
        double angle = 2 * acos(-1) * random_fraction(&state);
        pools[which][i] = (float)(radius * cos(angle));
        pools[which][i + 1] = (float)(radius * sin(angle));
    }
    filled[which] = true;
    return pools[which];
}

/* A row is gain * normal + shift. */
typedef struct Recipe {
    float gain, shift;
} Recipe;

/* If Q is shifted by 1 and a key by x, that key's scores rise by about x * sqrt(dim). */
static Recipe recipe_for(Inputs inputs, int which, int64_t token, int64_t length, int64_t dim) {
    if (which > V)
        return (Recipe){1, 0};
    float per_score = 1 / sqrtf((float)dim);
    switch (inputs) {
    case PEAKED:
        return (Recipe){which == V ? 1 : 3, 0};
    case SINK:
        return (Recipe){1, which == K && token == 0 ? 12 * per_score : (float)(which == Q)};
    case RISING:
        return (Recipe){1, which == K ? 100 * per_score * (float)token / (float)length
                                      : (float)(which == Q)};
    case OFFSET:
        return (Recipe){1, which == Q ? 0 : 20};
    case HUGE_SCORES:
        return (Recipe){which == V ? 1 : 10000, 0};
    case LARGE_VALUES:
        return which == V ? (Recipe){1000, 50000} : (Recipe){1, 0};
    default:
        return (Recipe){1, 0};
    }
}

static void fill(const Trial *trial, int which, const cattn_tensor *tensor, Place place,
                 uint64_t *state) {
    const float *pool = normal_pool(which);
    int64_t dim = tensor->shape[DIM];
    float row[CATTN_MAX_CACHE_DIM];
    for (int64_t token = 0; token < place.length; token++) {
        Recipe recipe = recipe_for(trial->spec.inputs, which, token, place.length, dim);
        for (int64_t head = 0; head < tensor->shape[HEAD]; head++) {
            const float *normal = pool + random_below(state, POOL_STARTS);
            for (int64_t c = 0; c < dim; c++)
                row[c] = recipe.gain * normal[c] + recipe.shift;
            store_row(tensor, place.batch, place.start + token, head, row);
        }
    }
}

void make_inputs(const Trial *trial) {
    uint64_t state = trial->seed;
    for (int64_t sequence = 0; sequence < trial->spec.shape.batch; sequence++) {
        fill(trial, Q, &trial->host.q, queries_of(trial, sequence), &state);
        fill(trial, K, &trial->host.k, keys_of(trial, sequence), &state);
        fill(trial, V, &trial->host.v, keys_of(trial, sequence), &state);
    }
}

void make_output_gradients(const Trial *trial) {
    const cattn_gradients *gradients = &trial->host_gradients;
    cattn_tensor dlse = gradients->dlse, by_token = dlse; /* as [batch, token, head, 1] */
    by_token.shape[HEAD] = dlse.shape[TOKEN];
    by_token.stride[HEAD] = dlse.stride[TOKEN];
    by_token.stride[TOKEN] = dlse.stride[HEAD];
    uint64_t state = trial->seed;
    for (int64_t sequence = 0; sequence < trial->spec.shape.batch; sequence++) {
        fill(trial, DOUT, &gradients->dout, queries_of(trial, sequence), &state);
        if (trial->spec.dlse)
            fill(trial, DLSE, &by_token, queries_of(trial, sequence), &state);
    }
}
