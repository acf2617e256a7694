/* A wrong modifier or summary gets an error that names it, and nothing is written. */
#include "small_problem.h"

#include <math.h>

enum { SCORES = SEQUENCES * HEADS * QUERIES * KEYS };

static struct {
    _Alignas(16) uint8_t summary[32];
    uint64_t seed[2];
    float bias[SCORES], dbias[SCORES], slopes[SEQUENCES * HEADS], sinks[HEADS], dsinks[HEADS];
    uint8_t mask[SCORES], blocks[2 * 3];
} extra;

static cattn_attention p;
static cattn_gradients g;

static cattn_tensor at(cattn_tensor like, void *data) {
    like.data = data;
    return like;
}

/* A valid problem with every modifier. */
static void reset(void) {
    p = small_problem();
    memset(&extra, 0, sizeof extra);
    memset(extra.mask, true, sizeof extra.mask);
    memset(extra.blocks, true, sizeof extra.blocks);
    memset(memory.dout, 0, sizeof memory.dout);
    p.mask = cattn_dense(extra.mask, CATTN_BOOL, SEQUENCES, HEADS, QUERIES, KEYS);
    p.bias = cattn_dense(extra.bias, CATTN_F32, SEQUENCES, HEADS, QUERIES, KEYS);
    p.block_mask = cattn_dense(extra.blocks, CATTN_BOOL, 1, 1, 2, 3);
    p.block_queries = p.block_keys = 2;
    p.alibi = cattn_dense(extra.slopes, CATTN_F32, SEQUENCES, HEADS, 1, 1);
    p.sinks = cattn_dense(extra.sinks, CATTN_F32, 1, HEADS, 1, 1);
    p.softcap = 5;
    p.dropout = 0.5;
    p.dropout_seed_at = extra.seed;
    g = (cattn_gradients){.size = sizeof g,
                          .dout = at(p.out, memory.dout),
                          .dq = at(p.q, memory.dq),
                          .dk = at(p.k, memory.dk),
                          .dv = at(p.v, memory.dv),
                          .dbias = at(p.bias, extra.dbias),
                          .dsinks = at(p.sinks, extra.dsinks)};
}

static void expect_invalid(bool in_forward, const char *text) {
    Snapshot before = snapshot();
    if (in_forward)
        assert_refused(cattn_forward(&p, NULL), CATTN_INVALID, text);
    assert_refused(cattn_backward(&p, &g, NULL), CATTN_INVALID, text);
    assert_memory_is(before);
}

/* Both make the changes that follow the text to a valid `p` and `g`. */
#define REFUSES(text, ...) (reset(), __VA_ARGS__, expect_invalid(true, text))
#define BACKWARD_REFUSES(text, ...) (reset(), __VA_ARGS__, expect_invalid(false, text))

TEST(the_unspoiled_problem_is_valid) {
    reset();
    assert_int_equal(cattn_forward(&p, NULL), CATTN_OK);
    assert_int_equal(cattn_backward(&p, &g, NULL), CATTN_OK);
    assert_true(isfinite(memory.out[0]) && memory.dq[0] == 0);
}

TEST(a_wrong_shape_gets_both_shapes) {
    REFUSES("mask has shape [2, 4, 3, 4]; it must broadcast to [2, 4, 3, 5]", p.mask.shape[3] = 4);
    REFUSES("mask has shape [2, 2, 3, 5]", p.mask.shape[1] = KV_HEADS);
    REFUSES("bias has shape [2, 4, 2, 5]; it must broadcast to [2, 4, 3, 5]", p.bias.shape[2] = 2);
    REFUSES("bias has shape [0, 4, 3, 5]", p.bias.shape[0] = 0);
    REFUSES("block_mask has shape [1, 1, 2, 3]; it must broadcast to [2, 4, 2, 2]",
            p.block_keys = 3);
    REFUSES("alibi has shape [2, 2, 1, 1]; it must be [2, 4, 1, 1]", p.alibi.shape[1] = 2);
    REFUSES("sinks has shape [1, 1, 1, 1]; it must be [1, 4, 1, 1]", p.sinks.shape[1] = 1);
}

TEST(a_wrong_dtype_gets_both_shapes) {
    REFUSES(
        "mask is fp32 with shape [2, 4, 3, 5]; for scores of shape [2, 4, 3, 5] it must be bool "
        "(a mask that is added goes in bias)",
        p.mask = p.bias);
    REFUSES("bias is bool with shape [2, 4, 3, 5]", p.bias = p.mask);
    REFUSES("(a boolean mask goes in mask)", p.bias = p.mask);
    BACKWARD_REFUSES("dbias is fp32; it must be bf16", p.bias.dtype = CATTN_BF16);
    REFUSES("block_mask is fp16", p.block_mask.dtype = CATTN_F16);
    REFUSES("alibi is bool", p.alibi.dtype = CATTN_BOOL);
    REFUSES("sinks is bool", p.sinks.dtype = CATTN_BOOL);
    REFUSES("mask.dtype is 0", p.mask.dtype = CATTN_ABSENT);
}

TEST(numbers_are_checked) {
    REFUSES("softcap is -1", p.softcap = -1);
    REFUSES("softcap is inf", p.softcap = INFINITY);
    REFUSES("softcap is nan", p.softcap = NAN);
    REFUSES("softcap is 1e-50", p.softcap = 1e-50);
    REFUSES("dropout is -0.1; it must be from 0 to 1", p.dropout = -0.1);
    REFUSES("dropout is 1.5", p.dropout = 1.5);
    REFUSES("dropout is nan", p.dropout = NAN);
    REFUSES("block_queries is 0", p.block_queries = 0);
    REFUSES("block_keys 1000000001", p.block_keys = CATTN_MAX_TOKENS + 1);
}

