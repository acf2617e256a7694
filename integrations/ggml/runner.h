/* The threads and the memory of one instance of the back end. */
#ifndef CATTN_GGML_RUNNER_H
#define CATTN_GGML_RUNNER_H

#include <cattn.h>

/* It only grows, so a model's calls soon stop allocating. */
typedef struct Buffer {
    void *data;
    size_t bytes;
} Buffer;

typedef enum BufferUse {
    WORKSPACE,
    ROUNDED_QUERIES,
    ROW_RANGES,
    KEY_BOUNDS,
    SEEN_KEYS,
    PAGE_TABLE,
    GATHERED_MASK,
    SLOPED_MASK,
    BUFFERS
} BufferUse;

typedef struct Runner {
    int32_t threads;
    Buffer buffers[BUFFERS];
} Runner;

/* So many bytes with any contents, or NULL if there is no memory. */
void *reserve(Runner *runner, BufferUse use, size_t bytes);
void release_buffers(Runner *runner);

/* Runs task(argument, row) for each row, on all threads if the rows' elements are worth that. */
void for_each_row(const Runner *runner, int64_t rows, int64_t row_elements, cattn_task *task,
                  void *argument);

cattn_status run_problem(Runner *runner, const cattn_attention *problem);

#endif
