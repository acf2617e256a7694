/* The bytes of q8_0 and q4_0, and what is refused of them. test_cpu_cache.c and test_cpu_append.c
 * have the kernels. */
#include "harness.h"

#include <math.h>

enum { BLOCK = CATTN_QUANT_BLOCK, Q8_BYTES = 34, Q4_BYTES = 18 };

static void quantize(void *to, cattn_dtype dtype, const float from[BLOCK]) {
    assert_int_equal(cattn_convert(to, dtype, from, CATTN_F32, BLOCK), CATTN_OK);
}

static void dequantize(float to[BLOCK], const void *from, cattn_dtype dtype) {
    assert_int_equal(cattn_convert(to, CATTN_F32, from, dtype, BLOCK), CATTN_OK);
}

TEST(q8_0_rounds_halves_away_from_zero) {
    const float x[BLOCK] = {1, -254, 3, -3, 0.99999994F, 5, [31] = 254};
    const float expected[BLOCK] = {2, -254, 4, -4, 0, 6, [31] = 254};
    const uint8_t bytes[Q8_BYTES] = {0x00, 0x40, 1, 0x81, 2, 0xfe, 0, 3, [33] = 0x7f};
    _Alignas(2) uint8_t block[Q8_BYTES];
    float back[BLOCK];
    quantize(block, CATTN_Q8_0, x);
    assert_memory_equal(block, bytes, sizeof bytes);
    dequantize(back, block, CATTN_Q8_0);
    assert_memory_equal(back, expected, sizeof back);
}

TEST(q4_0_maps_its_first_peak_to_minus_eight) {
    const float x[BLOCK] = {4, -4, 0.25F, -0.25F, [16] = 1, [31] = -1};
    const float expected[BLOCK] = {4, -3.5F, 0, -0.5F, [16] = 1, [31] = -1};
    const uint8_t bytes[Q4_BYTES] = {0x00, 0xb8, 0x60, 0x8f, 0x88, 0x89, 0x88, 0x88, 0x88,
                                     0x88, 0x88, 0x88, 0x88, 0x88, 0x88, 0x88, 0x88, 0xa8};
    _Alignas(2) uint8_t block[Q4_BYTES];
    float back[BLOCK];
    quantize(block, CATTN_Q4_0, x);
    assert_memory_equal(block, bytes, sizeof bytes);
    dequantize(back, block, CATTN_Q4_0);
    for (int i = 0; i < BLOCK; i++)
        assert_true(back[i] == expected[i]);
}

TEST(a_block_that_cannot_be_held_is_nan_and_a_tiny_one_zero) {
    const float peaks[] = {NAN, INFINITY, -INFINITY, 1e7F, 0, 1e-40F, -1e-37F, 1e-9F};
    for (cattn_dtype dtype = CATTN_Q8_0; dtype <= CATTN_Q4_0; dtype++) {
        for (size_t i = 0; i < COUNT(peaks); i++) {
            _Alignas(2) uint8_t block[Q8_BYTES];
            float x[BLOCK] = {[7] = peaks[i]};
            quantize(block, dtype, x);
            dequantize(x, block, dtype);
            for (int j = 0; j < BLOCK; j++)
                assert_true(i < 4 ? isnan(x[j]) : x[j] == 0);
        }
    }
}

TEST(conversions_take_whole_aligned_blocks) {
    uint16_t blocks[Q8_BYTES] = {0};
    float x[2 * BLOCK] = {0};
    assert_int_equal(cattn_dtype_bytes(CATTN_Q8_0), Q8_BYTES);
    assert_int_equal(cattn_dtype_bytes(CATTN_Q4_0), Q4_BYTES);
    assert_refused(cattn_convert(blocks, CATTN_Q8_0, x, CATTN_F32, 33), CATTN_INVALID,
                   "count is 33; with q8_0");
    assert_refused(cattn_convert(x, CATTN_F32, blocks, CATTN_Q4_0, 16), CATTN_INVALID,
                   "count is 16; with q4_0");
    assert_refused(cattn_convert(x, CATTN_F32, (char *)blocks + 1, CATTN_Q4_0, BLOCK),
                   CATTN_INVALID, "aligned");
}

/* ---- Descriptors ----------------------------------------------------------------------------- */

enum { KEYS = 4, WIDTH = 2 * BLOCK, K_BYTES = KEYS * 2 * Q8_BYTES, V_BYTES = KEYS * 2 * Q4_BYTES };

static struct {
    _Alignas(4) char k[K_BYTES], v[V_BYTES];
    float out[WIDTH], q[WIDTH];
} memory;
static const int32_t lengths[] = {KEYS};

static cattn_attention problem(void) {
    return (cattn_attention){.size = sizeof(cattn_attention),
                             .q = cattn_dense(memory.q, CATTN_F32, 1, 1, 1, WIDTH),
                             .k = cattn_dense(memory.k, CATTN_Q8_0, 1, KEYS, 1, WIDTH),
                             .v = cattn_dense(memory.v, CATTN_Q4_0, 1, KEYS, 1, WIDTH),
                             .out = cattn_dense(memory.out, CATTN_F32, 1, 1, 1, WIDTH),
                             .k_lengths = lengths,
                             .has_cache = true};
}

static cattn_new_tokens new_token(void) {
    return (cattn_new_tokens){.size = sizeof(cattn_new_tokens), .k = problem().q, .v = problem().q};
}

