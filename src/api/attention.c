/* The passes over a problem: check, plan, find the workspace, and hand over to a back end. */
#include "api/append.h"
#include "api/cache.h"
#include "api/check.h"
#include "api/functions.h"
#include "api/memory.h"
#include "api/modifiers.h"
#include "api/sized.h"
#include "api/tangents.h"
#include "api/weights.h"
#include "api/where.h"
#include "base/contents.h"
#include "base/error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct Call {
    Problem problem;
    cattn_where where;
    const Backend *backend;
    cattn_plan plan;
} Call;

/* A model's layers make the same call on other tensors. So a thread keeps its last forward call,
 * which then needs only the checks that depend on addresses. */
typedef struct LastCall {
    bool can_repeat; /* the back end still has its plan */
    cattn_attention given;
    cattn_where where;
    Call call;
} LastCall;

static _Thread_local LastCall last_call;

static bool has_work(const Problem *p) {
    if (p->weighing)
        return !is_empty(&p->weighing->key_totals) || !is_empty(&p->weighing->rows);
    if (!is_backward(p))
        return !is_empty(&p->out);
    return !is_empty(&p->dq) || !is_empty(&p->dk) || !is_empty(&p->dbias) ||
           !is_empty(&p->dsinks) || wants_dcaptured(p);
}

static const char *name_of_pass(const Problem *p) {
    return is_backward(p) ? "backward" : p->tangents ? "jvp" : p->weighing ? "weigh" : "forward";
}

/* The user's workspace may have any alignment, so it is asked for with room to move its start. */
static size_t with_slack(size_t bytes) {
    return bytes ? bytes + WORKSPACE_ALIGNMENT : 0;
}

static cattn_status plan_call(Call *call, const cattn_where *where) {
    Problem *problem = &call->problem;
    last_call.can_repeat = false;
    TRY(cattn_check_where(where, &call->where, &call->backend));
    if (problem->has_cache && !call->backend->on_host)
        TRY(cattn_check_gpu_cache(&problem->k, &problem->v));
    if (is_given_functions(problem))
        TRY(cattn_make_programs(problem));
    call->plan = (cattn_plan){0};
    TRY((is_backward(problem) ? call->backend->plan_backward
                              : call->backend->plan)(problem, &call->where, &call->plan));
    TRY(cattn_check_summary("mask_summary", problem->mask_summary, &problem->mask, call->backend));
    TRY(cattn_check_summary("bias_summary", problem->bias_summary, &problem->bias, call->backend));
    if (problem->mask_mod)
        TRY(cattn_check_mask_mod_summary("mask_mod_summary", problem->mask_mod_summary, problem,
                                         call->backend));
    if (!has_work(problem))
        call->plan.workspace_bytes = 0;
    return CATTN_OK;
}

/* Planning may have made programs. */
static cattn_status finish(Call *call, cattn_status status) {
    if (has_functions(&call->problem))
        cattn_free_programs(&call->problem);
    return status;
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
    } else if (!p->weighing) {
        cattn_fill_unused(&p->out, &p->queries, p->sequences, 0);
        cattn_fill_unused(&p->lse, &p->queries, p->sequences, -INFINITY);
        cattn_fill_unused(&p->out_remainder, &p->queries, p->sequences, 0);
        cattn_fill_unused(&p->lse_remainder, &p->queries, p->sequences, 0);
        cattn_fill_unused(&p->row_max, &p->queries, p->sequences, -INFINITY);
    }
    if (p->tangents) {
        cattn_fill_unused(&p->tangents->out, &p->queries, p->sequences, 0);
        cattn_fill_unused(&p->tangents->lse, &p->queries, p->sequences, 0);
    }
}

/* The scales that the append finds can be checked only once it has written them. */
static cattn_status append_on_host(Call *call) {
    const Append *append = call->problem.append;
    call->problem.append = NULL;
    TRY(call->backend->append(append, &call->where));
    return append->finds_k_scale || append->finds_v_scale ? cattn_check_contents(&call->problem)
                                                          : CATTN_OK;
}

