/* The public structs keep their layout, and serve callers whose header is older or newer. */
#include "small_problem.h"

/* Lists a struct's fields in order. Each must start where the last ended, so there is no padding.
 */
#define FIELD(name)                                                                                \
    (assert_int_equal((char *)&value.name - (char *)&value, end),                                  \
     end += sizeof(__typeof__(value.name)[1]))
#define LAYOUT(type, bytes, ...)                                                                   \
    do {                                                                                           \
        type value;                                                                                \
        size_t end = 0;                                                                            \
        __VA_ARGS__;                                                                               \
        assert_int_equal(end, sizeof value);                                                       \
        assert_int_equal(end, bytes);                                                              \
    } while (0)

TEST(structs_have_no_padding_and_keep_their_order) {
    LAYOUT(cattn_tensor, 80, FIELD(data), FIELD(dtype), FIELD(reserved), FIELD(shape),
           FIELD(stride));
    LAYOUT(cattn_where, 72, FIELD(size), FIELD(backend), FIELD(device), FIELD(stream),
           FIELD(workspace), FIELD(workspace_bytes), FIELD(run_tasks), FIELD(run_tasks_context),
           FIELD(threads), FIELD(spare_multiprocessors));
    LAYOUT(cattn_gradients, 576, FIELD(size), FIELD(dout), FIELD(dlse), FIELD(dq), FIELD(dk),
           FIELD(dv), FIELD(deterministic), FIELD(reserved), FIELD(dbias), FIELD(dsinks));
    LAYOUT(cattn_attention, 1280, FIELD(size), FIELD(q), FIELD(k), FIELD(v), FIELD(out), FIELD(lse),
           FIELD(sequences), FIELD(q_offsets), FIELD(k_offsets), FIELD(q_lengths), FIELD(k_lengths),
           FIELD(scale), FIELD(query_position), FIELD(window_left), FIELD(window_right),
           FIELD(chunk), FIELD(causal), FIELD(has_sequences), FIELD(has_scale),
           FIELD(has_query_position), FIELD(has_window_left), FIELD(has_window_right),
           FIELD(reserved), FIELD(mask), FIELD(bias), FIELD(mask_summary),
           FIELD(mask_summary_bytes), FIELD(bias_summary), FIELD(bias_summary_bytes),
           FIELD(block_mask), FIELD(block_queries), FIELD(block_keys), FIELD(softcap), FIELD(alibi),
           FIELD(sinks), FIELD(dropout), FIELD(dropout_seed), FIELD(dropout_offset),
           FIELD(dropout_seed_at), FIELD(dropout_offset_at), FIELD(q_starts), FIELD(k_starts),
           FIELD(has_cache), FIELD(invariant), FIELD(reserved_too), FIELD(page_table),
           FIELD(pages_per_sequence), FIELD(page_table_stride), FIELD(k_scale), FIELD(v_scale),
           FIELD(tree_mask));
    LAYOUT(cattn_new_tokens, 440, FIELD(size), FIELD(k), FIELD(v), FIELD(slots), FIELD(cos),
           FIELD(sin), FIELD(positions), FIELD(rotary_column), FIELD(interleaved), FIELD(reserved),
           FIELD(rotated_q));
    LAYOUT(cattn_parts, 192, FIELD(size), FIELD(count), FIELD(outs), FIELD(lses), FIELD(out),
           FIELD(lse));
    LAYOUT(cattn_plan, 40, FIELD(size), FIELD(workspace_bytes), FIELD(kernel), FIELD(tile_queries),
           FIELD(tile_keys), FIELD(workspace_bound));
    LAYOUT(cattn_device, 184, FIELD(size), FIELD(name), FIELD(architecture), FIELD(memory_bytes),
           FIELD(processors));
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
    assert_refused(cattn_forward(&newer.known, NULL), CATTN_UNSUPPORTED, "newer library");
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
        cmocka_unit_test(what_lies_past_an_older_struct_is_not_read),
        cmocka_unit_test(a_newer_struct_is_accepted_while_its_tail_is_zero),
        cmocka_unit_test(results_fit_the_callers_struct),
        cmocka_unit_test(a_size_that_was_never_set_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
