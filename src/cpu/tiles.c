#include "cpu/tiles.h"

#include <float.h>
#include <math.h>

Scale cattn_split_scale(double scale) {
    if (fabs(scale) < FLT_MIN)
        return (Scale){(float)scale, 1};
    int exponent = min32(ilogb(scale), 0);
    if (fabs(scale) > FLT_MAX / 2) /* leave room for the factor LOG2_E */
        exponent = 1;
    return (Scale){(float)copysign(ldexp(1, exponent), scale), ldexp(fabs(scale), -exponent)};
}

Scale cattn_scale_of(const Head *head) {
    const Problem *problem = head->problem;
    double scale = problem->scale * scale_of_sequence(head, &problem->k_scale);
    return cattn_split_scale(fabs(scale) > FLT_MAX ? copysign(FLT_MAX, scale) : scale);
}

void cattn_enter_sequence(Head *head, const Problem *problem, int32_t sequence) {
    head->problem = problem;
    head->sequence = sequence;
    head->queries = sequence_span(&problem->queries, sequence);
    head->keys = sequence_span(&problem->keys, sequence);
    int32_t queries = head->queries.length, keys = head->keys.length;
    int32_t origin = first_position(&problem->rules, queries, keys);
    head->seen = keys_of_tile(&problem->rules, origin, queries, keys).some;

    Range drafts = drafts_of(head);
    uint64_t seen_drafts = 0;
    for (int32_t query = 0; query < drafts.end - drafts.begin; query++) {
        Range visible = intersect(visible_keys(&problem->rules, origin + query, keys), drafts);
        for (int32_t draft = visible.begin - drafts.begin; draft < visible.end - drafts.begin;
             draft++)
            seen_drafts |= (uint64_t)tree_allows(head, query, draft) << draft;
    }
    head->unseen_drafts = ~seen_drafts;
}

void cattn_place_tile(const Head *head, const Kernels *kernels, int64_t index, QueryTile *tile) {
    const Visibility *rules = &head->problem->rules;
    int32_t queries = head->queries.length, keys = head->keys.length;
    int32_t group = group_size(head->problem);
    tile->first_row = index * kernels->tile_rows;
    tile->rows = (int32_t)min64((int64_t)queries * group - tile->first_row, kernels->tile_rows);
    tile->vectors = CEIL_DIV(tile->rows, kernels->lanes);
    tile->is_loaded = tile->has_output = tile->is_stored = tile->is_restarted = false;

    int32_t first = first_position(rules, queries, keys) + (int32_t)(tile->first_row / group);
    int32_t position = first, member = (int32_t)(tile->first_row % group);
    Range visible = visible_keys(rules, position, keys);
    for (int32_t i = 0, lanes = tile->vectors * kernels->lanes; i < lanes; i++) {
        tile->begin[i] = visible.begin;
        tile->end[i] = visible.end;
        tile->row_max[i] = -INFINITY;
        tile->row_sum[i] = 0;
        if (i + 1 < tile->rows && ++member == group) {
            member = 0;
            visible = visible_keys(rules, ++position, keys);
        }
    }
    tile->seen = keys_of_tile(rules, first, position - first + 1, keys);
}

/* The sequence starts at tensor[batch, start]. */
static void find_rows(const Head *head, const QueryTile *tile, const cattn_tensor *tensor,
                      int32_t batch, int32_t start, Rows *rows) {
    int32_t group = group_size(head->problem), member = (int32_t)(tile->first_row % group);
    int64_t token = start + tile->first_row / group;
    char *first = row_at(tensor, batch, token, (int64_t)head->kv_head * group);
    int64_t token_bytes = tensor->stride[TOKEN] * element_bytes(tensor->dtype);
    int64_t head_bytes = tensor->stride[HEAD] * element_bytes(tensor->dtype);
    rows->tensor = tensor;
    rows->count = tile->rows;
    if (group == 1) {
        for (int64_t query = 0; query < rows->count; query++)
            rows->at[query] = first + query * token_bytes;
        return;
    }
    for (int64_t i = 0, offset = member * head_bytes; i < rows->count; i++) {
        rows->at[i] = first + offset;
        offset += head_bytes;
        if (++member == group) {
            member = 0;
            offset += token_bytes - group * head_bytes;
        }
    }
}

void cattn_find_queries(const Head *head, const QueryTile *tile, const cattn_tensor *tensor,
                        Rows *rows) {
    find_rows(head, tile, tensor, head->queries.batch, head->queries.start, rows);
}

void cattn_find_pairs(const Head *head, const QueryTile *tile, const cattn_tensor *tensor,
                      Rows *rows) {
    find_rows(head, tile, tensor, head->sequence, 0, rows);
}

/* `at` is for the first of the keys, which are all seen. Each 2^shift rows of a page share an entry
 * of the tensor. */
