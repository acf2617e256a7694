#include "base/arguments.h"

static int add_tensor(Argument *argument, const char *name, const cattn_tensor *tensor,
                      bool written) {
    if (is_empty(tensor))
        return 0;
    *argument = (Argument){name, tensor, tensor->data, 0, written};
    return 1;
}

static int add_array(Argument *argument, const char *name, const void *data, int64_t bytes,
                     bool written) {
    if (!data || !bytes)
        return 0;
    *argument = (Argument){name, NULL, data, bytes, written};
    return 1;
}

static int add_summary(Argument *argument, const char *name, Summary summary) {
    if (!summary.bytes)
        return 0;
    *argument = (Argument){name, NULL, summary.data, (int64_t)summary.bytes, false};
    return 1;
}

static int list_gradients(const Problem *p, Argument *list) {
    int count = add_tensor(list, "dout", &p->dout, false);
    count += add_tensor(list + count, "dlse", &p->dlse, false);
    count += add_tensor(list + count, "dq", &p->dq, true);
    count += add_tensor(list + count, "dk", &p->dk, true);
    return count + add_tensor(list + count, "dv", &p->dv, true);
}

static int list_tangents(const Tangents *t, Argument *list) {
    int count = add_tensor(list, "tangents->q", &t->q, false);
    count += add_tensor(list + count, "tangents->k", &t->k, false);
    count += add_tensor(list + count, "tangents->v", &t->v, false);
    count += add_tensor(list + count, "tangents->bias", &t->bias, false);
    count += add_tensor(list + count, "tangents->sinks", &t->sinks, false);
    count += add_tensor(list + count, "tangents->out", &t->out, true);
    return count + add_tensor(list + count, "tangents->lse", &t->lse, true);
}

static int list_weighing(const Weighing *w, Argument *list) {
    int count = add_tensor(list, "key_totals", &w->key_totals, true);
    return count + add_tensor(list + count, "rows", &w->rows, true);
}

#define EIGHT_NAMES(array)                                                                         \
    {                                                                                              \
        array "[0]", array "[1]", array "[2]", array "[3]", array "[4]", array "[5]", array "[6]", \
            array "[7]"                                                                            \
    }

_Static_assert(CATTN_MAX_CAPTURED == 8, "every captured tensor needs a name");
static const char *const score_mod_names[] = EIGHT_NAMES("score_mod->captured");
static const char *const mask_mod_names[] = EIGHT_NAMES("mask_mod->captured");
static const char *const dcaptured_names[] = EIGHT_NAMES("dcaptured");

/* A captured tensor counts as all the bytes from its lowest element to its highest. */
static int add_captured(Argument *argument, const char *name, const cattn_captured *tensor) {
    int64_t below = 0, span = 1, bytes = captured_element_bytes(tensor->dtype);
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        int64_t reach = tensor->stride[axis] * (tensor->shape[axis] - 1);
        below += max64(-reach, 0);
        span += max64(reach, -reach);
    }
    const char *lowest = tensor->data ? (const char *)tensor->data - below * bytes : NULL;
    *argument = (Argument){name, NULL, lowest, span * bytes, false};
    return count_elements(tensor) > 0;
}

static int list_captured(const Program *program, const char *const *names, Argument *list) {
    int count = 0;
    for (int32_t t = 0; program && t < program->captured_count; t++) {
        count += add_captured(list + count, names[t], &program->captured[t]);
        int64_t bytes = count_elements(&program->captured[t]) * (int64_t)sizeof(float);
        if (program->wanted >> t & 1)
            list[count++] =
                (Argument){dcaptured_names[t], NULL, program->gradients[t], bytes, true};
    }
    return count;
}

