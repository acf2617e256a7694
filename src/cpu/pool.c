/* The pool starts on first use. A caller posts its job and then works on it too, so a job is done
 * even if the workers are busy with other callers' jobs, or could not be started. */
#include "cpu/pool.h"

#include "base/freestanding.h"
#include "cpu/system.h"

#include <stdatomic.h>

enum {
    MAX_THREADS = 1024,
    SPIN_NANOSECONDS = 50000 /* about what it costs to sleep and be woken */
};

typedef struct Job {
    cattn_task *task;
    void *argument;
    int32_t count, started;
    atomic_int unfinished;
    struct Job *next;
} Job;

/* The lock guards every change but to `callers`. A thread that spins reads the atomics without. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    _Atomic(Job *) jobs; /* those with a task yet to start, oldest first */
    atomic_int callers;
    bool closed;
    int32_t workers;
    pthread_t threads[MAX_THREADS];
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER,
          .posted = PTHREAD_COND_INITIALIZER,
          .finished = PTHREAD_COND_INITIALIZER};

static void lock_pool(void) {
    pthread_mutex_lock(&pool.lock);
}

static void unlock_pool(void) {
    pthread_mutex_unlock(&pool.lock);
}

/* The lock is only ever held for a moment, far less than a sleep would take. */
static void lock_pool_eagerly(void) {
    for (int attempt = 0; attempt < 100; attempt++, cattn_relax())
        if (pthread_mutex_trylock(&pool.lock) == 0)
            return;
    lock_pool();
}

/* In the list of jobs, puts `with` in the place of `job`, which is NULL for the list's end. */
static void replace_job(const Job *job, Job *with) {
    Job *before = pool.jobs;
    if (before == job) {
        pool.jobs = with;
        return;
    }
    while (before->next != job)
        before = before->next;
    before->next = with;
}

/* Is called, and returns, with the lock held. */
static void run_next_task(Job *job) {
    int32_t index = job->started++;
    if (job->started == job->count)
        replace_job(job, job->next);
    unlock_pool();
    job->task(job->argument, index);
    lock_pool_eagerly();
    if (--job->unfinished == 0) /* from here on the job may be gone */
        pthread_cond_broadcast(&pool.finished);
}

static bool has_work(const Job *unused) {
    (void)unused;
    return pool.jobs;
}

static bool is_finished(const Job *job) {
    return job->unfinished == 0;
}

/* Lets go of the lock and spins for a while, in the hope of not having to sleep. */
static void spin_until(bool (*condition)(const Job *), const Job *job) {
    if (condition(job))
        return;
    unlock_pool();
    int64_t deadline = cattn_nanoseconds() + SPIN_NANOSECONDS;
    while (!condition(job) && cattn_nanoseconds() < deadline)
        cattn_relax();
    lock_pool_eagerly();
}

static void *serve(void *unused) {
    lock_pool();
    while (!pool.closed) {
        spin_until(has_work, NULL);
        if (pool.jobs)
            run_next_task(pool.jobs);
        else if (!pool.closed)
            pthread_cond_wait(&pool.posted, &pool.lock);
    }
    unlock_pool();
    return unused;
}

/* A child of fork has none of the workers, and none of the other callers. */
static void reset_in_child(void) {
    pool.jobs = NULL;
    pool.callers = 0;
    pool.workers = 0;
    pthread_cond_init(&pool.posted, NULL);
    pthread_cond_init(&pool.finished, NULL);
    pthread_mutex_init(&pool.lock, NULL);
}

static void watch_for_fork(void) {
    pool.closed = pthread_atfork(NULL, NULL, reset_in_child) != 0;
}

/* Workers must be gone before dlclose unmaps their code. A call that is under way means that the
 * process is exiting instead, and that should not wait for it. */
__attribute__((destructor)) static void close_pool(void) {
    if (pool.callers)
        return;
    lock_pool();
    pool.closed = true;
    int32_t workers = pool.workers;
    pthread_cond_broadcast(&pool.posted);
    unlock_pool();
    for (int32_t i = 0; i < workers; i++)
        pthread_join(pool.threads[i], NULL);
}

static void run_on_pool(int32_t count, cattn_task *task, void *argument) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_fork);
    Job job = {.task = task, .argument = argument, .count = count, .unfinished = count};
    pool.callers++;
    lock_pool_eagerly();
    while (!pool.closed && pool.workers < count - 1 &&
           cattn_start_thread(&pool.threads[pool.workers], serve))
        pool.workers++;
    replace_job(NULL, &job);
    for (int32_t i = 1; i < count; i++)
        pthread_cond_signal(&pool.posted);

    while (job.started < count)
        run_next_task(&job);
    spin_until(is_finished, &job);
    while (!is_finished(&job))
        pthread_cond_wait(&pool.finished, &pool.lock);
    unlock_pool();
    pool.callers--;
}

int32_t cattn_count_threads(const cattn_where *where) {
    return (int32_t)min64(where->threads ? where->threads : cattn_count_processors(), MAX_THREADS);
}

void cattn_run_in_parallel(const cattn_where *where, int32_t count, cattn_task *task,
                           void *argument) {
    if (count == 1) {
        task(argument, 0);
    } else if (where->run_tasks) {
        where->run_tasks(where->run_tasks_context, count, task, argument);
    } else {
        /* The workers use the caller's stack, so it must not be cancelled while it waits. */
        int cancel_state;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
        run_on_pool(count, task, argument);
        pthread_setcancelstate(cancel_state, &cancel_state);
    }
}
