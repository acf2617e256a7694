/* The interface stays as it is, and serves callers whose header is older or newer. The fuzzer also
 * passes every descriptor in older and newer sizes. */
#include "fields.h"
#include "small_problem.h"

/* Each field starts where the last ended, so the order and the types fix every offset. */
static void assert_layout(const Field *field, size_t bytes, size_t expected_bytes) {
    size_t end = 0;
    for (; field->name; end += field++->bytes)
        if (field->offset != end || !field->has_that_type)
            fail_msg("%s is no longer a %s at byte %zu", field->name, field->type, end);
    assert_int_equal(end, bytes);
    assert_int_equal(end, expected_bytes);
}

TEST(structs_have_no_padding_and_keep_their_order) {
    assert_layout(tensor_fields, sizeof(cattn_tensor), 80);
    assert_layout(where_fields, sizeof(cattn_where), 72);
    assert_layout(operation_fields, sizeof(cattn_operation), 48);
    assert_layout(captured_fields, sizeof(cattn_captured), 144);
    assert_layout(function_fields, sizeof(cattn_function), 40);
    assert_layout(attention_fields, sizeof(cattn_attention), 1664);
    assert_layout(gradients_fields, sizeof(cattn_gradients), 592);
    assert_layout(tangents_fields, sizeof(cattn_tangents), 568);
    assert_layout(weights_fields, sizeof(cattn_weights), 176);
    assert_layout(plan_fields, sizeof(cattn_plan), 40);
    assert_layout(new_tokens_fields, sizeof(cattn_new_tokens), 440);
    assert_layout(quantization_fields, sizeof(cattn_quantization), 264);
    assert_layout(parts_fields, sizeof(cattn_parts), 192);
    assert_layout(device_fields, sizeof(cattn_device), 184);
}

static void assert_count_up(const int32_t values[], size_t count) {
    for (size_t i = 0; i < count; i++)
        assert_int_equal(values[i], i);
}
#define assert_from_zero(...) assert_count_up(INTEGERS(__VA_ARGS__), COUNT(INTEGERS(__VA_ARGS__)))

TEST(enumerators_keep_their_values_and_limits_never_fall) {
    assert_from_zero(CATTN_OK, CATTN_INVALID, CATTN_UNSUPPORTED, CATTN_WORKSPACE_TOO_SMALL,
                     CATTN_DEVICE_ERROR, CATTN_OUT_OF_MEMORY);
    assert_from_zero(CATTN_ABSENT, CATTN_F32, CATTN_BF16, CATTN_F16, CATTN_BOOL, CATTN_F8_E4M3,
                     CATTN_Q8_0, CATTN_Q4_0, CATTN_U8, CATTN_I32, CATTN_I64);
    assert_from_zero(0, CATTN_OP_SCORE, CATTN_OP_BATCH, CATTN_OP_HEAD, CATTN_OP_QUERY, CATTN_OP_KEY,
                     CATTN_OP_FLOAT, CATTN_OP_INT, CATTN_OP_BOOL, CATTN_OP_READ, CATTN_OP_SIZE,
                     CATTN_OP_TO_FLOAT, CATTN_OP_TO_INT, CATTN_OP_WHERE, CATTN_OP_ADD, CATTN_OP_SUB,
                     CATTN_OP_MUL, CATTN_OP_MIN, CATTN_OP_MAX, CATTN_OP_NEG, CATTN_OP_ABS,
                     CATTN_OP_LESS, CATTN_OP_LESS_EQUAL, CATTN_OP_EQUAL, CATTN_OP_NOT_EQUAL,
                     CATTN_OP_AND, CATTN_OP_OR, CATTN_OP_XOR, CATTN_OP_NOT, CATTN_OP_FLOOR_DIV,
                     CATTN_OP_MOD, CATTN_OP_SHIFT_LEFT, CATTN_OP_SHIFT_RIGHT, CATTN_OP_DIV,
                     CATTN_OP_POW, CATTN_OP_FLOOR, CATTN_OP_SQRT, CATTN_OP_EXP, CATTN_OP_EXP2,
                     CATTN_OP_LOG, CATTN_OP_LOG2, CATTN_OP_TANH, CATTN_OP_SIN, CATTN_OP_COS);
    assert_from_zero(CATTN_CPU, CATTN_CUDA, CATTN_REFERENCE);
    const int arrays[] = {CATTN_Q_OFFSETS,  CATTN_K_OFFSETS, CATTN_Q_LENGTHS,
                          CATTN_K_LENGTHS,  CATTN_Q_STARTS,  CATTN_K_STARTS,
                          CATTN_PAGE_TABLE, CATTN_SLOTS,     CATTN_POSITIONS};
    for (size_t i = 0; i < COUNT(arrays); i++)
        assert_int_equal(arrays[i], 1 << i);
    assert_in_range(CATTN_MAX_TOKENS, 1000000000, INT32_MAX);
    assert_in_range(CATTN_MAX_DIM, 512, INT32_MAX);
    assert_in_range(CATTN_MAX_CACHE_DIM, 576, INT32_MAX);
    assert_in_range(CATTN_MAX_TREE, 64, INT32_MAX);
    assert_in_range(CATTN_MAX_PARTS, 32, INT32_MAX);
    assert_in_range(CATTN_MAX_OPERATIONS, 256, INT32_MAX);
    assert_in_range(CATTN_MAX_CAPTURED, 8, INT32_MAX);
    assert_int_equal(CATTN_MAX_RANK, 8);
}