static int list_modifiers(const Problem *p, Argument *list) {
    int count = add_tensor(list, "sinks", &p->sinks, false);
    count += add_tensor(list + count, "dsinks", &p->dsinks, true);
    if (!has_modifiers(p))
        return count;
    count += add_tensor(list + count, "mask", &p->mask, false);
    count += add_tensor(list + count, "bias", &p->bias, false);
    count += add_tensor(list + count, "dbias", &p->dbias, true);
    count += add_tensor(list + count, "block_mask", &p->block_mask, false);
    count += add_tensor(list + count, "alibi", &p->alibi, false);
    count += add_summary(list + count, "mask_summary", p->mask_summary);
    count += add_summary(list + count, "bias_summary", p->bias_summary);
    count += add_summary(list + count, "mask_mod_summary", p->mask_mod_summary);
    count += list_captured(p->score_mod, score_mod_names, list + count);
    count += list_captured(p->mask_mod, mask_mod_names, list + count);
    count += add_array(list + count, "dropout_seed_at", p->dropout.seed_at, 8, false);
    return count + add_array(list + count, "dropout_offset_at", p->dropout.offset_at, 8, false);
}

static int add_integers(Argument *argument, const char *name, const int32_t *array, bool is_int64,
                        int64_t count) {
    return add_array(argument, name, array, bytes_of_integers(is_int64, count), false);
}

static int list_sequences(const Sequences *q, const Sequences *k, int32_t sequences,
                          Argument *list) {
    int count = add_integers(list, "q_offsets", q->offsets, q->int64_offsets, sequences + 1);
    count += add_integers(list + count, "k_offsets", k->offsets, k->int64_offsets, sequences + 1);
    count += add_integers(list + count, "q_lengths", q->lengths, q->int64_lengths, sequences);
    count += add_integers(list + count, "q_starts", q->starts, q->int64_starts, sequences);
    count += add_integers(list + count, "k_starts", k->starts, k->int64_starts, sequences);
    return count + add_integers(list + count, "k_lengths", k->lengths, k->int64_lengths, sequences);
}

int64_t cattn_page_table_bytes(const Pages *pages, const Sequences *keys, int32_t sequences) {
    if (!pages->table || !sequences)
        return 0;
    int64_t entries = (sequences - 1) * pages->table_stride + keys->tokens / pages->size;
    return bytes_of_integers(pages->int64_table, entries);
}

static int list_cache(const Problem *p, Argument *list) {
    int count = add_array(list, "page_table", p->pages.table,
                          cattn_page_table_bytes(&p->pages, &p->keys, p->sequences), false);
    return count + add_tensor(list + count, "tree_mask", &p->tree_mask, false);
}

static int list_scales(const Problem *p, Argument *list) {
    int count = add_tensor(list, "q_scale", &p->q_scale, false);
    count += add_tensor(list + count, "k_scale", &p->k_scale, false);
    return count + add_tensor(list + count, "v_scale", &p->v_scale, false);
}

int cattn_list_arguments(const Problem *p, const void *workspace, size_t workspace_bytes,
                         Argument list[MOST_ARGUMENTS]) {
    int count = add_tensor(list, "q", &p->q, false);
    count += add_tensor(list + count, "k", &p->k, false);
    bool attends = !is_backward(p) && !p->weighing;
    if (p->weighing) {
        count += list_weighing(p->weighing, list + count);
    } else {
        count += add_tensor(list + count, "v", &p->v, false);
        count += add_tensor(list + count, "out", &p->out, attends);
    }
    count += add_tensor(list + count, "lse", &p->lse, attends);
    count += add_tensor(list + count, "out_remainder", &p->out_remainder, attends);
    count += add_tensor(list + count, "lse_remainder", &p->lse_remainder, attends);
    count += add_tensor(list + count, "row_max", &p->row_max, true);
    count += p->tangents ? list_tangents(p->tangents, list + count) : 0;
    count += is_backward(p) ? list_gradients(p, list + count) : 0;
    count += list_modifiers(p, list + count);
    count += add_array(list + count, "workspace", workspace, (int64_t)workspace_bytes, true);
    count += p->has_cache ? list_cache(p, list + count) : 0;
    count += p->k.dtype == CATTN_F8_E4M3 || p->v.dtype == CATTN_F8_E4M3
                 ? list_scales(p, list + count)
                 : 0;
    if (has_ragged_side(p))
        count += list_sequences(&p->queries, &p->keys, p->sequences, list + count);
    return count;
}

