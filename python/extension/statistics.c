/* Each key's total weight and the weights of chosen queries, from the LSE that a forward pass has
 * just written. */
#include "extension.h"

static int64_t count_keys(const cattn_attention *problem) {
    return problem->k.shape[1] * (problem->pages_per_sequence ? problem->pages_per_sequence : 1);
}

static bool add_result(Call *call, PyObject *results, Axes axes, bool is_packed,
                       cattn_tensor *tensor) {
    PyObject *array = allocate_result(call, axes, is_packed, tensor);
    bool is_added = array && PyList_Append(results, array) == 0;
    Py_XDECREF(array);
    return is_added;
}

static bool run_weighing(Call *call, const cattn_weights *weights) {
    call->weights = weights;
    bool is_done = run_call(call);
    call->weights = NULL;
    return is_done;
}

/* A cache is not packed, even if its queries are. */
static bool find_key_totals(Call *call, PyObject *results) {
    const cattn_attention *p = &call->problem;
    int64_t batch = p->has_cache ? p->sequences : p->k.shape[0];
    cattn_weights weights = {
        .size = sizeof weights,
        .key_totals = cattn_dense(NULL, CATTN_F32, batch, p->k.shape[2], count_keys(p), 1)};
    bool is_packed = call->packing == PACKED && !p->has_cache;
    return add_result(call, results, PER_QUERY, is_packed, &weights.key_totals) &&
           run_weighing(call, &weights);
}

static int64_t chosen_query(const Call *call, Py_ssize_t index) {
    int64_t query = PyNumber_AsSsize_t(PyTuple_GetItem(call->return_weights, index), NULL);
    return query < 0 ? query + call->problem.q.shape[1] : query;
}

/* One call serves each run of consecutive queries. */
static bool find_rows(Call *call, PyObject *results) {
    const cattn_attention *p = &call->problem;
    Py_ssize_t count = PyTuple_Size(call->return_weights);
    cattn_tensor all =
        cattn_dense(NULL, CATTN_F32, p->q.shape[0], p->q.shape[2], count, count_keys(p));
    if (!add_result(call, results, PER_ELEMENT, call->packing == PACKED, &all))
        return false;
    if (!all.shape[0] || !all.shape[1] || !all.shape[3])
        return true;
    for (Py_ssize_t begin = 0, end = 0; begin < count; begin = end) {
        cattn_weights weights = {
            .size = sizeof weights, .rows = all, .first_query = chosen_query(call, begin)};
        while (end < count && chosen_query(call, end) == weights.first_query + (end - begin))
            end++;
        weights.rows.data = (float *)all.data + begin * all.stride[2];
        weights.rows.shape[2] = end - begin;
        if (!run_weighing(call, &weights))
            return false;
    }
    return true;
}

bool weigh(Call *call, PyObject *results) {
    return (!call->return_key_totals || find_key_totals(call, results)) &&
           (!call->return_weights || find_rows(call, results));
}
