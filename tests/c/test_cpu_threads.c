/* Whose threads run a CPU call, and how many, changes no bit of its result. */
#define _POSIX_C_SOURCE 200809L
#include "test_cpu.h"

#include <fenv.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "cpu/pool.h"

static const Sizes medium = {
    .queries = 333, .keys = 401, .heads = 4, .kv_heads = 2, .dim = 32, .value_dim = 24};

static cattn_where on_threads(int64_t threads) {
    return (cattn_where){.size = sizeof(cattn_where), .threads = threads};
}

static cattn_attention solved(cattn_attention problem) {
    cattn_where alone = on_threads(1);
    assert_int_equal(cattn_forward(&problem, &alone), CATTN_OK);
    return problem;
}

/* It asserts nothing, so that other threads and child processes can call it. */
static bool repeats(cattn_attention expected, cattn_where where) {
    cattn_attention again = with_new_outputs(expected);
    bool same = cattn_forward(&again, &where) == CATTN_OK &&
                memcmp(again.out.data, expected.out.data, bytes_of(again.out)) == 0 &&
                memcmp(again.lse.data, expected.lse.data, bytes_of(again.lse)) == 0;
    free_outputs(again);
    return same;
}

TEST(the_thread_count_changes_no_bit) {
    static const int32_t q_offsets[] = {0, 200, 200, 201, 330},
                         k_offsets[] = {0, 251, 260, 260, 401};
    for (cattn_dtype dtype = CATTN_F32; dtype <= CATTN_F16; dtype++) {
        cattn_attention full = random_problem(dtype, medium), causal = full, window = full,
                        chunks = full, packed = full;
        causal.causal = window.causal = packed.causal = true;
        window.window_left = 101;
        chunks.chunk = 77;
        packed.sequences = COUNT(q_offsets) - 1;
        packed.q_offsets = q_offsets;
        packed.k_offsets = k_offsets;
        const cattn_attention problems[] = {full, causal, window, chunks, packed};
        for (size_t i = 0; i < COUNT(problems); i++) {
            solved(problems[i]);
            for (int64_t threads = 0; threads <= 7; threads++)
                assert_true(repeats(problems[i], on_threads(threads)));
        }
        free_problem(full);
    }
}

/* A hidden NaN may reach other rows, but which ones must follow from the shape alone. */
TEST(a_hidden_nan_reaches_the_same_rows_on_any_threads) {
    for (int64_t key = 120; key < 140; key++) {
        cattn_attention problem = random_problem(CATTN_BF16, medium);
        problem.causal = true;
        problem.window_left = 50;
        store_element(row_at(&problem.v, 0, key, 1), CATTN_BF16, 0, NAN);
        assert_true(repeats(solved(problem), on_threads(7)));
        free_problem(problem);
    }
}

typedef struct Lender {
    bool backwards;
    int32_t calls, tasks;
} Lender;

static void run_one_by_one(void *context, int32_t count, cattn_task *task, void *argument) {
    Lender *lender = context;
    lender->calls++;
    lender->tasks = count;
    for (int32_t i = 0; i < count; i++)
        task(argument, lender->backwards ? count - 1 - i : i);
}

static cattn_where lent_by(Lender *lender, int64_t threads) {
    cattn_where where = on_threads(threads);
    where.run_tasks = run_one_by_one;
    where.run_tasks_context = lender;
    return where;
}

TEST(lent_threads_may_run_the_tasks_one_by_one_in_any_order) {
    cattn_attention problem = solved(random_problem(CATTN_F32, medium));
    for (int backwards = 0; backwards < 2; backwards++) {
        Lender lender = {.backwards = backwards};
        assert_true(repeats(problem, lent_by(&lender, 5)));
        assert_int_equal(lender.calls, 1);
        assert_int_equal(lender.tasks, 5);
    }
    free_problem(problem);
}

TEST(a_tiny_job_stays_on_the_calling_thread) {
    cattn_attention problem = solved(random_problem(CATTN_F32, (Sizes){4, 16, 4, 4, 16, 16}));
    Lender lender = {0};
    assert_true(repeats(problem, lent_by(&lender, 8)));
    assert_int_equal(lender.calls, 0);
    free_problem(problem);
}

TEST(the_callers_rounding_mode_is_neither_used_nor_lost) {
    cattn_attention problem = random_problem(CATTN_F32, medium);
    problem.scale = 0.3;
    solved(problem);
    assert_int_equal(fesetround(FE_UPWARD), 0);
    bool same = repeats(problem, on_threads(3));
    volatile float one = 1, tiny = 1e-30F, sum = one + tiny;
    assert_int_equal(fesetround(FE_TONEAREST), 0);
    assert_true(same);
    assert_true(sum > 1);
    free_problem(problem);
}

