/* What is refused of score and mask functions, and in which words. */
#include "random_function.h"
#include "small_problem.h"

static float table[HEADS][KEYS], dtable[HEADS][KEYS];

/* score + table[head, key], whose last operation is at index 4, and key <= query. */
typedef struct Call {
    cattn_attention p;
    cattn_gradients g;
    cattn_captured dtable;
    Draft score, mask;
} Call;

static void prepare(Call *c) {
    *c = (Call){.p = small_problem()};
    Draft *d = &c->score;
    cattn_captured captured = contiguous(table, CATTN_F32, 2, (int64_t[]){HEADS, KEYS});
    int32_t score = ARGUMENT(d, SCORE), head = ARGUMENT(d, HEAD), key = ARGUMENT(d, KEY);
    OP(d, ADD, score, READ(d, capture(d, captured), head, key));
    OP(&c->mask, LESS_EQUAL, ARGUMENT(&c->mask, KEY), ARGUMENT(&c->mask, QUERY));
    c->p.score_mod = &d->function;
    c->p.mask_mod = &c->mask.function;
    c->g = (cattn_gradients){sizeof c->g,  c->p.q,       .dq = c->p.q,
                             .dk = c->p.k, .dv = c->p.v, .dcaptured = &c->dtable};
    c->g.dq.data = memory.dq;
    c->g.dk.data = memory.dk;
    c->g.dv.data = memory.dv;
    c->dtable = captured;
    c->dtable.data = dtable;
}

static Call c;

#define assert_call_spoilt(call, change, text)                                                     \
    do {                                                                                           \
        prepare(&c);                                                                               \
        assert_int_equal(cattn_forward(&c.p, NULL), CATTN_OK);                                     \
        Snapshot before = snapshot();                                                              \
        change;                                                                                    \
        assert_refused(call, CATTN_INVALID, text);                                                 \
        assert_memory_is(before);                                                                  \
    } while (0)
#define assert_spoilt(change, text) assert_call_spoilt(cattn_forward(&c.p, NULL), change, text)

TEST(a_wrong_operation_is_named) {
    cattn_operation *read = &c.score.operations[3], *add = &c.score.operations[4];
    assert_spoilt(add->opcode = 0, "score_mod->operations[4].opcode is 0");
    assert_spoilt(add->opcode = CATTN_OP_COS + 1, "it must be a cattn_opcode");
    assert_spoilt(add->operands[1] = 4, "operands[1] = 4; that must be the index of an earlier");
    assert_spoilt(add->operands[0] = -1, "CATTN_OP_ADD with operands[0] = -1");
    assert_spoilt(add->operands[1] = 2, "operands[1] is an int; that must be a float");
    assert_spoilt(add->opcode = CATTN_OP_AND, "is a float; that must be an int or a bool");
    assert_spoilt(add->opcode = CATTN_OP_WHERE, "operands[0] is a float; that must be a bool");
    assert_spoilt(read->operands[1] = 0, "CATTN_OP_READ, and its operands[1] is a float");
    assert_spoilt(read->tensor = 1, "operations[3].tensor is 1; the function captures 1");
    assert_spoilt((read->opcode = CATTN_OP_SIZE, read->integer = 2), "size of axis 2");
    assert_spoilt(c.mask.operations[0].opcode = CATTN_OP_SCORE, "a mask function has no score");
    assert_string_equal(cattn_last_error_field(), "mask_mod");
}

static void fill_up(Draft *d) {
    for (d->size = 5; d->size < CATTN_MAX_OPERATIONS;)
        OP(d, NEG, 4);
}

TEST(a_wrong_function_is_named) {
    assert_spoilt(c.score.function.size = 0, "score_mod->size is 0");
    assert_spoilt(c.score.function.operation_count = 3,
                  "score_mod gives an int; it must give a float");
    assert_spoilt(c.mask.function.operation_count = 2,
                  "mask_mod gives an int; it must give a bool");
    assert_spoilt(c.score.function.operation_count = 0, "has 0 operations");
    assert_spoilt(c.score.function.operation_count = 257, "it must have from 1 to 256");
    assert_spoilt(fill_up(&c.score), "has 257 operations, with one for each index of a read");
    assert_spoilt(c.score.function.operations = NULL, "score_mod->operations is NULL");
    assert_spoilt(c.score.function.captured = NULL, "score_mod->captured is NULL");
    assert_spoilt(c.score.function.captured_count = 9, "captures 9 tensors");
}

