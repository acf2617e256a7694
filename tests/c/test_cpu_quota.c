/* The CPU quota, read from a mock of the cgroup file system. */
#define _POSIX_C_SOURCE 200809L
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "cpu/system.h"

typedef struct Entry {
    const char *name, *text; /* a folder has no text */
} Entry;

/* The entry "self" stands for /proc/self/cgroup. */
static int32_t quota_of(const Entry *entries, size_t count) {
    char root[] = "/tmp/cattn-cgroup-XXXXXX", path[256];
    assert_non_null(mkdtemp(root));
    for (size_t i = 0; i < count; i++) {
        snprintf(path, sizeof path, "%s/%s", root, entries[i].name);
        if (!entries[i].text) {
            assert_int_equal(mkdir(path, 0700), 0);
            continue;
        }
        FILE *file = fopen(path, "w");
        assert_non_null(file);
        fputs(entries[i].text, file);
        assert_int_equal(fclose(file), 0);
    }
    snprintf(path, sizeof path, "%s/self", root);
    int32_t processors = cattn_cgroup_processors(path, root);
    while (count--) {
        snprintf(path, sizeof path, "%s/%s", root, entries[count].name);
        assert_int_equal(remove(path), 0);
    }
    assert_int_equal(remove(root), 0);
    return processors;
}

#define QUOTA_OF(...) quota_of((Entry[]){__VA_ARGS__}, COUNT(((Entry[]){__VA_ARGS__})))

TEST(a_fraction_of_a_processor_rounds_up) {
    assert_int_equal(QUOTA_OF({"self", "0::/\n"}, {"cpu.max", "250000 100000\n"}), 3);
    assert_int_equal(QUOTA_OF({"self", "0::/\n"}, {"cpu.max", "1000 100000\n"}), 1);
}

TEST(the_tightest_ancestor_counts) {
    assert_int_equal(QUOTA_OF({"self", "0::/a/b\n"}, {"cpu.max", "800000 100000\n"}, {"a", NULL},
                              {"a/cpu.max", "200000 50000\n"}, {"a/b", NULL},
                              {"a/b/cpu.max", "max 100000\n"}),
                     4);
}

/* A container sees its own cgroup at the root, while the path in "self" is the host's. */
TEST(version_1_in_a_container) {
    assert_int_equal(QUOTA_OF({"self", "5:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n"},
                              {"cpu,cpuacct", NULL}, {"cpu,cpuacct/cpu.cfs_quota_us", "600000\n"},
                              {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"}),
                     6);
}

TEST(no_quota_is_no_limit) {
    assert_int_equal(QUOTA_OF({"other", ""}), INT32_MAX);
    assert_int_equal(QUOTA_OF({"self", "nonsense\n0::/\n"}, {"cpu.max", "max 100000\n"}),
                     INT32_MAX);
    assert_int_equal(QUOTA_OF({"self", "1:cpu:/\n"}, {"cpu", NULL},
                              {"cpu/cpu.cfs_quota_us", "-1\n"},
                              {"cpu/cpu.cfs_period_us", "100000\n"}),
                     INT32_MAX);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_fraction_of_a_processor_rounds_up),
        cmocka_unit_test(the_tightest_ancestor_counts),
        cmocka_unit_test(version_1_in_a_container),
        cmocka_unit_test(no_quota_is_no_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
