/* The fields of a problem. Python states one as a record, which is a dict from the names below to
 * values, and leaves out what is off. A row says how a field is read and where it goes. Python
 * takes the kinds from here too, for its conversions and for the operators' schemas. */
#include "extension.h"

#include <stddef.h>
#include <string.h>

#define OWN(member) offsetof(Call, member)
#define PROBLEM(member) OWN(problem.member)
#define TOKENS(member) OWN(tokens.member)
#define GRADIENTS(member) OWN(gradients.member)
#define TANGENTS(member) OWN(tangents.member)

/* The rows from name0 to name7, for a function's tensors. */
#define TENSOR(name, kind, of, place)                                                              \
    { name #place, &(kind), .at = OWN(of), .also = (place) }
#define TENSORS(...)                                                                               \
    TENSOR(__VA_ARGS__, 0), TENSOR(__VA_ARGS__, 1), TENSOR(__VA_ARGS__, 2),                        \
        TENSOR(__VA_ARGS__, 3), TENSOR(__VA_ARGS__, 4), TENSOR(__VA_ARGS__, 5),                    \
        TENSOR(__VA_ARGS__, 6), TENSOR(__VA_ARGS__, 7)

/* They are read in this order, and a reader may depend on the rows above it. Beside a k_cache, k
 * and v are the new tokens. */
static const Field fields[] = {
    {"q", &tokens_kind, .at = PROBLEM(q)},
    {"k", &tokens_kind, .at = PROBLEM(k)},
    {"v", &tokens_kind, .at = PROBLEM(v)},
    {"sdpa_gqa", &sdpa_kind, .at = OWN(heads_first)},
    {"k_format", &format_kind, .at = OWN(k_format)},
    {"v_format", &format_kind, .at = OWN(v_format)},
    {"k_cache", &cache_kind, .at = OWN(k_cache), .also = OWN(k_format)},
    {"v_cache", &cache_kind, .at = OWN(v_cache), .also = OWN(v_format)},

    {"q_offsets", &offsets_kind, .at = PROBLEM(q_offsets), .bit = CATTN_Q_OFFSETS},
    {"k_offsets", &offsets_kind, .at = PROBLEM(k_offsets), .bit = CATTN_K_OFFSETS},
    {"q_lengths", &per_sequence_kind, .at = PROBLEM(q_lengths), .bit = CATTN_Q_LENGTHS},
    {"k_lengths", &per_sequence_kind, .at = PROBLEM(k_lengths), .bit = CATTN_K_LENGTHS},
    {"q_starts", &per_sequence_kind, .at = PROBLEM(q_starts), .bit = CATTN_Q_STARTS},
    {"k_starts", &per_sequence_kind, .at = PROBLEM(k_starts), .bit = CATTN_K_STARTS},
    {"page_table", &table_kind, .at = PROBLEM(page_table), .bit = CATTN_PAGE_TABLE},
    {"cache_rows", &rows_kind, .at = PROBLEM(page_table), .bit = CATTN_PAGE_TABLE},

    {"causal", &flag_kind, .at = PROBLEM(causal)},
    {"window_left", &bound_kind, .at = PROBLEM(window_left), .also = PROBLEM(has_window_left)},
    {"window_right", &bound_kind, .at = PROBLEM(window_right), .also = PROBLEM(has_window_right)},
    {"chunk", &size_kind, .at = PROBLEM(chunk)},
    {"query_position", &bound_kind, .at = PROBLEM(query_position),
     .also = PROBLEM(has_query_position)},
    {"mask", &mask_kind, .at = PROBLEM(mask)},
    {"mask_summary", &summary_kind, .at = PROBLEM(mask_summary),
     .also = PROBLEM(mask_summary_bytes)},
    {"block_mask", &mask_kind, .at = PROBLEM(block_mask)},
    {"block_queries", &integer_kind, .at = PROBLEM(block_queries)},
    {"block_keys", &integer_kind, .at = PROBLEM(block_keys)},
    {"tree_mask", &tree_kind, .at = PROBLEM(tree_mask)},
    {"mask_mod", &function_kind, .at = OWN(mask_mod), .also = PROBLEM(mask_mod)},
    TENSORS("mask_captured", captured_kind, mask_mod),
    {"mask_mod_summary", &summary_kind, .at = PROBLEM(mask_mod_summary),
     .also = PROBLEM(mask_mod_summary_bytes)},

    {"scale", &number_kind, .at = PROBLEM(scale), .also = PROBLEM(has_scale)},
    {"softcap", &number_kind, .at = PROBLEM(softcap)},
    {"score_mod", &function_kind, .at = OWN(score_mod), .also = PROBLEM(score_mod)},
    TENSORS("captured", captured_kind, score_mod),
    {"alibi", &slopes_kind, .at = PROBLEM(alibi)},
    {"bias", &bias_kind, .at = PROBLEM(bias)},
    {"bias_summary", &summary_kind, .at = PROBLEM(bias_summary),
     .also = PROBLEM(bias_summary_bytes)},
    {"sinks", &per_head_kind, .at = PROBLEM(sinks)},
    {"dropout", &rate_kind, .at = PROBLEM(dropout)},
    {"seed", &word_kind, .at = PROBLEM(dropout_seed)},
    {"seed_offset", &word_kind, .at = PROBLEM(dropout_offset)},
    {"seed_array", &seed_kind, .at = PROBLEM(dropout_seed_at), .also = PROBLEM(dropout_offset_at)},

    {"dtype", &dtype_kind, .at = OWN(dtype)}, /* that a q in FP8 stands for */
    {"q_block", &block_kind, .at = OWN(q_block)},
    {"k_block", &block_kind, .at = OWN(k_block)},
    {"v_block", &block_kind, .at = OWN(v_block)},
    {"cache_scale_block", &block_kind, .at = OWN(cache_scale_block)},
    {"q_scale", &scale_kind, .at = PROBLEM(q_scale), .also = OWN(q_block)},
    {"k_scale", &scale_kind, .at = PROBLEM(k_scale), .also = OWN(k_block)},
    {"v_scale", &scale_kind, .at = PROBLEM(v_scale), .also = OWN(v_block)},
    {"found_k_scale", &per_row_kind, .at = PROBLEM(k_scale), .also = TOKENS(finds_k_scale)},
    {"found_v_scale", &per_row_kind, .at = PROBLEM(v_scale), .also = TOKENS(finds_v_scale)},

    {"slots", &per_token_kind, .at = TOKENS(slots), .bit = CATTN_SLOTS},
    {"positions", &per_token_kind, .at = TOKENS(positions), .bit = CATTN_POSITIONS},
    {"cos", &angles_kind, .at = TOKENS(cos)},
    {"sin", &angles_kind, .at = TOKENS(sin)},
    {"interleaved", &flag_kind, .at = TOKENS(interleaved)},
    {"column", &integer_kind, .at = TOKENS(rotary_column)},
    {"rotated_q", &tokens_kind, .at = TOKENS(rotated_q)}, /* an append turns it in place */

    {"invariant", &flag_kind, .at = PROBLEM(invariant)},
    {"deterministic", &flag_kind, .at = GRADIENTS(deterministic)},
    {"return_lse", &flag_kind, .at = OWN(return_lse)},
    {"return_remainders", &flag_kind, .at = OWN(return_remainders)}, /* with the LSE */
    {"return_row_max", &flag_kind, .at = OWN(return_row_max)},
    {"return_key_totals", &flag_kind, .at = OWN(return_key_totals)},
    {"return_weights", &queries_kind, .at = OWN(return_weights)},
    {"return_tangents", &tangents_kind, .at = OWN(return_tangents)},
    {"tq", &tokens_kind, .at = TANGENTS(q)},
    {"tk", &tokens_kind, .at = TANGENTS(k)},
    {"tv", &tokens_kind, .at = TANGENTS(v)},
    {"tbias", &bias_kind, .at = TANGENTS(bias)},
    {"tsinks", &per_head_kind, .at = TANGENTS(sinks)},
    {"out", &tokens_kind, .at = PROBLEM(out), .also = OWN(out)},
    {"out_dtype", &dtype_kind, .at = OWN(out_dtype)},
    {"lse", &per_query_kind, .at = PROBLEM(lse)},
    {"out_remainder", &remainder_kind, .at = PROBLEM(out_remainder)},
    {"lse_remainder", &per_query_kind, .at = PROBLEM(lse_remainder)},
    {"dout", &tokens_kind, .at = GRADIENTS(dout)},
    {"dlse", &per_query_kind, .at = GRADIENTS(dlse)},
    {"dq", &tokens_kind, .at = GRADIENTS(dq), .also = OWN(dq)},
    {"dk", &tokens_kind, .at = GRADIENTS(dk), .also = OWN(dk)},
    {"dv", &tokens_kind, .at = GRADIENTS(dv), .also = OWN(dv)},
    {"dbias", &bias_kind, .at = GRADIENTS(dbias)},
    {"dsinks", &per_head_kind, .at = GRADIENTS(dsinks)},
    TENSORS("dcaptured", dcaptured_kind, dcaptured),
    {"with_dbias", &gradient_kind, .at = GRADIENTS(dbias), .also = PROBLEM(bias)},
    {"with_dsinks", &gradient_kind, .at = GRADIENTS(dsinks), .also = PROBLEM(sinks)},
};

enum { FIELDS = sizeof fields / sizeof *fields };
_Static_assert((int)FIELDS <= (int)MOST_FIELDS, "a Call has room for all the arrays");

static PyObject *new_dict(bool of_kinds) {
    PyObject *dict = PyDict_New();
    for (int i = 0; dict && i < FIELDS; i++) {
        PyObject *value =
            of_kinds ? PyUnicode_FromString(fields[i].kind->name) : PyLong_FromLong(i);
        if (!value || PyDict_SetItemString(dict, fields[i].name, value) != 0)
            Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    return dict;
}

PyObject *describe_fields(void) {
    return new_dict(true);
}

bool start_call(PyObject *const *arguments, Py_ssize_t count, int wanted, Call *call) {
    if (count != wanted)
        return RAISE(PyExc_TypeError, "expected %d arguments, got %zd", wanted, count);
    memset(call, 0, offsetof(Call, arrays));
    call->problem.size = sizeof call->problem;
    call->tokens.size = sizeof call->tokens;
    call->gradients.size = sizeof call->gradients;
    return read_library(arguments[0], &call->library);
}

typedef struct Entry {
    const Field *field;
    PyObject *value;
} Entry;

/* The row for the name of a record's entry. A program repeats its calls, so each position keeps its
 * latest name, with a reference so that no other takes its address. The GIL guards all this. */
static const Field *find_field(PyObject *name, int position) {
    static PyObject *rows, *latest_names[FIELDS];
    static const Field *latest_fields[FIELDS];
    if (position < FIELDS && name == latest_names[position])
        return latest_fields[position];
    if (!rows)
        rows = new_dict(false);
    PyObject *row = rows && position < FIELDS ? PyDict_GetItemWithError(rows, name) : NULL;
    if (!row) {
        PyErr_Format(PyExc_TypeError, "a problem has no field %R", name);
        return NULL;
    }
    const Field *field = latest_fields[position] = &fields[PyLong_AsLong(row)];
    PyObject *before = latest_names[position];
    latest_names[position] = Py_NewRef(name);
    Py_XDECREF(before);
    return field;
}

/* Puts the record's entries in the table's order, and gives their count or -1. */
static int sort_entries(PyObject *record, Entry entries[FIELDS]) {
    int count = 0;
    PyObject *name, *value;
    for (Py_ssize_t next = 0; PyDict_Next(record, &next, &name, &value); count++) {
        const Field *field = find_field(name, count);
        if (!field)
            return -1;
        int place = count;
        for (; place && entries[place - 1].field > field; place--)
            entries[place] = entries[place - 1];
        entries[place] = (Entry){field, value};
    }
    return count;
}

/* Offsets pack the tensors. Slots place the tokens of an append without any. */
static Packing packing_of(const Entry *entries, int count, Packing otherwise) {
    for (int i = 0; i < count; i++) {
        if (entries[i].field->bit == CATTN_Q_OFFSETS)
            return PACKED;
        if (entries[i].field->bit == CATTN_SLOTS && entries[0].field->at != PROBLEM(q))
            return BY_RANK;
    }
    return otherwise;
}

static void place_cache(Call *call) {
    cattn_attention *problem = &call->problem;
    call->tokens.k = problem->k;
    call->tokens.v = problem->v;
    problem->k = call->k_cache;
    problem->v = call->v_cache;
    problem->has_cache = true;
    problem->cache_scale_block = (int32_t)call->cache_scale_block;
}

static uint64_t with_k_offsets_like_q(uint64_t arrays) {
    return arrays & CATTN_Q_OFFSETS ? arrays | CATTN_K_OFFSETS : arrays;
}

bool read_record(Call *call, PyObject *record) {
    Entry entries[FIELDS];
    int count = sort_entries(record, entries);
    if (count < 0)
        return false;
    call->record = record;
    call->packing = packing_of(entries, count, call->packing);
    for (int i = 0; i < count; i++)
        if (!read_field(call, entries[i].field, entries[i].value))
            return false;

    cattn_attention *problem = &call->problem;
    if (call->k_cache.dtype) {
        place_cache(call);
    } else if (problem->q_offsets && !problem->k_offsets) {
        problem->k_offsets = problem->q_offsets;
        problem->int64_arrays = with_k_offsets_like_q(problem->int64_arrays);
        call->on_host = with_k_offsets_like_q(call->on_host);
    }
    if (call->dtype)
        problem->wide_dtype = call->dtype == CATTN_F16 ? CATTN_F16 : CATTN_BF16;
    return true;
}
