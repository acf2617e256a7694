/* What attention with FP8 queries, and quantising, refuse. Each names the argument and writes
 * nothing. */
#include "small_problem.h"

#include <math.h>

enum { BLOCK = 2, QUERY_BLOCKS = 2, KEY_BLOCKS = 3 };

static float q_scales[SEQUENCES][HEADS][QUERY_BLOCKS], k_scales[SEQUENCES][KV_HEADS][KEY_BLOCKS];
static cattn_attention p;
static cattn_gradients g = {.size = sizeof g};
static cattn_quantization z;

/* The small problem with its bytes read as FP8, and the quantising of its q. */
static void reset(void) {
    p = small_problem();
    z = (cattn_quantization){
        .size = sizeof z,
        .input = p.q,
        .out = cattn_dense(memory.dq, CATTN_F8_E4M3, SEQUENCES, QUERIES, HEADS, WIDTH),
        .scale = cattn_dense(memory.dlse, CATTN_F32, SEQUENCES, HEADS, QUERY_BLOCKS, 1),
        .scale_block = BLOCK};
    memset(q_scales, 0, sizeof q_scales);
    memset(k_scales, 0, sizeof k_scales);
    p.q.dtype = p.k.dtype = p.v.dtype = CATTN_F8_E4M3;
    p.q_scale = cattn_dense(q_scales, CATTN_F32, SEQUENCES, HEADS, QUERY_BLOCKS, 1);
    p.k_scale = cattn_dense(k_scales, CATTN_F32, SEQUENCES, KV_HEADS, KEY_BLOCKS, 1);
    p.scale_block = BLOCK;
}

#define REFUSES(call, status, text, ...)                                                           \
    do {                                                                                           \
        reset();                                                                                   \
        __VA_ARGS__;                                                                               \
        Snapshot before = snapshot();                                                              \
        assert_refused(call, status, text);                                                        \
        assert_memory_is(before);                                                                  \
    } while (0)
#define FORWARD_REFUSES(...) REFUSES(cattn_forward(&p, NULL), CATTN_INVALID, __VA_ARGS__)
#define QUANTIZE_REFUSES(...) REFUSES(cattn_quantize(&z, NULL), CATTN_INVALID, __VA_ARGS__)

TEST(the_unchanged_calls_succeed) {
    reset();
    assert_int_equal(cattn_forward(&p, NULL), CATTN_OK);
    assert_int_equal(cattn_quantize(&z, NULL), CATTN_OK);
}

TEST(the_scales_of_attention_are_checked) {
    FORWARD_REFUSES("scale_block is 3", p.scale_block = 3);
    FORWARD_REFUSES("scale_block is -2", p.scale_block = -2);
    FORWARD_REFUSES("scale_block is 2147483648", p.scale_block = 1LL << 31);
    FORWARD_REFUSES("q_scale has shape [2, 4, 2, 1]; it must be [2, 4, 3, 1]", p.scale_block = 0);
    FORWARD_REFUSES("k_scale has shape", p.k_scale = p.q_scale);
    FORWARD_REFUSES("q_scale is bf16", p.q_scale.dtype = CATTN_BF16);
    FORWARD_REFUSES("q is fp32; only fp8_e4m3", p.q.dtype = p.k.dtype = p.v.dtype = CATTN_F32);
    FORWARD_REFUSES("q_scale.data is NULL", p.q_scale.data = NULL);
    FORWARD_REFUSES("out overlaps q_scale", p.q_scale.data = memory.out);
    FORWARD_REFUSES("out overlaps k_scale", p.k_scale.data = memory.out);
    FORWARD_REFUSES("lse overlaps v_scale", p.v_scale = p.k_scale, p.v_scale.data = memory.lse);
}