#define assert_signature(result, name, ...)                                                        \
    assert_true(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)))

TEST(functions_keep_their_signatures) {
    assert_signature(const char *, cattn_last_error, void);
    assert_signature(const char *, cattn_last_error_field, void);
    assert_signature(const char *, cattn_last_error_template, void);
    assert_signature(const char *, cattn_version, void);
    assert_signature(cattn_tensor, cattn_dense, const void *, cattn_dtype, int64_t, int64_t,
                     int64_t, int64_t);
    assert_signature(size_t, cattn_dtype_bytes, cattn_dtype);
    assert_signature(const char *, cattn_dtype_name, cattn_dtype);
    assert_signature(cattn_status, cattn_convert, void *, cattn_dtype, const void *, cattn_dtype,
                     size_t);
    assert_signature(void, cattn_task, void *, int32_t);
    assert_signature(void, cattn_run_tasks, void *, int32_t, cattn_task *, void *);
    assert_signature(cattn_status, cattn_forward, const cattn_attention *, const cattn_where *);
    assert_signature(cattn_status, cattn_backward, const cattn_attention *, const cattn_gradients *,
                     const cattn_where *);
    assert_signature(cattn_status, cattn_plan_forward, const cattn_attention *, const cattn_where *,
                     cattn_plan *);
    assert_signature(cattn_status, cattn_plan_backward, const cattn_attention *,
                     const cattn_gradients *, const cattn_where *, cattn_plan *);
    assert_signature(cattn_status, cattn_jvp, const cattn_attention *, const cattn_tangents *,
                     const cattn_where *);
    assert_signature(cattn_status, cattn_plan_jvp, const cattn_attention *, const cattn_tangents *,
                     const cattn_where *, cattn_plan *);
    assert_signature(cattn_status, cattn_weigh, const cattn_attention *, const cattn_weights *,
                     const cattn_where *);
    assert_signature(cattn_status, cattn_plan_weigh, const cattn_attention *, const cattn_weights *,
                     const cattn_where *, cattn_plan *);
    assert_signature(cattn_status, cattn_append, const cattn_attention *, const cattn_new_tokens *,
                     const cattn_where *);
    assert_signature(cattn_status, cattn_check_indices, const cattn_attention *,
                     const cattn_new_tokens *, uint64_t);
    assert_signature(cattn_status, cattn_quantize, const cattn_quantization *, const cattn_where *);
    assert_signature(cattn_status, cattn_merge, const cattn_parts *, const cattn_where *);
    assert_signature(cattn_status, cattn_plan_summary, const cattn_tensor *, const cattn_where *,
                     size_t *);
    assert_signature(cattn_status, cattn_summarize, const cattn_tensor *, void *, size_t,
                     const cattn_where *);
    assert_signature(cattn_status, cattn_plan_mask_mod_summary, const cattn_attention *,
                     const cattn_where *, size_t *);
    assert_signature(cattn_status, cattn_summarize_mask_mod, const cattn_attention *, void *,
                     size_t, const cattn_where *);
    assert_signature(cattn_status, cattn_count_devices, cattn_backend, int32_t *);
    assert_signature(cattn_status, cattn_describe_device, const cattn_where *, cattn_device *);
    assert_signature(const char *, cattn_kernel_name, cattn_backend, int32_t);
    assert_signature(cattn_status, cattn_preload, const cattn_where *);
}

