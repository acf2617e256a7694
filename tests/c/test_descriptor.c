/* A wrong descriptor gets an error that names the argument, and nothing is written. */
#include "cpu/levels.h"
#include "small_problem.h"

#include <math.h>
#include <pthread.h>

static cattn_attention p;
static cattn_where where;

static void reset(void) {
    p = small_problem();
    where = (cattn_where){.size = sizeof where};
}

static void expect_invalid(const char *text) {
    Snapshot before = snapshot();
    assert_refused(cattn_forward(&p, &where), CATTN_INVALID, text);
    assert_memory_is(before);
}

/* Makes the changes that follow the text to a valid `p` and `where`. */
#define REFUSES(text, ...) (reset(), __VA_ARGS__, expect_invalid(text))

TEST(the_unspoiled_problem_is_valid) {
    reset();
    assert_int_equal(cattn_forward(&p, &where), CATTN_OK);
    assert_true(isfinite(memory.out[0]) && isfinite(memory.lse[0]));
}

TEST(each_tensor_is_checked) {
    const char *names[] = {"q", "k", "v", "out", "lse"};
    cattn_tensor *tensors[] = {&p.q, &p.k, &p.v, &p.out, &p.lse};
    for (size_t i = 0; i < COUNT(names); i++) {
        cattn_tensor *t = tensors[i];
#define NAMES_IT(text, change)                                                                     \
    (REFUSES(text, change),                                                                        \
     assert_ptr_equal(strstr(cattn_last_error(), names[i]), cattn_last_error()))
        NAMES_IT(".dtype is 99", t->dtype = 99);
        NAMES_IT(".dtype is 0", t->dtype = CATTN_ABSENT);
        NAMES_IT(".reserved is 1", t->reserved = 1);
        NAMES_IT(".data is NULL", t->data = NULL);
        NAMES_IT("aligned", t->data = (char *)t->data + 2);
        NAMES_IT("from 0 to 1000000000", t->shape[1] = -1);
        NAMES_IT("from 0 to 1000000000", t->shape[1] = CATTN_MAX_TOKENS + 1);
        NAMES_IT("2^48", t->stride[1] = INT64_MAX);
        NAMES_IT("2^48", t->stride[1] = INT64_MIN);
    }
}

TEST(shapes_must_agree) {
    REFUSES("q has a head dimension of 0", p.q.shape[3] = 0);
    REFUSES("q has a head dimension of 577", p.q.shape[3] = CATTN_MAX_CACHE_DIM + 1);
    REFUSES("v has a head dimension of 513", p.v.shape[3] = CATTN_MAX_DIM + 1);
    REFUSES("k has shape [2, 5, 2, 7]; it must be [2, 5, 2, 8]", p.k.shape[3] = 7);
    REFUSES("v has shape [2, 4, 2, 8]", p.v.shape[1] = 4);
    REFUSES("k has 3 heads", p.k.shape[2] = p.v.shape[2] = 3);
    REFUSES("k has 0 heads", p.k.shape[2] = p.v.shape[2] = 0);
    REFUSES("k has a batch of 1", p.k.shape[0] = p.v.shape[0] = 1);
    REFUSES("out has shape [2, 3, 4, 8]; it must be [2, 3, 4, 6]", p.v.shape[3] = 6);
    REFUSES("lse has shape [2, 3, 4, 1]", p.lse.shape[1] = QUERIES, p.lse.shape[2] = HEADS);
}

TEST(dtypes_must_agree) {
    REFUSES("k is fp32; it must be bf16, like q", p.q.dtype = CATTN_BF16);
    REFUSES("k is fp16; it must be bf16, like q", p.q.dtype = CATTN_BF16, p.k.dtype = CATTN_F16);
    REFUSES("v is fp32; it must be bf16, like k", p.k.dtype = CATTN_BF16);
    REFUSES("v is fp16; it must be fp32", p.v.dtype = CATTN_F16);
    REFUSES("out is bf16; it must be fp32", p.out.dtype = CATTN_BF16);
    REFUSES("lse is fp16; it must be fp32", p.lse.dtype = CATTN_F16);
}

TEST(options_are_checked) {
    REFUSES("scale is nan", p.scale = NAN);
    REFUSES("scale is -inf", p.scale = -INFINITY);
    REFUSES("scale is 1e+39", p.scale = 1e39);
    REFUSES("query_position is -1000000001", p.query_position = -CATTN_MAX_TOKENS - 1);
    REFUSES("window_left is -1", p.window_left = -1);
    REFUSES("window_right is -2", p.window_right = -2);
    REFUSES("chunk is -3", p.chunk = -3);
    REFUSES("reserved", p.reserved[1] = 1);
    REFUSES("sequences is not set", p.q_offsets = INTEGERS(0, 1), p.sequences = 0);
}

static void pack_queries(const int32_t *offsets) {
    p.q.shape[0] = p.out.shape[0] = p.lse.shape[0] = 1;
    p.sequences = SEQUENCES;
    p.q_offsets = offsets;
}

