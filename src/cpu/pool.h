/* Runs tasks on the caller's threads if it lends them, and otherwise on the library's own. */
#ifndef CATTN_CPU_POOL_H
#define CATTN_CPU_POOL_H

#include "cattn.h"

/* The most threads that a call may use there. */
int32_t cattn_count_threads(const cattn_where *where);

/* As cattn_run_tasks, for a count from 1 to cattn_count_threads. One task runs in place. */
void cattn_run_in_parallel(const cattn_where *where, int32_t count, cattn_task *task,
                           void *argument);

#endif
