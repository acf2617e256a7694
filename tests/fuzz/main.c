/* fuzz FIRST COUNT: so many rounds from that one on, at each CPU level that this machine runs, or
 * only at CATTN_CPU_LEVEL. Each level takes other rounds. call.h says what a round is. */
#include "call.h"
#include "memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_KERNELS = 64, HANG_SECONDS = 120, ROUNDS_TO_LAUNCH_ALL = 100 };

typedef struct Tally {
    long long round, refused;
    bool launched[MOST_KERNELS];
} Tally;

static void print_call(Call *call) {
    Slot slots[MOST_SLOTS];
    printf("%s%s\n", call->function->name, call->is_spoilt ? ", spoilt" : "");
    for (const Slot *slot = slots, *end = slots + list_slots(call, slots); slot < end; slot++) {
        const cattn_tensor *t = slot->at;
        long long bits = 0;
        memcpy(&bits, slot->at, min64((int64_t)slot->field->bytes, sizeof bits));
        if (has_type(*slot, "cattn_tensor") && (t->dtype || t->data)) {
            printf("  %s: %p, dtype %d, sizes x strides", slot->field->name, t->data, t->dtype);
            for (int axis = 0; axis < AXES; axis++)
                printf(" %lldx%lld", (long long)t->shape[axis], (long long)t->stride[axis]);
            puts("");
        } else if (bits && has_type(*slot, "double")) {
            printf("  %s: %g\n", slot->field->name, *(double *)slot->at);
        } else if (bits) {
            printf("  %s: %lld\n", slot->field->name, bits);
        }
    }
    fflush(stdout);
}

static void play_round(Tally *tally, bool prints) {
    seed_chance((uint64_t)tally->round);
    bool spoils = one_in(2);
    Call call = {.function = some_function()};
    call.work = spoils ? 10000 : ONE_OF(10000, 100000, 100000, 300000, 300000, 3000000);
    draw_where(&call);
    call.function->draw(&call);
    for (int d = 0; d < DESCRIPTORS; d++) {
        size_t bytes, *size = descriptor_of(&call, d, &bytes);
        *size = bytes;
    }
    for (int64_t changes = spoils ? ONE_OF(1, 1, 1, 2, 4) : 0; changes > 0; changes--)
        spoil(&call);
    furnish(&call);
    if (prints)
        print_call(&call);
    bool was_refused;
    const char *kernel = judge(&call, &was_refused), *name;
    tally->refused += was_refused;
    for (int32_t i = 0; kernel && (name = cattn_kernel_name(CATTN_CPU, i)); i++)
        tally->launched[i] |= strcmp(kernel, name) == 0;
    try_scalar_functions();
    release_memory();
    if (one_in(3))
        try_operations();
    release_memory();
}

/* A kernel's name is its level's, with _ for -, and then its pass. */
static void find_level(const char *kernel, char level[32]) {
    snprintf(level, 32, "%.*s", (int)(strrchr(kernel, '_') - kernel), kernel);
    for (char *at = level; (at = strchr(at, '_'));)
        *at = '-';
}

static void play_level(const char *level, long long count, Tally *tally) {
    cattn_device device = {.size = sizeof device};
    setenv("CATTN_CPU_LEVEL", level, true);
    cattn_tensor one = cattn_dense(NULL, CATTN_BF16, 1, 1, 1, 1); /* AMX may yet be refused */
    cattn_attention problem = {.size = sizeof problem, .q = one, .k = one, .v = one, .out = one};
    if (cattn_plan_forward(&problem, NULL, &(cattn_plan){.size = sizeof(cattn_plan)}) ||
        cattn_describe_device(NULL, &device))
        found("%s", cattn_last_error());
    if (strcmp(device.architecture, level) != 0) {
        printf("%s: not on this machine\n", level);
        return;
    }
    for (long long end = tally->round + count; tally->round < end; tally->round++) {
        alarm(HANG_SECONDS);
        play_round(tally, count == 1);
    }
    const char *kernel;
    for (int32_t i = 0; (kernel = cattn_kernel_name(CATTN_CPU, i)); i++) {
        char own[32];
        find_level(kernel, own);
        if (strcmp(own, level) == 0 && !tally->launched[i] && count >= ROUNDS_TO_LAUNCH_ALL)
            found("%s was never launched", kernel);
    }
    printf("%s: %lld calls right, %lld refused\n", level, count - tally->refused, tally->refused);
}

/* In a child, since a process reads its level once, and so that a crash can be given its round. */
static bool passes(const char *program, const char *level, long long first, long long count) {
    Tally *tally =
        mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (tally == MAP_FAILED)
        found("no memory");
    tally->round = first;
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        play_level(level, count, tally);
        exit(EXIT_SUCCESS);
    }
    int status = -1;
    waitpid(child, &status, 0);
    if (status)
        printf("FAILED%s%s; to repeat: CATTN_CPU_LEVEL=%s %s %lld 1\n",
               WIFSIGNALED(status) ? ": " : "",
               WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "", level, program,
               tally->round);
    return status == 0;
}

int main(int argc, char **argv) {
    long long first = argc == 3 ? strtoll(argv[1], NULL, 10) : 0;
    long long count = argc == 3 ? strtoll(argv[2], NULL, 10) : 0;
    if (count < 1)
        found("Usage: fuzz FIRST COUNT");
    setenv("CUDA_VISIBLE_DEVICES", "", true); /* a spoilt call may send host memory to a GPU */
    const char *only = getenv("CATTN_CPU_LEVEL"), *kernel;
    int played = 0, failed = 0;
    for (int32_t i = 0; (kernel = cattn_kernel_name(CATTN_CPU, i)); i++) {
        char level[32];
        find_level(kernel, level);
        if (strstr(kernel, "_forward") && (!only || !*only || strcmp(only, level) == 0))
            failed += !passes(argv[0], level, first + count * played++, count);
    }
    return played && !failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
