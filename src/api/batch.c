#include "api/batch.h"

#include "base/error.h"

#include <inttypes.h>

static cattn_status check_arrays(const char *name, const Sequences *side) {
    if ((uintptr_t)side->offsets % sizeof(int32_t) || (uintptr_t)side->lengths % sizeof(int32_t))
        return FAIL(CATTN_INVALID, "%s_offsets is %p and %s_lengths %p; both must be aligned to 4",
                    name, (const void *)side->offsets, name, (const void *)side->lengths);
    if ((uintptr_t)side->starts % sizeof(int32_t))
        return FAIL(CATTN_INVALID, "%s_starts is %p; it must be aligned to 4", name,
                    (const void *)side->starts);
    return CATTN_OK;
}

cattn_status cattn_expect_batch(const char *name, const cattn_tensor *tensor, const char *side_name,
                                const Sequences *side, int32_t sequences) {
    if (side->offsets && tensor->shape[BATCH] != 1)
        return FAIL(CATTN_INVALID, "%s has a batch of %" PRId64 "; with %s_offsets it must be 1",
                    name, tensor->shape[BATCH], side_name);
    if (!side->offsets && tensor->shape[BATCH] != sequences)
        return FAIL(CATTN_INVALID,
                    "%s has a batch of %" PRId64 "; it must be %d, the number of sequences", name,
                    tensor->shape[BATCH], sequences);
    return CATTN_OK;
}

cattn_status cattn_check_queries(const cattn_attention *given, const char *name,
                                 const cattn_tensor *tensor, int32_t *sequences,
                                 Sequences *queries) {
    if (given->sequences < 0 || given->sequences > CATTN_MAX_TOKENS)
        return FAIL(CATTN_INVALID, "sequences is %" PRId64 "; it must be from 0 to %d",
                    given->sequences, CATTN_MAX_TOKENS);
    bool counted = given->sequences || given->has_sequences;
    if (!counted && (given->q_offsets || given->k_offsets))
        return FAIL(
            CATTN_INVALID,
            "sequences is not set; with offsets it must be (has_sequences says that 0 is meant)");
    *sequences = (int32_t)(counted ? given->sequences : tensor->shape[BATCH]);
    *queries = (Sequences){given->q_offsets, given->q_lengths, given->q_starts,
                           (int32_t)tensor->shape[TOKEN], 0};
    TRY(check_arrays("q", queries));
    return cattn_expect_batch(name, tensor, "q", queries, *sequences);
}

cattn_status cattn_check_keys(const cattn_attention *given, const cattn_tensor *k,
                              Sequences *keys) {
    *keys = (Sequences){given->k_offsets, given->k_lengths, given->k_starts,
                        (int32_t)k->shape[TOKEN], 0};
    return check_arrays("k", keys);
}
