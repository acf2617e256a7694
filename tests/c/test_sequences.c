/* Where base/sequences.h finds a sequence, with valid arrays and with arrays of garbage. */
#include "harness.h"

#include "base/sequences.h"

enum { MOST = 6, TRIALS = 20000 };

TEST(valid_arrays_give_the_tokens_that_they_name) {
    for (int trial = 0; trial < TRIALS; trial++) {
        bool packed = trial & 1, padded = trial & 2, left = trial & 4;
        int32_t count = (int32_t)random_between(0, MOST), lengths[MOST], starts[MOST];
        int32_t offsets[MOST + 1] = {(int32_t)random_between(0, 2)};
        for (int32_t s = 0; s < count; s++)
            offsets[s + 1] = offsets[s] + (int32_t)random_between(0, 3);
        Sequences side = {.offsets = packed ? offsets : NULL,
                          .lengths = padded ? lengths : NULL,
                          .starts = left ? starts : NULL,
                          .tokens = offsets[count] + (int32_t)random_between(0, 2)};

        bool used[MOST][3 * MOST + 4] = {0};
        for (int32_t s = 0; s < count; s++) {
            int32_t owned = packed ? offsets[s + 1] - offsets[s] : side.tokens;
            lengths[s] = padded ? (int32_t)random_between(0, owned) : owned;
            starts[s] = left ? (int32_t)random_between(0, lengths[s]) : 0;
            Span span = sequence_span(&side, s);
            assert_int_equal(span.batch, packed ? 0 : s);
            assert_int_equal(span.start, (packed ? offsets[s] : 0) + starts[s]);
            assert_int_equal(span.length, lengths[s] - starts[s]);
            memset(&used[span.batch][span.start], true, (size_t)span.length);
        }
        for (int32_t batch = 0; batch < (packed ? 1 : count); batch++)
            for (int32_t token = 0; token < side.tokens; token++)
                assert_int_equal(token_is_used(&side, count, batch, token), used[batch][token]);
        assert_int_equal(is_ragged(&side), packed || padded || left);
    }
}

static int32_t garbage(void) {
    static const int32_t values[] = {INT32_MIN, -1, 0, 1, 9, 10, 11, CATTN_MAX_TOKENS, INT32_MAX};
    return values[random_between(0, COUNT(values) - 1)];
}

TEST(garbage_never_leads_outside_the_tensor) {
    const int32_t tokens[] = {0, 10, CATTN_MAX_TOKENS};
    for (int trial = 0; trial < TRIALS; trial++) {
        const int32_t offsets[] = {garbage(), garbage()}, lengths[] = {garbage()},
                      starts[] = {garbage()};
        Sequences side = {.offsets = trial & 1 ? offsets : NULL,
                          .lengths = trial & 2 ? lengths : NULL,
                          .starts = trial & 4 ? starts : NULL,
                          .tokens = tokens[trial % 3]};
        Span span = sequence_span(&side, 0);
        assert_true(span.start >= 0 && span.length >= 0);
        assert_true((int64_t)span.start + span.length <= side.tokens);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(valid_arrays_give_the_tokens_that_they_name),
        cmocka_unit_test(garbage_never_leads_outside_the_tensor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
