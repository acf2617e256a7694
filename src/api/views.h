/* Checks of a single tensor or array. */
#ifndef CATTN_API_VIEWS_H
#define CATTN_API_VIEWS_H

#include "base/tensor.h"

#include <inttypes.h>

#define SHAPE_FORMAT "[%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 "]"
#define SHAPE_VALUES(shape) (shape)[0], (shape)[1], (shape)[2], (shape)[3]

/* Whether the caller left an optional tensor out. If so, it is cleared. */
static inline bool is_left_out(cattn_tensor *tensor) {
    if (is_given(tensor) || tensor->data)
        return false;
    *tensor = (cattn_tensor){0};
    return true;
}

/* Copies an optional tensor over a cleared one, unless the caller left it out. */
static inline bool take_optional(cattn_tensor *ours, const cattn_tensor *theirs) {
    if (!is_given(theirs) && !theirs->data)
        return false;
    *ours = *theirs;
    return true;
}

/* What holds of any tensor. This gives the axes of size 1 the strides that Problem promises. */
cattn_status cattn_check_view(const char *name, cattn_tensor *tensor);

/* `reason` ends the message. */
cattn_status cattn_expect_shape(const char *name, const cattn_tensor *tensor,
                                const int64_t shape[AXES], const char *reason);
cattn_status cattn_expect_dtype(const char *name, const cattn_tensor *tensor, int32_t dtype,
                                const char *reason);

/* Checks a view that must have the dtype and the shape of another. `kind` is "gradient" or
 * "tangent". */
cattn_status cattn_expect_derivative(const char *name, cattn_tensor *derivative,
                                     const cattn_tensor *of, const char *kind);

/* A view in fp32, bf16 or fp16, with a head dimension from 1 to `widest`. */
cattn_status cattn_check_numbers(const char *name, cattn_tensor *tensor, int32_t widest);
cattn_status cattn_expect_head_dim(const char *name, const cattn_tensor *tensor, int32_t widest);

/* An fp32 [batch, heads, queries, 1], which is transposed to have the axes of q. */
cattn_status cattn_check_per_query(const char *name, cattn_tensor *tensor, const cattn_tensor *q);

cattn_status cattn_expect_zeros(const char *name, const uint8_t *bytes, size_t count);

/* From the caller's [batch, heads, queries, ...] to the axes of q, or back. */
void cattn_swap_heads_and_queries(cattn_tensor *tensor);

#endif
