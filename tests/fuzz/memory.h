/* Memory that borders on unmapped pages, and that knows whether it has changed. */
#ifndef CATTN_FUZZ_MEMORY_H
#define CATTN_FUZZ_MEMORY_H

#include <stdbool.h>
#include <stdint.h>

/* A call that succeeds may change a scratch block as it likes. */
typedef enum Use { KEPT, SCRATCH } Use;

/* So many blocks, `step` bytes apart, with unmapped pages between them. Each is full of 0xff, which
 * is NaN in every dtype. The first ends where its page does, or at times starts there. Returns it,
 * or NULL if that is too much to ask. */
char *new_blocks(int64_t count, int64_t bytes, int64_t step, Use use);
char *new_block(int64_t bytes, Use use);

/* A place for so many bytes inside an earlier block, or NULL. As scratch, all that block is. */
char *borrow(int64_t bytes, int64_t alignment, Use use);

void remember_memory(void);
bool memory_has_changed(bool counts_scratch);
void release_memory(void);

#endif
