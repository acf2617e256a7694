/* What attention over a cache, and an append, refuse. Each names the argument and writes nothing.
 */
#include "small_problem.h"

#include <math.h>

enum { PAGES = SEQUENCES * KEYS, PAIRS = 2 };

static int32_t table[PAGES], lengths[SEQUENCES];
static float scales[PAGES * KV_HEADS], angles[KEYS * PAIRS];
static const uint8_t truths[SEQUENCES * KEYS * KEYS];

/* The small problem, in pages of one row. */
static cattn_attention paged(void) {
    cattn_attention p = small_problem();
    for (int32_t page = 0; page < PAGES; page++)
        table[page] = page;
    lengths[0] = lengths[1] = KEYS - 1;
    p.k = cattn_dense(memory.k, CATTN_F32, PAGES, 1, KV_HEADS, WIDTH);
    p.v = cattn_dense(memory.v, CATTN_F32, PAGES, 1, KV_HEADS, WIDTH);
    p.k_lengths = lengths;
    p.has_cache = true;
    p.page_table = table;
    p.pages_per_sequence = KEYS;
    return p;
}

static cattn_attention quantised(void) {
    cattn_attention p = paged();
    for (size_t i = 0; i < COUNT(scales); i++)
        scales[i] = 1;
    p.k.dtype = p.v.dtype = CATTN_F8_E4M3;
    p.k_scale = p.v_scale = cattn_dense(scales, CATTN_F32, SEQUENCES, KV_HEADS, 1, 1);
    return p;
}

static cattn_new_tokens new_tokens(void) {
    return (cattn_new_tokens){
        .size = sizeof(cattn_new_tokens),
        .k = cattn_dense(memory.dk, CATTN_F32, SEQUENCES, QUERIES, KV_HEADS, WIDTH),
        .v = cattn_dense(memory.dv, CATTN_F32, SEQUENCES, QUERIES, KV_HEADS, WIDTH),
        .cos = cattn_dense(angles, CATTN_F32, 1, KEYS, 1, PAIRS),
        .sin = cattn_dense(angles, CATTN_F32, 1, KEYS, 1, PAIRS),
        .rotated_q = cattn_dense(memory.dq, CATTN_F32, SEQUENCES, QUERIES, HEADS, WIDTH)};
}

static cattn_tensor booleans(int64_t a, int64_t b, int64_t c, int64_t d) {
    return cattn_dense(truths, CATTN_BOOL, a, b, c, d);
}

/* Makes a problem `p` and tokens `t`, changes them, and makes the call on the reference. */
#define assert_call_refused(call, problem, change, text)                                           \
    do {                                                                                           \
        cattn_attention p = problem();                                                             \
        __attribute__((unused)) cattn_new_tokens t = new_tokens();                                 \
        Snapshot before = snapshot();                                                              \
        assert_refused(((void)(change), call), CATTN_INVALID, text);                               \
        assert_memory_is(before);                                                                  \
    } while (0)
#define assert_forward_refused(...)                                                                \
    assert_call_refused(cattn_forward(&p, &on_reference), __VA_ARGS__)
#define assert_append_refused(...)                                                                 \
    assert_call_refused(cattn_append(&p, &t, &on_reference), __VA_ARGS__)

TEST(the_unchanged_calls_succeed) {
    const cattn_attention problems[] = {paged(), quantised()};
    const cattn_new_tokens tokens = new_tokens();
    for (size_t i = 0; i < COUNT(problems); i++) {
        assert_int_equal(cattn_forward(&problems[i], &on_reference), CATTN_OK);
        assert_int_equal(cattn_append(&problems[i], &tokens, &on_reference), CATTN_OK);
    }
}

