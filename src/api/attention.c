/* The forward and backward passes: check, plan, find the workspace, and hand over to a back end. */
#include "api/check.h"
#include "api/memory.h"
#include "api/modifiers.h"
#include "api/sized.h"
#include "api/where.h"
#include "base/contents.h"
#include "base/error.h"

#include <math.h>
#include <stdlib.h>

typedef struct Call {
    Problem problem;
    cattn_where where;
    const Backend *backend;
    cattn_plan plan;
} Call;

static bool has_work(const Problem *p) {
    if (!is_backward(p))
        return !is_empty(&p->out);
    return !is_empty(&p->dq) || !is_empty(&p->dk) || !is_empty(&p->dbias) || !is_empty(&p->dsinks);
}

/* The user's workspace may have any alignment, so it is asked for with room to move its start. */
static size_t with_slack(size_t bytes) {
    return bytes ? bytes + WORKSPACE_ALIGNMENT : 0;
}

static cattn_status plan_call(Call *call, const cattn_where *where) {
    const Problem *problem = &call->problem;
    TRY(cattn_check_where(where, &call->where, &call->backend));
    call->plan = (cattn_plan){0};
    TRY((is_backward(problem) ? call->backend->plan_backward
                              : call->backend->plan)(problem, &call->where, &call->plan));
    TRY(cattn_check_summary("mask_summary", problem->mask_summary, &problem->mask, call->backend));
    TRY(cattn_check_summary("bias_summary", problem->bias_summary, &problem->bias, call->backend));
    if (!has_work(problem))
        call->plan.workspace_bytes = 0;
    return CATTN_OK;
}

static cattn_status report_plan(Call *call, const cattn_where *where, cattn_plan *plan) {
    TRY(cattn_check_sized("plan", plan));
    TRY(plan_call(call, where));
    call->plan.workspace_bytes = with_slack(call->plan.workspace_bytes);
    if (!call->backend->on_host)
        call->plan.workspace_bound = with_slack(call->backend->workspace_bound());
    cattn_write_sized(plan, &call->plan, sizeof call->plan);
    return CATTN_OK;
}

static cattn_status hand_over(Call *call, char *workspace) {
    const Problem *problem = &call->problem;
    if (!has_work(problem))
        return CATTN_OK;
    call->where.workspace =
        workspace ? workspace + -(uintptr_t)workspace % WORKSPACE_ALIGNMENT : NULL;
    call->where.workspace_bytes = call->plan.workspace_bytes;
    return (is_backward(problem) ? call->backend->backward : call->backend->forward)(problem,
                                                                                     &call->where);
}

static void fill_unused_tokens(const Problem *p) {
    if (is_backward(p)) {
        cattn_fill_unused(&p->dq, &p->queries, p->sequences, 0);
        cattn_fill_unused(&p->dk, &p->keys, p->sequences, 0);
        cattn_fill_unused(&p->dv, &p->keys, p->sequences, 0);
    } else {
        cattn_fill_unused(&p->out, &p->queries, p->sequences, 0);
        cattn_fill_unused(&p->lse, &p->queries, p->sequences, -INFINITY);
    }
}

static cattn_status run_on_host(Call *call, size_t workspace_bytes) {
    const Problem *problem = &call->problem;
    TRY(cattn_check_sequences("q", &problem->queries, problem->sequences));
    TRY(cattn_check_sequences("k", &problem->keys, problem->sequences));
    if (problem->has_cache)
        TRY(cattn_check_cache_contents(problem));
    void *allocated = NULL;
    if (workspace_bytes && !call->where.workspace) {
        allocated = malloc(workspace_bytes);
        if (!allocated)
            return FAIL(CATTN_OUT_OF_MEMORY, "could not allocate a workspace of %zu bytes",
                        workspace_bytes);
    }
    cattn_status status = hand_over(call, allocated ? allocated : call->where.workspace);
    if (status == CATTN_OK)
        fill_unused_tokens(problem);
    free(allocated);
    return status;
}

static cattn_status run(Call *call, const cattn_where *where) {
    TRY(plan_call(call, where));
    size_t needed = with_slack(call->plan.workspace_bytes);
    size_t given = call->where.workspace ? call->where.workspace_bytes : 0;
    bool allocates = call->backend->on_host && !call->where.workspace;
    if (given < needed && !allocates)
        return FAIL(
            CATTN_WORKSPACE_TOO_SMALL,
            "where->workspace has %zu bytes; this problem needs %zu, as cattn_plan_%s reports",
            given, needed, is_backward(&call->problem) ? "backward" : "forward");
    Argument arguments[MOST_ARGUMENTS];
    int count = cattn_list_arguments(&call->problem, call->where.workspace, needed, arguments);
    TRY(cattn_check_memory(arguments, count));
    return call->backend->on_host ? run_on_host(call, needed)
                                  : hand_over(call, call->where.workspace);
}

cattn_status cattn_forward(const cattn_attention *problem, const cattn_where *where) {
    Call call;
    TRY(cattn_check_problem(problem, &call.problem));
    return run(&call, where);
}

cattn_status cattn_plan_forward(const cattn_attention *problem, const cattn_where *where,
                                cattn_plan *plan) {
    Call call;
    TRY(cattn_check_problem(problem, &call.problem));
    return report_plan(&call, where, plan);
}

cattn_status cattn_backward(const cattn_attention *problem, const cattn_gradients *gradients,
                            const cattn_where *where) {
    Call call;
    TRY(cattn_check_problem(problem, &call.problem));
    TRY(cattn_check_gradients(gradients, &call.problem));
    return run(&call, where);
}

cattn_status cattn_plan_backward(const cattn_attention *problem, const cattn_gradients *gradients,
                                 const cattn_where *where, cattn_plan *plan) {
    Call call;
    TRY(cattn_check_problem(problem, &call.problem));
    TRY(cattn_check_gradients(gradients, &call.problem));
    return report_plan(&call, where, plan);
}
