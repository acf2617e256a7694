#include "base/contents.h"

#include "base/error.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

static cattn_status refuse_offset(const char *name, const Sequences *side, int32_t index,
                                  int64_t offset, int64_t least) {
    return FAIL(CATTN_INVALID,
                "{%s_offsets}[%d] is %" PRId64 "; it must be from %" PRId64
                " to %d, since offsets never fall and {%s} has %d tokens",
                name, index, offset, least, side->tokens, name, side->tokens);
}

static cattn_status check_sequence(const char *name, const Sequences *side, int32_t s) {
    Bounds b = bounds_of(side, s);
    switch (fault_of(side, s)) {
    case BAD_FIRST:
        return refuse_offset(name, side, s, b.first, 0);
    case BAD_PAST:
        return refuse_offset(name, side, s + 1, b.past, b.first);
    case BAD_LENGTH:
        return FAIL(CATTN_INVALID,
                    "{%s_lengths}[%d] is %" PRId64 "; it must be from 0 to %" PRId64
                    ", the tokens that the sequence owns",
                    name, s, b.length, b.past - b.first);
    case BAD_START:
        return FAIL(CATTN_INVALID,
                    "{%s_starts}[%d] is %" PRId64 "; it must be from 0 to %" PRId64
                    ", the sequence's length",
                    name, s, b.start, b.length);
    case TOO_LONG:
        return FAIL(
            CATTN_INVALID,
            "{%s_%s} gives sequence %d a length of %" PRId64 "; it must be at most %d, which "
            "is as far as the mask, bias or block mask reaches",
            name, side->offsets ? "offsets" : "lengths", s, b.length - b.start, side->longest);
    default:
        return CATTN_OK;
    }
}

/* The offsets go first, since the lengths are measured against them. */
cattn_status cattn_check_sequences(const char *name, const Sequences *side, int32_t count) {
    Sequences owners = {
        .offsets = side->offsets, .tokens = side->tokens, .int64_offsets = side->int64_offsets};
    int64_t only = side->offsets && !count ? integer_at(side->offsets, side->int64_offsets, 0) : 0;
    if (only < 0 || only > side->tokens)
        return refuse_offset(name, side, 0, only, 0);
    for (int32_t s = 0; side->offsets && s < count; s++)
        TRY(check_sequence(name, &owners, s));
    for (int32_t s = 0; (is_ragged(side) || side->longest) && s < count; s++)
        TRY(check_sequence(name, side, s));
    return CATTN_OK;
}

static cattn_status check_scales_of_cache(const char *name, const cattn_tensor *scales, Slot slot) {
    for (int32_t head = 0; head < scales->shape[HEAD]; head++) {
        float scale = *(const float *)row_at(scales, slot.page, slot.row, head);
        int32_t first = scales->shape[BATCH] > 1 ? slot.page : 0;
        if (scale > 0 && scale <= FLT_MAX)
            continue;
        if (scales->shape[TOKEN] > 1)
            return FAIL(CATTN_INVALID, "{%s}[%d, %d, %d] is %g; it must be finite and above 0",
                        name, first, head, slot.row, scale);
        return FAIL(CATTN_INVALID, "{%s}[%d, %d] is %g; it must be finite and above 0", name, first,
                    head, scale);
    }
    return CATTN_OK;
}

static cattn_status check_both_scales(const cattn_tensor *of_k, const cattn_tensor *of_v,
                                      Slot slot) {
    TRY(check_scales_of_cache("k_scale", of_k, slot));
    return check_scales_of_cache("v_scale", of_v, slot);
}

static cattn_status check_scales_of_block(const char *name, const cattn_tensor *scales,
                                          int32_t first, int32_t block) {
    for (int32_t head = 0; head < scales->shape[HEAD]; head++) {
        float scale = *(const float *)row_at(scales, first, block, head);
        if (!(scale >= 0 && scale <= FLT_MAX))
            return FAIL(CATTN_INVALID, "{%s}[%d, %d, %d] is %g; it must be finite and not negative",
                        name, scales->shape[BATCH] > 1 ? first : 0, head, block, scale);
    }
    return CATTN_OK;
}

