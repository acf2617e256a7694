/* A block's threads are fibers, which run until they wait or give way. The warp of the highest rank
 * that can run does, and the copy engine ranks among the warps. Ranks are drawn at random and
 * change only now and then, so some warps get as far ahead as the barriers let them. */
#undef _FORTIFY_SOURCE /* whose longjmp refuses to change stacks */
#define _GNU_SOURCE
#include "block.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#define STACK_BYTES (128 * 1024 + 320) /* not a power of two, for the sake of the CPU's caches */
#define RANKS (1 << 20)
#define STEPS_PER_CHANGE 64

typedef struct Thread {
    jmp_buf start, now;
    bool has_stack;
    const void *cause; /* of its sleep, like the next two */
    const char *reason;
    uint32_t number;
    const char *instruction; /* at which it waits for `lanes` */
    uint32_t lanes;
    void *operands;
} Thread;

typedef struct Warp {
    uint32_t alive, awake, met; /* lanes */
    int64_t rank;
} Warp;

GpuPosition gpu_position;

static Thread threads[MOST_THREADS];
static Warp warps[MOST_WARPS];
static int warp_count;
static int64_t engine_rank, lowest_rank;
static Entry *kernel;
static const void *kernel_params;
static jmp_buf scheduler, launcher;
static bool in_thread, is_reporting, has_suspected;
static char failure[400];
static uint64_t chance;

void seed_chance(uint32_t seed) {
    chance = (seed + 1ULL) * 0x9e3779b97f4a7c15;
}

uint32_t draw(uint32_t choices) {
    chance = chance * 6364136223846793005 + 1442695040888963407;
    return (uint32_t)((chance >> 32) * choices >> 32);
}

static uint32_t own_bit(void) {
    return 1U << own_thread() % LANES;
}

/* ---- Within a thread ------------------------------------------------------------------------- */

void give_way(void) {
    if (!_setjmp(threads[own_thread()].now))
        _longjmp(scheduler, 1);
    if (is_reporting) {
        print_trace(kernel);
        _longjmp(scheduler, 1);
    }
}

void dawdle(void) {
    if (draw(2))
        warps[own_warp()].rank = --lowest_rank;
    give_way();
}

void sleep_on(const void *cause, const char *reason, uint32_t number) {
    Thread *self = &threads[own_thread()];
    self->cause = cause;
    self->reason = reason;
    self->number = number;
    warps[own_warp()].awake &= ~own_bit();
    give_way();
    self->cause = NULL;
}

void wake(const void *cause) {
    for (int thread = 0; thread < warp_count * LANES; thread++)
        if (threads[thread].cause == cause)
            warps[thread / LANES].awake |= 1U << thread % LANES;
}

int living_warps(void) {
    int count = 0;
    for (int warp = 0; warp < warp_count; warp++)
        count += warps[warp].alive != 0;
    return count;
}

/* False if some of the lanes are still at a meeting of other lanes. */
static bool collect_operands(uint32_t due, void *operands[LANES]) {
    const Thread *self = &threads[own_thread()], *lanes = &threads[own_warp() * LANES];
    for (int lane = 0; lane < LANES; lane++) {
        operands[lane] = NULL;
        if (!(due >> lane & 1))
            continue;
        if (lanes[lane].lanes != self->lanes)
            return false;
        if (lanes[lane].instruction != self->instruction &&
            strcmp(lanes[lane].instruction, self->instruction) != 0)
            fail("this lane is at %s, but lane %d at %s", self->instruction, lane,
                 lanes[lane].instruction);
        operands[lane] = lanes[lane].operands;
    }
    return true;
}

static void join(uint32_t lanes, bool needs_all, const char *instruction, Perform *perform,
                 void *operands) {
    Thread *self = &threads[own_thread()];
    Warp *warp = &warps[own_warp()];
    if (!(lanes & own_bit()))
        fail("the mask %#x of %s leaves out this lane", lanes, instruction);
    self->instruction = instruction;
    self->lanes = lanes;
    self->operands = operands;
    warp->met |= own_bit();
    while (self->instruction) {
        uint32_t due = lanes & warp->alive;
        void *all[LANES];
        if (needs_all && due != lanes)
            fail("%s needs a whole warp, but some lanes have ended", instruction);
        if ((warp->met & due) != due || !collect_operands(due, all)) {
            sleep_on(warp, instruction, lanes);
            continue;
        }
        warp->met &= ~due;
        perform(all);
        for (uint32_t left = due; left; left &= left - 1)
            threads[own_warp() * LANES + __builtin_ctz(left)].instruction = NULL;
        warp->awake |= due;
        give_way();
    }
}

void meet(uint32_t lanes, const char *instruction, Perform *perform, void *operands) {
    join(lanes, false, instruction, perform, operands);
}

void meet_whole_warp(const char *instruction, Perform *perform, void *operands) {
    join(ALL_LANES, true, instruction, perform, operands);
}

