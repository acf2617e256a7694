/* What the CPU back end asks of the operating system and the processor, beyond plain pthreads. */
#ifndef CATTN_CPU_SYSTEM_H
#define CATTN_CPU_SYSTEM_H

#include "cattn.h"

#include <fenv.h>
#include <pthread.h>

/* How many threads can run at once, by the affinity mask and the cgroup's quota. It is measured
 * once, so that a workspace that was planned earlier stays large enough. */
int32_t cattn_count_processors(void);

/* The tightest CPU quota on the way from a process's cgroup up to the root, in processors, rounded
 * up; INT32_MAX if there is none. `membership` is a file like /proc/self/cgroup, and `root` a
 * folder like /sys/fs/cgroup. */
int32_t cattn_cgroup_processors(const char *membership, const char *root);

/* Asks that this process may use AMX's registers. Linux then needs larger signal stacks, and
 * refuses if a thread already has one that is too small. */
bool cattn_request_amx(void);

/* On Arm only the operating system may ask the processor what it has. */
bool cattn_has_arm_bf16(void);

void cattn_processor_name(char *name, size_t size);
int64_t cattn_memory_bytes(void);
int64_t cattn_nanoseconds(void);

/* Starts a thread that takes no signals: they belong to the application's threads. */
bool cattn_start_thread(pthread_t *thread, void *(*run)(void *));

/* Says that a tensor is about to be written. If it is contiguous, the whole huge pages inside it
 * are advised to be such: an output is often fresh memory, and faulting that in by small pages can
 * take a tenth of a call's time. */
void cattn_advise_huge_pages(const cattn_tensor *tensor);

/* One iteration of a busy wait. */
void cattn_relax(void);

/* Threads may differ in their rounding mode and traps, and the result must not, so each sets the
 * same mode while it computes. On x86 that mode flushes subnormal results to zero: the weights of a
 * peaked row are often subnormal, and can cost a hundred cycles each. On Arm it keeps them, since
 * flushing there would take subnormal inputs too. */
#ifdef __x86_64__
typedef uint32_t FloatMode;
#elif defined(__aarch64__)
typedef struct FloatMode {
    uint64_t control, status;
} FloatMode;
#else
typedef fenv_t FloatMode;
#endif
FloatMode cattn_enter_float_mode(void);
void cattn_restore_float_mode(FloatMode saved);

#endif
