/* Causal attention on the CPU, as a soft look-up in a table.
 *
 *     cc attention_cpu.c $(pkg-config --cflags --libs cattn) -Wl,-rpath,<prefix>/lib
 */
#include <cattn.h>

#include <stdio.h>

enum { TOKENS = 4, DIM = 2 };

int main(void) {
    const float k[TOKENS][DIM] = {{4, 0}, {0, 4}, {-4, 0}, {0, -4}};
    const float v[TOKENS][DIM] = {{1, 10}, {2, 20}, {3, 30}, {4, 40}};
    const float q[TOKENS][DIM] = {
        {0, 4}, /* points at key 1, but may see only key 0 */
        {0, 4}, /* points at key 1 */
        {4, 0}, /* points at key 0 */
        {0, 0}, /* points nowhere, and gets the mean */
    };
    float out[TOKENS][DIM] = {0};

    /* Tensors are [batch, tokens, heads, dim]. Fields that are left out take their defaults. */
    cattn_attention problem = {
        .size = sizeof problem,
        .q = cattn_dense(q, CATTN_F32, 1, TOKENS, 1, DIM),
        .k = cattn_dense(k, CATTN_F32, 1, TOKENS, 1, DIM),
        .v = cattn_dense(v, CATTN_F32, 1, TOKENS, 1, DIM),
        .out = cattn_dense(out, CATTN_F32, 1, TOKENS, 1, DIM),
        .causal = true,
    };
    if (cattn_forward(&problem, NULL) != CATTN_OK) { /* NULL: the CPU, with all its cores */
        fprintf(stderr, "%s\n", cattn_last_error());
        return 1;
    }
    for (int i = 0; i < TOKENS; i++)
        printf("token %d: %.2f %.2f\n", i, out[i][0], out[i][1]);
    return 0;
}
