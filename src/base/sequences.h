/* Where each sequence of a batch lies in its tensor: dense, padded or packed. */
#ifndef CATTN_BASE_SEQUENCES_H
#define CATTN_BASE_SEQUENCES_H

#include "base/freestanding.h"
#include "base/integers.h"

/* Describes one side, the queries or the keys. */
typedef struct Sequences {
    const int32_t *offsets; /* [sequences + 1] if the side is packed, else NULL */
    const int32_t *lengths; /* [sequences] if not every token is used, else NULL */
    const int32_t *starts;  /* [sequences] if the first of those are padding, else NULL */
    int32_t tokens;         /* the size of the tensor's second axis */
    int32_t longest;        /* that a packed sequence may be, for a mask's sake; or 0 */
    bool int64_offsets, int64_lengths, int64_starts;
} Sequences;

/* The sequence is tensor[batch, start : start + length]. */
typedef struct Span {
    int32_t batch, start, length;
} Span;

INLINE bool is_ragged(const Sequences *side) {
    return side->offsets || side->lengths || side->starts;
}

INLINE int32_t first_token_of(const Sequences *side, int32_t sequence) {
    return low_word_at(side->offsets, side->int64_offsets, sequence);
}

/* The span lies inside the tensor whatever the arrays hold: a GPU call cannot check them first. */
INLINE Span sequence_span(const Sequences *side, int32_t sequence) {
    Span span = {sequence, 0, side->tokens};
    if (side->offsets) {
        span.batch = 0;
        span.start = clamp32(first_token_of(side, sequence), 0, side->tokens);
        span.length =
            clamp32(first_token_of(side, sequence + 1), span.start, side->tokens) - span.start;
    }
    if (side->lengths)
        span.length =
            clamp32(low_word_at(side->lengths, side->int64_lengths, sequence), 0, span.length);
    if (side->starts) {
        int32_t padding =
            clamp32(low_word_at(side->starts, side->int64_starts, sequence), 0, span.length);
        span.start += padding;
        span.length -= padding;
    }
    if (side->longest)
        span.length = min32(span.length, side->longest);
    return span;
}

/* What the arrays say of a sequence, unclamped: it owns the tokens from `first` up to `past`, and
 * of those it uses the ones from `start` up to `length`. */
typedef struct Bounds {
    int64_t first, past, start, length;
} Bounds;

INLINE Bounds bounds_of(const Sequences *side, int32_t sequence) {
    Bounds b = {0, side->tokens, 0, 0};
    if (side->offsets) {
        b.first = integer_at(side->offsets, side->int64_offsets, sequence);
        b.past = integer_at(side->offsets, side->int64_offsets, sequence + 1);
    }
    b.start = side->starts ? integer_at(side->starts, side->int64_starts, sequence) : 0;
    b.length = side->lengths ? integer_at(side->lengths, side->int64_lengths, sequence)
                             : (int64_t)((uint64_t)b.past - (uint64_t)b.first);
    return b;
}

/* The first thing that is out of range in a sequence's bounds. */
typedef enum Fault { IN_RANGE, BAD_FIRST, BAD_PAST, BAD_LENGTH, BAD_START, TOO_LONG } Fault;

INLINE Fault fault_of(const Sequences *side, int32_t sequence) {
    Bounds b = bounds_of(side, sequence);
    return b.first < 0 || b.first > side->tokens                 ? BAD_FIRST
           : b.past < b.first || b.past > side->tokens           ? BAD_PAST
           : b.length < 0 || b.length > b.past - b.first         ? BAD_LENGTH
           : b.start < 0 || b.start > b.length                   ? BAD_START
           : side->longest && b.length - b.start > side->longest ? TOO_LONG
                                                                 : IN_RANGE;
}

/* The only one of `count` > 0 sequences that could own tensor[batch, token]. */
INLINE int32_t sequence_of_token(const Sequences *side, int32_t count, int32_t batch,
                                 int32_t token) {
    if (!side->offsets)
        return batch;
    int32_t sequence = 0; /* the last that starts at or before the token */
    for (int32_t end = count; end - sequence > 1;) {
        int32_t middle = sequence + (end - sequence) / 2;
        if (first_token_of(side, middle) <= token)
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