/* This never returns, so each block can start the thread again from the same frame. */
static void thread_main(void) {
    if (!_setjmp(threads[own_thread()].start))
        _longjmp(scheduler, 1);
    kernel(kernel_params);
    Warp *warp = &warps[own_warp()];
    warp->alive &= ~own_bit();
    warp->awake = warp->alive; /* they may have been waiting for this lane */
    if (!warp->alive)
        recount_barriers();
    _longjmp(scheduler, 1);
}

void fail(const char *format, ...) {
    int length = snprintf(failure, sizeof failure, "block %u", gpu_position.block.x);
    if (in_thread)
        length += snprintf(failure + length, sizeof failure - length, ", thread %d", own_thread());
    length += snprintf(failure + length, sizeof failure - length, ": ");
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(failure + length, sizeof failure - length, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s\n", failure);
    if (in_thread)
        print_trace(kernel);
    _longjmp(launcher, 1);
}

void suspect(const char *what, uint32_t address) {
    if (has_suspected)
        return;
    has_suspected = true;
    fprintf(stderr, "block %u, warp %d: shared memory at %#x %s, and is taken as NaN\n",
            gpu_position.block.x, own_warp(), address, what);
    print_trace(kernel);
}

const char *last_failure(void) {
    return failure;
}

/* ---- The scheduler --------------------------------------------------------------------------- */

static void give_stack(int thread) {
    static _Alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK_BYTES};
    makecontext(&context, thread_main, 0);
    gpu_position.thread.x = thread;
    if (!_setjmp(scheduler))
        setcontext(&context);
    threads[gpu_position.thread.x].has_stack = true;
}

static void resume(int thread) {
    gpu_position.thread.x = thread;
    in_thread = true;
    if (!_setjmp(scheduler))
        _longjmp(threads[gpu_position.thread.x].now, 1);
    in_thread = false;
}

static void start_threads(void) {
    warp_count = (int)(gpu_position.threads.x + LANES - 1) / LANES;
    for (int warp = 0; warp < warp_count; warp++)
        warps[warp] = (Warp){.rank = draw(RANKS)};
    for (int index = 0; index < (int)gpu_position.threads.x; index++) {
        Thread *thread = &threads[index];
        if (!thread->has_stack)
            give_stack(index);
        memcpy(thread->now, thread->start, sizeof thread->now);
        thread->cause = NULL;
        warps[index / LANES].awake = warps[index / LANES].alive |= 1U << index % LANES;
    }
    engine_rank = draw(RANKS);
    in_thread = is_reporting = has_suspected = false;
}

static int best_warp(void) {
    int best = -1;
    for (int warp = 0; warp < warp_count; warp++)
        if (warps[warp].awake && (best < 0 || warps[warp].rank > warps[best].rank))
            best = warp;
    return best;
}

/* Each lane that is awake runs once, in one of 32 orders. */
static void run_warp(int warp) {
    uint32_t lanes = warps[warp].awake, order = draw(LANES);
    for (uint32_t turn = 0; turn < LANES; turn++)
        if (lanes >> (turn ^ order) & 1)
            resume(warp * LANES + (int)(turn ^ order));
}

static bool sleep_alike(const Thread *a, const Thread *b) {
    return a->cause == b->cause && a->reason == b->reason && a->number == b->number;
}

_Noreturn static void report_deadlock(void) {
    is_reporting = true;
    for (int warp = 0; warp < warp_count; warp++) {
        const Thread *lanes = &threads[warp * LANES];
        /* Those whose meeting is complete only wait for the lane that performs it. */
        uint32_t left = 0;
        for (int lane = 0; lane < LANES; lane++)
            left |= (uint32_t)(lanes[lane].cause != &warps[warp]) << lane;
        for (left = (left | warps[warp].met) & warps[warp].alive; left;) {
            int first = __builtin_ctz(left);
            uint32_t alike = 0;
            for (int lane = first; lane < LANES; lane++)
                alike |= (uint32_t)(left >> lane & 1 && sleep_alike(&lanes[first], &lanes[lane]))
                         << lane;
            left &= ~alike;
            fprintf(stderr, "\nwarp %d, lanes %08x: %s %#x\n", warp, alike, lanes[first].reason,
                    lanes[first].number);
            resume(warp * LANES + first);
        }
    }
    fail("deadlock");
}

static void schedule(void) {
    for (;;) {
        if (draw(STEPS_PER_CHANGE) == 0) {
            int changed = (int)draw(warp_count + 1);
            *(changed < warp_count ? &warps[changed].rank : &engine_rank) = draw(RANKS);
        }
        int warp = best_warp();
        if (warp < 0 && living_warps() == 0)
            return;
        if ((warp < 0 || engine_rank > warps[warp].rank) && (finish_a_load() || finish_a_copy()))
            continue;
        if (warp < 0)
            report_deadlock();
        run_warp(warp);
    }
}

bool run_block(Entry *entry, const void *params) {
    kernel = entry;
    kernel_params = params;
    if (_setjmp(launcher))
        return false;
    reset_registers();
    reset_barriers();
    reset_copies();
    reset_transfers();
    reset_products();
    start_threads();
    schedule();
    check_end_of_transfers();
    check_end_of_shared_memory();
    return true;
}