/* A tensor with only one block has the scales of whole sequences. */
static cattn_status check_used_scales(const char *name, const cattn_tensor *scales,
                                      const Sequences *side, const Problem *p) {
    for (int32_t s = 0; is_given(scales) && s < p->sequences; s++) {
        Span span = sequence_span(side, s);
        if (!span.length)
            continue;
        if (scales->shape[TOKEN] == 1) {
            TRY(check_scales_of_block(name, scales, s, 0));
            continue;
        }
        int32_t last = (span.start + span.length - 1) >> p->scale_block_log2;
        for (int32_t block = span.start >> p->scale_block_log2; block <= last; block++)
            TRY(check_scales_of_block(name, scales, span.batch, block));
    }
    return CATTN_OK;
}

static cattn_status check_page(const Pages *pages, int32_t s, int32_t column) {
    if (names_a_page(pages, s, column))
        return CATTN_OK;
    return FAIL(CATTN_INVALID,
                "{page_table}[%d, %d] is %" PRId64
                "; it must be from 0 to %d, the cache's last page",
                s, column, table_entry(pages, s, column), pages->count - 1);
}

/* Those that an append finds hold anything until it has run. */
static const cattn_tensor *unless_found(const cattn_tensor *scales, bool are_found) {
    static const cattn_tensor none;
    return are_found ? &none : scales;
}

/* Of a cache: the pages that a sequence's queries see, and their scales. */
static cattn_status check_seen_rows(const Problem *p, int32_t s) {
    Span queries = sequence_span(&p->queries, s), keys = sequence_span(&p->keys, s);
    int32_t position = first_position(&p->rules, queries.length, keys.length);
    Range seen = keys_of_tile(&p->rules, position, queries.length, keys.length).some;
    const Pages *pages = &p->pages;
    const cattn_tensor *of_k = unless_found(&p->k_scale, p->append && p->append->finds_k_scale);
    const cattn_tensor *of_v = unless_found(&p->v_scale, p->append && p->append->finds_v_scale);
    if (!pages->has_scale_blocks)
        TRY(check_both_scales(of_k, of_v, (Slot){s, 0}));
    Range rows = {keys.start + seen.begin, keys.start + seen.end};
    if (queries.length == 0 || rows.begin >= rows.end)
        return CATTN_OK;
    if (pages->table)
        for (int32_t column = rows.begin / pages->size, last = (rows.end - 1) / pages->size;
             column <= last; column++)
            TRY(check_page(pages, s, column));
    for (int32_t row = rows.begin; pages->has_scale_blocks && row < rows.end;) {
        Slot first = find_slot(pages, s, row);
        int32_t count = min32(rows.end - row, pages->size - first.row);
        int32_t last_block = (first.row + count - 1) >> pages->scale_block_log2;
        for (Slot slot = slot_of_scale(pages, s, first); slot.row <= last_block; slot.row++)
            TRY(check_both_scales(of_k, of_v, slot));
        row += count;
    }
    return CATTN_OK;
}

cattn_status cattn_check_contents(const Problem *p) {
    TRY(cattn_check_sequences("q", &p->queries, p->sequences));
    TRY(cattn_check_sequences("k", &p->keys, p->sequences));
    for (int32_t s = 0; p->has_cache && s < p->sequences; s++)
        TRY(check_seen_rows(p, s));
    TRY(check_used_scales("q_scale", &p->q_scale, &p->queries, p));
    if (p->has_cache)
        return CATTN_OK;
    TRY(check_used_scales("k_scale", &p->k_scale, &p->keys, p));
    return check_used_scales("v_scale", &p->v_scale, &p->keys, p);
}

/* A hash set of the rows that an append writes. An entry is a row's number plus 1, or 0 if free. */
typedef struct RowSet {
    uint64_t *entries; /* NULL where no two tokens can meet */
    int32_t bits;      /* of an index; there are at least twice as many entries as rows */
} RowSet;

/* False if the row is there already. */
static bool add_row(const RowSet *set, uint64_t row) {
    uint64_t last = ((uint64_t)1 << set->bits) - 1;
    uint64_t at = row * 0x9e3779b97f4a7c15U >> (64 - set->bits);
    for (; set->entries[at]; at = (at + 1) & last)
        if (set->entries[at] == row + 1)
            return false;
    set->entries[at] = row + 1;
    return true;
}

