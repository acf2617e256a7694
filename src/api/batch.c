#include "api/batch.h"

#include "base/error.h"

#include <inttypes.h>

cattn_status cattn_check_index_array(const cattn_attention *given, cattn_index_array which,
                                     const char *name, const int32_t *array, bool *is_int64) {
    *is_int64 = given->int64_arrays & which;
    int64_t alignment = bytes_of_integers(*is_int64, 1);
    if ((uintptr_t)array & (uintptr_t)(alignment - 1))
        return FAIL(CATTN_INVALID, "{%s} is %p; it must be aligned to %" PRId64, name,
                    (const void *)array, alignment);
    return CATTN_OK;
}

cattn_status cattn_expect_batch(const char *name, const cattn_tensor *tensor, const char *side_name,
                                const Sequences *side, int32_t sequences) {
    if (side->offsets && tensor->shape[BATCH] != 1)
        return FAIL(CATTN_INVALID,
                    "{%s} has a batch of %" PRId64 "; with {%s_offsets} it must be 1", name,
                    tensor->shape[BATCH], side_name);
    if (!side->offsets && tensor->shape[BATCH] != sequences)
        return FAIL(CATTN_INVALID,
                    "{%s} has a batch of %" PRId64 "; it must be %d, the number of sequences", name,
                    tensor->shape[BATCH], sequences);
    return CATTN_OK;
}

cattn_status cattn_check_queries(const cattn_attention *given, const char *name,
                                 const cattn_tensor *tensor, int32_t *sequences,
                                 Sequences *queries) {
    if (given->sequences < 0 || given->sequences > CATTN_MAX_TOKENS)
        return FAIL(CATTN_INVALID, "{sequences} is %" PRId64 "; it must be from 0 to %d",
                    given->sequences, CATTN_MAX_TOKENS);
    bool counted = given->sequences || given->has_sequences;
    if (!counted && (given->q_offsets || given->k_offsets))
        return FAIL(CATTN_INVALID, "{sequences} is not set; with offsets it must be "
                                   "({has_sequences} says that 0 is meant)");
    *sequences = (int32_t)(counted ? given->sequences : tensor->shape[BATCH]);
    if (given->int64_arrays & ~ALL_INDEX_ARRAYS)
        return FAIL(CATTN_INVALID,
                    "{int64_arrays} is %#" PRIx64 "; it must be a set of cattn_index_arrays",
                    given->int64_arrays);
    Sequences *q = queries;
    *q = (Sequences){.offsets = given->q_offsets,
                     .lengths = given->q_lengths,
                     .starts = given->q_starts,
                     .tokens = (int32_t)tensor->shape[TOKEN]};
    if (is_ragged(q)) {
        TRY(cattn_check_index_array(given, CATTN_Q_OFFSETS, "q_offsets", q->offsets,
                                    &q->int64_offsets));
        TRY(cattn_check_index_array(given, CATTN_Q_LENGTHS, "q_lengths", q->lengths,
                                    &q->int64_lengths));
        TRY(cattn_check_index_array(given, CATTN_Q_STARTS, "q_starts", q->starts,
                                    &q->int64_starts));
    }
    return cattn_expect_batch(name, tensor, "q", queries, *sequences);
}

cattn_status cattn_check_keys(const cattn_attention *given, const cattn_tensor *k,
                              Sequences *keys) {
    *keys = (Sequences){.offsets = given->k_offsets,
                        .lengths = given->k_lengths,
                        .starts = given->k_starts,
                        .tokens = (int32_t)k->shape[TOKEN]};
    if (!is_ragged(keys))
        return CATTN_OK;
    TRY(cattn_check_index_array(given, CATTN_K_OFFSETS, "k_offsets", keys->offsets,
                                &keys->int64_offsets));
    TRY(cattn_check_index_array(given, CATTN_K_LENGTHS, "k_lengths", keys->lengths,
                                &keys->int64_lengths));
    return cattn_check_index_array(given, CATTN_K_STARTS, "k_starts", keys->starts,
                                   &keys->int64_starts);
}
