/* The forward pass: check, plan, find the workspace, and hand over to a back end. */
#include "api/check.h"
#include "api/sized.h"
#include "api/where.h"
#include "base/error.h"

#include <stdlib.h>

typedef struct Call {
    Problem problem;
    cattn_where where;
    const Backend *backend;
    cattn_plan plan;
} Call;

/* The user's workspace may have any alignment, so it is asked for with room to move its start. */
static size_t with_slack(size_t bytes) {
    return bytes ? bytes + WORKSPACE_ALIGNMENT : 0;
}

static cattn_status plan_call(const cattn_attention *problem, const cattn_where *where,
                              Call *call) {
    TRY(cattn_check_problem(problem, &call->problem));
    TRY(cattn_check_where(where, &call->where, &call->backend));
    call->plan = (cattn_plan){0};
    TRY(call->backend->plan(&call->problem, &call->where, &call->plan));
    if (is_empty(&call->problem.out))
        call->plan.workspace_bytes = 0;
    return CATTN_OK;
}

static cattn_status run_call(Call *call, char *workspace) {
    call->where.workspace =
        workspace ? workspace + -(uintptr_t)workspace % WORKSPACE_ALIGNMENT : NULL;
    call->where.workspace_bytes = call->plan.workspace_bytes;
    return is_empty(&call->problem.out) ? CATTN_OK
                                        : call->backend->forward(&call->problem, &call->where);
}

static cattn_status run_on_host(Call *call, size_t workspace_bytes) {
    const Problem *problem = &call->problem;
    TRY(cattn_check_sequences("q", &problem->queries, problem->sequences));
    TRY(cattn_check_sequences("k", &problem->keys, problem->sequences));
    void *allocated = NULL;
    if (workspace_bytes && !call->where.workspace) {
        allocated = malloc(workspace_bytes);
        if (!allocated)
            return FAIL(CATTN_OUT_OF_MEMORY, "could not allocate a workspace of %zu bytes",
                        workspace_bytes);
    }
    cattn_status status = run_call(call, allocated ? allocated : call->where.workspace);
    if (status == CATTN_OK && !is_empty(&problem->out))
        cattn_clear_unused_queries(problem);
    free(allocated);
    return status;
}

cattn_status cattn_plan_forward(const cattn_attention *problem, const cattn_where *where,
                                cattn_plan *plan) {
    Call call;
    TRY(cattn_check_sized("plan", plan));
    TRY(plan_call(problem, where, &call));
    call.plan.workspace_bytes = with_slack(call.plan.workspace_bytes);
    cattn_write_sized(plan, &call.plan, sizeof call.plan);
    return CATTN_OK;
}

cattn_status cattn_forward(const cattn_attention *problem, const cattn_where *where) {
    Call call;
    TRY(plan_call(problem, where, &call));
    size_t needed = with_slack(call.plan.workspace_bytes);
    size_t given = call.where.workspace ? call.where.workspace_bytes : 0;
    bool allocates = call.backend->on_host && !call.where.workspace;
    if (given < needed && !allocates)
        return FAIL(CATTN_WORKSPACE_TOO_SMALL,
                    "where->workspace has %zu bytes; this problem needs %zu, as cattn_plan_forward "
                    "reports",
                    given, needed);
    TRY(cattn_check_memory(&call.problem, call.where.workspace, needed));
    return call.backend->on_host ? run_on_host(&call, needed)
                                 : run_call(&call, call.where.workspace);
}
