/* What a back end provides. Its arguments have been checked, and `where` is never NULL. */
#ifndef CATTN_BASE_BACKEND_H
#define CATTN_BASE_BACKEND_H

#include "base/problem.h"

#define WORKSPACE_ALIGNMENT 256

typedef struct Backend {
    /* Whether its tensors are in host memory. If so, the caller has checked the offsets and
     * lengths, provides a workspace if the user gave none, runs a problem's append, fills the
     * rows of unused tokens, and clears the tensors of a weighing beforehand. */
    bool on_host;

    /* Fills in a cleared `plan` but for its size and bound. Reads nothing that the problem points
     * to. */
    cattn_status (*plan)(const Problem *problem, const cattn_where *where, cattn_plan *plan);

    /* Called straight after a `plan` that succeeded, if the output has elements. where->workspace
     * is aligned to WORKSPACE_ALIGNMENT and has the where->workspace_bytes that `plan` asked for.
     * Both also serve a problem with tangents, and one with a weighing, which is run if either of
     * its tensors has elements, even if q has none. */
    cattn_status (*forward)(const Problem *problem, const cattn_where *where);

    /* May be NULL. It stands in for `plan` if this thread's last plan was a forward one without a
     * workspace, for the same but for the data of q, k, v, out and lse. False means plan anew. */
    bool (*reuse_plan)(const Problem *problem);

    /* The same two steps. `backward` is called if any gradient has elements: others may have none.
     */
    cattn_status (*plan_backward)(const Problem *problem, const cattn_where *where,
                                  cattn_plan *plan);
    cattn_status (*backward)(const Problem *problem, const cattn_where *where);

    /* Of a checked mask or bias. `summarize` is called if that has any bytes. */
    size_t (*summary_bytes)(const cattn_tensor *tensor);
    cattn_status (*summarize)(const cattn_tensor *tensor, void *summary, const cattn_where *where);

    /* Likewise of a problem's mask_mod. The size rests on no array's contents. */
    size_t (*mask_mod_summary_bytes)(const Problem *problem);
    cattn_status (*summarize_mask_mod)(const Problem *problem, void *summary,
                                       const cattn_where *where);

    /* Each is called if it has anything to write. On the host, every arrival has been checked.
     * `append` writes all of rotated_q: unused tokens are copied. */
    cattn_status (*append)(const Append *append, const cattn_where *where);
    cattn_status (*merge)(const Merge *merge, const cattn_where *where);
    cattn_status (*quantize)(const Quantization *quantization, const cattn_where *where);

    /* Not on the host: cattn_plan's workspace_bound, straight after a plan that succeeded. */
    size_t (*workspace_bound)(void);

    cattn_status (*count_devices)(int32_t *count);
    cattn_status (*describe_device)(const cattn_where *where, cattn_device *device);
    const char *(*kernel_name)(int32_t index); /* index >= 0; NULL past the last */
    cattn_status (*preload)(const cattn_where *where);
} Backend;

extern const Backend cattn_cpu_backend, cattn_cuda_backend, cattn_reference_backend;

#endif