TEST(fp8_is_only_for_q_k_and_v) {
    assert_forward_refused(small_problem, p.k.dtype = p.v.dtype = CATTN_F8_E4M3, "k is fp8_e4m3");
    assert_forward_refused(paged, p.q.dtype = CATTN_F8_E4M3, "k is fp32; it must be fp8_e4m3");
    assert_forward_refused(quantised, p.out.dtype = CATTN_F8_E4M3, "out is fp8_e4m3");
    const cattn_tensor one = cattn_dense(truths, CATTN_F8_E4M3, 1, 1, 1, 1);
    assert_forward_refused(small_problem, p.bias = one, "bias is fp8_e4m3");
    assert_forward_refused(small_problem, p.mask = one, "mask is fp8_e4m3");
    assert_forward_refused(quantised, p.alibi = one, "alibi is fp8_e4m3");
    assert_append_refused(quantised, t.k.dtype = CATTN_F8_E4M3, "tokens->k is fp8_e4m3");
    size_t bytes;
    assert_refused(cattn_plan_summary(&one, NULL, &bytes), CATTN_INVALID, "is fp8_e4m3");
}

TEST(some_options_need_a_cache_and_some_exclude_one) {
    const cattn_tensor one = cattn_dense(scales, CATTN_F32, 1, 1, 1, 1);
    assert_forward_refused(small_problem, p.page_table = table, "page_table is given; it needs");
    assert_forward_refused(small_problem, p.pages_per_sequence = 1, "needs has_cache");
    assert_forward_refused(small_problem, p.k_scale = one, "k_scale is given, and k is fp32");
    assert_forward_refused(small_problem, p.v_scale = one, "v_scale is given, and v is fp32");
    assert_forward_refused(small_problem, p.tree_mask = booleans(1, 1, 3, 3), "tree_mask is given");
    assert_forward_refused(small_problem, p.reserved_too[5] = 1, "reserved_too is not zero");
    assert_forward_refused(paged, p.dropout = 0.5, "dropout is given; it cannot");
    assert_forward_refused(paged, (p.sequences = 2, p.k_offsets = table), "k_offsets is given");
    const cattn_gradients gradients = {.size = sizeof gradients};
    assert_call_refused(cattn_backward(&p, &gradients, NULL), paged, NULL, "no backward pass");
}

TEST(a_mask_must_hold_the_longest_sequence_of_a_cache) {
    const cattn_tensor mask = booleans(1, 1, 1, KEYS - 2);
    assert_forward_refused(paged, p.mask = mask,
                           "k_lengths gives sequence 0 a length of 4; it must be at most 3");
    assert_forward_refused(paged, (p.mask = mask, p.k_lengths = NULL), "mask has shape");
    assert_forward_refused(paged, p.mask = booleans(1, 1, QUERIES + 1, 1), "mask has shape");
    assert_forward_refused(
        paged, (p.block_mask = booleans(1, 1, 1, 3), p.block_queries = p.block_keys = 1),
        "k_lengths gives sequence 0");
}

TEST(two_new_tokens_may_not_go_to_one_row) {
    assert_append_refused(paged, t.slots = INTEGERS(0, 7, -1, -1, 7, 2),
                          "slots[4] is 7, like an earlier token's");
    assert_append_refused(paged, table[KEYS + 2] = 3, "page_table[1, 2] is 3, where two new");
    assert_forward_refused(paged, (table[1] = 3, p.new_tokens = &t), "page_table[0, 3] is 3");
    assert_call_refused(cattn_check_indices(&p, &t, CATTN_SLOTS), paged,
                        t.slots = INTEGERS(1, 1, 2, 3, 4, 5), "slots[1] is 1");
    cattn_attention p = paged();
    cattn_new_tokens t = new_tokens();
    table[KEYS] = 0; /* a page that is only read may be shared */
    assert_int_equal(cattn_append(&p, &t, NULL), CATTN_OK);
}

TEST(a_repeated_slot_is_found_among_any_number) {
    enum { MOST = 3000 };
    static int32_t slots[MOST];
    static float cache[MOST], keys[MOST];
    for (int32_t count = 2; count <= MOST; count += count < 520 ? 1 : 124) {
        cattn_attention p = {.size = sizeof p,
                             .k = cattn_dense(cache, CATTN_F32, MOST / 10, 10, 1, 1),
                             .has_cache = true};
        cattn_new_tokens t = {
            .size = sizeof t, .k = cattn_dense(keys, CATTN_F32, 1, count, 1, 1), .slots = slots};
        for (int32_t i = 0; i < count; i++)
            slots[i] = (i * 77 + count) % MOST;
        assert_int_equal(cattn_append(&p, &t, NULL), CATTN_OK);
        slots[count - 1] = slots[random_between(0, count - 2)];
        assert_refused(cattn_append(&p, &t, NULL), CATTN_INVALID, "like an earlier token's");
    }
}

