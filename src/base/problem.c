#include "base/problem.h"

#include "base/error.h"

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
    count += add_array(list + count, "dropout_seed_at", p->dropout.seed_at, 8, false);
    return count + add_array(list + count, "dropout_offset_at", p->dropout.offset_at, 8, false);
}

int cattn_list_arguments(const Problem *p, const void *workspace, size_t workspace_bytes,
                         Argument list[MOST_ARGUMENTS]) {
    int64_t lengths_bytes = p->sequences * (int64_t)sizeof(int32_t);
    int64_t offsets_bytes = lengths_bytes + (int64_t)sizeof(int32_t);
    int count = add_tensor(list, "q", &p->q, false);
    count += add_tensor(list + count, "k", &p->k, false);
    count += add_tensor(list + count, "v", &p->v, false);
    count += add_tensor(list + count, "out", &p->out, !is_backward(p));
    count += add_tensor(list + count, "lse", &p->lse, !is_backward(p));
    count += add_tensor(list + count, "dout", &p->dout, false);
    count += add_tensor(list + count, "dlse", &p->dlse, false);
    count += add_tensor(list + count, "dq", &p->dq, true);
    count += add_tensor(list + count, "dk", &p->dk, true);
    count += add_tensor(list + count, "dv", &p->dv, true);
    count += list_modifiers(p, list + count);
    count += add_array(list + count, "workspace", workspace, (int64_t)workspace_bytes, true);
    count += add_array(list + count, "q_offsets", p->queries.offsets, offsets_bytes, false);
    count += add_array(list + count, "k_offsets", p->keys.offsets, offsets_bytes, false);
    count += add_array(list + count, "q_lengths", p->queries.lengths, lengths_bytes, false);
    count += add_array(list + count, "q_starts", p->queries.starts, lengths_bytes, false);
    count += add_array(list + count, "k_starts", p->keys.starts, lengths_bytes, false);
    return count + add_array(list + count, "k_lengths", p->keys.lengths, lengths_bytes, false);
}

static cattn_status check_sequence(const char *name, const Sequences *side, int32_t s) {
    int32_t owned = side->offsets ? side->offsets[s + 1] - side->offsets[s] : side->tokens;
    int32_t end = side->lengths ? side->lengths[s] : owned;
    int32_t start = side->starts ? side->starts[s] : 0;
    if (end < 0 || end > owned)
        return FAIL(CATTN_INVALID,
                    "%s_lengths[%d] is %d; it must be from 0 to %d, the tokens that the "
                    "sequence owns",
                    name, s, end, owned);
    if (start < 0 || start > end)
        return FAIL(CATTN_INVALID,
                    "%s_starts[%d] is %d; it must be from 0 to %d, the sequence's length", name, s,
                    start, end);
    if (side->offsets && side->longest && end - start > side->longest)
        return FAIL(CATTN_INVALID,
                    "%s_offsets gives sequence %d a length of %d; it must be at most %d, which "
                    "is as far as the mask, bias or block mask reaches",
                    name, s, end - start, side->longest);
    return CATTN_OK;
}

cattn_status cattn_check_sequences(const char *name, const Sequences *side, int32_t count) {
    for (int32_t s = 0; side->offsets && s <= count; s++) {
        int32_t least = s ? side->offsets[s - 1] : 0;
        if (side->offsets[s] < least || side->offsets[s] > side->tokens)
            return FAIL(CATTN_INVALID,
                        "%s_offsets[%d] is %d; it must be from %d to %d, since offsets never fall "
                        "and %s has %d tokens",
                        name, s, side->offsets[s], least, side->tokens, name, side->tokens);
    }
    for (int32_t s = 0; is_ragged(side) && s < count; s++)
        TRY(check_sequence(name, side, s));
    return CATTN_OK;
}

static void fill_token(const cattn_tensor *tensor, int32_t batch, int32_t token, float value) {
    for (int32_t head = 0; head < tensor->shape[HEAD]; head++) {
        void *row = row_at(tensor, batch, token, head);
        for (int32_t c = 0; c < tensor->shape[DIM]; c++)
            store_element(row, tensor->dtype, c * tensor->stride[DIM], value);
    }
}

void cattn_fill_unused(const cattn_tensor *tensor, const Sequences *side, int32_t count,
                       float value) {
    if (!is_ragged(side) || is_empty(tensor))
        return;
    for (int32_t batch = 0; batch < tensor->shape[BATCH]; batch++)
        for (int32_t token = 0; token < side->tokens; token++)
            if (!token_is_used(side, count, batch, token))
                fill_token(tensor, batch, token, value);
}
