/* What the two passes share: tiles of rows, blocks of keys, and the steps where the two meet.
 *
 * The rows that read one KV head of one sequence are numbered query by query, and within a query
 * head by head, so the heads of a GQA group are packed into the same tiles and share each pass over
 * their keys. Tiles and blocks are cut by the shape alone, so a step's arithmetic is the same
 * whichever thread takes it. */
#ifndef CATTN_CPU_TILES_H
#define CATTN_CPU_TILES_H

#include "base/cells.h"
#include "cpu/kernels/kernels.h"

/* scale = in_queries * in_softmax. The first is the sign and a power of two, which costs even a
 * bf16 query no precision. The second is at least 1, so it keeps the order of the scores, and the
 * dot products are finite wherever the scores are. */
typedef struct Scale {
    float in_queries;
    double in_softmax;
} Scale;

Scale cattn_split_scale(double scale);

/* As both passes take a score in a row with a large LSE: see base/remainders.h. */
static inline float rounded_score(Scale scale, float unscaled) {
    return (float)(unscaled * scale.in_softmax);
}

/* One KV head of one sequence, and the rows that read it. */
typedef struct Head {
    const Problem *problem;
    Span queries, keys;
    int32_t sequence, kv_head;

    /* Of the forward pass. In a cache no other rows are read, and no other pages looked up. */
    Range seen;             /* by some query, as far as the rules of visibility go */
    uint64_t unseen_drafts; /* the tree mask hides these from all */
} Head;

/* Fills in every field but kv_head. */
void cattn_enter_sequence(Head *head, const Problem *problem, int32_t sequence);

/* The keys that the tree mask applies to, which may be none. They may begin before key 0. */
static inline Range drafts_of(const Head *head) {
    int32_t queries = head->queries.length, keys = head->keys.length;
    return (Range){queries <= head->problem->tree_mask.shape[TOKEN] ? keys - queries : keys, keys};
}

static inline bool tree_allows(const Head *head, int32_t query, int32_t draft) {
    const cattn_tensor *mask = &head->problem->tree_mask;
    return ((const uint8_t *)row_at(mask, head->sequence, query, 0))[draft * mask->stride[DIM]];
}

/* These take a cache's k_scale or v_scale, which go either by sequence or by blocks. */
static inline bool has_block_scales(const Head *head, const cattn_tensor *scales) {
    return head->problem->pages.has_scale_blocks && is_given(scales);
}

static inline float scale_of_sequence(const Head *head, const cattn_tensor *scales) {
    if (!is_given(scales) || has_block_scales(head, scales))
        return 1;
    return *(const float *)row_at(scales, head->sequence, 0, head->kv_head);
}

/* Gives each of up to MAX_ROWS keys its block's scale, or 1 if no query sees it. */
void cattn_find_block_scales(const Head *head, Range keys, const cattn_tensor *scales,
                             float found[]);

/* The problem's scale, times that of the head's keys. */
Scale cattn_scale_of(const Head *head);

static inline int32_t group_size(const Problem *problem) {
    return problem->heads / problem->kv_heads;
}

static inline int64_t tiles_per_head(const Problem *problem, int32_t tile_rows, int32_t queries) {
    return CEIL_DIV((int64_t)queries * group_size(problem), tile_rows);
}

/* The query within its sequence, and the query head, that a row stands for. */
typedef struct Row {
    int32_t query, head;
} Row;

static inline Row first_row_of(const Head *head, const QueryTile *tile) {
    int32_t group = group_size(head->problem);
    return (Row){(int32_t)(tile->first_row / group),
                 head->kv_head * group + (int32_t)(tile->first_row % group)};
}

static inline Row next_row(const Head *head, Row row) {
    int32_t group = group_size(head->problem), first = head->kv_head * group;
    return row.head + 1 < first + group ? (Row){row.query, row.head + 1}
                                        : (Row){row.query + 1, first};
}

static inline bool changes_scores(const Problem *problem) {
    return has_modifiers(problem) || is_given(&problem->tree_mask);
}