TEST(the_backward_ignores_invariant) {
    cattn_attention p = small_problem();
    cattn_gradients g = {.size = sizeof g, .dout = p.q, .dq = p.q, .dk = p.k, .dv = p.v};
    g.dq.data = memory.dq, g.dk.data = memory.dk, g.dv.data = memory.dv;
    assert_int_equal(cattn_forward(&p, NULL), CATTN_OK);
    assert_int_equal(cattn_backward(&p, &g, NULL), CATTN_OK);
    Snapshot expected = snapshot();
    memset(memory.dq, 0xff, sizeof memory.dq);
    p.invariant = true;
    assert_int_equal(cattn_backward(&p, &g, NULL), CATTN_OK);
    assert_memory_is(expected);
}

TEST(a_cache_is_checked) {
    assert_forward_refused(paged, p.v.dtype = CATTN_BOOL, "v is bool; a cache must be fp32");
    assert_forward_refused(paged, p.k.dtype = CATTN_BOOL, "k is bool");
    assert_forward_refused(paged, p.q.dtype = CATTN_BF16, "k is fp32; a cache must be bf16");
    assert_forward_refused(paged, (p.q.dtype = CATTN_BF16, p.k.dtype = CATTN_F16), "k is fp16");
    assert_forward_refused(paged, p.k.stride[3] = 2, "k has strides");
    assert_forward_refused(paged, p.v.stride[3] = 0, "v has strides");
    assert_forward_refused(paged, p.q.shape[3] = 577, "from 1 to 576");
    assert_forward_refused(paged, p.v.shape[3] = 513, "v has a head dimension of 513");
    assert_forward_refused(paged, (p.page_table = NULL, p.pages_per_sequence = 0),
                           "k has a batch of 10");
    assert_forward_refused(paged, p.page_table = NULL, "it needs a page_table");
    assert_forward_refused(paged, p.pages_per_sequence = 0, "pages_per_sequence is 0");
    assert_forward_refused(paged, p.pages_per_sequence = INT64_MAX, "from 1 to 1000000000");
    assert_forward_refused(paged, p.page_table_stride = -1, "page_table_stride is -1");
    assert_forward_refused(paged, p.page_table_stride = KEYS - 1, "page_table_stride is 4");
    assert_append_refused(paged, p.page_table_stride = 1, "page_table_stride is 1");
    assert_forward_refused(paged, p.page_table = (void *)((char *)table + 2), "aligned to 4");
    assert_forward_refused(paged, p.page_table = (void *)memory.out, "out overlaps page_table");
    assert_forward_refused(paged, p.tree_mask = booleans(1, 1, 65, 65),
                           "65 queries; it must be for 1 to 64");
    assert_forward_refused(paged, p.tree_mask = booleans(1, 1, 3, 4), "must be [1, 1, 3, 3]");
    assert_forward_refused(paged, p.tree_mask = booleans(3, 1, 3, 3), "must be [2, 1, 3, 3]");
    assert_forward_refused(paged, p.tree_mask = p.q, "tree_mask is fp32");
}

TEST(lengths_and_the_pages_in_view_are_checked) {
    assert_forward_refused(paged, lengths[1] = KEYS + 1,
                           "k_lengths[1] is 6; it must be from 0 to 5");
    assert_forward_refused(paged, p.k_starts = INTEGERS(0, KEYS), "k_starts[1] is 5");
    assert_forward_refused(paged, p.q_starts = INTEGERS(-1, 0), "q_starts[0] is -1");
    assert_forward_refused(paged, table[KEYS + 3] = PAGES, "page_table[1, 3] is 10");
    assert_forward_refused(paged, (p.has_window_left = true, table[0] = table[1] = -1),
                           "page_table[0, 1] is -1");
}

