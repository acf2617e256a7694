/* The verdicts on boxes of cells, and the summaries that the CPU makes. */
#define _DEFAULT_SOURCE

#include "modified_problem.h"

#include "base/cells.h"

#include <float.h>
#include <sys/mman.h>

static Range random_range(int32_t count) {
    int32_t begin = (int32_t)random_between(0, count - 1);
    return (Range){begin, (int32_t)random_between(begin + 1, min32(begin + 12, count))};
}

static int32_t merge_kinds(int32_t so_far, int32_t kind) {
    return so_far < 0 || so_far == kind ? kind : PARTIAL;
}

TEST(a_box_has_the_kind_that_its_scores_share) {
    static uint8_t kinds[2][3][20][20];
    int seen[3] = {0};
    for (int round = 0; round < 3000; round++) {
        memset(kinds, round % 2, sizeof kinds);
        for (int i = 0; i < 100; i++)
            ((uint8_t *)kinds)[random_between(0, sizeof kinds - 1)] = (uint8_t)random_between(0, 2);
        Cells cells = {(uint8_t *)kinds,
                       one_in(3) ? 0 : 1200,
                       one_in(3) ? 0 : 400,
                       one_in(3) ? 0 : 20,
                       one_in(3) ? 0 : 1,
                       (int32_t)random_between(1, 7),
                       (int32_t)random_between(1, 7),
                       false,
                       false};
        Box box = {round / 2 % 2, random_range(3), random_range(20), random_range(20)};
        int32_t expected = -1;
        for (int32_t head = box.heads.begin; head < box.heads.end; head++)
            for (int32_t i = box.queries.begin; i < box.queries.end; i++)
                for (int32_t j = box.keys.begin; j < box.keys.end; j++)
                    expected =
                        merge_kinds(expected, kinds[cells.sequence_stride ? box.sequence : 0]
                                                   [cells.head_stride ? head : 0]
                                                   [cells.query_stride ? i / cells.queries : 0]
                                                   [cells.key_stride ? j / cells.keys : 0]);
        int32_t kind = kind_of_box(&cells, box);
        assert_int_equal(kind, expected);
        seen[kind]++;
    }
    assert_true(seen[HIDDEN] > 100 && seen[FULL] > 100 && seen[PARTIAL] > 100);
}

static uint32_t verdict_on(uint8_t mask, uint8_t bias, uint8_t block) {
    Cells cells[SOURCES] = {[OF_MASK] = {&mask, .queries = 1, .keys = 1},
                            [OF_BIAS] = {&bias, .queries = 1, .keys = 1},
                            [OF_BLOCK_MASK] = {&block, .queries = 1, .keys = 1}};
    return classify_box(cells, (Box){0, {0, 1}, {0, 1}, {0, 1}});
}

TEST(any_source_hides_a_box_and_only_partial_ones_are_read) {
    assert_int_equal(classify_box((Cells[SOURCES]){{0}}, (Box){0, {0, 1}, {0, 1}, {0, 1}}), 0);
    assert_int_equal(verdict_on(FULL, FULL, FULL), 0);
    assert_int_equal(verdict_on(PARTIAL, FULL, FULL), MUST_READ(OF_MASK));
    assert_int_equal(verdict_on(PARTIAL, PARTIAL, FULL), MUST_READ(OF_MASK) | MUST_READ(OF_BIAS));
    assert_int_equal(verdict_on(FULL, FULL, 0xff), MUST_READ(OF_BLOCK_MASK));
    assert_int_equal(verdict_on(PARTIAL, PARTIAL, HIDDEN), BOX_IS_HIDDEN);
    assert_int_equal(verdict_on(FULL, HIDDEN, PARTIAL), BOX_IS_HIDDEN);
}

static const uint8_t *summarize(const cattn_tensor *tensor, size_t cells, int64_t threads) {
    cattn_where where = {.size = sizeof where, .threads = threads};
    size_t bytes;
    assert_int_equal(cattn_plan_summary(tensor, &where, &bytes), CATTN_OK);
    assert_int_equal(bytes, cells);
    uint8_t *summary = hold(bytes + 1);
    assert_int_equal(cattn_summarize(tensor, summary, bytes, &where), CATTN_OK);
    assert_int_equal(summary[bytes], 0xff);
    return summary;
}

static int32_t expected_kind(const cattn_tensor *t, int64_t head, int64_t row, int64_t column) {
    int32_t kind = -1;
    for (int64_t i = row * 64; i < min64(row * 64 + 64, t->shape[2]); i++) {
        for (int64_t j = column * 64; j < min64(column * 64 + 64, t->shape[3]); j++) {
            const uint8_t *element = pair_at(t, head, i, j);
            float bias = t->dtype != CATTN_BOOL ? load_element(element, t->dtype, 0)
                         : *element             ? 0
                                                : -INFINITY;
            kind = merge_kinds(kind, bias == 0 ? FULL : bias == -INFINITY ? HIDDEN : PARTIAL);
        }
    }
    return kind;
}