enum { ATTENDEES = 3 };

/* Returns only if all the tasks run at once. */
static void meet(void *arrived, int32_t index) {
    (void)index;
    atomic_fetch_add((atomic_int *)arrived, 1);
    while (atomic_load((atomic_int *)arrived) < ATTENDEES)
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

static bool pool_is_alive(void) {
    atomic_int arrived = 0;
    cattn_where where = on_threads(ATTENDEES);
    alarm(60);
    cattn_run_in_parallel(&where, ATTENDEES, meet, &arrived);
    alarm(0);
    return arrived == ATTENDEES;
}

TEST(sleeping_workers_wake_for_the_next_job) {
    for (int round = 0; round < 5; round++) {
        assert_true(pool_is_alive());
        nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    }
}

typedef struct Caller {
    pthread_t thread;
    cattn_attention problem;
    int failures;
} Caller;

static void *call_repeatedly(void *argument) {
    Caller *caller = argument;
    for (int round = 0; round < 20; round++)
        caller->failures += !repeats(caller->problem, on_threads(2 + round % 3));
    return NULL;
}

static void start_caller(Caller *caller, Sizes sizes) {
    *caller = (Caller){.problem = solved(random_problem(CATTN_F32, sizes))};
    assert_int_equal(pthread_create(&caller->thread, NULL, call_repeatedly, caller), 0);
}

static void finish_caller(Caller *caller) {
    assert_int_equal(pthread_join(caller->thread, NULL), 0);
    assert_int_equal(caller->failures, 0);
    free_problem(caller->problem);
}

TEST(callers_share_the_pool) {
    Caller callers[4];
    for (size_t i = 0; i < COUNT(callers); i++)
        start_caller(&callers[i], (Sizes){130, 150, 4, 2, 16, 24});
    for (size_t i = 0; i < COUNT(callers); i++)
        finish_caller(&callers[i]);
}

TEST(a_child_forked_during_a_call_gets_a_pool_of_its_own) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    skip(); /* the sanitizers' own locks do not survive such a fork */
#endif
    Caller busy;
    start_caller(&busy, medium);
    for (int round = 0; round < 10; round++) {
        pid_t child = fork();
        assert_true(child >= 0);
        if (child == 0)
            _exit(pool_is_alive() && repeats(busy.problem, on_threads(3)) ? 0 : 1);
        int status;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(status, 0);
    }
    finish_caller(&busy);
}

typedef struct Gate {
    atomic_int waiting;
    atomic_bool is_open;
} Gate;

static void wait_at(void *argument, int32_t index) {
    (void)index;
    Gate *gate = argument;
    for (gate->waiting++; !gate->is_open;)
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

static void *call_until_open(void *gate) {
    cattn_where where = on_threads(ATTENDEES);
    cattn_run_in_parallel(&where, ATTENDEES, wait_at, gate);
    return NULL;
}

/* The fork above may miss the calls. This one cannot, and its child also closes the pool. */
TEST(a_child_forked_while_the_workers_are_busy_can_call_and_exit) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
    skip();
#endif
    cattn_attention problem = solved(random_problem(CATTN_F32, medium));
    Gate gate = {0};
    pthread_t caller;
    assert_int_equal(pthread_create(&caller, NULL, call_until_open, &gate), 0);
    while (gate.waiting < ATTENDEES)
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        bool works = pool_is_alive();
        alarm(60);
        exit(works && repeats(problem, on_threads(3)) ? 0 : 1);
    }
    gate.is_open = true;
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(pthread_join(caller, NULL), 0);
    free_problem(problem);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_thread_count_changes_no_bit),
        cmocka_unit_test(a_hidden_nan_reaches_the_same_rows_on_any_threads),
        cmocka_unit_test(lent_threads_may_run_the_tasks_one_by_one_in_any_order),
        cmocka_unit_test(a_tiny_job_stays_on_the_calling_thread),
        cmocka_unit_test(the_callers_rounding_mode_is_neither_used_nor_lost),
        cmocka_unit_test(sleeping_workers_wake_for_the_next_job),
        cmocka_unit_test(callers_share_the_pool),
        cmocka_unit_test(a_child_forked_during_a_call_gets_a_pool_of_its_own),
        cmocka_unit_test(a_child_forked_while_the_workers_are_busy_can_call_and_exit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