int cattn_list_mask_mod_arguments(const Problem *p, void *summary, size_t summary_bytes,
                                  Argument list[MOST_ARGUMENTS]) {
    int count = add_array(list, "summary", summary, (int64_t)summary_bytes, true);
    count += list_captured(p->mask_mod, mask_mod_names, list + count);
    return count + list_sequences(&p->queries, &p->keys, p->sequences, list + count);
}

/* An input that may be the very same view as `output`. */
static int add_source(Argument *argument, const char *name, const cattn_tensor *tensor,
                      const cattn_tensor *output) {
    return memcmp(tensor, output, sizeof *tensor) == 0 ? 0
                                                       : add_tensor(argument, name, tensor, false);
}

int cattn_list_append_arguments(const Append *a, Argument list[MOST_ARGUMENTS]) {
    const Arrivals *arrivals = &a->arrivals;
    int64_t tokens = a->k.shape[BATCH] * a->k.shape[TOKEN];
    int64_t table_bytes = cattn_page_table_bytes(&arrivals->pages, &arrivals->keys, a->sequences);
    int count = add_tensor(list, "k", &a->k_cache, true);
    count += add_tensor(list + count, "v", &a->v_cache, true);
    count += add_tensor(list + count, "tokens->k", &a->k, false);
    count += add_tensor(list + count, "tokens->v", &a->v, false);
    count += add_source(list + count, "q", &a->q, &a->rotated_q);
    count += add_tensor(list + count, "rotated_q", &a->rotated_q, true);
    count += add_tensor(list + count, "cos", &a->cos, false);
    count += add_tensor(list + count, "sin", &a->sin, false);
    count += add_tensor(list + count, "k_scale", &a->k_scale, a->finds_k_scale);
    count += add_tensor(list + count, "v_scale", &a->v_scale, a->finds_v_scale);
    count += add_integers(list + count, "slots", arrivals->slots, arrivals->int64_slots, tokens);
    count += add_integers(list + count, "positions", arrivals->positions, arrivals->int64_positions,
                          tokens);
    count += add_array(list + count, "page_table", arrivals->pages.table, table_bytes, false);
    return count + list_sequences(&arrivals->tokens, &arrivals->keys, a->sequences, list + count);
}

int cattn_list_quantization_arguments(const Quantization *q, Argument list[MOST_ARGUMENTS]) {
    int count = add_tensor(list, "input", &q->input, false);
    count += add_tensor(list + count, "out", &q->out, true);
    return count + add_tensor(list + count, "scale", &q->scale, true);
}

#define TEN_NAMES(start)                                                                           \
    start "0]", start "1]", start "2]", start "3]", start "4]", start "5]", start "6]",            \
        start "7]", start "8]", start "9]"
#define PART_NAMES(array)                                                                          \
    TEN_NAMES(array "["), TEN_NAMES(array "[1"), TEN_NAMES(array "[2"), array "[30]", array "[31]"

_Static_assert(CATTN_MAX_PARTS == 32, "every part needs a name");
const char *const cattn_out_names[CATTN_MAX_PARTS] = {PART_NAMES("outs")};
const char *const cattn_lse_names[CATTN_MAX_PARTS] = {PART_NAMES("lses")};

int cattn_list_merge_arguments(const Merge *merge, Argument list[MOST_ARGUMENTS]) {
    int count = add_tensor(list, "out", &merge->out, true);
    count += add_tensor(list + count, "lse", &merge->lse, true);
    count += add_source(list + count, cattn_out_names[0], &merge->outs[0], &merge->out);
    count += add_source(list + count, cattn_lse_names[0], &merge->lses[0], &merge->lse);
    for (int32_t part = 1; part < merge->count; part++) {
        count += add_tensor(list + count, cattn_out_names[part], &merge->outs[part], false);
        count += add_tensor(list + count, cattn_lse_names[part], &merge->lses[part], false);
    }
    return count;
}