TEST(a_wrong_captured_tensor_is_named) {
    cattn_captured *t = c.score.captured;
    assert_spoilt(t->dtype = CATTN_F8_E4M3, "score_mod->captured[0].dtype is 5");
    assert_spoilt(t->rank = 9, "captured[0].rank is 9");
    assert_spoilt(t->shape[1] = -1, "captured[0].shape[1] is -1");
    assert_spoilt(t->shape[1] = 0, "reads captured tensor 0, which has no elements");
    assert_spoilt(t->stride[0] = INT64_MIN, "both must be below 2^31");
    assert_spoilt((t->shape[0] = 1 << 29, t->stride[0] = 0), "holds 2684354560 elements");
    assert_spoilt(t->data = (char *)table + 2, "aligned to one fp32 element");
    assert_spoilt(t->data = NULL, "score_mod->captured[0].data is NULL");
    assert_spoilt(t->data = memory.out, "out overlaps score_mod->captured[0]");
    assert_spoilt((t->data = memory.lse + KEYS, t->stride[0] = -KEYS),
                  "overlaps score_mod->captured[0]");
}

#define assert_gradient_spoilt(change, text)                                                       \
    assert_call_spoilt(cattn_backward(&c.p, &c.g, NULL), change, text)

TEST(a_wrong_gradient_is_named) {
    assert_gradient_spoilt(c.p.score_mod = NULL, "dcaptured is given; it needs score_mod");
    assert_gradient_spoilt(c.dtable.dtype = CATTN_BF16, "it must be CATTN_F32");
    assert_gradient_spoilt(c.dtable.shape[0]--, "must have the rank and the shape of");
    assert_gradient_spoilt(c.dtable.stride[0]++, "dcaptured[0].stride[0] is 6; it must be 5");
    assert_gradient_spoilt(c.dtable.data = NULL, "dcaptured[0].data is NULL");
    assert_gradient_spoilt(c.dtable.data = table, "dcaptured[0] overlaps score_mod->captured[0]");
    assert_gradient_spoilt(
        (c.score.captured->dtype = CATTN_I32, c.score.operations[4].operands[1] = 0),
        "a tensor in int32 has no gradient");
}

TEST(without_queries_or_sequences_a_gradient_is_zero) {
    static const float zeros[HEADS][KEYS];
    for (int i = 0; i < 4; i++) {
        prepare(&c);
        int axis = i % 2;
        c.p.q.shape[axis] = c.p.out.shape[axis] = c.g.dq.shape[axis] = c.g.dout.shape[axis] = 0;
        c.p.lse.shape[axis ? 2 : 0] = 0;
        if (axis == 0)
            c.p.k.shape[0] = c.p.v.shape[0] = c.g.dk.shape[0] = c.g.dv.shape[0] = 0;
        memset(dtable, 0xff, sizeof dtable);
        assert_int_equal(cattn_backward(&c.p, &c.g, i < 2 ? NULL : &on_reference), CATTN_OK);
        assert_memory_equal(dtable, zeros, sizeof dtable);
    }
}

TEST(a_wrong_summary_is_named) {
    static _Alignas(16) char summary[32];
    assert_spoilt((c.p.mask_mod = NULL, c.p.mask_mod_summary = summary), "it needs mask_mod");
    assert_spoilt(c.p.mask_mod_summary_bytes = 2,
                  "mask_mod_summary_bytes is 2; for this problem it must be 1");
    assert_spoilt(c.p.mask_mod_summary_bytes = 1, "mask_mod_summary.data is NULL");
    assert_call_spoilt(cattn_plan_mask_mod_summary(&c.p, NULL, NULL), (void)0,
                       "summary_bytes is NULL");
    assert_call_spoilt(cattn_summarize_mask_mod(&c.p, summary, 1, NULL), c.p.mask_mod = NULL,
                       "mask_mod is NULL");
    assert_call_spoilt(cattn_summarize_mask_mod(&c.p, NULL, 1, NULL), (void)0, "summary is NULL");
    assert_call_spoilt(cattn_summarize_mask_mod(&c.p, summary + 1, 1, NULL), (void)0,
                       "aligned to 16");
    static const int32_t lengths[] = {KEYS + 1, 0};
    assert_call_spoilt(cattn_summarize_mask_mod(&c.p, summary, SEQUENCES, NULL),
                       c.p.k_lengths = lengths, "k_lengths[0]");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wrong_operation_is_named),
        cmocka_unit_test(a_wrong_function_is_named),
        cmocka_unit_test(a_wrong_captured_tensor_is_named),
        cmocka_unit_test(a_wrong_gradient_is_named),
        cmocka_unit_test(without_queries_or_sequences_a_gradient_is_zero),
        cmocka_unit_test(a_wrong_summary_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
