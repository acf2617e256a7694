/* Where each sequence of a batch lies in its tensor: dense, padded or packed. */
#ifndef CATTN_BASE_SEQUENCES_H
#define CATTN_BASE_SEQUENCES_H

#include "base/freestanding.h"

/* Describes one side, the queries or the keys. */
typedef struct Sequences {
    const int32_t *offsets; /* [sequences + 1] if the side is packed, else NULL */
    const int32_t *lengths; /* [sequences] if not every token is used, else NULL */
    const int32_t *starts;  /* [sequences] if the first of those are padding, else NULL */
    int32_t tokens;         /* the size of the tensor's second axis */
    int32_t longest;        /* that a packed sequence may be, for a mask's sake; or 0 */
} Sequences;

/* The sequence is tensor[batch, start : start + length]. */
typedef struct Span {
    int32_t batch, start, length;
} Span;

INLINE bool is_ragged(const Sequences *side) {
    return side->offsets || side->lengths || side->starts;
}

/* The span lies inside the tensor whatever the arrays hold: a GPU call cannot check them first. */
INLINE Span sequence_span(const Sequences *side, int32_t sequence) {
    Span span = {sequence, 0, side->tokens};
    if (side->offsets) {
        span.batch = 0;
        span.start = clamp32(side->offsets[sequence], 0, side->tokens);
        span.length = clamp32(side->offsets[sequence + 1], span.start, side->tokens) - span.start;
    }
    if (side->lengths)
        span.length = clamp32(side->lengths[sequence], 0, span.length);
    if (side->starts) {
        int32_t padding = clamp32(side->starts[sequence], 0, span.length);
        span.start += padding;
        span.length -= padding;
    }
    if (side->longest)
        span.length = min32(span.length, side->longest);
    return span;
}

/* The only one of `count` > 0 sequences that could own tensor[batch, token]. */
INLINE int32_t sequence_of_token(const Sequences *side, int32_t count, int32_t batch,
                                 int32_t token) {
    if (!side->offsets)
        return batch;
    int32_t sequence = 0; /* the last that starts at or before the token */
    for (int32_t end = count; end - sequence > 1;) {
        int32_t middle = sequence + (end - sequence) / 2;
        if (side->offsets[middle] <= token)
            sequence = middle;
        else
            end = middle;
    }
    return sequence;
}

/* Whether any of the `count` sequences uses tensor[batch, token]. */
INLINE bool token_is_used(const Sequences *side, int32_t count, int32_t batch, int32_t token) {
    if (count == 0)
        return false;
    Span span = sequence_span(side, sequence_of_token(side, count, batch, token));
    return token >= span.start && token < span.start + span.length;
}

#endif