static cattn_status run_on_host(Call *call, size_t workspace_bytes) {
    const Problem *problem = &call->problem;
    if (problem->append)
        TRY(cattn_check_append_contents(problem->append));
    TRY(cattn_check_contents(problem));
    void *allocated = NULL;
    if (workspace_bytes && !call->where.workspace) {
        allocated = malloc(workspace_bytes);
        if (!allocated)
            return FAIL(CATTN_OUT_OF_MEMORY, "could not allocate a workspace of %zu bytes",
                        workspace_bytes);
    }
    if (problem->weighing) {
        cattn_clear_floats(&problem->weighing->key_totals);
        cattn_clear_floats(&problem->weighing->rows);
    }
    cattn_status status = problem->append ? append_on_host(call) : CATTN_OK;
    if (status == CATTN_OK)
        status = hand_over(call, allocated ? allocated : call->where.workspace);
    if (status == CATTN_OK)
        fill_unused_tokens(problem);
    free(allocated);
    return status;
}

/* The append's arguments must keep clear of each other, and of what the attention writes. */
static cattn_status check_memory_of_append(const Append *append, const Argument *of_attention,
                                           int count) {
    Argument arguments[MOST_ARGUMENTS];
    int all = cattn_list_append_arguments(append, arguments);
    for (int i = 0; i < count; i++)
        if (of_attention[i].written)
            arguments[all++] = of_attention[i];
    return cattn_check_memory(arguments, all);
}

static cattn_status run(Call *call) {
    size_t needed = with_slack(call->plan.workspace_bytes);
    size_t given = call->where.workspace ? call->where.workspace_bytes : 0;
    bool allocates = call->backend->on_host && !call->where.workspace;
    if (given < needed && !allocates)
        return FAIL(
            CATTN_WORKSPACE_TOO_SMALL,
            "{where->workspace} has %zu bytes; this problem needs %zu, as cattn_plan_%s reports",
            given, needed, name_of_pass(&call->problem));
    Argument arguments[MOST_ARGUMENTS];
    int count = cattn_list_arguments(&call->problem, call->where.workspace, needed, arguments);
    TRY(cattn_check_memory(arguments, count));
    if (call->problem.append)
        TRY(check_memory_of_append(call->problem.append, arguments, count));
    return call->backend->on_host ? run_on_host(call, needed)
                                  : hand_over(call, call->where.workspace);
}

static cattn_status plan_and_run(Call *call, const cattn_where *where) {
    TRY(plan_call(call, where));
    return run(call);
}

/* Of an address, cattn_check_problem asks only whether it is NULL, and aligned to an element. */
static bool move_tensor(const cattn_tensor *to, cattn_tensor *given, cattn_tensor *checked) {
    bool is_alike = !to->data == !given->data &&
                    ((uintptr_t)to->data ^ (uintptr_t)given->data) % sizeof(float) == 0;
    given->data = checked->data = to->data;
    return is_alike;
}

/* Equal values in unequal bytes, such as 0 and -0, only miss the short cut. */
static bool has_same_bytes(const void *a, const void *b, size_t size) {
    return memcmp(a, b, size) == 0;
}

/* Whether the last call has become this one. If not, it is spoilt. */
static bool repeat(LastCall *last, const cattn_attention *problem, const cattn_where *where) {
    cattn_attention *given = &last->given;
    Problem *checked = &last->call.problem;
    last->can_repeat = last->can_repeat && has_size(problem, sizeof *problem) &&
                       has_size(where, sizeof *where) &&
                       move_tensor(&problem->q, &given->q, &checked->q) &&
                       move_tensor(&problem->k, &given->k, &checked->k) &&
                       move_tensor(&problem->v, &given->v, &checked->v) &&
                       move_tensor(&problem->out, &given->out, &checked->out) &&
                       move_tensor(&problem->lse, &given->lse, &checked->lse) &&
                       has_same_bytes(problem, given, sizeof *problem) &&
                       has_same_bytes(where, &last->where, sizeof *where) &&
                       last->call.backend->reuse_plan(checked);
    return last->can_repeat;
}

