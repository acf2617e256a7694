/* cp.async. The destination is garbage from the start of a copy until its thread has waited for it,
 * or until an mbarrier has been told. */
#include "block.h"

#include <string.h>

#define MOST_COPIES 256

/* With no bytes, an arrival on the mbarrier `to`. */
typedef struct Copy {
    const void *from;
    uint32_t to, bytes, group;
} Copy;

typedef struct Queue {
    uint32_t started, finished, groups;
} Queue;

static Copy copies[MOST_THREADS][MOST_COPIES];
static Queue queues[MOST_THREADS];
static uint32_t arrivals[MOST_THREADS], all_arrivals;

void reset_copies(void) {
    memset(queues, 0, sizeof queues);
    memset(arrivals, 0, sizeof arrivals);
    all_arrivals = 0;
}

static const Copy *oldest_copy(int thread) {
    return &copies[thread][queues[thread].finished % MOST_COPIES];
}

static void finish_oldest(int thread) {
    const Copy *copy = oldest_copy(thread);
    queues[thread].finished++;
    if (copy->bytes == 0) {
        arrivals[thread]--, all_arrivals--;
        count_on_barrier(copy->to, 1, 0);
        return;
    }
    char *to = shared_bytes(copy->to, copy->bytes, copy->bytes);
    if (copy->from)
        memcpy(to, copy->from, copy->bytes);
    else
        memset(to, 0, copy->bytes);
    note_store(copy->to, thread);
}

static void enqueue(const void *from, uint32_t to, uint32_t bytes) {
    Queue *queue = &queues[own_thread()];
    if (queue->started - queue->finished == MOST_COPIES)
        finish_oldest(own_thread());
    copies[own_thread()][queue->started++ % MOST_COPIES] = (Copy){from, to, bytes, queue->groups};
}

void gpu_copy(uint32_t to, const void *from, uint32_t bytes) {
    if ((uintptr_t)from % bytes)
        fail("cp.async reads from %p, which is not a multiple of %u", from, bytes);
    memset(shared_bytes(to, bytes, bytes), GARBAGE, bytes);
    enqueue(from, to, bytes);
}

void gpu_commit_copies(void) {
    queues[own_thread()].groups++;
}

void gpu_await_copies(int pending) {
    const Queue *queue = &queues[own_thread()];
    while (queue->finished < queue->started &&
           oldest_copy(own_thread())->group + pending < queue->groups)
        finish_oldest(own_thread());
}

void gpu_arrive_after_copies(uint32_t barrier) {
    enqueue(NULL, barrier, 0);
    arrivals[own_thread()]++, all_arrivals++;
}

bool finish_a_copy(void) {
    if (all_arrivals == 0)
        return false;
    uint32_t thread = draw(gpu_position.threads.x);
    while (arrivals[thread] == 0)
        thread = (thread + 1) % gpu_position.threads.x;
    finish_oldest((int)thread);
    return true;
}