/* Makes the change to the problem `p` and the tokens `t`, and then the call. */
#define AFTER(change, expectation)                                                                 \
    do {                                                                                           \
        cattn_attention p = problem();                                                             \
        __attribute__((unused)) cattn_new_tokens t = new_token();                                  \
        change;                                                                                    \
        expectation;                                                                               \
    } while (0)
#define REFUSES(change, text)                                                                      \
    AFTER(change, assert_refused(cattn_forward(&p, NULL), CATTN_INVALID, text))
#define APPEND_REFUSES(change, text)                                                               \
    AFTER(change, assert_refused(cattn_append(&p, &t, NULL), CATTN_INVALID, text))
#define APPENDS(change) AFTER(change, assert_int_equal(cattn_append(&p, &t, NULL), CATTN_OK))

TEST(views_are_of_whole_blocks_and_only_of_a_cache) {
    REFUSES(p.k.shape[3] = 48, "k is q8_0 with rows of 48");
    REFUSES(p.v.stride[1] = 2 * Q4_BYTES, "v is q4_0 with strides");
    REFUSES(p.k.stride[3] = 2, "k is q8_0 with strides");
    REFUSES(p.k.data = memory.k + 1, "aligned to one q8_0 block's fp16 scale");
    REFUSES(p.has_cache = false, "k is q8_0; that needs has_cache");
    REFUSES(p.q.dtype = CATTN_Q8_0, "q is q8_0");
    REFUSES(p.out.dtype = CATTN_Q8_0, "out is q8_0");
    REFUSES(p.bias = p.q; p.bias.dtype = CATTN_Q4_0, "bias is q4_0");
    REFUSES(p.k_scale = cattn_dense(memory.q, CATTN_F32, 1, 1, 1, 1), "k is q8_0");
    REFUSES(p.q.dtype = p.k.dtype = CATTN_F8_E4M3, "v is q4_0; it must be fp8_e4m3");
    REFUSES(p.q.dtype = CATTN_BF16; p.v.dtype = CATTN_F16, "v is fp16; a cache must be bf16");
    APPEND_REFUSES(t.k = p.k, "tokens->k is q8_0");
    size_t bytes;
    AFTER((void)0,
          assert_refused(cattn_plan_summary(&p.k, NULL, &bytes), CATTN_INVALID, "is q8_0"));
}

TEST(a_gpu_refuses_them_by_name) {
    const cattn_where gpu = {.size = sizeof gpu, .backend = CATTN_CUDA};
    cattn_plan plan = {.size = sizeof plan};
    AFTER((void)0,
          assert_refused(cattn_forward(&p, &gpu), CATTN_UNSUPPORTED, "k is q8_0; only a CPU"));
    AFTER(p.k.dtype = CATTN_F32,
          assert_refused(cattn_plan_forward(&p, &gpu, &plan), CATTN_UNSUPPORTED, "v is q4_0"));
    AFTER((void)0, assert_refused(cattn_append(&p, &t, &gpu), CATTN_UNSUPPORTED, "k is q8_0"));
    AFTER(p.k.dtype = CATTN_F32;
          p.v.dtype = CATTN_F16,
          assert_refused(cattn_forward(&p, &gpu), CATTN_INVALID, "like k, on a GPU"));
}

TEST(overlaps_are_found_to_the_byte) {
    APPENDS((void)0);
    APPEND_REFUSES(p.v.data = memory.v - 2, "k overlaps v");
    REFUSES(p.out.data = memory.v + V_BYTES - 4, "out overlaps v");
    APPEND_REFUSES(p.k.stride[1] = BLOCK, "k has strides that overlap");
    APPENDS(p.k.data = memory.k + K_BYTES - 2 * Q8_BYTES; p.k.stride[1] = -WIDTH);
    APPEND_REFUSES(p.k.data = memory.v + 2 - 2 * Q8_BYTES; p.k.stride[1] = -WIDTH, "k overlaps v");

    /* Keys and values may take turns, a block each. */
    cattn_attention turns = problem();
    turns.k.shape[3] = BLOCK;
    turns.v = turns.k;
    turns.v.data = memory.k + Q8_BYTES;
    APPENDS(p = turns; t.k.shape[3] = t.v.shape[3] = BLOCK);
    APPEND_REFUSES(p = turns; t.k.shape[3] = t.v.shape[3] = BLOCK;
                   p.v.data = memory.k + Q8_BYTES + 2, "k overlaps v");
}

TEST(latent_values_begin_at_one_of_the_keys_blocks) {
    cattn_attention latent = problem();
    latent.v = latent.k;
    latent.v.shape[3] = BLOCK;
    APPENDS(p = latent; t.v = (cattn_tensor){0}; p.v.data = memory.k + Q8_BYTES);
    APPEND_REFUSES(p = latent; t.v = (cattn_tensor){0};
                   p.v.data = memory.k + 2, "tokens->v is absent");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(q8_0_rounds_halves_away_from_zero),
        cmocka_unit_test(q4_0_maps_its_first_peak_to_minus_eight),
        cmocka_unit_test(a_block_that_cannot_be_held_is_nan_and_a_tiny_one_zero),
        cmocka_unit_test(conversions_take_whole_aligned_blocks),
        cmocka_unit_test(views_are_of_whole_blocks_and_only_of_a_cache),
        cmocka_unit_test(a_gpu_refuses_them_by_name),
        cmocka_unit_test(overlaps_are_found_to_the_byte),
        cmocka_unit_test(latent_values_begin_at_one_of_the_keys_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
