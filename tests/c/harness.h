/* cmocka, with the headers that it expects first, and what several tests share. */
#ifndef CATTN_TESTS_HARNESS_H
#define CATTN_TESTS_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "cattn.h"

#ifndef CATTN_TESTS_CROSS_CMOCKA_H
/* If CATTN_ONLY is set, only the tests whose names hold it are run. */
__attribute__((constructor)) static void choose_tests(void) {
    static char pattern[128];
    const char *only = getenv("CATTN_ONLY");
    if (only && snprintf(pattern, sizeof pattern, "*%s*", only) > 0)
        cmocka_set_test_filter(pattern);
}
#endif

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define INTEGERS(...) ((const int32_t[]){__VA_ARGS__})

/* Defines a test that has no use for cmocka's state. */
#define TEST(name) static void name(__attribute__((unused)) void **state)

/* The call fails with this status, and with a message that holds this text. */
#define assert_refused(call, status, text)                                                         \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        if (!strstr(cattn_last_error(), text))                                                     \
            fail_msg("expected \"%s\" in \"%s\"", text, cattn_last_error());                       \
    } while (0)

static const cattn_where on_reference = {.size = sizeof on_reference, .backend = CATTN_REFERENCE};

/* From `least` to `most`, in a sequence that is the same on every run. */
static inline int64_t random_between(int64_t least, int64_t most) {
    static uint64_t state;
    state = state * 2862933555777941757U + 3037000493U;
    return least + (int64_t)((state >> 24) % (uint64_t)(most - least + 1));
}

#endif
