/* A block's 16 numbered barriers, and mbarriers. */
#include "block.h"

#include <string.h>

/* These count whole warps, however many of their lanes are left. */
typedef struct Numbered {
    int expected, arrived; /* threads */
    uint32_t round;
    bool vote, outcome;
} Numbered;

typedef struct Arrival {
    int number, threads;
    bool waits, vote;
} Arrival;

enum { NUMBERS = 16 };
static Numbered numbered[NUMBERS];

void reset_barriers(void) {
    memset(numbered, 0, sizeof numbered);
}

static void open_if_full(Numbered *barrier) {
    int expected = barrier->expected ? barrier->expected : LANES * living_warps();
    if (barrier->arrived == 0 || barrier->arrived < expected)
        return;
    *barrier = (Numbered){.round = barrier->round + 1, .outcome = barrier->vote};
    wake(barrier);
}

void recount_barriers(void) {
    for (int number = 0; number < NUMBERS; number++)
        open_if_full(&numbered[number]);
}

static void arrive_as_warp(void *const operands[LANES]) {
    const Arrival own = *(Arrival *)operands[own_thread() % LANES];
    Numbered *barrier = &numbered[own.number];
    for (int lane = 0; lane < LANES; lane++) {
        const Arrival *other = operands[lane];
        if (other && (other->number != own.number || other->threads != own.threads))
            fail("lane %d is at another numbered barrier", lane);
        barrier->vote |= other && other->vote;
    }
    if (barrier->arrived && barrier->expected != own.threads)
        fail("barrier %d is for %d threads here, but for %d in another warp", own.number,
             own.threads, barrier->expected);
    uint32_t round = barrier->round;
    barrier->expected = own.threads;
    barrier->arrived += LANES;
    open_if_full(barrier);
    while (own.waits && barrier->round == round)
        sleep_on(barrier, "the numbered barrier", own.number);
    for (int lane = 0; lane < LANES; lane++)
        if (operands[lane])
            ((Arrival *)operands[lane])->vote = barrier->outcome;
}

bool gpu_numbered_barrier(int number, int threads, bool waits, bool vote) {
    if (number < 0 || number >= NUMBERS || threads % LANES)
        fail("there is no barrier %d for %d threads", number, threads);
    Arrival own = {number, threads, waits, vote};
    meet(ALL_LANES, waits ? "bar.sync" : "bar.arrive", arrive_as_warp, &own);
    return own.vote;
}

/* ---- mbarriers ------------------------------------------------------------------------------- */

/* It lies in shared memory, so a stray write to it shows. */
typedef struct Mbarrier {
    unsigned mark : 6, awaited : 1, parity : 1, expected : 12, pending : 12;
    int32_t bytes;
} Mbarrier;

enum { MARK = 0x2a, MOST_ARRIVALS = 4095, MOST_BYTES = (1 << 20) - 1 };

static Mbarrier *find_barrier(uint32_t address) {
    Mbarrier *barrier = (Mbarrier *)shared_bytes(address, sizeof *barrier, sizeof *barrier);
    if (barrier->mark != MARK)
        fail("the mbarrier at %#x is not initialized, or was overwritten", address);
    return barrier;
}

void gpu_barrier_init(uint32_t barrier, int arrivals) {
    if (arrivals < 1 || arrivals > MOST_ARRIVALS)
        fail("an mbarrier cannot count %d arrivals", arrivals);
    *(Mbarrier *)shared_bytes(barrier, sizeof(Mbarrier), sizeof(Mbarrier)) =
        (Mbarrier){.mark = MARK, .expected = arrivals, .pending = arrivals};
}

void count_on_barrier(uint32_t barrier, int arrivals, int bytes) {
    Mbarrier *state = find_barrier(barrier);
    if (arrivals > state->pending)
        fail("the mbarrier at %#x gets more than its %d arrivals", barrier, state->expected);
    state->pending -= arrivals;
    state->bytes += bytes;
    if (state->bytes > MOST_BYTES || state->bytes < -MOST_BYTES)
        fail("the mbarrier at %#x cannot count %d bytes", barrier, state->bytes);
    if (state->pending || state->bytes)
        return;
    state->pending = state->expected;
    state->parity ^= 1;
    state->awaited = false;
    wake(state);
}

bool is_awaited(uint32_t barrier) {
    return find_barrier(barrier)->awaited;
}

void gpu_barrier_arrive(uint32_t barrier, int bytes) {
    count_on_barrier(barrier, 1, bytes);
    dawdle();
}

/* As on a GPU, a thread that sleeps through two phases sees neither. */
void gpu_barrier_wait(uint32_t barrier, uint32_t parity) {
    if (parity > 1)
        fail("%u is no parity", parity);
    for (Mbarrier *state; (state = find_barrier(barrier))->parity == parity;) {
        state->awaited = true;
        sleep_on(state, parity ? "parity 1 of mbarrier" : "parity 0 of mbarrier", barrier);
    }
}
