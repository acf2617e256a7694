/* Where the rows of a KV cache lie. Every CPU and GPU kernel asks here. */
#ifndef CATTN_BASE_PAGES_H
#define CATTN_BASE_PAGES_H

#include "base/freestanding.h"
#include "base/sequences.h"

/* With a table, a sequence's Span counts rows along its own line of the table, and the `tokens` of
 * its Sequences are all that a line can hold. */
typedef struct Pages {
    const int32_t *table; /* or NULL: sequence s has page s */
    int64_t table_stride;
    int32_t count, size; /* the cache's first two axes */
    bool int64_table;
    bool has_scale_blocks; /* an FP8 cache's scales go by blocks of a page, not by sequence */
    int32_t scale_block_log2;
} Pages;

/* cache[page, row]. */
typedef struct Slot {
    int32_t page, row;
} Slot;

/* `row` is within the sequence's span. The page is whatever the table holds. */
INLINE Slot find_slot(const Pages *pages, int32_t sequence, int32_t row) {
    Slot slot = {sequence, row};
    if (pages->table) {
        uint32_t index = (uint32_t)row / (uint32_t)pages->size;
        slot.page =
            low_word_at(pages->table, pages->int64_table, sequence * pages->table_stride + index);
        slot.row = row - (int32_t)index * pages->size;
    }
    return slot;
}

INLINE int32_t row_in_page(const Pages *pages, int32_t row) {
    return pages->table ? (int32_t)((uint32_t)row % (uint32_t)pages->size) : row;
}

INLINE bool page_exists(const Pages *pages, int32_t page) {
    return page >= 0 && page < pages->count;
}

INLINE int64_t table_entry(const Pages *pages, int32_t sequence, int32_t column) {
    return integer_at(pages->table, pages->int64_table, sequence * pages->table_stride + column);
}

/* Unlike page_exists after find_slot, this looks at all the bits of an entry. */
INLINE bool names_a_page(const Pages *pages, int32_t sequence, int32_t column) {
    return (uint64_t)table_entry(pages, sequence, column) < (uint64_t)pages->count;
}

/* Where a row's scale is in k_scale or v_scale. */
INLINE Slot slot_of_scale(const Pages *pages, int32_t sequence, Slot row) {
    Slot of_block = {row.page, row.row >> pages->scale_block_log2}, of_sequence = {sequence, 0};
    return pages->has_scale_blocks ? of_block : of_sequence;
}

/* Where the new tokens of an append go. */
typedef struct Arrivals {
    Sequences tokens, keys;
    Pages pages;
    const int32_t *slots, *positions; /* each [batch, tokens.tokens], or NULL */
    int32_t positions_in_tables;      /* of cos and sin; 0 if there is no rotation */
    bool int64_slots, int64_positions;
} Arrivals;

typedef enum Fate { STORED, SKIPPED, BAD_ROW, BAD_PAGE, BAD_SLOT, BAD_POSITION } Fate;

typedef struct Arrival {
    Fate fate;
    Slot slot;        /* if it is STORED */
    int32_t position; /* 0 if it is a BAD_POSITION */
} Arrival;

/* What the arrays ask for a new token, unclamped: a clamped length would move the tokens onto
 * earlier ones. `token` is its index in the slots and the positions. */
typedef struct Request {
    int64_t token, row, position;
    Bounds keys;
} Request;

/* Of the i-th new token of a sequence, whose new tokens are `own`. */
INLINE Request request_of(const Arrivals *a, int32_t sequence, Span own, int32_t i) {
    Request r = {(int64_t)own.batch * a->tokens.tokens + own.start + i, 0, 0,
                 bounds_of(&a->keys, sequence)};
    r.row = (int64_t)((uint64_t)r.keys.length - (uint64_t)(own.length - i));
    r.position = a->positions ? integer_at(a->positions, a->int64_positions, r.token)
                              : (int64_t)((uint64_t)r.row - (uint64_t)r.keys.start);
    return r;
}

INLINE Arrival find_arrival(const Arrivals *a, int32_t sequence, Span own, int32_t i) {
    Request r = request_of(a, sequence, own, i);
    Arrival arrival = {STORED, {0, 0}, 0};
    if (a->positions_in_tables && (r.position < 0 || r.position >= a->positions_in_tables))
        arrival.fate = BAD_POSITION;
    else if (a->positions_in_tables)
        arrival.position = (int32_t)r.position;

    if (a->slots) {
        int64_t slot = integer_at(a->slots, a->int64_slots, r.token);
        if (slot < 0 || slot >= (int64_t)a->pages.count * a->pages.size) {
            arrival.fate = slot == -1 ? SKIPPED : BAD_SLOT;
        } else {
            arrival.slot.page = (int32_t)(slot / a->pages.size);
            arrival.slot.row = (int32_t)(slot % a->pages.size);
        }
    } else if (r.keys.start < 0 || r.row < r.keys.start || r.row >= a->keys.tokens) {
        arrival.fate = BAD_ROW;
    } else if (a->pages.table &&
               !names_a_page(&a->pages, sequence, (int32_t)r.row / a->pages.size)) {
        arrival.fate = BAD_PAGE;
    } else {
        arrival.slot = find_slot(&a->pages, sequence, (int32_t)r.row);
    }
    return arrival;
}

INLINE bool is_lost(Arrival arrival) {
    return arrival.fate != STORED && arrival.fate != SKIPPED;
}

#endif
