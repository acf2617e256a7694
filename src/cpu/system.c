#define _GNU_SOURCE
#include "cpu/system.h"

#include "base/freestanding.h"
#include "base/tensor.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum { LINE_BYTES = 1024 };

/* The index-th number in a file. It is 0 if the file is missing or has a word there, as "max". */
static int64_t read_number(const char *folder, const char *name, int index) {
    char text[2 * LINE_BYTES];
    (void)snprintf(text, sizeof text, "%s/%s", folder, name);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    int64_t number = 0;
    char *rest = fgets(text, sizeof text, file);
    for (int i = 0; rest && i <= index; i++)
        number = strtoll(rest, &rest, 10);
    (void)fclose(file);
    return number;
}

static int64_t folder_processors(const char *folder, bool version_2) {
    int64_t quota = read_number(folder, version_2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    int64_t period = read_number(folder, version_2 ? "cpu.max" : "cpu.cfs_period_us", version_2);
    return quota > 0 && period > 0 ? CEIL_DIV(quota, period) : INT32_MAX;
}

int32_t cattn_cgroup_processors(const char *membership, const char *root) {
    int64_t least = INT32_MAX;
    FILE *file = fopen(membership, "re");
    if (!file)
        return INT32_MAX;
    for (char line[LINE_BYTES], folder[LINE_BYTES]; fgets(line, sizeof line, file);) {
        /* A line is id:controllers:path, with no controllers in version 2. */
        line[strcspn(line, "\n")] = 0;
        char *controllers = strchr(line, ':');
        char *path = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!path)
            continue;
        *path++ = 0;
        bool version_2 = !*++controllers;
        if (!version_2 && !strstr(controllers, "cpu"))
            continue;
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = 0;
            (void)snprintf(folder, sizeof folder, "%s/%s%s", root, controllers, path);
            least = min64(least, folder_processors(folder, version_2));
        }
    }
    (void)fclose(file);
    return (int32_t)least;
}

static int32_t processors;

static void measure_processors(void) {
    processors = (int32_t)max64(sysconf(_SC_NPROCESSORS_ONLN), 1);
#ifdef __linux__
    cpu_set_t allowed[8]; /* the kernel refuses a mask that is shorter than its own */
    if (sched_getaffinity(0, sizeof allowed, allowed) == 0)
        processors = CPU_COUNT_S(sizeof allowed, allowed);
    processors = min32(processors, cattn_cgroup_processors("/proc/self/cgroup", "/sys/fs/cgroup"));
#endif
}

int32_t cattn_count_processors(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, measure_processors);
    return processors;
}

bool cattn_request_amx(void) {
#if defined(__linux__) && defined(__x86_64__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; /* older headers lack their names */
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

bool cattn_has_arm_bf16(void) {
#if defined(__linux__) && defined(__aarch64__)
    enum { HAS_BF16 = 1 << 14 }; /* likewise */
    return getauxval(AT_HWCAP2) & HAS_BF16;
#elif defined(__APPLE__)
    int has = 0;
    size_t size = sizeof has;
    return sysctlbyname("hw.optional.arm.FEAT_BF16", &has, &size, NULL, 0) == 0 && has;
#else
    return false;
#endif
}

void cattn_processor_name(char *name, size_t size) {
#ifdef __APPLE__
    if (sysctlbyname("machdep.cpu.brand_string", name, &(size_t){size}, NULL, 0) == 0)
        return;
#endif
    (void)snprintf(name, size, "CPU");
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return;
    for (char line[LINE_BYTES]; fgets(line, sizeof line, file);) {
        const char *value = strstr(line, ": ");
        if (value && strncmp(line, "model name", strlen("model name")) == 0) {
            (void)snprintf(name, size, "%.*s", (int)strcspn(value + 2, "\n"), value + 2);
            break;
        }
    }
    (void)fclose(file);
}

int64_t cattn_memory_bytes(void) {
#ifdef _SC_PHYS_PAGES
    return max64(sysconf(_SC_PHYS_PAGES), 0) * sysconf(_SC_PAGESIZE);
#else
    return 0;
#endif
}

int64_t cattn_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

bool cattn_start_thread(pthread_t *thread, void *(*run)(void *)) {
    sigset_t blocked, saved;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV); /* a fault must still reach the application's handler */
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &saved);
    bool started = pthread_create(thread, NULL, run, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    return started;
}

void cattn_advise_huge_pages(const cattn_tensor *tensor) {
#ifdef MADV_HUGEPAGE
    enum { HUGE_PAGE = 2 << 20 };
    int64_t elements = 1, span = 1;
    for (int axis = 0; axis < AXES; axis++) {
        if (tensor->stride[axis] < 0)
            return;
        elements *= tensor->shape[axis];
        span += (tensor->shape[axis] - 1) * tensor->stride[axis];
    }
    int64_t skipped = (int64_t)(-(uintptr_t)tensor->data % HUGE_PAGE);
    int64_t pages = (elements * element_bytes(tensor->dtype) - skipped) / HUGE_PAGE;
    if (span == elements && pages > 0) /* an output never overlaps itself, so it has no gaps */
        (void)madvise((char *)tensor->data + skipped, (size_t)pages * HUGE_PAGE, MADV_HUGEPAGE);
#else
    (void)tensor;
#endif
}

#ifdef __x86_64__
void cattn_relax(void) {
    _mm_pause();
}

FloatMode cattn_enter_float_mode(void) {
    FloatMode saved = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON);
    return saved;
}

void cattn_restore_float_mode(FloatMode saved) {
    _mm_setcsr(saved);
}
#elif defined(__aarch64__)
/* `yield` takes no time on most cores. */
void cattn_relax(void) {
    __asm__ volatile("isb");
}

/* A control register of zeros rounds to nearest, traps nothing, and has IEEE's fp16. */
FloatMode cattn_enter_float_mode(void) {
    FloatMode saved;
    __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(saved.control), "=r"(saved.status));
    __asm__ volatile("msr fpcr, xzr" ::: "memory");
    return saved;
}

void cattn_restore_float_mode(FloatMode saved) {
    __asm__ volatile("msr fpcr, %0\n\tmsr fpsr, %1" ::"r"(saved.control), "r"(saved.status)
                     : "memory");
}
#else
void cattn_relax(void) {
    sched_yield();
}

FloatMode cattn_enter_float_mode(void) {
    FloatMode saved;
    (void)fegetenv(&saved);
    (void)fesetenv(FE_DFL_ENV);
    return saved;
}

void cattn_restore_float_mode(FloatMode saved) {
    (void)fesetenv(&saved);
}
#endif
