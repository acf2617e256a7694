/* Which keys a query sees. Every CPU and GPU kernel asks here. */
#ifndef CATTN_BASE_VISIBLE_H
#define CATTN_BASE_VISIBLE_H

#include "base/freestanding.h"

#define UNBOUNDED INT32_MAX

typedef struct Visibility {
    int32_t left, right; /* the window, or UNBOUNDED; causal is a `right` of 0 */
    int32_t chunk;       /* or 0 */
    int32_t position;    /* of query 0, if has_position */
    bool has_position;
} Visibility;

/* From `begin` up to but without `end`. */
typedef struct Range {
    int32_t begin, end;
} Range;

/* Where query 0 of a sequence stands among its keys. */
INLINE int32_t first_position(const Visibility *rules, int32_t queries, int32_t keys) {
    return rules->has_position ? rules->position : keys - queries;
}

/* The `query` that a user's function is given for query 0 of a sequence. */
INLINE int32_t first_query_argument(const Visibility *rules, bool has_cache, int32_t queries,
                                    int32_t keys) {
    return rules->has_position || has_cache ? first_position(rules, queries, keys) : 0;
}

/* The keys that the query at `position` sees: 0 <= begin <= end <= keys, and neither end falls as
 * the position rises. The terms are ordered so that nothing overflows within CATTN_MAX_TOKENS. */
INLINE Range visible_keys(const Visibility *rules, int32_t position, int32_t keys) {
    int32_t begin = position - min32(position, rules->left);
    int32_t last = position + min32(keys - 1 - position, rules->right);
    if (rules->chunk && position < 0) {
        last = -1;
    } else if (rules->chunk) {
        int32_t start = position - position % rules->chunk;
        begin = max32(begin, start);
        last = start + min32(last - start, rules->chunk - 1);
    }
    Range range = {min32(begin, keys), max32(last + 1, 0)};
    return range;
}

/* The same rules seen from a key: the queries that see it, if query 0 stands at `origin`. Again
 * 0 <= begin <= end <= queries, and neither end falls as the key rises. */
INLINE Range seeing_queries(const Visibility *rules, int32_t origin, int32_t key, int32_t queries) {
    int32_t before = rules->right, after = rules->left, level = key - origin;
    if (rules->chunk) {
        before = min32(before, key % rules->chunk);
        after = min32(after, rules->chunk - 1 - key % rules->chunk);
    }
    int32_t begin = level - min32(level, before), last = level + min32(queries - 1 - level, after);
    Range range = {min32(begin, queries), max32(last + 1, 0)};
    return range;
}

/* What a run of consecutive queries sees. Keys outside `some` are skipped, and keys inside `all`
 * need no mask. `all` is empty when its end is not past its begin. */
typedef struct TileKeys {
    Range some, all;
} TileKeys;

INLINE TileKeys keys_of_tile(const Visibility *rules, int32_t position, int32_t queries,
                             int32_t keys) {
    Range first = visible_keys(rules, position, keys);
    Range last = visible_keys(rules, position + queries - 1, keys);
    TileKeys seen = {{first.begin, last.end}, {last.begin, first.end}};
    return seen;
}

#endif