TEST(a_summary_has_the_exact_kind_of_each_cell) {
    for (int round = 0; round < 48; round++) {
        int64_t whole[] = {2, 2, random_between(1, 200),
                           round % 12 < 4 ? 8300 /* more than one band */ : random_between(1, 400)};
        cattn_tensor t = random_over_scores(CATTN_F32 + round % 4, whole);
        int64_t rows = CEIL_DIV(t.shape[2], 64), columns = CEIL_DIV(t.shape[3], 64);
        int64_t cells = t.shape[0] * t.shape[1] * rows * columns;
        const uint8_t *kinds = summarize(&t, (size_t)cells, 1 + round % 3);
        for (int64_t i = 0; i < cells; i++)
            assert_int_equal(
                kinds[i], expected_kind(&t, i / columns / rows, i / columns % rows, i % columns));
        release_all();
    }
}

TEST(one_other_number_makes_a_cell_partial) {
    static const float others[] = {-65504, -FLT_MAX, INFINITY, NAN, 0x1p-24F, -0.0F};
    for (cattn_dtype dtype = CATTN_F32; dtype <= CATTN_F16; dtype++) {
        for (size_t n = 0; n < COUNT(others); n++) {
            cattn_tensor t = blank_like(cattn_dense(NULL, dtype, 1, 1, 64, 128));
            for (int64_t i = 0; i < elements_of(t); i++)
                store_element(t.data, dtype, i, i % 128 < 64 ? 0 : -INFINITY);
            store_element(pair_at(&t, 0, 63, 63), dtype, 0, others[n]);
            store_element(pair_at(&t, 0, 63, 127), dtype, 0, others[n]);
            float stored = load_element(pair_at(&t, 0, 63, 63), dtype, 0);
            const uint8_t *kinds = summarize(&t, 2, 1);
            assert_int_equal(kinds[0], stored == 0 ? FULL : PARTIAL);
            assert_int_equal(kinds[1], stored == -INFINITY ? HIDDEN : PARTIAL);
        }
        release_all();
    }
}

TEST(an_expanded_axis_is_read_once) {
    uint8_t row[130] = {[64] = true, [128] = true, [129] = true};
    cattn_tensor t = {row, CATTN_BOOL, .shape = {1000, 1000, 100000, 130}, .stride = {0, 0, 0, 1}};
    assert_memory_equal(summarize(&t, 3, 2), ((uint8_t[]){HIDDEN, PARTIAL, FULL}), 3);
    release_all();
}

/* Only the pages that hold an element are ever touched. */
static cattn_tensor spread_out(cattn_tensor dense, int64_t query_stride, size_t *bytes) {
    cattn_tensor spread = dense;
    int64_t element = element_bytes(dense.dtype);
    spread.stride[2] = query_stride;
    *bytes = (size_t)(dense.shape[2] * query_stride * element);
    spread.data = mmap(NULL, *bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_ptr_not_equal(spread.data, MAP_FAILED);
    for (int64_t i = 0; i < dense.shape[2]; i++)
        memcpy(pair_at(&spread, 0, i, 0), pair_at(&dense, 0, i, 0), dense.shape[3] * element);
    return spread;
}

TEST(a_mask_and_a_bias_may_span_more_than_32_bits) {
    Case c = plain_case(CATTN_BF16, 1, (Sizes){70, 130, 1, 1, 8, 8});
    c.p.mask = blank_like(cattn_dense(NULL, CATTN_BOOL, 1, 1, 70, 130));
    for (int64_t i = 0; i < elements_of(c.p.mask); i++)
        ((uint8_t *)c.p.mask.data)[i] = one_in(2);
    c.g.dbias = c.p.bias = random_like(cattn_dense(NULL, CATTN_BF16, 1, 1, 70, 130), -2, 2);
    const Kernels *kernels = level_kernels(0, CATTN_BF16);
    Case dense = run_backward(run_forward(c, kernels, 1), kernels, 1);

    size_t bytes[3];
    c.p.mask = spread_out(c.p.mask, 1 << 26, &bytes[0]);
    c.p.bias = spread_out(c.p.bias, 1 << 26, &bytes[1]);
    c = run_forward(c, kernels, 1);
    assert_memory_equal(c.p.out.data, dense.p.out.data, bytes_of(c.p.out));
    blank_gradients(&c.g);
    c.g.dbias = spread_out(c.g.dbias, 1 << 26, &bytes[2]);
    assert_int_equal(cattn_backward(&c.p, &c.g, NULL), CATTN_OK);
    for (int64_t i = 0; i < 70; i++) {
        cattn_tensor got = cattn_dense(pair_at(&c.g.dbias, 0, i, 0), CATTN_BF16, 1, 1, 1, 130);
        cattn_tensor wanted = got;
        wanted.data = pair_at(&dense.g.dbias, 0, i, 0);
        assert_close(got, wanted, 0x1p-7, "a spread dbias");
    }
    munmap(c.p.mask.data, bytes[0]);
    munmap(c.p.bias.data, bytes[1]);
    munmap(c.g.dbias.data, bytes[2]);
    release_all();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_box_has_the_kind_that_its_scores_share),
        cmocka_unit_test(any_source_hides_a_box_and_only_partial_ones_are_read),
        cmocka_unit_test(a_summary_has_the_exact_kind_of_each_cell),
        cmocka_unit_test(one_other_number_makes_a_cell_partial),
        cmocka_unit_test(an_expanded_axis_is_read_once),
        cmocka_unit_test(a_mask_and_a_bias_may_span_more_than_32_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
