/* Summaries that are made ahead of the calls that use them. */
#include "api/check.h"
#include "api/functions.h"
#include "api/memory.h"
#include "api/modifiers.h"
#include "api/overlap.h"
#include "api/views.h"
#include "api/where.h"
#include "base/contents.h"
#include "base/error.h"

typedef struct Call {
    cattn_tensor tensor;
    cattn_where where;
    const Backend *backend;
} Call;

static cattn_status check_call(const cattn_tensor *tensor, const cattn_where *where, Call *call) {
    if (!tensor)
        return FAIL(CATTN_INVALID, "{mask_or_bias} is NULL; it must point to a cattn_tensor");
    call->tensor = *tensor;
    TRY(cattn_check_view("mask_or_bias", &call->tensor));
    if (call->tensor.dtype != CATTN_BOOL && !is_number(call->tensor.dtype))
        return FAIL(CATTN_INVALID, "{mask_or_bias} is %s; it must be bool, fp32, bf16 or fp16",
                    cattn_dtype_name((cattn_dtype)call->tensor.dtype));
    cattn_arrange_over_scores(&call->tensor);
    TRY(cattn_check_where(where, &call->where, &call->backend));
    int32_t devices;
    return call->backend->count_devices(&devices);
}

cattn_status cattn_plan_summary(const cattn_tensor *mask_or_bias, const cattn_where *where,
                                size_t *summary_bytes) {
    if (!summary_bytes)
        return FAIL(CATTN_INVALID, "{summary_bytes} is NULL; it must point to a size_t");
    Call call;
    TRY(check_call(mask_or_bias, where, &call));
    *summary_bytes = call.backend->summary_bytes(&call.tensor);
    return CATTN_OK;
}

cattn_status cattn_summarize(const cattn_tensor *mask_or_bias, void *summary, size_t summary_bytes,
                             const cattn_where *where) {
    Call call;
    TRY(check_call(mask_or_bias, where, &call));
    if (!call.backend->summary_bytes(&call.tensor))
        return CATTN_OK;
    if (!summary || !call.tensor.data)
        return FAIL(CATTN_INVALID, "{%s} is NULL; only an empty tensor may have no data",
                    summary ? "mask_or_bias.data" : "summary");
    TRY(cattn_check_summary("summary", (Summary){summary, summary_bytes}, &call.tensor,
                            call.backend));
    Footprint from = cattn_tensor_footprint(&call.tensor);
    Footprint to = cattn_array_footprint(summary, (int64_t)summary_bytes);
    if (cattn_footprints_overlap(&to, &from))
        return FAIL(CATTN_INVALID, "{summary} overlaps {mask_or_bias}; it needs memory of its own");
    return call.backend->summarize(&call.tensor, summary, &call.where);
}

typedef struct FunctionCall {
    Problem problem;
    cattn_where where;
    const Backend *backend;
} FunctionCall;

static cattn_status check_function_call(const cattn_attention *problem, const cattn_where *where,
                                        FunctionCall *call) {
    TRY(cattn_check_problem(problem, &call->problem));
    if (!call->problem.given.mask_mod)
        return FAIL(CATTN_INVALID, "{mask_mod} is NULL; it must point to a cattn_function");
    call->problem.given.score_mod = NULL;
    call->problem.mask_mod_summary = (Summary){0};
    TRY(cattn_check_where(where, &call->where, &call->backend));
    int32_t devices;
    TRY(call->backend->count_devices(&devices));
    return cattn_make_programs(&call->problem);
}

cattn_status cattn_plan_mask_mod_summary(const cattn_attention *problem, const cattn_where *where,
                                         size_t *summary_bytes) {
    if (!summary_bytes)
        return FAIL(CATTN_INVALID, "{summary_bytes} is NULL; it must point to a size_t");
    FunctionCall call = {0};
    cattn_status status = check_function_call(problem, where, &call);
    if (status == CATTN_OK)
        *summary_bytes = call.backend->mask_mod_summary_bytes(&call.problem);
    cattn_free_programs(&call.problem);
    return status;
}

static cattn_status summarize_mask_mod(const FunctionCall *call, void *summary, size_t bytes) {
    const Problem *p = &call->problem;
    if (!call->backend->mask_mod_summary_bytes(p))
        return CATTN_OK;
    if (!summary)
        return FAIL(CATTN_INVALID, "{summary} is NULL; it must point to the summary's memory");
    TRY(cattn_check_mask_mod_summary("summary", (Summary){summary, bytes}, p, call->backend));
    Argument arguments[MOST_ARGUMENTS];
    TRY(cattn_check_memory(arguments, cattn_list_mask_mod_arguments(p, summary, bytes, arguments)));
    if (call->backend->on_host) {
        TRY(cattn_check_sequences("q", &p->queries, p->sequences));
        TRY(cattn_check_sequences("k", &p->keys, p->sequences));
    }
    return call->backend->summarize_mask_mod(p, summary, &call->where);
}

cattn_status cattn_summarize_mask_mod(const cattn_attention *problem, void *summary,
                                      size_t summary_bytes, const cattn_where *where) {
    FunctionCall call = {0};
    cattn_status status = check_function_call(problem, where, &call);
    if (status == CATTN_OK)
        status = summarize_mask_mod(&call, summary, summary_bytes);
    cattn_free_programs(&call.problem);
    return status;
}
