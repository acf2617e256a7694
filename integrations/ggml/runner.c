#include "runner.h"

#include <stdlib.h>

/* One thread reads so many elements in about the time that it takes to start the others. */
enum { ELEMENTS_PER_FORK = 1 << 16 };

void *reserve(Runner *runner, BufferUse use, size_t bytes) {
    Buffer *buffer = &runner->buffers[use];
    if (!buffer->data || buffer->bytes < bytes) {
        free(buffer->data);
        buffer->bytes = 2 * bytes + 1; /* a context grows with each token */
        buffer->data = malloc(buffer->bytes);
    }
    return buffer->data;
}

void release_buffers(Runner *runner) {
    for (int use = 0; use < BUFFERS; use++)
        free(runner->buffers[use].data);
}

/* The team always has ggml's size: libgomp ends the threads that a smaller team leaves out. */
static void run_on_team(void *runner, int32_t count, cattn_task *task, void *argument) {
    (void)runner;
#ifdef _OPENMP
#pragma omp parallel for schedule(static) num_threads(((Runner *)runner)->threads)
#endif
    for (int32_t index = 0; index < count; index++)
        task(argument, index);
}

void for_each_row(const Runner *runner, int64_t rows, int64_t row_elements, cattn_task *task,
                  void *argument) {
    if (runner->threads > 1 && rows > 1 && rows * row_elements > ELEMENTS_PER_FORK)
        run_on_team((void *)runner, (int32_t)rows, task, argument);
    else
        for (int32_t row = 0; row < rows; row++)
            task(argument, row);
}

cattn_status run_problem(Runner *runner, const cattn_attention *problem) {
    cattn_where where = {.size = sizeof where, .threads = runner->threads};
#ifdef _OPENMP
    where.run_tasks = run_on_team;
    where.run_tasks_context = runner;
#endif
    cattn_plan plan = {.size = sizeof plan};
    cattn_status status = cattn_plan_forward(problem, &where, &plan);
    if (status != CATTN_OK)
        return status;
    where.workspace = reserve(runner, WORKSPACE, plan.workspace_bytes);
    where.workspace_bytes = plan.workspace_bytes;
    return where.workspace ? cattn_forward(problem, &where) : CATTN_OUT_OF_MEMORY;
}