static cattn_status claim_row(const RowSet *taken, const Arrivals *a, int32_t s, Request r,
                              Slot slot) {
    int64_t row = (int64_t)slot.page * a->pages.size + slot.row;
    if (!taken->entries || add_row(taken, (uint64_t)row))
        return CATTN_OK;
    if (a->slots)
        return FAIL(CATTN_INVALID,
                    "{slots}[%" PRId64 "] is %" PRId64 ", like an earlier token's, so one would be "
                    "lost; give each its own slot, or -1 to leave it out",
                    r.token, row);
    return FAIL(CATTN_INVALID,
                "{page_table}[%d, %d] is %d, where two new tokens would overwrite each other; "
                "whatever a sequence appends to must be its own, so copy it first",
                s, (int32_t)r.row / a->pages.size, slot.page);
}

/* Says what is wrong with the i-th new token of sequence s, if anything is. */
static cattn_status check_arrival(const Append *append, int32_t s, Span own, int32_t i,
                                  const RowSet *taken) {
    const Arrivals *a = &append->arrivals;
    Request r = request_of(a, s, own, i);
    Arrival arrival = find_arrival(a, s, own, i);
    switch (arrival.fate) {
    case STORED:
        TRY(claim_row(taken, a, s, r, arrival.slot));
        return check_both_scales(unless_found(&append->k_scale, append->finds_k_scale),
                                 unless_found(&append->v_scale, append->finds_v_scale),
                                 slot_of_scale(&a->pages, s, arrival.slot));
    case BAD_ROW:
        if (r.keys.start < 0 || r.keys.start > a->keys.tokens)
            return FAIL(CATTN_INVALID,
                        "{k_starts}[%d] is %" PRId64 "; it must not be negative, nor above %d", s,
                        r.keys.start, a->keys.tokens);
        return FAIL(CATTN_INVALID,
                    "{k_lengths}[%d] is %" PRId64
                    "; it counts the sequence's %d new tokens and any "
                    "padding, so it must be at least %" PRId64 ", and the cache has room for %d",
                    s, r.keys.length, own.length, r.keys.start + own.length, a->keys.tokens);
    case BAD_PAGE:
        return check_page(&a->pages, s, (int32_t)r.row / a->pages.size);
    case BAD_SLOT:
        return FAIL(CATTN_INVALID,
                    "{slots}[%" PRId64 "] is %" PRId64
                    "; it must be -1, or one of the cache's %" PRId64 " rows",
                    r.token, integer_at(a->slots, a->int64_slots, r.token),
                    (int64_t)a->pages.count * a->pages.size);
    case BAD_POSITION:
        return FAIL(CATTN_INVALID,
                    "{%s} puts new token %d of sequence %d at position %" PRId64
                    "; {cos} and {sin} have the positions from 0 to %d",
                    a->positions ? "positions" : "k_lengths", i, s, r.position,
                    a->positions_in_tables - 1);
    default:
        return CATTN_OK;
    }
}

static cattn_status check_arrivals(const Append *append, const RowSet *taken) {
    for (int32_t s = 0; s < append->sequences; s++) {
        Span own = sequence_span(&append->arrivals.tokens, s);
        for (int32_t i = 0; i < own.length; i++)
            TRY(check_arrival(append, s, own, i, taken));
    }
    return CATTN_OK;
}

cattn_status cattn_check_append_contents(const Append *append) {
    const Arrivals *a = &append->arrivals;
    TRY(cattn_check_sequences("q", &a->tokens, append->sequences));
    int64_t rows = min64(append->k.shape[BATCH] * append->k.shape[TOKEN],
                         (int64_t)a->pages.count * a->pages.size + 1);
    if (rows < 2 || !(a->slots || a->pages.table))
        return check_arrivals(append, &(RowSet){0});

    enum { BITS_ON_STACK = 10 };
    uint64_t on_stack[1 << BITS_ON_STACK];
    RowSet taken = {on_stack, 65 - __builtin_clzll((uint64_t)rows - 1)};
    size_t bytes = sizeof *on_stack << taken.bits;
    if (taken.bits > BITS_ON_STACK && !(taken.entries = malloc(bytes)))
        return FAIL(CATTN_OUT_OF_MEMORY, "could not allocate %zu bytes to check an append", bytes);
    memset(taken.entries, 0, bytes);
    cattn_status status = check_arrivals(append, &taken);
    if (taken.entries != on_stack)
        free(taken.entries);
    return status;
}