TEST(scales_are_checked) {
    assert_forward_refused(quantised, p.k.dtype = p.v.dtype = CATTN_F16, "only fp8_e4m3 takes");
    assert_forward_refused(quantised, p.v_scale.dtype = CATTN_F16, "v_scale is fp16");
    assert_forward_refused(quantised, p.k_scale.shape[1] = HEADS, "must be [2, 2, 1, 1]");
    assert_forward_refused(quantised, p.v_scale.data = NULL, "v_scale.data is NULL");
    const float bad[] = {0, -1, INFINITY, NAN};
    for (size_t i = 0; i < COUNT(bad); i++) {
        assert_forward_refused(quantised, scales[2] = bad[i], "k_scale[1, 0] is");
        assert_append_refused(quantised, (p.k_scale.shape[0] = 1, scales[3] = bad[i]),
                              "v_scale[1, 1] is");
    }
}

/* Its pages have one row each. */
static cattn_attention quantised_in_blocks(void) {
    cattn_attention p = quantised();
    p.cache_scale_block = 1;
    p.k_scale = p.v_scale = cattn_dense(scales, CATTN_F32, PAGES, KV_HEADS, 1, 1);
    return p;
}

TEST(so_are_those_of_blocks) {
    assert_forward_refused(small_problem, p.cache_scale_block = 1, "it needs has_cache");
    assert_forward_refused(quantised_in_blocks, p.cache_scale_block = 3, "cache_scale_block is 3");
    assert_append_refused(quantised_in_blocks, p.cache_scale_block = -1, "cache_scale_block is -1");
    assert_forward_refused(quantised_in_blocks, p.v_scale.shape[2] = 2, "v_scale has shape");
    assert_append_refused(quantised_in_blocks, p.k_scale.shape[0] = SEQUENCES, "k_scale has shape");
    assert_forward_refused(quantised_in_blocks, scales[table[0] * KV_HEADS + 1] = 0, ", 1] is 0");
    assert_forward_refused(paged, p.cache_scale_block = 1,
                           "cache_scale_block is given, and k is fp32");
    assert_append_refused(quantised, t.finds_k_scale = true, "finds_k_scale is set");
    assert_append_refused(quantised_in_blocks, (t.finds_v_scale = true, p.v_scale.shape[1] = 1),
                          "finds_v_scale is set");
    assert_append_refused(quantised_in_blocks, t.finds_k_scale = true, "overlaps");
}

TEST(new_tokens_are_checked) {
    assert_append_refused(small_problem, NULL, "has_cache is not set");
    assert_append_refused(paged, t.size = 0, "tokens->size is 0");
    assert_append_refused(paged, t.reserved[4] = 1, "tokens->reserved");
    assert_append_refused(paged, t.k.shape[2] = 1, "tokens->k has shape");
    assert_append_refused(paged, t.v.shape[1] = 1, "tokens->v has shape");
    assert_append_refused(paged, t.v.dtype = CATTN_F16, "tokens->v is fp16");
    assert_append_refused(paged, t.k.dtype = t.v.dtype = CATTN_F16, "like tokens->k");
    assert_append_refused(paged, p.sequences = 3, "tokens->k has a batch of 2");
    assert_append_refused(paged, (p.page_table = NULL, p.pages_per_sequence = 0), "k has a batch");
    assert_append_refused(paged, t.sin = (cattn_tensor){0}, "sin is absent");
    assert_append_refused(paged, t.cos = t.sin = (cattn_tensor){0}, "cos is absent");
    assert_append_refused(paged, t.cos.dtype = CATTN_F16, "cos is fp16");
    assert_append_refused(paged, t.cos.shape[1] = 0, "at least one of each");
    assert_append_refused(paged, t.sin.shape[3] = 1, "sin has shape");
    assert_append_refused(paged, t.rotary_column = 5, "rotary_column is 5");
    assert_append_refused(paged, t.rotary_column = -1, "rotary_column is -1");
    assert_append_refused(paged, p.q.shape[1] = 2, "q has shape");
    assert_append_refused(paged, t.rotated_q.shape[2] = 2, "rotated_q has shape");
    assert_append_refused(paged, t.rotated_q.data = memory.q + 1, "rotated_q overlaps q");
    assert_append_refused(paged, p.v.data = memory.k + 1, "k overlaps v");
    assert_append_refused(paged, t.v.data = memory.k, "k overlaps tokens->v");
    assert_append_refused(paged, p.k.stride[0] = 0, "k has strides that overlap");
}