static void find_in_pages(const Head *head, Range keys, const cattn_tensor *cache, int32_t shift,
                          void *at[]) {
    const Pages *pages = &head->problem->pages;
    int64_t token_bytes = storage_bytes(cache->dtype, cache->stride[TOKEN]);
    int64_t page_bytes = storage_bytes(cache->dtype, cache->stride[BATCH]);
    char *origin = row_at(cache, 0, 0, head->kv_head);
    int32_t first_row = head->keys.start + keys.begin;
    Slot slot = find_slot(pages, head->sequence, first_row);
    int64_t entry = head->sequence * pages->table_stride + first_row / pages->size;
    for (int32_t left = keys.end - keys.begin;;) {
        char *first = origin + slot.page * page_bytes;
        int32_t count = min32(left, pages->size - slot.row);
        if (shift || count == 1)
            for (int32_t i = 0; i < count; i++)
                *at++ = first + ((slot.row + i) >> shift) * token_bytes;
        else /* this loop becomes vector code */
            for (int64_t row = slot.row; row < slot.row + count; row++)
                *at++ = first + row * token_bytes;
        left -= count;
        if (left == 0)
            return;
        slot = (Slot){low_word_at(pages->table, pages->int64_table, ++entry), 0};
    }
}

static void find_in_cache(const Head *head, int32_t first, int32_t shift, Rows *rows) {
    Range all = {first, first + rows->count}, seen = intersect(all, head->seen);
    if (seen.begin != all.begin || seen.end != all.end)
        for (int32_t i = 0; i < rows->count; i++)
            rows->at[i] = NULL;
    if (seen.begin < seen.end)
        find_in_pages(head, seen, rows->tensor, shift, rows->at + (seen.begin - first));
    Range drafts = drafts_of(head);
    for (int32_t key = max32(first, drafts.begin); key < all.end; key++)
        if (head->unseen_drafts >> (key - drafts.begin) & 1)
            rows->at[key - first] = NULL;
}

void cattn_find_keys(const Head *head, Range keys, const cattn_tensor *tensor, Rows *rows) {
    rows->tensor = tensor;
    rows->count = max32(min32(keys.end, head->keys.length) - keys.begin, 0);
    if (rows->count == 0)
        return;
    if (head->problem->has_cache) {
        find_in_cache(head, keys.begin, 0, rows);
        return;
    }
    char *first = row_at(tensor, head->keys.batch, head->keys.start + keys.begin, head->kv_head);
    int64_t token_bytes = tensor->stride[TOKEN] * element_bytes(tensor->dtype);
    for (int64_t i = 0; i < rows->count; i++)
        rows->at[i] = first + i * token_bytes;
}

void cattn_find_block_scales(const Head *head, Range keys, const cattn_tensor *scales,
                             float found[]) {
    Rows rows = {.tensor = scales,
                 .count = max32(min32(keys.end, head->keys.length) - keys.begin, 0)};
    find_in_cache(head, keys.begin, head->problem->pages.scale_block_log2, &rows);
    for (int32_t i = 0; i < keys.end - keys.begin; i++)
        found[i] = i < rows.count && rows.at[i] ? *(const float *)rows.at[i] : 1;
}

/* The panel holds floats, since only such kernels get a cache with blocks. */
static void apply_block_scales(const Head *head, Range block, const cattn_tensor *scales,
                               Panel panel) {
    if (!has_block_scales(head, scales))
        return;
    float found[MAX_ROWS];
    block.end = min32(block.end, head->keys.length);
    cattn_find_block_scales(head, block, scales, found);
    for (int32_t i = 0; i < block.end - block.begin; i++, panel.words += panel.stride)
        for (int32_t column = 0; column < panel.width; column++)
            panel.words[column] *= found[i];
}

void cattn_load_keys(const Head *head, const Kernels *kernels, Range block, const Panel *to) {
    Rows rows;
    cattn_find_keys(head, block, &head->problem->k, &rows);
    kernels->pack_along(to, &rows);
    apply_block_scales(head, block, &head->problem->k_scale, *to);
}

void cattn_load_values(const Head *head, const Kernels *kernels, Range block, const Panel *to) {
    Rows rows;
    cattn_find_keys(head, block, &head->problem->v, &rows);
    kernels->pack_values(to, &rows);
    apply_block_scales(head, block, &head->problem->v_scale, *to);
}

void cattn_prefetch_queries(const Head *head, const QueryTile *tile, const cattn_tensor *tensor,
                            Upcoming *upcoming) {
    if (upcoming->count < MAX_UPCOMING)
        cattn_find_queries(head, tile, tensor, &upcoming->rows[upcoming->count++]);
}

void cattn_prefetch_keys(const Head *head, Range keys, const cattn_tensor *tensor,
                         Upcoming *upcoming) {
    if (upcoming->count < MAX_UPCOMING)
        cattn_find_keys(head, keys, tensor, &upcoming->rows[upcoming->count++]);
}

void cattn_prefetch_rows(const Rows *rows, Upcoming *upcoming) {
    if (upcoming && upcoming->count < MAX_UPCOMING)
        memcpy(&upcoming->rows[upcoming->count++], rows,
               offsetof(Rows, at) + rows->count * sizeof *rows->at);
}

bool cattn_find_step(const QueryTile *tile, const Kernels *kernels, Step *step) {
    for (int32_t v = 0; v < tile->vectors; v++) {
        Range seen =
            whole_steps(kernels, tile->seen.some.begin, tile->end[(v + 1) * kernels->lanes - 1]);
        step->first_key = max32(seen.begin, step->block.begin);
        step->keys[v] = max32(min32(seen.end, step->block.end) - step->first_key, 0);
    }
    return step->keys[tile->vectors - 1] > 0;
}