static inline int32_t decode_block_keys(const Problem *problem) {
    return changes_scores(problem) ? SHORT_BLOCK_KEYS : LONG_BLOCK_KEYS;
}

/* What dropout multiplies the weights that it keeps by. */
static inline float dropout_factor(const Problem *problem) {
    return problem->dropout.threshold ? problem->dropout.factor : 1;
}

/* Gives the head's index-th tile its rows, and each row the keys that it sees. */
void cattn_place_tile(const Head *head, const Kernels *kernels, int64_t index, QueryTile *tile);

/* A tile's rows in a tensor that has one for each query, and a range of rows in one that has one
 * for each key. A key past the sequence's end is a row of zeros, as is one of a cache that no query
 * sees. */
void cattn_find_queries(const Head *head, const QueryTile *tile, const cattn_tensor *tensor,
                        Rows *rows);
void cattn_find_keys(const Head *head, Range keys, const cattn_tensor *tensor, Rows *rows);

/* Pack a block of k for `score` and one of v for `accumulate`, times any scales of their blocks. */
void cattn_load_keys(const Head *head, const Kernels *kernels, Range block, const Panel *to);
void cattn_load_values(const Head *head, const Kernels *kernels, Range block, const Panel *to);

/* A tile's rows in a tensor over the scores, such as a bias. */
void cattn_find_pairs(const Head *head, const QueryTile *tile, const cattn_tensor *tensor,
                      Rows *rows);

/* The columns of a tensor over the scores that belong to these keys. */
static inline cattn_tensor columns_of(const cattn_tensor *tensor, Range keys) {
    cattn_tensor columns = *tensor;
    columns.data =
        (char *)tensor->data + keys.begin * tensor->stride[DIM] * element_bytes(tensor->dtype);
    columns.shape[DIM] = keys.end - keys.begin;
    return columns;
}

/* Have the products prefetch those rows, as far as there is room. It affects only the speed. */
void cattn_prefetch_queries(const Head *head, const QueryTile *tile, const cattn_tensor *tensor,
                            Upcoming *upcoming);
void cattn_prefetch_keys(const Head *head, Range keys, const cattn_tensor *tensor,
                         Upcoming *upcoming);
void cattn_prefetch_rows(const Rows *rows, Upcoming *upcoming);

static inline Range intersect(Range a, Range b) {
    return (Range){max32(a.begin, b.begin), min32(a.end, b.end)};
}

static inline Range whole_steps(const Kernels *kernels, int32_t begin, int32_t end) {
    int32_t rest = kernels->key_step - 1; /* it is a power of two */
    return (Range){begin & ~rest, (end + rest) & ~rest};
}

/* The block that starts at `key`. Blocks end on multiples of their size wherever the keys begin,
 * so that a tile is cut into the same steps whichever strip it is in. */
static inline Range block_from(int32_t key, int32_t end, int32_t block_keys) {
    return (Range){key, min32(key - key % block_keys + block_keys, end)};
}

/* The keys, in whole cells, that any tile may see which meets a row of cells whose first query
 * stands from `least` to `most`. So a scan of these gives each step the kinds that a whole one
 * would. */
static inline Range band_of_cells(const Visibility *rules, int32_t least, int32_t most,
                                  int32_t keys) {
    int32_t begin = visible_keys(rules, least - MAX_TILE_ROWS, keys).begin;
    int32_t end = visible_keys(rules, most + SUMMARY_CELL + MAX_TILE_ROWS, keys).end;
    return (Range){begin - begin % SUMMARY_CELL, min32(ROUND_UP(end, SUMMARY_CELL), keys)};
}

/* Finds what the tile sees of step->block. False if that is nothing. */
bool cattn_find_step(const QueryTile *tile, const Kernels *kernels, Step *step);

/* The step's keys, without those that pad it past the sequence's end. */
static inline Range keys_of_step(const Head *head, const QueryTile *tile, const Step *step) {
    return (Range){step->first_key,
                   min32(step->first_key + step->keys[tile->vectors - 1], head->keys.length)};
}

static inline bool is_last_step(const QueryTile *tile, const Step *step) {
    return tile->seen.some.end <= step->block.end;
}

#endif
