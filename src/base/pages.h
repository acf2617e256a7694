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
    int32_t count, size;   /* the cache's first two axes */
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
        slot.page = pages->table[sequence * pages->table_stride + index];
        slot.row = row - (int32_t)index * pages->size;
    }
    return slot;
}

INLINE bool page_exists(const Pages *pages, int32_t page) {
    return page >= 0 && page < pages->count;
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
} Arrivals;

typedef enum Fate { STORED, SKIPPED, BAD_ROW, BAD_PAGE, BAD_SLOT, BAD_POSITION } Fate;

typedef struct Arrival {
    Fate fate;
    Slot slot;        /* if it is STORED */
    int32_t position; /* 0 if it is a BAD_POSITION */
} Arrival;

/* Of the i-th new token of a sequence, whose new tokens are `own`. The lengths are taken as they
 * are: a clamped one would move the tokens onto earlier ones. */
INLINE Arrival find_arrival(const Arrivals *a, int32_t sequence, Span own, int32_t i) {
    int64_t token = (int64_t)own.batch * a->tokens.tokens + own.start + i;
    int64_t start = a->keys.starts ? a->keys.starts[sequence] : 0;
    int64_t row =
        (int64_t)(a->keys.lengths ? a->keys.lengths[sequence] : a->keys.tokens) - own.length + i;
    int64_t position = a->positions ? a->positions[token] : row - start;
    Arrival arrival = {STORED, {0, 0}, 0};
    if (a->positions_in_tables && (position < 0 || position >= a->positions_in_tables))
        arrival.fate = BAD_POSITION;
    else if (a->positions_in_tables)
        arrival.position = (int32_t)position;

    if (a->slots) {
        int32_t slot = a->slots[token];
        if (slot < 0 || slot >= (int64_t)a->pages.count * a->pages.size) {
            arrival.fate = slot == -1 ? SKIPPED : BAD_SLOT;
        } else {
            arrival.slot.page = slot / a->pages.size;
            arrival.slot.row = slot % a->pages.size;
        }
    } else if (start < 0 || row < start || row >= a->keys.tokens) {
        arrival.fate = BAD_ROW;
    } else {
        arrival.slot = find_slot(&a->pages, sequence, (int32_t)row);
        arrival.fate = page_exists(&a->pages, arrival.slot.page) ? arrival.fate : BAD_PAGE;
    }
    return arrival;
}

#endif