TEST(sequences_are_checked) {
    REFUSES("sequences is -1", p.sequences = -1);
    REFUSES("q has a batch of 2; it must be 3", p.sequences = 3);
    REFUSES("with k_offsets it must be 1", p.sequences = 2, p.k_offsets = INTEGERS(0, 1, 2));
    REFUSES("aligned to 4", p.k_lengths = (const void *)((const char *)INTEGERS(0, 0, 0) + 1));
    REFUSES("q_offsets[0] is -1", pack_queries(INTEGERS(-1, 1, 2)));
    REFUSES("q_offsets[2] is 1", pack_queries(INTEGERS(0, 2, 1)));
    REFUSES("q_offsets[2] is 4", pack_queries(INTEGERS(0, 2, 4)));
    REFUSES("q_lengths[1] is 2", pack_queries(INTEGERS(0, 2, 3)), p.q_lengths = INTEGERS(2, 2));
    REFUSES("k_lengths[0] is -1", p.k_lengths = INTEGERS(-1, 0));
    REFUSES("k_lengths[1] is 6", p.k_lengths = INTEGERS(5, 6));
}

TEST(outputs_need_their_own_memory) {
    REFUSES("out overlaps q", p.out.data = memory.q);
    REFUSES("out overlaps k", p.out.data = memory.out + 1);
    REFUSES("out overlaps lse", p.lse.data = memory.out);
    REFUSES("lse overlaps v", p.lse.data = memory.v);
    REFUSES("out overlaps k_lengths", p.k_lengths = (const void *)memory.out);
    REFUSES("out overlaps q_offsets", pack_queries((const int32_t *)memory.out - SEQUENCES));
    REFUSES("out has strides that overlap", p.out.stride[2] = 0);
    REFUSES("lse has strides that overlap", p.lse.stride[1] = 2);
}

TEST(where_is_checked) {
    REFUSES("where->backend is 7", where.backend = 7);
    REFUSES("where->threads is -1", where.threads = -1);
    REFUSES("where->device is 1", where.device = 1);
    REFUSES("where->stream", where.stream = &where);
}

TEST(queries_about_the_library_are_checked) {
    int32_t count = 1;
    assert_refused(cattn_count_devices(CATTN_CPU, NULL), CATTN_INVALID, "count is NULL");
    assert_refused(cattn_count_devices((cattn_backend)3, &count), CATTN_INVALID, "backend is 3");
    assert_int_equal(count, 0);
    assert_null(cattn_kernel_name(CATTN_CPU, -1));
    assert_null(cattn_kernel_name((cattn_backend)3, 0));
}

static void expect_data(const char *field, const char *template) {
    assert_string_equal(cattn_last_error_field(), field);
    assert_string_equal(cattn_last_error_template(), template);
}

TEST(an_error_names_its_fields_as_data) {
    REFUSES("k has shape [2, 5, 2, 7]; it must be [2, 5, 2, 8], with q's head", p.k.shape[3] = 7);
    expect_data("k",
                "{k} has shape [2, 5, 2, 7]; it must be [2, 5, 2, 8], with {q}'s head dimension");
    REFUSES("out overlaps q;", p.out.data = memory.q);
    expect_data("out", "{out} overlaps {q}; it needs memory of its own");
    REFUSES("where->threads", where.threads = -1);
    expect_data("where->threads", "{where->threads} is -1; it must not be negative");
    REFUSES("k_lengths[1] is 6", p.k_lengths = INTEGERS(5, 6));
    assert_string_equal(cattn_last_error_field(), "k_lengths");
    assert_non_null(strstr(cattn_last_error_template(), "{k_lengths}[1] is 6"));
}

TEST(an_index_is_no_part_of_a_field) {
    reset();
    cattn_tensor part = p.out;
    part.reserved = 1;
    cattn_parts parts = {
        .size = sizeof parts, .count = 1, .outs = &part, .lses = &p.lse, .out = p.out};
    assert_refused(cattn_merge(&parts, NULL), CATTN_INVALID, "outs[0].reserved is 1");
    expect_data("outs", "{outs}[0].reserved is 1; it must be 0");
}

TEST(braces_from_outside_name_no_field) {
    const Level *level;
    REFUSES("chunk is -3", p.chunk = -3);
    assert_refused(cattn_choose_cpu_level("{q}}", 1, &level), CATTN_INVALID, "is \"{q}}\";");
    assert_null(cattn_last_error_field());
    assert_non_null(strstr(cattn_last_error_template(), "is \"{{q}}}}\";"));
}

static void *fail_otherwise(void *unused) {
    cattn_count_devices(CATTN_CPU, NULL);
    return unused;
}

TEST(each_thread_has_its_own_error) {
    REFUSES("chunk is -3", p.chunk = -3);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, fail_otherwise, NULL), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    assert_non_null(strstr(cattn_last_error(), "chunk is -3"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_unspoiled_problem_is_valid),
        cmocka_unit_test(each_tensor_is_checked),
        cmocka_unit_test(shapes_must_agree),
        cmocka_unit_test(dtypes_must_agree),
        cmocka_unit_test(options_are_checked),
        cmocka_unit_test(sequences_are_checked),
        cmocka_unit_test(outputs_need_their_own_memory),
        cmocka_unit_test(where_is_checked),
        cmocka_unit_test(queries_about_the_library_are_checked),
        cmocka_unit_test(an_error_names_its_fields_as_data),
        cmocka_unit_test(an_index_is_no_part_of_a_field),
        cmocka_unit_test(braces_from_outside_name_no_field),
        cmocka_unit_test(each_thread_has_its_own_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
