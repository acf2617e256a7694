/* The choice of an attention kernel and of its schedule. It depends on shapes alone. */
#ifndef CATTN_CUDA_HOST_CHOOSE_H
#define CATTN_CUDA_HOST_CHOOSE_H

#include "base/problem.h"
#include "cuda/host/estimate.h"

/* What a call may use. */
typedef struct Resources {
    const Gpu *gpu;
    int32_t multiprocessors;
    Family family;
    Kernel *forced;    /* by CATTN_CUDA_KERNEL, or NULL */
    bool shares_batch; /* with a decode kernel, or one for short sequences */
} Resources;

/* Split head groups need this many rows of fp32 sums at most. More would fill the chip anyway. */
#define MOST_SPLIT_ROWS (1 << 18)
#define MOST_COLUMN_SPLIT_ROWS (1 << 16) /* likewise, where the backward splits columns */

typedef struct Choice {
    Kernel *kernel;
    Schedule schedule; /* but for the tile queue's address */
    bool needs_queue;
    int32_t blocks, places; /* thread blocks: to launch, and that can run at once */
    int32_t slots;          /* for the partials of a forward pass; or 0 */
    double time;            /* an estimate, in nanoseconds */
} Choice;

/* A pass is named by a part that every family has of it. */
static inline int32_t pass_of(const Problem *p) {
    return is_backward(p) ? BACKWARD_DQ : p->tangents ? JVP : p->weighing ? WEIGH : FORWARD;
}

static inline int32_t pass_of_part(int32_t part) {
    return part > FORWARD ? BACKWARD_DQ : part == JVP || part == WEIGH ? part : FORWARD;
}

/* Into how many parts each output of a backward kernel is split. */
static inline int32_t output_splits(const Choice *choice) {
    const Schedule *schedule = &choice->schedule;
    return is_of_backward(&choice->kernel->variant)
               ? schedule->group_splits * schedule->column_splits
               : 1;
}

/* Hopper's kernel with five products adds dQ up in no fixed order anyway. So it adds the splits of
 * dK and dV to one another too, where the other kernels leave them side by side. */
static inline bool adds_up_splits(const Kernel *kernel) {
    return kernel->family == SM90 && kernel->variant.part == BACKWARD_DQKV;
}

/* The nanoseconds that it takes to clear an fp32 sum, add to it in memory, and round it. */
#define SUM_COST 0.005

/* Whether a kernel takes this dtype, these head dimensions and these modifiers. */
bool cattn_kernel_holds(const Kernel *kernel, const Problem *problem);
bool cattn_has_kernel(int32_t part, const Problem *problem, const Resources *resources);

/* A thread block's nanoseconds for one score of a long row. Infinite if no kernel serves. */
double cattn_cost_of_score(int32_t part, const Problem *problem, const Resources *resources);

/* Hopper's if it serves the whole pass, unless a kernel is forced. It does not read
 * resources->family. */
Family cattn_choose_family(const Problem *problem, const Resources *resources);

cattn_status cattn_choose(int32_t part, const Problem *problem, const Resources *resources,
                          Choice *choice);

#endif
