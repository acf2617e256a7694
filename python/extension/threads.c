/* Running CPU tasks on PyTorch's OpenMP threads. They spin for a while after each of its operators,
 * so a second pool would have to fight them for the cores. */
#include "extension.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

/* OpenMP's threads do not survive a fork, and a child that waits for them hangs. */
static bool forked;

static void note_fork(void) {
    forked = true;
}

bool watch_for_forks(void) {
    return pthread_atfork(NULL, NULL, note_fork) == 0 ||
           RAISE(PyExc_MemoryError, "could not register a fork handler");
}

typedef struct Tasks {
    cattn_task *task;
    void *argument;
    int64_t count;
    _Atomic int64_t next;
} Tasks;

static void draw_tasks(void *argument) {
    Tasks *tasks = argument;
    for (int64_t index = tasks->next++; index < tasks->count; index = tasks->next++)
        tasks->task(tasks->argument, (int32_t)index);
}

/* The whole team starts even for fewer tasks: OpenMP ends the threads that a region leaves out. */
static void run_on_team(void *context, int32_t count, cattn_task *task, void *argument) {
    const Team *team = context;
    Tasks tasks = {.task = task, .argument = argument, .count = count};
    if (count > 1)
        team->parallel(draw_tasks, &tasks, team->threads, 0);
    else
        draw_tasks(&tasks);
}

bool choose_threads(const Library *library, Team *team, cattn_where *where) {
    if (library->count_threads == Py_None)
        return true;
    PyObject *count = PyObject_CallNoArgs(library->count_threads);
    if (!count)
        return false;
    where->threads = PyLong_AsLong(count);
    Py_DECREF(count);
    void *parallel = PyLong_AsVoidPtr(library->openmp);
    if (parallel && !forked) {
        memcpy((void *)&team->parallel, (const void *)&parallel, sizeof parallel);
        team->threads = (unsigned)where->threads;
        where->run_tasks = run_on_team;
        where->run_tasks_context = team;
    }
    return !PyErr_Occurred();
}