TEST(memory_is_checked) {
    REFUSES("mask.data is NULL", p.mask.data = NULL);
    REFUSES("sinks.data is NULL", p.sinks.data = NULL);
    REFUSES("bias.data is", p.bias.data = (char *)extra.bias + 2);
    REFUSES("aligned to 8", p.dropout_offset_at = (void *)((char *)extra.seed + 4));
    BACKWARD_REFUSES("dbias overlaps bias", g.dbias.data = extra.bias);
    BACKWARD_REFUSES("dsinks overlaps", g.dsinks.data = extra.slopes);
    BACKWARD_REFUSES("dbias", g.dbias.stride[0] = 0);
    reset();
    p.bias.data = memory.out;
    assert_refused(cattn_forward(&p, NULL), CATTN_INVALID, "out overlaps bias");
}

TEST(a_gradient_is_like_its_tensor) {
    BACKWARD_REFUSES("dbias is given; it needs bias", p.bias = (cattn_tensor){0});
    BACKWARD_REFUSES("dsinks is given; it needs sinks", p.sinks = (cattn_tensor){0});
    BACKWARD_REFUSES("dbias has shape [2, 4, 3, 5]; it must be [1, 4, 3, 5]", p.bias.shape[0] = 1);
    BACKWARD_REFUSES("dbias is bf16; it must be fp32", g.dbias.dtype = CATTN_BF16);
    BACKWARD_REFUSES("dsinks has shape [1, 2, 1, 1]", g.dsinks.shape[1] = 2);
}

TEST(a_packed_sequence_must_fit_in_the_mask) {
    static const int32_t offsets[] = {0, 4, 10};
    reset();
    p.k.shape[0] = p.v.shape[0] = 1;
    p.k.shape[1] = p.v.shape[1] = SEQUENCES * KEYS;
    p.sequences = SEQUENCES;
    p.k_offsets = offsets;
    Snapshot before = snapshot();
    assert_refused(cattn_forward(&p, NULL), CATTN_INVALID,
                   "k_offsets gives sequence 1 a length of 6; it must be at most 5");
    assert_memory_is(before);
}

TEST(a_given_summary_must_suit_its_tensor) {
    REFUSES("mask_summary_bytes is 7; for this tensor it must be 8", p.mask_summary = extra.summary,
            p.mask_summary_bytes = 7);
    REFUSES("bias_summary_bytes is 0", p.bias_summary = extra.summary);
    REFUSES("bias_summary", p.bias_summary_bytes = 8);
    REFUSES("it must be aligned to 16", p.mask_summary = extra.summary + 8,
            p.mask_summary_bytes = 8);
    REFUSES("mask_summary is given; it needs the tensor", p.mask_summary = extra.summary,
            p.mask_summary_bytes = 8, p.mask = (cattn_tensor){0});
}

TEST(summarizing_checks_its_arguments) {
    reset();
    size_t bytes;
    cattn_tensor no_data = at(p.mask, NULL), no_dtype = p.mask, empty = no_data;
    no_dtype.dtype = 99;
    empty.shape[2] = 0;
    assert_refused(cattn_plan_summary(NULL, NULL, &bytes), CATTN_INVALID, "mask_or_bias is NULL");
    assert_refused(cattn_plan_summary(&p.mask, NULL, NULL), CATTN_INVALID, "summary_bytes is NULL");
    assert_refused(cattn_plan_summary(&no_dtype, NULL, &bytes), CATTN_INVALID,
                   "mask_or_bias.dtype is 99");
    assert_refused(cattn_summarize(&p.mask, NULL, 8, NULL), CATTN_INVALID, "summary is NULL");
    assert_refused(cattn_summarize(&no_data, extra.summary, 8, NULL), CATTN_INVALID,
                   "mask_or_bias.data is NULL");
    assert_refused(cattn_summarize(&p.mask, extra.summary, 9, NULL), CATTN_INVALID,
                   "summary_bytes is 9; for this tensor it must be 8");
    assert_refused(cattn_summarize(&p.mask, extra.summary + 1, 8, NULL), CATTN_INVALID,
                   "aligned to 16");
    assert_refused(cattn_summarize(&p.bias, extra.bias, 8, NULL), CATTN_INVALID,
                   "summary overlaps mask_or_bias");
    assert_memory_equal(extra.summary, (uint8_t[32]){0}, sizeof extra.summary);

    assert_int_equal(cattn_plan_summary(&no_data, NULL, &bytes), CATTN_OK);
    assert_int_equal(bytes, 8);
    assert_int_equal(cattn_plan_summary(&empty, NULL, &bytes), CATTN_OK);
    assert_int_equal(bytes, 0);
    assert_int_equal(cattn_summarize(&empty, NULL, 0, NULL), CATTN_OK);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_unspoiled_problem_is_valid),
        cmocka_unit_test(a_wrong_shape_gets_both_shapes),
        cmocka_unit_test(a_wrong_dtype_gets_both_shapes),
        cmocka_unit_test(numbers_are_checked),
        cmocka_unit_test(memory_is_checked),
        cmocka_unit_test(a_gradient_is_like_its_tensor),
        cmocka_unit_test(a_packed_sequence_must_fit_in_the_mask),
        cmocka_unit_test(a_given_summary_must_suit_its_tensor),
        cmocka_unit_test(summarizing_checks_its_arguments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
