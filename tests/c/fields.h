/* The fields of the public structs, stated apart from the header. test_abi.c holds the header to
 * them, and the fuzzer spoils each by its type. A new field goes at the end of its list. */
#ifndef CATTN_TESTS_FIELDS_H
#define CATTN_TESTS_FIELDS_H

#include "cattn.h"

typedef struct Field {
    const char *type, *name; /* NULL ends a list */
    size_t offset, bytes;
    bool has_that_type;
} Field;

#define MEMBER_TYPE(name) __typeof__(((STRUCT *)0)->name)
#define FIELD(type, name)                                                                          \
    {                                                                                              \
#type, #name, offsetof(STRUCT, name), sizeof(type),                                        \
            __builtin_types_compatible_p(MEMBER_TYPE(name), type)                                  \
    }

#define STRUCT cattn_tensor
static const Field tensor_fields[] = {
    FIELD(void *, data),      FIELD(int32_t, dtype),     FIELD(int32_t, reserved),
    FIELD(int64_t[4], shape), FIELD(int64_t[4], stride), {0},
};
#undef STRUCT

#define STRUCT cattn_where
static const Field where_fields[] = {
    FIELD(size_t, size),
    FIELD(int32_t, backend),
    FIELD(int32_t, device),
    FIELD(void *, stream),
    FIELD(void *, workspace),
    FIELD(size_t, workspace_bytes),
    FIELD(cattn_run_tasks *, run_tasks),
    FIELD(void *, run_tasks_context),
    FIELD(int64_t, threads),
    FIELD(int64_t, spare_multiprocessors),
    {0},
};
#undef STRUCT

#define STRUCT cattn_operation
static const Field operation_fields[] = {
    FIELD(int32_t, opcode),  FIELD(int32_t[8], operands), FIELD(int32_t, tensor),
    FIELD(int32_t, integer), FIELD(float, number),        {0},
};
#undef STRUCT

#define STRUCT cattn_captured
static const Field captured_fields[] = {
    FIELD(void *, data),      FIELD(int32_t, dtype),     FIELD(int32_t, rank),
    FIELD(int64_t[8], shape), FIELD(int64_t[8], stride), {0},
};
#undef STRUCT

#define STRUCT cattn_function
static const Field function_fields[] = {
    FIELD(size_t, size),
    FIELD(const cattn_operation *, operations),
    FIELD(int64_t, operation_count),
    FIELD(const cattn_captured *, captured),
    FIELD(int64_t, captured_count),
    {0},
};
#undef STRUCT

#define STRUCT cattn_attention
static const Field attention_fields[] = {
    FIELD(size_t, size),
    FIELD(cattn_tensor, q),
    FIELD(cattn_tensor, k),
    FIELD(cattn_tensor, v),
    FIELD(cattn_tensor, out),
    FIELD(cattn_tensor, lse),
    FIELD(int64_t, sequences),
    FIELD(const int32_t *, q_offsets),
    FIELD(const int32_t *, k_offsets),
    FIELD(const int32_t *, q_lengths),
    FIELD(const int32_t *, k_lengths),
    FIELD(double, scale),
    FIELD(int64_t, query_position),
    FIELD(int64_t, window_left),
    FIELD(int64_t, window_right),
    FIELD(int64_t, chunk),
    FIELD(bool, causal),
    FIELD(bool, has_sequences),
    FIELD(bool, has_scale),
    FIELD(bool, has_query_position),
    FIELD(bool, has_window_left),
    FIELD(bool, has_window_right),
    FIELD(uint8_t[2], reserved),
    FIELD(cattn_tensor, mask),
    FIELD(cattn_tensor, bias),
    FIELD(const void *, mask_summary),
    FIELD(size_t, mask_summary_bytes),
    FIELD(const void *, bias_summary),
    FIELD(size_t, bias_summary_bytes),
    FIELD(cattn_tensor, block_mask),
    FIELD(int64_t, block_queries),
    FIELD(int64_t, block_keys),
    FIELD(double, softcap),
    FIELD(cattn_tensor, alibi),
    FIELD(cattn_tensor, sinks),
    FIELD(double, dropout),
    FIELD(uint64_t, dropout_seed),
    FIELD(uint64_t, dropout_offset),
    FIELD(const uint64_t *, dropout_seed_at),
    FIELD(const uint64_t *, dropout_offset_at),
    FIELD(const int32_t *, q_starts),
    FIELD(const int32_t *, k_starts),
    FIELD(bool, has_cache),
    FIELD(bool, invariant),
    FIELD(uint8_t[6], reserved_too),
    FIELD(const int32_t *, page_table),
    FIELD(int64_t, pages_per_sequence),
    FIELD(int64_t, page_table_stride),
    FIELD(cattn_tensor, k_scale),
    FIELD(cattn_tensor, v_scale),
    FIELD(cattn_tensor, tree_mask),
    FIELD(cattn_tensor, q_scale),
    FIELD(int64_t, scale_block),
    FIELD(int32_t, wide_dtype),
    FIELD(int32_t, cache_scale_block),
    FIELD(const cattn_new_tokens *, new_tokens),
    FIELD(uint64_t, int64_arrays),
    FIELD(cattn_tensor, out_remainder),
    FIELD(cattn_tensor, lse_remainder),
    FIELD(cattn_tensor, row_max),
    FIELD(const cattn_function *, score_mod),
    FIELD(const cattn_function *, mask_mod),
    FIELD(const void *, mask_mod_summary),
    FIELD(size_t, mask_mod_summary_bytes),
    {0},
};
#undef STRUCT

