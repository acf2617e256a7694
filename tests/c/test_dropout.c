/* Dropout's choices must look independent, although each is only a product of two words. Every
 * statistic is in standard deviations of what independent choices would give. */
#include "base/dropout.h"
#include "harness.h"

#include <math.h>

enum { SIDE = 1024 };

/* The largest of some ten thousand normal numbers is about 4. */
#define MOST_DEVIATIONS 5.5

static const double rates[] = {0.1, 0.5, 0.9};

typedef struct Stream {
    uint64_t seed, offset;
    int32_t sequence, head;
    uint32_t first; /* query and key */
} Stream;

/* Choices, shifted and scaled to a mean of 0 and a variance of 1. */
typedef float Choices[SIDE][SIDE];
static Choices a, b;

static void choose(Choices choices, Stream stream, double rate) {
    uint64_t state = dropout_state(&(Dropout){.seed = stream.seed, .offset = stream.offset});
    uint64_t of_queries = dropout_source(state, stream.sequence, stream.head, OF_QUERIES);
    uint64_t of_keys = dropout_source(state, stream.sequence, stream.head, OF_KEYS);
    float kept = (float)sqrt(rate / (1 - rate)), dropped = -1 / kept;
    for (uint32_t i = 0; i < SIDE; i++)
        for (uint32_t j = 0; j < SIDE; j++)
            choices[i][j] =
                is_kept(dropout_word(of_queries, stream.first + i),
                        dropout_word(of_keys, stream.first + j), (uint32_t)(rate * 0x1p32))
                    ? kept
                    : dropped;
}

/* Of a sum of so many terms with a mean of 0 and a variance of 1. */
static void assert_is_noise(double sum, double terms, const char *what) {
    if (!(fabs(sum) <= MOST_DEVIATIONS * sqrt(terms)))
        fail_msg("%s is off by %.1f standard deviations", what, sum / sqrt(terms));
}

TEST(the_rate_is_right_in_all_and_in_each_row_and_column) {
    for (size_t r = 0; r < COUNT(rates); r++) {
        choose(a, (Stream){.seed = r, .first = r ? 0 : CATTN_MAX_TOKENS - SIDE}, rates[r]);
        double total = 0, diagonal = 0, spread = 0;
        for (int i = 0; i < SIDE; i++) {
            double row = 0, column = 0;
            for (int j = 0; j < SIDE; j++) {
                row += a[i][j];
                column += a[j][i];
            }
            assert_is_noise(row, SIDE, "a row's rate");
            assert_is_noise(column, SIDE, "a column's rate");
            total += row;
            diagonal += a[i][i];
            spread += ((row * row + column * column) / SIDE - 2) / 2;
        }
        assert_is_noise(total, SIDE * SIDE, "the rate");
        assert_is_noise(diagonal, SIDE, "the diagonal's rate");
        assert_is_noise(spread, SIDE, "the variance of the rates");
    }
}

TEST(neighbours_and_the_corners_of_rectangles_are_uncorrelated) {
    static const int distances[] = {1, 2, 3, 8, 64, 512};
    for (size_t r = 0; r < COUNT(rates); r++) {
        choose(a, (Stream){.seed = r}, rates[r]);
        for (size_t n = 0; n < COUNT(distances); n++) {
            int d = distances[n], side = SIDE - d;
            double along = 0, down = 0, across = 0, corners = 0;
            for (int i = 0; i < side; i++) {
                for (int j = 0; j < side; j++) {
                    along += a[i][j] * a[i][j + d];
                    down += a[i][j] * a[i + d][j];
                    across += a[i][j] * a[i + d][j + d];
                    corners += a[i][j] * a[i][j + d] * a[i + d][j] * a[i + d][j + d];
                }
            }
            assert_is_noise(along, side * side, "the correlation along rows");
            assert_is_noise(down, side * side, "the correlation down columns");
            assert_is_noise(across, side * side, "the correlation along diagonals");
            assert_is_noise(corners, side * side, "the product of four corners");
        }
    }
}

TEST(no_two_rows_or_columns_are_alike) {
    choose(a, (Stream){0}, 0.5);
    for (int first = 0; first < 128; first++) {
        for (int second = 0; second < first; second++) {
            double rows = 0, columns = 0;
            for (int i = 0; i < SIDE; i++) {
                rows += a[first][i] * a[second][i];
                columns += a[i][first] * a[i][second];
            }
            assert_is_noise(rows, SIDE, "the correlation of two rows");
            assert_is_noise(columns, SIDE, "the correlation of two columns");
        }
    }
}

TEST(heads_sequences_seeds_and_offsets_are_uncorrelated) {
    static const Stream others[] = {{.head = 1},
                                    {.head = 65536},
                                    {.sequence = 1},
                                    {.sequence = 65536},
                                    {.seed = 1},
                                    {.seed = 1ULL << 32},
                                    {.offset = 1},
                                    {.offset = 1ULL << 63},
                                    {.first = 1U << 16},
                                    {.seed = 1, .offset = 1},
                                    {.sequence = 1, .head = 1}};
    choose(a, (Stream){0}, 0.5);
    for (size_t n = 0; n < COUNT(others); n++) {
        choose(b, others[n], 0.5);
        double same = 0, transposed = 0, shifted = 0;
        for (int i = 0; i < SIDE; i++) {
            for (int j = 0; j < SIDE; j++) {
                same += a[i][j] * b[i][j];
                transposed += a[j][i] * b[i][j];
                shifted += a[i][j] * b[i ^ 1][j ^ 1];
            }
        }
        assert_is_noise(same, SIDE * SIDE, "the correlation of two streams");
        assert_is_noise(transposed, SIDE * SIDE, "that with one of them transposed");
        assert_is_noise(shifted, SIDE * SIDE, "that with one of them shifted");
    }
}

TEST(a_head_is_not_symmetric) {
    choose(a, (Stream){0}, 0.5);
    double sum = 0;
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < i; j++)
            sum += a[i][j] * a[j][i];
    assert_is_noise(sum, SIDE * (SIDE - 1) / 2.0, "the correlation with the transpose");
}

TEST(numbers_in_memory_add_to_the_seed_and_the_offset) {
    uint64_t seed = 5, offset = UINT64_MAX;
    Dropout in_memory = {.seed = 2, .offset = 4, .seed_at = &seed, .offset_at = &offset};
    assert_int_equal(dropout_state(&in_memory), dropout_state(&(Dropout){.seed = 7, .offset = 3}));
    assert_int_not_equal(dropout_state(&in_memory),
                         dropout_state(&(Dropout){.seed = 3, .offset = 7}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_rate_is_right_in_all_and_in_each_row_and_column),
        cmocka_unit_test(neighbours_and_the_corners_of_rectangles_are_uncorrelated),
        cmocka_unit_test(no_two_rows_or_columns_are_alike),
        cmocka_unit_test(heads_sequences_seeds_and_offsets_are_uncorrelated),
        cmocka_unit_test(a_head_is_not_symmetric),
        cmocka_unit_test(numbers_in_memory_add_to_the_seed_and_the_offset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