TEST(an_append_guesses_no_row_and_no_position) {
    assert_append_refused(paged, p.k_lengths = NULL, "k_lengths and slots are both absent");
    assert_append_refused(paged, (p.k_lengths = NULL, t.positions = INTEGERS(0, 1, 2, 0, 1, 2)),
                          "k_lengths and slots are both absent");
    assert_append_refused(paged, (p.k_lengths = NULL, t.slots = table),
                          "k_lengths and positions are both absent");
}

/* The values are the last columns of the keys. */
static cattn_attention latent(void) {
    cattn_attention p = paged();
    p.v = p.k;
    p.v.data = memory.k + 2;
    p.v.shape[3] = WIDTH - 2;
    return p;
}

TEST(values_are_given_unless_the_keys_hold_them) {
    const cattn_tensor none = {0};
    assert_append_refused(paged, t.v = none, "tokens->v is absent");
    assert_append_refused(latent, t.v.shape[3] = WIDTH - 2, "pass no tokens->v");
    assert_append_refused(latent, (t.v = none, p.v.shape[3]++), "tokens->v is absent");
    assert_append_refused(latent, (t.v = none, p.v.stride[0] *= 2), "tokens->v is absent");
    assert_append_refused(latent, (t.v = none, p.v.dtype = CATTN_F16), "tokens->v is absent");

    cattn_attention p = latent();
    cattn_new_tokens t = new_tokens();
    t.v = none;
    assert_int_equal(cattn_append(&p, &t, &on_reference), CATTN_OK);
    p.v = none;
    assert_int_equal(cattn_append(&p, &t, &on_reference), CATTN_OK);
}

/* The fault is in the last sequence, so a check made on the way would come too late. */
TEST(every_arrival_is_checked_before_any_is_written) {
    assert_append_refused(paged, lengths[1] = KEYS + 1, "k_lengths[1] is 6");
    assert_append_refused(paged, (t.positions = table, table[5] = 0, lengths[1] = 2), "at least 3");
    assert_append_refused(paged, p.k_starts = INTEGERS(0, 2), "at least 5");
    assert_append_refused(paged, p.k_starts = INTEGERS(0, -1), "k_starts[1] is -1");
    assert_append_refused(paged, p.q_lengths = INTEGERS(3, 4), "q_lengths[1] is 4");
    assert_append_refused(paged, table[KEYS + 3] = -1, "page_table[1, 3] is -1");
    assert_append_refused(paged, t.slots = INTEGERS(0, 1, 2, 3, 4, PAGES), "slots[5] is 10");
    assert_append_refused(paged, t.slots = INTEGERS(0, 1, 2, 3, 4, -2), "slots[5] is -2");
    assert_append_refused(paged, t.positions = INTEGERS(0, 1, 2, 3, 4, 5), "at position 5");
    assert_append_refused(paged, (t.cos.shape[1] = t.sin.shape[1] = 4, lengths[1] = KEYS),
                          "k_lengths puts new token 2 of sequence 1 at position 4");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_unchanged_calls_succeed),
        cmocka_unit_test(fp8_is_only_for_q_k_and_v),
        cmocka_unit_test(some_options_need_a_cache_and_some_exclude_one),
        cmocka_unit_test(a_mask_must_hold_the_longest_sequence_of_a_cache),
        cmocka_unit_test(two_new_tokens_may_not_go_to_one_row),
        cmocka_unit_test(a_repeated_slot_is_found_among_any_number),
        cmocka_unit_test(the_backward_ignores_invariant),
        cmocka_unit_test(a_cache_is_checked),
        cmocka_unit_test(lengths_and_the_pages_in_view_are_checked),
        cmocka_unit_test(scales_are_checked),
        cmocka_unit_test(so_are_those_of_blocks),
        cmocka_unit_test(new_tokens_are_checked),
        cmocka_unit_test(an_append_guesses_no_row_and_no_position),
        cmocka_unit_test(values_are_given_unless_the_keys_hold_them),
        cmocka_unit_test(every_arrival_is_checked_before_any_is_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
