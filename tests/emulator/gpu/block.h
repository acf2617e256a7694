/* The one thread block that is running, as the parts of the emulated GPU see it. */
#ifndef CATTN_TESTS_EMULATOR_BLOCK_H
#define CATTN_TESTS_EMULATOR_BLOCK_H

#include "instructions.h"

#include <stddef.h>

enum { LANES = 32, MOST_THREADS = 1024, MOST_WARPS = MOST_THREADS / LANES };
enum { PIECE_BYTES = 16 };
#define ALL_LANES 0xffffffffU
#define GARBAGE 0xff /* these bytes are NaN in every dtype */

static inline int own_thread(void) {
    return (int)gpu_position.thread.x;
}

static inline int own_warp(void) {
    return own_thread() / LANES;
}

/* ---- threads.c ------------------------------------------------------------------------------- */

typedef void Entry(const void *params);

/* Runs the block that gpu_position names. False if it fails. */
bool run_block(Entry *entry, const void *params);

void seed_chance(uint32_t seed);
uint32_t draw(uint32_t choices);

/* Lets other warps go first, if they rank higher. A warp that dawdles may lose its rank. */
void give_way(void);
void dawdle(void);

/* A thread may also wake for no reason. `reason` and `number` are for the report of a deadlock. */
void sleep_on(const void *cause, const char *reason, uint32_t number);
void wake(const void *cause);
int living_warps(void);

/* A warp's lanes meet, and the last performs the instruction for all. It gets each lane's
 * `operands`, or NULL for a lane that does not take part. */
typedef void Perform(void *const operands[LANES]);
void meet(uint32_t lanes, const char *instruction, Perform *perform, void *operands);

/* The same, but it is a fault if any of the 32 is missing. */
void meet_whole_warp(const char *instruction, Perform *perform, void *operands);

/* Ends the launch, and reports where the running thread is. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
const char *last_failure(void);

/* Reports what is a fault only if the results show it. Only a block's first is printed. */
void suspect(const char *what, uint32_t address);

/* ---- trace.c --------------------------------------------------------------------------------- */

/* Prints the kernel's lines that led to this call. */
void print_trace(Entry *entry);

/* ---- memory.c -------------------------------------------------------------------------------- */

void reset_shared_memory(uint32_t bytes);
void check_end_of_shared_memory(void);

/* Checks the bounds and the alignment. */
char *shared_bytes(uint32_t address, uint32_t bytes, uint32_t alignment);

/* Whether TMA or a wgmma may read this piece: no thread has stored to it without a fence. */
bool is_fenced(uint32_t address);

/* Within one piece. The thread is negative for TMA. */
void note_store(uint32_t address, int thread);

/* Where a byte lies under a swizzle of 32, 64 or 128 bytes, or of 0 for none. */
static inline uint32_t swizzled(uint32_t address, uint32_t width) {
    return width ? address ^ (address >> 3 & (width - 16)) : address;
}

/* ---- The rest -------------------------------------------------------------------------------- */

void reset_registers(void);
void reset_barriers(void);
void reset_copies(void);
void reset_transfers(void);
void reset_products(void);

/* After a warp has ended. */
void recount_barriers(void);

/* Not by a thread, but as a copy lands. */
void count_on_barrier(uint32_t barrier, int arrivals, int bytes);
bool is_awaited(uint32_t barrier);

/* Each completes something that is under way, and is false if nothing is. */
bool finish_a_copy(void);
bool finish_a_load(void);

void check_end_of_transfers(void);

#endif