TEST(a_scale_is_checked_if_a_token_uses_it) {
    FORWARD_REFUSES("q_scale[0, 0, 0] is -1", q_scales[0][0][0] = -1);
    FORWARD_REFUSES("q_scale[1, 3, 1] is inf", q_scales[1][3][1] = INFINITY);
    FORWARD_REFUSES("q_scale[1, 2, 0] is -1", q_scales[1][2][0] = -1, p.q_scale.shape[2] = 1);
    FORWARD_REFUSES("k_scale[1, 0, 1] is nan", k_scales[1][0][1] = NAN,
                    p.k_lengths = INTEGERS(0, BLOCK + 1));
    reset();
    k_scales[0][0][0] = k_scales[1][0][0] = k_scales[1][0][2] = NAN;
    p.k_starts = INTEGERS(0, BLOCK);
    p.k_lengths = INTEGERS(0, 2 * BLOCK);
    assert_int_equal(cattn_forward(&p, NULL), CATTN_OK);
}

TEST(so_are_those_of_a_single_block) {
    reset();
    p.k_scale.shape[2] = 1;
    k_scales[0][0][0] = NAN;
    p.k_lengths = INTEGERS(0, 1);
    assert_int_equal(cattn_forward(&p, NULL), CATTN_OK);
}

TEST(the_wide_dtype_is_checked) {
    FORWARD_REFUSES("wide_dtype is 1", p.wide_dtype = CATTN_F32);
    FORWARD_REFUSES("out is bf16; it must be fp16, like wide_dtype", p.wide_dtype = CATTN_F16,
                    p.out.dtype = CATTN_BF16);
    FORWARD_REFUSES("out is bool", p.out.dtype = CATTN_BOOL);
    FORWARD_REFUSES("wide_dtype is given", p = small_problem(), p.wide_dtype = CATTN_BF16);
}

TEST(fp8_has_no_backward_pass_and_no_invariant_mode) {
    REFUSES(cattn_backward(&p, &g, NULL), CATTN_UNSUPPORTED, "q is fp8_e4m3", (void)0);
    REFUSES(cattn_forward(&p, NULL), CATTN_UNSUPPORTED, "invariant is set", p.invariant = true);
}

TEST(quantising_is_checked) {
    QUANTIZE_REFUSES("quantization->size", z.size = 0);
    QUANTIZE_REFUSES("quantization->reserved", z.reserved[6] = 1);
    QUANTIZE_REFUSES("scale_block is 6", z.scale_block = 6);
    QUANTIZE_REFUSES("input is fp8_e4m3", z.input.dtype = CATTN_F8_E4M3);
    QUANTIZE_REFUSES("head dimension of 577", z.input.shape[3] = CATTN_MAX_CACHE_DIM + 1);
    QUANTIZE_REFUSES("to rotate it must be even", z.rotate = true, z.input.shape[3]--);
    QUANTIZE_REFUSES("out is bf16", z.out.dtype = CATTN_BF16);
    QUANTIZE_REFUSES("out has shape", z.out.shape[1]--);
    QUANTIZE_REFUSES("scale is fp16", z.scale.dtype = CATTN_F16);
    QUANTIZE_REFUSES("scale has shape", z.scale.shape[2]--);
    QUANTIZE_REFUSES("out overlaps input", z.out.data = memory.q);
    QUANTIZE_REFUSES("scale overlaps input", z.scale.data = memory.q);
    QUANTIZE_REFUSES("out overlaps scale", z.scale.data = memory.dq);
    QUANTIZE_REFUSES("scale has strides that overlap", z.scale.stride[1] = 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_unchanged_calls_succeed),
        cmocka_unit_test(the_scales_of_attention_are_checked),
        cmocka_unit_test(a_scale_is_checked_if_a_token_uses_it),
        cmocka_unit_test(so_are_those_of_a_single_block),
        cmocka_unit_test(the_wide_dtype_is_checked),
        cmocka_unit_test(fp8_has_no_backward_pass_and_no_invariant_mode),
        cmocka_unit_test(quantising_is_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
