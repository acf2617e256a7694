/* Attention of your own on the CPU: a learned bias by distance, within documents. In Python the
 * two functions would be
 *
 *     score_mod = lambda score, batch, head, query, key: score + table[abs(query - key)]
 *     mask_mod = lambda batch, head, query, key: document[query] == document[key]
 *
 *     cc score_mod.c $(pkg-config --cflags --libs cattn) -Wl,-rpath,<prefix>/lib
 */
#include <cattn.h>

#include <stdio.h>

enum { TOKENS = 5, DISTANCES = 2 };

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* An operation names earlier ones by their index, and the last gives the result. */
enum { SCORE, QUERY, KEY, DIFFERENCE, DISTANCE, BIAS, SUM };
static const cattn_operation add_bias[] = {
    [SCORE] = {.opcode = CATTN_OP_SCORE},
    [QUERY] = {.opcode = CATTN_OP_QUERY},
    [KEY] = {.opcode = CATTN_OP_KEY},
    [DIFFERENCE] = {.opcode = CATTN_OP_SUB, .operands = {QUERY, KEY}},
    [DISTANCE] = {.opcode = CATTN_OP_ABS, .operands = {DIFFERENCE}},
    [BIAS] = {.opcode = CATTN_OP_READ, .operands = {DISTANCE}, .tensor = 0}, /* it is clamped */
    [SUM] = {.opcode = CATTN_OP_ADD, .operands = {SCORE, BIAS}},
};

static const cattn_operation same_document[] = {
    {.opcode = CATTN_OP_QUERY},
    {.opcode = CATTN_OP_KEY},
    {.opcode = CATTN_OP_READ, .operands = {0}, .tensor = 0},
    {.opcode = CATTN_OP_READ, .operands = {1}, .tensor = 0},
    {.opcode = CATTN_OP_EQUAL, .operands = {2, 3}},
};

static cattn_tensor tokens(const float *numbers) {
    return cattn_dense(numbers, CATTN_F32, 1, TOKENS, 1, 1);
}

static cattn_captured vector(void *data, cattn_dtype dtype, int64_t size) {
    return (cattn_captured){
        .data = data, .dtype = dtype, .rank = 1, .shape = {size}, .stride = {1}};
}

int main(void) {
    float table[DISTANCES] = {0.6931472F, 0}; /* ln 2, so a token weighs itself twice */
    int32_t document[TOKENS] = {0, 0, 1, 1, 1};
    cattn_captured of_score = vector(table, CATTN_F32, DISTANCES);
    cattn_captured of_mask = vector(document, CATTN_I32, TOKENS);
    cattn_function score_mod = {sizeof score_mod, add_bias, COUNT(add_bias), &of_score, 1};
    cattn_function mask_mod = {sizeof mask_mod, same_document, COUNT(same_document), &of_mask, 1};

    const float zeros[TOKENS] = {0}, v[TOKENS] = {3, 6, 4, 8, 12};
    float out[TOKENS] = {0}, lse[TOKENS] = {0};
    cattn_attention problem = {
        .size = sizeof problem,
        .q = tokens(zeros), /* so the bias alone sets the weights */
        .k = tokens(zeros),
        .v = tokens(v),
        .out = tokens(out),
        .lse = cattn_dense(lse, CATTN_F32, 1, 1, TOKENS, 1),
        .score_mod = &score_mod,
        .mask_mod = &mask_mod,
    };

    /* The loss is the last token's output. */
    const float dout[TOKENS] = {[TOKENS - 1] = 1};
    float dq[TOKENS] = {0}, dk[TOKENS] = {0}, dv[TOKENS] = {0}, dtable[DISTANCES] = {0};
    cattn_captured dcaptured = vector(dtable, CATTN_F32, DISTANCES);
    cattn_gradients gradients = {
        .size = sizeof gradients,
        .dout = tokens(dout),
        .dq = tokens(dq),
        .dk = tokens(dk),
        .dv = tokens(dv),
        .dcaptured = &dcaptured,
    };
    if (cattn_forward(&problem, NULL) != CATTN_OK ||
        cattn_backward(&problem, &gradients, NULL) != CATTN_OK) {
        fprintf(stderr, "%s\n", cattn_last_error());
        return 1;
    }
    printf("out: %.2f %.2f %.2f %.2f %.2f\n", out[0], out[1], out[2], out[3], out[4]);
    printf("the table's gradient: %.2f %.2f\n", dtable[0], dtable[1]);
    return 0;
}
