/* cattn_check_indices: the host's checks of contents, on a problem that is relieved of every array
 * and tensor that cannot be read, and of each rule that rests on one. */
#include "api/append.h"
#include "api/batch.h"
#include "api/check.h"
#include "base/contents.h"
#include "base/error.h"

/* Returns whether the array was there. */
static bool drop_unless(bool is_readable, const int32_t **array) {
    bool is_dropped = *array && !is_readable;
    *array = is_readable ? *array : NULL;
    return is_dropped;
}

/* `on_host` has the queries' bits for this side. Returns whether all of the side is known. */
static bool keep_readable(Sequences *side, uint64_t on_host) {
    bool is_known = !drop_unless(on_host & CATTN_Q_OFFSETS, &side->offsets);
    is_known &= !drop_unless(on_host & CATTN_Q_LENGTHS, &side->lengths);
    is_known &= !drop_unless(on_host & CATTN_Q_STARTS, &side->starts);
    side->longest = is_known ? side->longest : 0;
    return is_known;
}

static uint64_t of_keys(uint64_t arrays) {
    return arrays / (CATTN_K_OFFSETS / CATTN_Q_OFFSETS);
}

static cattn_status check_attention(Problem p, uint64_t on_host) {
    bool is_known = keep_readable(&p.queries, on_host);
    is_known &= keep_readable(&p.keys, of_keys(on_host));
    drop_unless(is_known && on_host & CATTN_PAGE_TABLE, &p.pages.table);
    p.has_cache = p.pages.table != NULL;
    p.q_scale = p.k_scale = p.v_scale = (cattn_tensor){0};
    return cattn_check_contents(&p);
}

static cattn_status check_append(Append append, uint64_t on_host) {
    Arrivals *a = &append.arrivals;
    bool knows_tokens = keep_readable(&a->tokens, on_host);
    if (drop_unless(on_host & CATTN_SLOTS, &a->slots) || !knows_tokens)
        return cattn_check_sequences("q", &a->tokens, append.sequences);
    bool knows_rows = !drop_unless(on_host & CATTN_K_LENGTHS, &a->keys.lengths);
    bool knows_starts = !drop_unless(knows_rows && on_host & CATTN_K_STARTS, &a->keys.starts);
    drop_unless(knows_rows && on_host & CATTN_PAGE_TABLE, &a->pages.table);
    if (a->positions ? drop_unless(on_host & CATTN_POSITIONS, &a->positions)
                     : !(knows_rows && knows_starts))
        a->positions_in_tables = 0;
    append.k_scale = append.v_scale = (cattn_tensor){0};
    return cattn_check_append_contents(&append);
}

cattn_status cattn_check_indices(const cattn_attention *problem, const cattn_new_tokens *tokens,
                                 uint64_t on_host) {
    if (on_host & ~ALL_INDEX_ARRAYS)
        return FAIL(CATTN_INVALID, "{on_host} must be a set of cattn_index_arrays");
    Append append;
    if (tokens) {
        TRY(cattn_check_append(problem, tokens, &append));
        return is_empty(&append.k) ? CATTN_OK : check_append(append, on_host);
    }
    Problem checked;
    TRY(cattn_check_problem(problem, &checked));
    TRY(cattn_check_new_tokens(problem, &append, &checked));
    if (checked.append)
        TRY(check_append(append, on_host));
    return check_attention(checked, on_host);
}
