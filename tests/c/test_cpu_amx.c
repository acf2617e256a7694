/* What AMX asks of Linux. A permission lasts as long as its process, so each test runs in a child.
 */
#define _GNU_SOURCE
#include "test_cpu.h"

#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TILE_DATA = 1 << 18 };

static bool has_level(const char *name) {
    cattn_device device = {.size = sizeof device};
    return cattn_describe_device(NULL, &device) == CATTN_OK &&
           strcmp(device.architecture, name) == 0;
}

static bool may_use_amx(void) {
    enum { GET_PERMISSIONS = 0x1022 };
    uint64_t permissions = 0;
    return syscall(SYS_arch_prctl, GET_PERMISSIONS, &permissions) == 0 && permissions & TILE_DATA;
}

static bool holds_amx_state(void) {
    uint32_t in_use, high;
    __asm__ volatile("xgetbv" : "=a"(in_use), "=d"(high) : "c"(1));
    return in_use & TILE_DATA;
}

static bool runs_on(cattn_dtype dtype, const char *kernel) {
    cattn_attention problem = random_problem(dtype, (Sizes){40, 50, 1, 1, 32, 32});
    cattn_plan plan = {.size = sizeof plan};
    bool ran = cattn_plan_forward(&problem, NULL, &plan) == CATTN_OK &&
               strcmp(plan.kernel, kernel) == 0 && cattn_forward(&problem, NULL) == CATTN_OK;
    free_problem(problem);
    return ran;
}

static void assert_in_child(bool (*holds)(void)) {
    if (!has_level("amx"))
        skip();
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0)
        _exit(holds() ? 0 : 1);
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static bool asks_only_for_bf16(void) {
    return runs_on(CATTN_F32, "avx512_forward") && !may_use_amx() &&
           runs_on(CATTN_BF16, "amx_forward") && may_use_amx();
}

TEST(permission_is_asked_only_for_bf16) {
    assert_in_child(asks_only_for_bf16);
}

static bool releases(void) {
    return runs_on(CATTN_BF16, "amx_forward") && !holds_amx_state();
}

TEST(the_registers_are_released_after_a_call) {
    assert_in_child(releases);
}

/* Linux refuses while a signal stack has no room for the registers. */
static bool falls_back(void) {
    static char stack[8192];
    return sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL) == 0 &&
           runs_on(CATTN_BF16, "avx512_bf16_forward") && has_level("avx512-bf16");
}

TEST(a_refusal_lowers_the_level) {
    assert_in_child(falls_back);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(permission_is_asked_only_for_bf16),
        cmocka_unit_test(the_registers_are_released_after_a_call),
        cmocka_unit_test(a_refusal_lowers_the_level),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
