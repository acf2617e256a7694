/* The ranges of base/visible.h, against asking key by key. */
#include "harness.h"

#include "base/visible.h"

enum { MOST = CATTN_MAX_TOKENS };

static int64_t floor_divide(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}

static bool sees(const Visibility *rules, int64_t position, int64_t key) {
    return (rules->left == UNBOUNDED || position - rules->left <= key) &&
           (rules->right == UNBOUNDED || key <= position + rules->right) &&
           (!rules->chunk ||
            floor_divide(key, rules->chunk) == floor_divide(position, rules->chunk));
}

static bool holds(Range range, int64_t key) {
    return range.begin <= key && key < range.end;
}

static Visibility small_rules(void) {
    return (Visibility){.left = random_between(0, 2) ? (int32_t)random_between(0, 12) : UNBOUNDED,
                        .right = random_between(0, 2) ? (int32_t)random_between(0, 12) : UNBOUNDED,
                        .chunk = random_between(0, 1) ? (int32_t)random_between(1, 12) : 0};
}

static Range checked_range(const Visibility *rules, int32_t position, int32_t keys) {
    Range range = visible_keys(rules, position, keys);
    Range before = visible_keys(rules, position - 1, keys);
    assert_true(0 <= range.begin && range.begin <= range.end && range.end <= keys);
    assert_true(before.begin <= range.begin && before.end <= range.end);
    return range;
}

TEST(a_query_sees_what_the_rules_say) {
    for (int trial = 0; trial < 5000; trial++) {
        Visibility rules = small_rules();
        int32_t keys = (int32_t)random_between(0, 20);
        for (int32_t position = -25; position < 45; position++) {
            Range range = checked_range(&rules, position, keys);
            for (int32_t key = 0; key < keys; key++)
                assert_int_equal(holds(range, key), sees(&rules, position, key));
        }
    }
}

TEST(a_key_is_seen_by_what_the_rules_say) {
    for (int trial = 0; trial < 20000; trial++) {
        Visibility rules = small_rules();
        int32_t queries = (int32_t)random_between(0, 20), origin = (int32_t)random_between(-25, 25);
        Range before = {0, 0};
        for (int32_t key = 0; key < 45; key++) {
            Range range = seeing_queries(&rules, origin, key, queries);
            assert_true(before.begin <= range.begin && before.end <= range.end);
            assert_true(range.begin <= range.end && range.end <= queries);
            for (int32_t query = 0; query < queries; query++)
                assert_int_equal(holds(range, query), sees(&rules, origin + query, key));
            before = range;
        }
    }
}

/* Visibility can change only at these keys, so it is enough to ask around them. */
static void check_edges(const Visibility *rules, int32_t position, int32_t keys) {
    Range range = checked_range(rules, position, keys);
    int64_t p = position, start = rules->chunk ? floor_divide(p, rules->chunk) * rules->chunk : 0;
    const int64_t edges[] = {0,     keys,        p - rules->left, p + rules->right,
                             start, range.begin, range.end,       start + rules->chunk};
    for (size_t i = 0; i < COUNT(edges); i++)
        for (int64_t key = max64(edges[i] - 1, 0); key <= edges[i] + 1 && key < keys; key++)
            assert_int_equal(holds(range, key), sees(rules, position, key));
}

TEST(nothing_overflows_at_the_limits) {
    const int32_t extents[] = {0, 1, MOST - 1, MOST, 2 * MOST, UNBOUNDED - 1, UNBOUNDED};
    const int32_t positions[] = {-MOST + 1, -1, 0, 1, MOST - 1, MOST, 2 * MOST - 1};
    const int32_t keys[] = {0, 1, MOST};
    enum { N = COUNT(extents) };
    for (int i = 0; i < N * N * N; i++) {
        Visibility rules = {
            .left = extents[i % N], .right = extents[i / N % N], .chunk = extents[i / N / N]};
        for (size_t p = 0; p < COUNT(positions); p++)
            for (size_t k = 0; k < COUNT(keys); k++)
                check_edges(&rules, positions[p], keys[k]);
    }
}

TEST(a_tile_skips_and_masks_exactly_what_it_must) {
    for (int trial = 0; trial < 50000; trial++) {
        Visibility rules = small_rules();
        int32_t keys = (int32_t)random_between(0, 30), queries = (int32_t)random_between(1, 9);
        int32_t position = (int32_t)random_between(-15, 40);
        TileKeys tile = keys_of_tile(&rules, position, queries, keys);
        for (int32_t key = 0; key < keys; key++) {
            int32_t seen_by = 0;
            for (int32_t i = 0; i < queries; i++)
                seen_by += sees(&rules, position + i, key);
            assert_int_equal(holds(tile.some, key), seen_by > 0);
            assert_int_equal(holds(tile.all, key), seen_by == queries);
        }
    }
}

TEST(the_last_query_stands_at_the_last_key_unless_placed) {
    assert_int_equal(first_position(&(Visibility){0}, 3, 10), 7);
    assert_true(first_position(&(Visibility){0}, MOST, 0) == -MOST);
    assert_int_equal(first_position(&(Visibility){.has_position = true}, 3, 10), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_query_sees_what_the_rules_say),
        cmocka_unit_test(a_key_is_seen_by_what_the_rules_say),
        cmocka_unit_test(nothing_overflows_at_the_limits),
        cmocka_unit_test(a_tile_skips_and_masks_exactly_what_it_must),
        cmocka_unit_test(the_last_query_stands_at_the_last_key_unless_placed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
