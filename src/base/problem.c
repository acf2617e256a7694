#include "base/problem.h"

#include "base/error.h"

int cattn_list_arguments(const Problem *p, const void *workspace, size_t workspace_bytes,
                         Argument arguments[MOST_ARGUMENTS]) {
    int64_t lengths_bytes = p->sequences * (int64_t)sizeof(int32_t);
    int64_t offsets_bytes = lengths_bytes + (int64_t)sizeof(int32_t);
    const Argument all[MOST_ARGUMENTS] = {
        {"q", .tensor = &p->q},
        {"k", .tensor = &p->k},
        {"v", .tensor = &p->v},
        {"out", .tensor = &p->out, .written = !is_backward(p)},
        {"lse", .tensor = &p->lse, .written = !is_backward(p)},
        {"dout", .tensor = &p->dout},
        {"dlse", .tensor = &p->dlse},
        {"dq", .tensor = &p->dq, .written = true},
        {"dk", .tensor = &p->dk, .written = true},
        {"dv", .tensor = &p->dv, .written = true},
        {"workspace", .data = workspace, .bytes = (int64_t)workspace_bytes, .written = true},
        {"q_offsets", .data = p->queries.offsets, .bytes = offsets_bytes},
        {"k_offsets", .data = p->keys.offsets, .bytes = offsets_bytes},
        {"q_lengths", .data = p->queries.lengths, .bytes = lengths_bytes},
        {"k_lengths", .data = p->keys.lengths, .bytes = lengths_bytes},
    };
    int count = 0;
    for (const Argument *next = all; next < all + MOST_ARGUMENTS; next++) {
        if (next->tensor ? is_empty(next->tensor) : !next->data || !next->bytes)
            continue;
        arguments[count] = *next;
        arguments[count++].data = next->tensor ? next->tensor->data : next->data;
    }
    return count;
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
    for (int32_t s = 0; side->lengths && s < count; s++) {
        int32_t owned = side->offsets ? side->offsets[s + 1] - side->offsets[s] : side->tokens;
        if (side->lengths[s] < 0 || side->lengths[s] > owned)
            return FAIL(CATTN_INVALID,
                        "%s_lengths[%d] is %d; it must be from 0 to %d, the tokens that the "
                        "sequence owns",
                        name, s, side->lengths[s], owned);
    }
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
