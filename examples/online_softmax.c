/* The heart of tiled attention: one query meets four tokens, two at a time, and keeps only three
 * numbers between blocks. docs/algorithm.md explains what this prints.
 *
 *     cc online_softmax.c $(pkg-config --cflags --libs cattn) -lm
 */
#include <cattn.h>

#include <math.h>
#include <stdio.h>

enum { TOKENS = 4, BLOCK = 2 };

/* The head dimension is 1, so a score is query * key. */
static const float query = 1, keys[TOKENS] = {1, 2, 4, 3}, values[TOKENS] = {10, 20, 30, 40};

static float online(void) {
    float row_max = -INFINITY, row_sum = 0, total = 0;
    printf("block  scores  values  max  rescale  weights         sum     total\n");
    for (int first = 0; first < TOKENS; first += BLOCK) {
        float scores[BLOCK], weights[BLOCK], new_max = row_max;
        for (int j = 0; j < BLOCK; j++) {
            scores[j] = query * keys[first + j];
            new_max = fmaxf(new_max, scores[j]);
        }
        /* What is summed so far was weighed against the old maximum. */
        float rescale = expf(row_max - new_max);
        row_max = new_max;
        row_sum *= rescale;
        total *= rescale;
        for (int j = 0; j < BLOCK; j++) {
            weights[j] = expf(scores[j] - row_max);
            row_sum += weights[j];
            total += weights[j] * values[first + j];
        }
        printf("%-5d  %g, %g    %g, %g  %-3g  %.4f   %.4f, %.4f  %.4f  %.4f\n", first / BLOCK + 1,
               scores[0], scores[1], values[first], values[first + 1], row_max, rescale, weights[0],
               weights[1], row_sum, total);
    }
    return total / row_sum;
}

static double all_at_once(void) {
    double row_sum = 0, total = 0;
    for (int j = 0; j < TOKENS; j++) {
        double weight = exp((double)query * keys[j]);
        row_sum += weight;
        total += weight * values[j];
    }
    return total / row_sum;
}

int main(void) {
    float out = 0;
    cattn_attention problem = {
        .size = sizeof problem,
        .q = cattn_dense(&query, CATTN_F32, 1, 1, 1, 1),
        .k = cattn_dense(keys, CATTN_F32, 1, TOKENS, 1, 1),
        .v = cattn_dense(values, CATTN_F32, 1, TOKENS, 1, 1),
        .out = cattn_dense(&out, CATTN_F32, 1, 1, 1, 1),
    };
    if (cattn_forward(&problem, NULL) != CATTN_OK) {
        fprintf(stderr, "%s\n", cattn_last_error());
        return 1;
    }
    printf("\ntotal / sum    %.3f\n", online());
    printf("all at once    %.3f\n", all_at_once());
    printf("cattn_forward  %.3f\n", out);
    return 0;
}