cattn_status cattn_forward(const cattn_attention *problem, const cattn_where *where) {
    LastCall *last = &last_call;
    if (repeat(last, problem, where))
        return run(&last->call);
    Call call;
    Append append;
    TRY(cattn_check_problem(problem, &call.problem));
    TRY(cattn_check_new_tokens(problem, &append, &call.problem));
    if (is_given_functions(&call.problem)) /* they may change behind the same pointers */
        return finish(&call, plan_and_run(&call, where));
    TRY(plan_call(&call, where));
    if (call.backend->reuse_plan && !call.problem.append && !call.plan.workspace_bytes &&
        has_work(&call.problem) && has_size(problem, sizeof *problem) &&
        has_size(where, sizeof *where)) {
        last->given = *problem;
        last->where = *where;
        last->call = call;
        last->can_repeat = true;
    }
    return run(&call);
}

cattn_status cattn_plan_forward(const cattn_attention *problem, const cattn_where *where,
                                cattn_plan *plan) {
    Call call;
    Append append;
    TRY(cattn_check_problem(problem, &call.problem));
    TRY(cattn_check_new_tokens(problem, &append, &call.problem));
    return finish(&call, report_plan(&call, where, plan));
}

cattn_status cattn_backward(const cattn_attention *problem, const cattn_gradients *gradients,
                            const cattn_where *where) {
    Call call;
    TRY(cattn_check_problem(problem, &call.problem));
    TRY(cattn_check_gradients(gradients, &call.problem));
    return finish(&call, plan_and_run(&call, where));
}

cattn_status cattn_plan_backward(const cattn_attention *problem, const cattn_gradients *gradients,
                                 const cattn_where *where, cattn_plan *plan) {
    Call call;
    TRY(cattn_check_problem(problem, &call.problem));
    TRY(cattn_check_gradients(gradients, &call.problem));
    return finish(&call, report_plan(&call, where, plan));
}

static cattn_status check_jvp(const cattn_attention *given, const cattn_tangents *tangents,
                              Tangents *checked, Problem *problem) {
    TRY(cattn_check_problem(given, problem));
    return cattn_check_tangents(tangents, checked, problem);
}

cattn_status cattn_jvp(const cattn_attention *problem, const cattn_tangents *tangents,
                       const cattn_where *where) {
    Call call;
    Tangents checked;
    TRY(check_jvp(problem, tangents, &checked, &call.problem));
    return finish(&call, plan_and_run(&call, where));
}

cattn_status cattn_plan_jvp(const cattn_attention *problem, const cattn_tangents *tangents,
                            const cattn_where *where, cattn_plan *plan) {
    Call call;
    Tangents checked;
    TRY(check_jvp(problem, tangents, &checked, &call.problem));
    return finish(&call, report_plan(&call, where, plan));
}

/* The new tokens say only where the queries are, once they have been rotated. */
static cattn_status check_weighing(const cattn_attention *given, const cattn_weights *weights,
                                   Weighing *weighing, Problem *problem) {
    Append append;
    TRY(cattn_check_problem(given, problem));
    cattn_status status = cattn_check_new_tokens(given, &append, problem);
    problem->append = NULL;
    return status == CATTN_OK ? cattn_check_weights(weights, weighing, problem) : status;
}

cattn_status cattn_weigh(const cattn_attention *problem, const cattn_weights *weights,
                         const cattn_where *where) {
    Call call;
    Weighing weighing;
    TRY(check_weighing(problem, weights, &weighing, &call.problem));
    return finish(&call, plan_and_run(&call, where));
}

cattn_status cattn_plan_weigh(const cattn_attention *problem, const cattn_weights *weights,
                              const cattn_where *where, cattn_plan *plan) {
    Call call;
    Weighing weighing;
    TRY(check_weighing(problem, weights, &weighing, &call.problem));
    return finish(&call, report_plan(&call, where, plan));
}
