/* Each thing that a CPU call asks of the system is refused in turn: memory, files, threads. The
 * linker sends the library's requests here. */
#define _POSIX_C_SOURCE 200809L
#include "modified_problem.h"
#include "random_function.h"

#include <errno.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

/* The requests from `first` to `last` fail. Only the calling thread makes any. */
static struct {
    int first, last, made;
    bool is_on;
} shortage;

static bool is_refused(void) {
    if (!shortage.is_on)
        return false;
    shortage.made++;
    return shortage.made >= shortage.first && shortage.made <= shortage.last;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
#define WRAP(result, name, refusal, parameters, arguments)                                         \
    static int granted_##name;                                                                     \
    result __real_##name parameters;                                                               \
    result __wrap_##name parameters {                                                              \
        return is_refused() ? (refusal) : (granted_##name++, __real_##name arguments);             \
    }
typedef void Handler(void);
typedef void *Routine(void *);
WRAP(void *, malloc, NULL, (size_t bytes), (bytes))
WRAP(void *, calloc, NULL, (size_t count, size_t bytes), (count, bytes))
WRAP(void *, aligned_alloc, NULL, (size_t alignment, size_t bytes), (alignment, bytes))
WRAP(void *, realloc, NULL, (void *old, size_t bytes), (old, bytes))
WRAP(FILE *, fopen, NULL, (const char *path, const char *mode), (path, mode))
WRAP(int, pthread_atfork, ENOMEM, (Handler * a, Handler *b, Handler *c), (a, b, c))
WRAP(int, pthread_create, EAGAIN, (pthread_t * t, const pthread_attr_t *a, Routine *r, void *x),
     (t, a, r, x))
// NOLINTEND(bugprone-reserved-identifier)

/* Each of these writes its main result to `result`, and the rest to what `c` has. */
typedef cattn_status Call(Case c, void *result, const cattn_where *where);

static cattn_status forward(Case c, void *result, const cattn_where *where) {
    c.p.out.data = result;
    return cattn_forward(&c.p, where);
}

static cattn_status backward(Case c, void *result, const cattn_where *where) {
    c.g.dk.data = result;
    return cattn_backward(&c.p, &c.g, where);
}

/* The summary is made ahead, since that allocates too. */
static cattn_status forward_with_functions(Case c, void *result, const cattn_where *where) {
    Draft score = {0}, mask = {0};
    OP(&score, NEG, ARGUMENT(&score, SCORE));
    OP(&mask, LESS_EQUAL, ARGUMENT(&mask, QUERY), ARGUMENT(&mask, KEY));
    c.p.score_mod = &score.function;
    c.p.mask_mod = &mask.function;
    _Alignas(16) char summary[16];
    cattn_status status = cattn_plan_mask_mod_summary(&c.p, where, &c.p.mask_mod_summary_bytes);
    if (status == CATTN_OK)
        status = cattn_summarize_mask_mod(&c.p, summary, c.p.mask_mod_summary_bytes, where);
    c.p.mask_mod_summary = summary;
    return status == CATTN_OK ? forward(c, result, where) : status;
}

static cattn_status quantize(Case c, void *result, const cattn_where *where) {
    const int64_t *shape = c.p.k.shape;
    cattn_quantization quantization = {
        .size = sizeof quantization,
        .input = c.p.k,
        .out = cattn_dense(result, CATTN_F8_E4M3, 1, shape[TOKEN], shape[HEAD], shape[DIM]),
        .scale = cattn_dense(c.g.dk.data, CATTN_F32, 1, shape[HEAD], shape[TOKEN], 1)};
    return cattn_quantize(&quantization, where);
}

static cattn_status append(Case c, void *result, const cattn_where *where) {
    cattn_new_tokens tokens = {.size = sizeof tokens, .k = c.p.k};
    const int32_t length = (int32_t)c.p.k.shape[TOKEN];
    cattn_attention cache = {
        .size = sizeof cache, .k = c.p.k, .k_lengths = &length, .has_cache = true};
    cache.k.data = result;
    return cattn_append(&cache, &tokens, where);
}

enum { SURVIVED = 10, REFUSED, UNTOUCHED, WRONG };

/* The same call follows without a shortage. It must work, and start the missing workers, unless
 * the pool could not prepare for fork. No result is larger than k. */
static int meet_shortage(Call *call, Case c, int64_t threads) {
    cattn_where where = {.size = sizeof where, .threads = threads};
    size_t bytes = bytes_of(c.p.k);
    void *blank = hold(bytes), *got = hold(bytes), *wanted = hold(bytes);
    shortage.is_on = true;
    cattn_status status = call(c, got, &where);
    shortage.is_on = false;
    if (call(c, wanted, &where) != CATTN_OK || memcmp(wanted, blank, bytes) == 0)
        return WRONG;
    if (threads && granted_pthread_create != (granted_pthread_atfork ? threads - 1 : 0))
        return WRONG;
    if (status == CATTN_OUT_OF_MEMORY && strstr(cattn_last_error(), "could not allocate"))
        return memcmp(got, blank, bytes) == 0 ? REFUSED : WRONG;
    if (status != CATTN_OK || memcmp(got, wanted, bytes) != 0)
        return WRONG;
    return shortage.made < shortage.first ? UNTOUCHED : SURVIVED;
}

/* In a child, since only a process's first call reads files and starts the pool. */
static int outcome_of(Call *call, Case c, int64_t threads) {
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        exit(meet_shortage(call, c, threads));
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status));
    return WEXITSTATUS(status);
}

/* Returns how often the call failed. */
static int refuse_each_in_turn(Call *call, Case c, int64_t threads, bool all_later_too) {
    int refusals = 0, survivals = 0, outcome;
    for (shortage.first = 1;; shortage.first++) {
        shortage.last = all_later_too ? INT32_MAX : shortage.first;
        if ((outcome = outcome_of(call, c, threads)) == UNTOUCHED)
            break;
        assert_in_range(outcome, SURVIVED, REFUSED);
        refusals += outcome == REFUSED;
        survivals += outcome == SURVIVED;
    }
    assert_true(survivals >= threads); /* one for each worker, and one for the handler of fork */
    return refusals;
}

static void check_shortages(Call *call, cattn_dtype dtype, Sizes sizes, bool allocates) {
    Case c = run_forward(plain_case(dtype, 1, sizes), NULL, 0);
    blank_gradients(&c.g);
    assert_int_equal(refuse_each_in_turn(call, c, 0, false) > 0, allocates);
    assert_int_equal(refuse_each_in_turn(call, c, 3, false) > 0, allocates);
    assert_int_equal(refuse_each_in_turn(call, c, 3, true) > 0, allocates);
    release_all();
}

TEST(a_pass_survives_a_shortage_or_writes_nothing) {
    const Sizes sizes = {4, 200, 96, 12, 32, 32};
    check_shortages(forward, CATTN_F32, sizes, true);
    check_shortages(forward, CATTN_F8_E4M3, sizes, true);
    check_shortages(forward_with_functions, CATTN_F32, sizes, true);
    check_shortages(backward, CATTN_F32, sizes, true);
}

TEST(a_call_without_a_workspace_survives_every_shortage) {
    const Sizes sizes = {1, 4000, 1, 1, 256, 1};
    check_shortages(quantize, CATTN_F32, sizes, false);
    check_shortages(append, CATTN_F32, sizes, false);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pass_survives_a_shortage_or_writes_nothing),
        cmocka_unit_test(a_call_without_a_workspace_survives_every_shortage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