TEST(what_lies_past_an_older_struct_is_not_read) {
    Snapshot expected = result_of(small_problem(), NULL);
    cattn_attention older = small_problem();
    older.size = offsetof(cattn_attention, sequences);
    memset((char *)&older + older.size, 0xff, sizeof older - older.size);
    const cattn_where older_where = {.size = offsetof(cattn_where, threads), .threads = -1};
    assert_int_equal(cattn_forward(&older, &older_where), CATTN_OK);
    assert_memory_is(expected);
}

TEST(a_newer_struct_is_accepted_while_its_tail_is_zero) {
    Snapshot expected = result_of(small_problem(), NULL);
    struct {
        cattn_attention known;
        uint8_t tail[16];
    } newer = {.known = small_problem(), .tail[15] = 1};
    newer.known.size = sizeof newer;
    Snapshot before = snapshot();
    assert_refused(cattn_forward(&newer.known, NULL), CATTN_INVALID, "newer library");
    assert_memory_is(before);
    newer.tail[15] = 0;
    assert_int_equal(cattn_forward(&newer.known, NULL), CATTN_OK);
    assert_memory_is(expected);
}

TEST(results_fit_the_callers_struct) {
    cattn_attention problem = small_problem();
    cattn_plan older = {.size = offsetof(cattn_plan, tile_queries), .tile_queries = -7};
    assert_int_equal(cattn_plan_forward(&problem, &on_reference, &older), CATTN_OK);
    assert_int_equal(older.size, offsetof(cattn_plan, tile_queries));
    assert_string_equal(older.kernel, "reference");
    assert_int_equal(older.tile_queries, -7);

    struct {
        cattn_device known;
        int64_t tail;
    } newer = {.known.size = sizeof newer, .tail = -7};
    assert_int_equal(cattn_describe_device(&on_reference, &newer.known), CATTN_OK);
    assert_int_equal(newer.known.size, sizeof newer);
    assert_int_equal(newer.known.processors, 1);
    assert_int_equal(newer.tail, 0);
}

TEST(a_size_that_was_never_set_is_refused) {
    const size_t sizes[] = {0, 4, sizeof(void *), sizeof(cattn_attention) - 1, SIZE_MAX - 7};
    const cattn_attention valid = small_problem();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        assert_refused(cattn_forward(&(cattn_attention){.size = sizes[i]}, NULL), CATTN_INVALID,
                       "problem->size");
        assert_refused(cattn_preload(&(cattn_where){.size = sizes[i]}), CATTN_INVALID,
                       "where->size");
        assert_refused(cattn_plan_forward(&valid, NULL, &(cattn_plan){.size = sizes[i]}),
                       CATTN_INVALID, "plan->size");
    }
    assert_refused(cattn_forward(NULL, NULL), CATTN_INVALID, "problem is NULL");
    assert_refused(cattn_describe_device(NULL, NULL), CATTN_INVALID, "device is NULL");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(structs_have_no_padding_and_keep_their_order),
        cmocka_unit_test(enumerators_keep_their_values_and_limits_never_fall),
        cmocka_unit_test(functions_keep_their_signatures),
        cmocka_unit_test(what_lies_past_an_older_struct_is_not_read),
        cmocka_unit_test(a_newer_struct_is_accepted_while_its_tail_is_zero),
        cmocka_unit_test(results_fit_the_callers_struct),
        cmocka_unit_test(a_size_that_was_never_set_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
