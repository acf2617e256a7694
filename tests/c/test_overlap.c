/* Overlap of strided views, against marking every byte. */
#include "harness.h"

#include "api/overlap.h"

enum { ROOM = 4096, TRIALS = 50000 };

static _Alignas(4) char arena[ROOM];

static cattn_tensor random_view(void) {
    cattn_tensor view = {.dtype = (int32_t)random_between(CATTN_F32, CATTN_BF16)};
    view.data = arena + ROOM / 2 + element_bytes(view.dtype) * random_between(-40, 40);
    for (int axis = 0; axis < AXES; axis++) {
        view.shape[axis] = random_between(0, 60) ? random_between(1, 3) : 0;
        view.stride[axis] = random_between(-40, 40);
    }
    return view;
}

/* Marks the view's bytes, and says whether any had a mark that `watched` has. */
static bool mark(const cattn_tensor *view, char *marks, char own, char watched) {
    bool met = false;
    const int64_t *shape = view->shape;
    for (int64_t i = 0; i < shape[0] * shape[1] * shape[2] * shape[3]; i++) {
        int64_t offset = 0, rest = i, bytes = element_bytes(view->dtype);
        for (int axis = 0; axis < AXES; rest /= shape[axis++])
            offset += rest % shape[axis] * view->stride[axis];
        char *element = marks + ((char *)view->data - arena) + offset * bytes;
        for (int64_t byte = 0; byte < bytes; byte++) {
            met |= (element[byte] & watched) != 0;
            element[byte] |= own;
        }
    }
    return met;
}

static bool views_overlap(const cattn_tensor *a, const cattn_tensor *b) {
    Footprint first = cattn_tensor_footprint(a), second = cattn_tensor_footprint(b);
    return cattn_footprints_overlap(&first, &second);
}

static bool overlaps_itself(const cattn_tensor *view) {
    Footprint footprint = cattn_tensor_footprint(view);
    return cattn_overlaps_itself(&footprint);
}

TEST(two_small_views_are_judged_exactly) {
    int overlapping = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        char marks[ROOM] = {0};
        cattn_tensor a = random_view(), b = random_view();
        mark(&a, marks, 1, 0);
        bool expected = mark(&b, marks, 2, 1);
        assert_int_equal(views_overlap(&a, &b), expected);
        assert_int_equal(views_overlap(&b, &a), expected);
        overlapping += expected;
    }
    assert_in_range(overlapping, TRIALS / 5, TRIALS * 4 / 5);
}

TEST(a_view_that_repeats_a_byte_is_always_caught) {
    int repeating = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        char marks[ROOM] = {0};
        cattn_tensor view = random_view();
        if (mark(&view, marks, 1, 1)) {
            assert_true(overlaps_itself(&view));
            repeating++;
        }
    }
    assert_true(repeating > TRIALS / 20);
}

TEST(slices_and_transposes_of_an_array_are_never_refused) {
    for (int trial = 0; trial < TRIALS; trial++) {
        cattn_tensor view = cattn_dense(arena, CATTN_F16, 5, 6, 7, 4);
        for (int axis = 0; axis < AXES; axis++) {
            int64_t step = random_between(1, 3);
            view.shape[axis] = random_between(1, (view.shape[axis] + step - 1) / step);
            view.stride[axis] *= random_between(0, 1) ? step : -step;
        }
        cattn_tensor turned = view;
        for (int axis = 0; axis < AXES; axis++) {
            turned.shape[axis] = view.shape[(axis ^ trial) % AXES];
            turned.stride[axis] = view.stride[(axis ^ trial) % AXES];
        }
        assert_false(overlaps_itself(&turned));
    }
}

TEST(the_slices_of_a_large_packed_tensor_do_not_overlap) {
    cattn_tensor first = cattn_dense(arena, CATTN_BF16, 64, 1 << 20, 3 * 4, 64);
    first.shape[HEAD] = 4;
    cattn_tensor second = first;
    second.data = arena + 4 * 64 * 2;
    assert_false(views_overlap(&first, &second));
    second.data = arena + 4 * 64 * 2 - 2;
    assert_true(views_overlap(&first, &second));
}

TEST(arrays_that_share_one_byte_overlap) {
    Footprint first = cattn_array_footprint(arena, 9), next = cattn_array_footprint(arena + 9, 5);
    Footprint early = cattn_array_footprint(arena + 8, 5);
    assert_true(cattn_footprints_overlap(&first, &early));
    assert_true(cattn_footprints_overlap(&early, &first));
    assert_false(cattn_footprints_overlap(&first, &next));
    assert_false(cattn_footprints_overlap(&next, &first));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_small_views_are_judged_exactly),
        cmocka_unit_test(a_view_that_repeats_a_byte_is_always_caught),
        cmocka_unit_test(slices_and_transposes_of_an_array_are_never_refused),
        cmocka_unit_test(the_slices_of_a_large_packed_tensor_do_not_overlap),
        cmocka_unit_test(arrays_that_share_one_byte_overlap),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
