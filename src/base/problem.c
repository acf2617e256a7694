#include "base/problem.h"

#include "base/error.h"

#include <math.h>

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

static void clear_query(const Problem *problem, int32_t batch, int32_t token) {
    const cattn_tensor *out = &problem->out;
    for (int32_t head = 0; head < problem->heads; head++) {
        void *row = row_at(out, batch, token, head);
        for (int32_t c = 0; c < problem->value_dim; c++)
            store_element(row, out->dtype, c * out->stride[DIM], 0);
        if (problem->lse.dtype)
            *(float *)row_at(&problem->lse, batch, token, head) = -INFINITY;
    }
}

void cattn_clear_unused_queries(const Problem *problem) {
    if (!is_ragged(&problem->queries))
        return;
    for (int32_t batch = 0; batch < problem->out.shape[BATCH]; batch++)
        for (int32_t token = 0; token < problem->queries.tokens; token++)
            if (!token_is_used(&problem->queries, problem->sequences, batch, token))
                clear_query(problem, batch, token);
}