#define STRUCT cattn_gradients
static const Field gradients_fields[] = {
    FIELD(size_t, size),
    FIELD(cattn_tensor, dout),
    FIELD(cattn_tensor, dlse),
    FIELD(cattn_tensor, dq),
    FIELD(cattn_tensor, dk),
    FIELD(cattn_tensor, dv),
    FIELD(bool, deterministic),
    FIELD(uint8_t[7], reserved),
    FIELD(cattn_tensor, dbias),
    FIELD(cattn_tensor, dsinks),
    FIELD(int64_t, longest_keys),
    FIELD(const cattn_captured *, dcaptured),
    {0},
};
#undef STRUCT

#define STRUCT cattn_tangents
static const Field tangents_fields[] = {
    FIELD(size_t, size),      FIELD(cattn_tensor, q),    FIELD(cattn_tensor, k),
    FIELD(cattn_tensor, v),   FIELD(cattn_tensor, bias), FIELD(cattn_tensor, sinks),
    FIELD(cattn_tensor, out), FIELD(cattn_tensor, lse),  {0},
};
#undef STRUCT

#define STRUCT cattn_weights
static const Field weights_fields[] = {
    FIELD(size_t, size),
    FIELD(cattn_tensor, key_totals),
    FIELD(cattn_tensor, rows),
    FIELD(int64_t, first_query),
    {0},
};
#undef STRUCT

#define STRUCT cattn_plan
static const Field plan_fields[] = {
    FIELD(size_t, size),
    FIELD(size_t, workspace_bytes),
    FIELD(const char *, kernel),
    FIELD(int32_t, tile_queries),
    FIELD(int32_t, tile_keys),
    FIELD(size_t, workspace_bound),
    {0},
};
#undef STRUCT

#define STRUCT cattn_new_tokens
static const Field new_tokens_fields[] = {
    FIELD(size_t, size),
    FIELD(cattn_tensor, k),
    FIELD(cattn_tensor, v),
    FIELD(const int32_t *, slots),
    FIELD(cattn_tensor, cos),
    FIELD(cattn_tensor, sin),
    FIELD(const int32_t *, positions),
    FIELD(int64_t, rotary_column),
    FIELD(bool, interleaved),
    FIELD(bool, finds_k_scale),
    FIELD(bool, finds_v_scale),
    FIELD(uint8_t[5], reserved),
    FIELD(cattn_tensor, rotated_q),
    {0},
};
#undef STRUCT

#define STRUCT cattn_quantization
static const Field quantization_fields[] = {
    FIELD(size_t, size),         FIELD(cattn_tensor, input),
    FIELD(cattn_tensor, out),    FIELD(cattn_tensor, scale),
    FIELD(int64_t, scale_block), FIELD(bool, rotate),
    FIELD(uint8_t[7], reserved), {0},
};
#undef STRUCT

#define STRUCT cattn_parts
static const Field parts_fields[] = {
    FIELD(size_t, size),
    FIELD(int64_t, count),
    FIELD(const cattn_tensor *, outs),
    FIELD(const cattn_tensor *, lses),
    FIELD(cattn_tensor, out),
    FIELD(cattn_tensor, lse),
    {0},
};
#undef STRUCT

#define STRUCT cattn_device
static const Field device_fields[] = {
    FIELD(size_t, size),          FIELD(char[128], name),     FIELD(char[32], architecture),
    FIELD(int64_t, memory_bytes), FIELD(int64_t, processors), {0},
};
#undef STRUCT

#endif
