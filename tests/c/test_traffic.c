/* The program's model of tiled traffic, against walking the tiles by the library's own rules. */
#include "harness.h"

#include "../../cli/traffic_model.h"
#include "api/check.h"

enum { MOST_KEYS = 5000, MOST_HEADS = 6 };

/* The rules as a kernel would get them. */
static Problem checked_problem(const Shape *s) {
    cattn_attention given = s->options;
    given.size = sizeof given;
    given.q = cattn_dense(NULL, s->dtype, 1, s->queries, s->heads, s->dim);
    given.k = cattn_dense(NULL, s->dtype, 1, s->keys, s->kv_heads, s->dim);
    given.v = cattn_dense(NULL, s->dtype, 1, s->keys, s->kv_heads, s->value_dim);
    given.out = cattn_dense(NULL, s->dtype, 1, s->queries, s->heads, s->value_dim);
    Problem problem;
    assert_int_equal(cattn_check_problem(&given, &problem), CATTN_OK);
    return problem;
}

/* Adds up one sequence's traffic row by row, and returns the tiles of all its heads. */
static int64_t walk(const Problem *p, int32_t tile_queries, int32_t tile_keys, Traffic *sum) {
    bool was_read[MOST_HEADS][MOST_KEYS] = {0};
    int32_t queries = p->queries.tokens, keys = p->keys.tokens, widths = p->dim + p->value_dim;
    double row_bytes = (double)(widths * element_bytes(p->q.dtype));
    int64_t tiles = 0;
    for (int32_t head = 0; head < p->heads; head++) {
        bool *known = was_read[head / (p->heads / p->kv_heads)];
        for (int32_t first = 0; first < queries; first += tile_queries) {
            int32_t rows = min32(tile_queries, queries - first);
            int32_t position = first_position(&p->rules, queries, keys) + first;
            Range some = keys_of_tile(&p->rules, position, rows, keys).some;
            sum->once += rows * row_bytes;
            sum->intermediate += rows * (double)sizeof(float);
            for (int32_t start = some.begin; start < some.end; start += tile_keys, tiles++) {
                for (int32_t key = start; key < min32(start + tile_keys, keys); key++) {
                    *(known[key] ? &sum->rereads : &sum->once) += row_bytes;
                    known[key] = true;
                    sum->flop += 2 * rows * widths;
                }
            }
        }
    }
    return tiles;
}

/* Returns the tiles of one head. */
static int64_t expect_agreement(Shape shape, int32_t tile_queries, int32_t tile_keys) {
    shape = complete_shape(shape);
    Problem problem = checked_problem(&shape);
    Traffic walked = {0};
    int64_t tiles = 0;
    for (int64_t sequence = 0; sequence < shape.batch; sequence++)
        tiles = walk(&problem, tile_queries, tile_keys, &walked) / shape.heads;
    TileCount count = count_tiles(&shape, tile_queries, tile_keys);
    Traffic model = tiled_traffic(&shape, &count);
    assert_int_equal(count.tiles, tiles);
    assert_int_equal(model.once, walked.once);
    assert_int_equal(model.intermediate, walked.intermediate);
    assert_int_equal(model.rereads, walked.rereads);
    assert_int_equal(model.flop, walked.flop);
    return tiles;
}

TEST(full_causal_and_windowed) {
    Shape shape = {.queries = 4096, .dim = 128, .dtype = CATTN_BF16};
    assert_int_equal(expect_agreement(shape, 128, 128), 32 * 32);
    shape.options.causal = true;
    assert_int_equal(expect_agreement(shape, 128, 128), 32 * 33 / 2);
    shape.options.window_left = 1023;
    assert_int_equal(expect_agreement(shape, 128, 128), 8 * 9 / 2 + 24 * 9);
    /* 192 keys fit one tile only because it starts at the first of them. */
    shape.options.window_left = 64;
    assert_int_equal(expect_agreement(shape, 128, 192), 32);
}

TEST(random_shapes_and_masks) {
    for (int trial = 0; trial < 3000; trial++) {
        Shape shape = {.batch = random_between(1, 2),
                       .queries = random_between(1, 90),
                       .keys = random_between(1, 90),
                       .heads = MOST_HEADS,
                       .kv_heads = random_between(1, 3),
                       .dim = random_between(1, 9),
                       .value_dim = random_between(1, 9),
                       .dtype = (cattn_dtype)random_between(CATTN_F32, CATTN_F16)};
        shape.options = (cattn_attention){.causal = trial & 1,
                                          .has_window_left = trial & 2,
                                          .window_left = trial & 2 ? random_between(0, 40) : 0,
                                          .has_window_right = trial & 4,
                                          .window_right = trial & 4 ? random_between(0, 40) : 0,
                                          .chunk = trial & 8 ? random_between(1, 40) : 0};
        expect_agreement(shape, (int32_t)random_between(1, 20), (int32_t)random_between(1, 20));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(full_causal_and_windowed),
        cmocka_unit_test(random_shapes_and_masks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
