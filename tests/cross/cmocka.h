/* As much of cmocka as the CPU tests use, for cross compilers, which come without it. The first
 * failure ends the program. If CATTN_ONLY is set, only the tests whose names hold it are run. */
#ifndef CATTN_TESTS_CROSS_CMOCKA_H
#define CATTN_TESTS_CROSS_CMOCKA_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define fail_msg(...)                                                                              \
    (printf("%s:%d: ", __FILE__, __LINE__), printf(__VA_ARGS__), puts(""), exit(EXIT_FAILURE))
#define assert_true(condition) ((condition) ? (void)0 : fail_msg("%s is false", #condition))
#define assert_null(pointer) assert_true(!(pointer))
#define assert_non_null(pointer) assert_true(pointer)
#define assert_int_equal(a, b) assert_true((uint64_t)(a) == (uint64_t)(b))
#define assert_in_range(x, least, most)                                                            \
    assert_true((uint64_t)(x) - (least) <= (uint64_t)(most) - (least))
#define assert_string_equal(a, b) assert_true(strcmp(a, b) == 0)
#define assert_memory_equal(a, b, size) assert_true(memcmp(a, b, size) == 0)
#define skip() fail_msg("%s", "the test cannot run here")

struct CMUnitTest {
    const char *name;
    void (*run)(void **state);
};

#define cmocka_unit_test(function) ((struct CMUnitTest){#function, function})
#define cmocka_run_group_tests(tests, set_up, tear_down)                                           \
    run_tests(tests, sizeof(tests) / sizeof *(tests))

static inline int run_tests(const struct CMUnitTest tests[], size_t count) {
    const char *only = getenv("CATTN_ONLY");
    int status = EXIT_FAILURE; /* until some test has run */
    for (size_t i = 0; i < count; i++) {
        if (only && !strstr(tests[i].name, only))
            continue;
        puts(tests[i].name);
        tests[i].run(NULL);
        status = EXIT_SUCCESS;
    }
    return status;
}

#endif
