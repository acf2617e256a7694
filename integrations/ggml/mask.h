/* ggml says which keys a query sees only through an additive f16 mask. These functions recover the
 * structure in it. They keep nothing between calls, since ggml does not say when a mask changes. */
#ifndef CATTN_GGML_MASK_H
#define CATTN_GGML_MASK_H

#include "op.h"
#include "runner.h"

typedef struct Range {
    int32_t begin, end;
} Range;

/* Where a mask only states lengths, causality and a sliding window, gives those to the problem and
 * sets `is_stated`. */
cattn_status state_as_ranges(Runner *runner, const Op *op, cattn_attention *problem,
                             bool *is_stated);

/* The columns of a mask that are not hidden in all of its rows. */
typedef struct SeenKeys {
    int32_t *columns; /* in rising order */
    int32_t count;
    int64_t pairs; /* of a row and a column that it sees */
} SeenKeys;

cattn_status find_seen_keys(Runner *runner, const View *mask, SeenKeys *seen);

/* Leaves only those columns in a mask. It stays in place if they lie side by side. */
cattn_status keep_columns(Runner *runner, View *mask, const SeenKeys *seen);

/* ALiBi's bias in fp32, for some of the op's heads: each one's slope times its mask. */
cattn_status apply_slopes(Runner *runner, const Op *op, const View *mask, Range heads, View *bias);

#endif
