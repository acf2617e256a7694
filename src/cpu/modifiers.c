#include "cpu/modifiers.h"

#include "cpu/functions.h"
#include "cpu/mask_summary.h"

/* Steps are trimmed by multiples of so many keys, which divides both cells and blocks. */
enum { TRIM_KEYS = 32 };

/* One more bit of a block kind. */
#define MUST_CALL_MASK_MOD (BOX_IS_HIDDEN << 1)

void cattn_start_modifiers(Modifiers *modifiers, const Problem *problem) {
    modifiers->dropout_state = dropout_state(&problem->dropout);
    modifiers->changes = (Changes){.scale = 1,
                                   .cap = (float)problem->softcap,
                                   .has_alibi = is_given(&problem->alibi),
                                   .threshold = problem->dropout.threshold,
                                   .factor = problem->dropout.factor,
                                   .dcaps = modifiers->scratch.dcaps,
                                   .dbias = modifiers->scratch.dbias};
    modifiers->needs_true_scores = problem->softcap != 0 || is_given(&problem->alibi) ||
                                   is_given(&problem->bias) || problem->score_mod;
    const ModifierScratch *scratch = &modifiers->scratch;
    if (problem->score_mod)
        cattn_start_evaluator(&modifiers->score_mod, problem->score_mod, scratch->shape,
                              modifiers->kernels, scratch->score_mod);
    if (problem->mask_mod)
        cattn_start_evaluator(&modifiers->mask_mod, problem->mask_mod, scratch->shape,
                              modifiers->kernels, scratch->mask_mod);
}

void cattn_move_scale_to_modifiers(Modifiers *modifiers, Scale *scale) {
    if (modifiers->needs_true_scores) {
        modifiers->changes.scale = (float)scale->in_softmax;
        scale->in_softmax = 1;
    }
}

/* ---- What to skip ---------------------------------------------------------------------------- */

/* Rows of several queries get all the heads of the group. So a tile's box always lies within that
 * of its strip, and what is skipped does not depend on how the tiles are cut into strips. */
static Box box_of(const Head *head, const QueryTile *first, const QueryTile *last, Range keys) {
    int32_t group = group_size(head->problem);
    int64_t last_row = last->first_row + last->rows - 1;
    Range heads = {head->kv_head * group, (head->kv_head + 1) * group};
    Row top = first_row_of(head, first);
    Row bottom = {(int32_t)(last_row / group), heads.begin + (int32_t)(last_row % group)};
    return (Box){.sequence = head->sequence,
                 .heads = top.query == bottom.query ? (Range){top.head, bottom.head + 1} : heads,
                 .queries = {top.query, bottom.query + 1},
                 .keys = {keys.begin, min32(keys.end, head->keys.length)}};
}

static uint32_t classify(const Modifiers *modifiers, Box box) {
    const Summaries *summaries = modifiers->summaries;
    uint32_t block_kind = classify_box(summaries->cells, box);
    if (!summaries->of_mask_mod || block_kind == BOX_IS_HIDDEN)
        return block_kind;
    int32_t kind = cattn_kind_by_mask_mod(modifiers->head, summaries->of_mask_mod, box);
    return kind == HIDDEN ? BOX_IS_HIDDEN : block_kind | (kind == FULL ? 0 : MUST_CALL_MASK_MOD);
}

bool cattn_enter_block(Modifiers *modifiers, const QueryTile *first, const QueryTile *last,
                       Range block) {
    modifiers->drawn_for = -1;
    return classify(modifiers, box_of(modifiers->head, first, last, block)) != BOX_IS_HIDDEN;
}

static Range without_hidden_ends(const Modifiers *modifiers, Box box) {
    Range keys = box.keys, kept = {keys.end, keys.begin};
    for (int32_t key = keys.begin; key < keys.end; key = box.keys.end) {
        box.keys = block_from(key, keys.end, TRIM_KEYS);
        if (classify(modifiers, box) != BOX_IS_HIDDEN)
            kept = (Range){min32(kept.begin, key), box.keys.end};
    }
    return kept;
}

bool cattn_narrow_step(Modifiers *modifiers, const QueryTile *tile, Step *step) {
    Box box = box_of(modifiers->head, tile, tile, keys_of_step(modifiers->head, tile, step));
    modifiers->block_kind = classify(modifiers, box);
    if (modifiers->block_kind == 0 || modifiers->block_kind == BOX_IS_HIDDEN)
        return modifiers->block_kind == 0;

    box.keys = without_hidden_ends(modifiers, box);
    if (box.keys.begin >= box.keys.end)
        return false;
    modifiers->block_kind = classify(modifiers, box);
    Range keys = whole_steps(modifiers->kernels, box.keys.begin, box.keys.end);
    for (int32_t v = 0; v < tile->vectors; v++)
        step->keys[v] = max32(min32(step->first_key + step->keys[v], keys.end) - keys.begin, 0);
    step->first_key = keys.begin;
    return true;
}

/* ---- What to change -------------------------------------------------------------------------- */

void cattn_load_modifiers(const Modifiers *modifiers, QueryTile *tile) {
    const Head *head = modifiers->head;
    const Problem *problem = head->problem;
    const cattn_tensor *alibi = &problem->alibi;
    if (!tile->terms)
        return;
    int32_t origin = first_position(&problem->rules, head->queries.length, head->keys.length);
    Row row = first_row_of(head, tile);
    for (int32_t i = 0; i < tile->vectors * modifiers->kernels->lanes; i++) {
        uint64_t source =
            dropout_source(modifiers->dropout_state, head->sequence, row.head, OF_QUERIES);
        tile->terms->dropout_word[i] = dropout_word(source, (uint32_t)row.query);
        tile->terms->position[i] = origin + row.query;
        if (is_given(alibi))
            tile->terms->slope[i] =
                load_element(row_at(alibi, head->sequence, 0, row.head), alibi->dtype, 0);
        if (i + 1 < tile->rows)
            row = next_row(head, row);
    }
}

/* Each query head has its own words for the keys. They are drawn for a whole block, and serve all
 * its tiles where the size of a group divides that of a tile. */
static void draw_key_words(Modifiers *modifiers, const QueryTile *tile, const Step *step) {
    const Head *head = modifiers->head;
    int32_t tile_rows = modifiers->kernels->tile_rows;
    uint32_t *words = modifiers->scratch.key_words;
    modifiers->changes.key_words = words + (step->first_key - step->block.begin) * tile_rows;
    Row row = first_row_of(head, tile);
    if (modifiers->drawn_for == row.head)
        return;
    modifiers->drawn_for = row.head;
    uint64_t sources[MAX_TILE_ROWS];
    for (int32_t i = 0; i < tile_rows; i++, row = next_row(head, row))
        sources[i] = dropout_source(modifiers->dropout_state, head->sequence, row.head, OF_KEYS);
    modifiers->kernels->draw_words(words, sources, step->block);
}

void cattn_prepare_changes(Modifiers *modifiers, const QueryTile *tile, const Step *step) {
    const Head *head = modifiers->head;
    Range keys = keys_of_step(head, tile, step);
    if (modifiers->changes.threshold)
        draw_key_words(modifiers, tile, step);
    if (modifiers->block_kind & MUST_READ(OF_MASK)) {
        modifiers->mask = columns_of(&head->problem->mask, keys);
        cattn_find_pairs(head, tile, &modifiers->mask, &modifiers->mask_rows);
        cattn_prefetch_rows(&modifiers->mask_rows, step->upcoming);
    }
    if (modifiers->block_kind & MUST_READ(OF_BIAS)) {
        modifiers->bias = columns_of(&head->problem->bias, keys);
        cattn_find_pairs(head, tile, &modifiers->bias, &modifiers->bias_rows);
        cattn_prefetch_rows(&modifiers->bias_rows, step->upcoming);
    }
}

static void copy_mask(Flags flags[], const Rows *rows) {
    int64_t keys = rows->tensor->shape[DIM], stride = rows->tensor->stride[DIM];
    for (int32_t i = 0; i < rows->count; i++) {
        const uint8_t *from = rows->at[i];
        if (stride == 1)
            memcpy(flags[i], from, (size_t)keys);
        else
            for (int64_t key = 0; key < keys; key++)
                flags[i][key] = from[key * stride];
    }
}

static void clear_hidden_blocks(Flags flags[], const Head *head, const QueryTile *tile,
                                Range keys) {
    const Problem *p = head->problem;
    int32_t first_column = keys.begin / p->block_keys;
    Row row = first_row_of(head, tile);
    for (int32_t i = 0; i < tile->rows; i++, row = next_row(head, row)) {
        const uint8_t *blocks =
            row_at(&p->block_mask, head->sequence, row.query / p->block_queries, row.head);
        for (int32_t key = keys.begin, column = first_column, end; key < keys.end;
             key = end, column++) {
            end = min32((column + 1) * p->block_keys, keys.end);
            if (!blocks[column * p->block_mask.stride[DIM]])
                memset(flags[i] + (key - keys.begin), 0, (size_t)(end - key));
        }
    }
}

static void clear_hidden_drafts(Flags flags[], const Head *head, const QueryTile *tile,
                                Range keys) {
    int32_t first_draft = drafts_of(head).begin;
    Row row = first_row_of(head, tile);
    for (int32_t i = 0; i < tile->rows; i++, row = next_row(head, row))
        for (int32_t key = max32(keys.begin, first_draft); key < keys.end; key++)
            flags[i][key - keys.begin] *= tree_allows(head, row.query, key - first_draft);
}

/* The mask, the block mask and the tree mask together. NULL if none hides anything in the step. */
static const Flags *gather_flags(const Modifiers *modifiers, const QueryTile *tile,
                                 const Step *step) {
    Flags *flags = modifiers->scratch.flags;
    Range keys = keys_of_step(modifiers->head, tile, step);
    bool reads_block_mask = modifiers->block_kind & MUST_READ(OF_BLOCK_MASK);
    bool has_drafts = keys.end > drafts_of(modifiers->head).begin;
    if (modifiers->block_kind & MUST_READ(OF_MASK))
        copy_mask(flags, &modifiers->mask_rows);
    else if (reads_block_mask || has_drafts)
        memset(flags, true, tile->rows * sizeof *flags);
    else
        return NULL;
    if (reads_block_mask)
        clear_hidden_blocks(flags, modifiers->head, tile, keys);
    if (has_drafts)
        clear_hidden_drafts(flags, modifiers->head, tile, keys);
    return (const Flags *)flags;
}

bool cattn_only_scales(const Modifiers *modifiers, const QueryTile *tile, const Step *step) {
    const Head *head = modifiers->head;
    return modifiers->block_kind == 0 && modifiers->changes.cap == 0 &&
           !modifiers->changes.has_alibi && !modifiers->score_mod.program &&
           keys_of_step(head, tile, step).end <= drafts_of(head).begin;
}

/* The functions come after the scale and the cap, and before all the other changes. */
static void modify_with_functions(const Modifiers *modifiers, QueryTile *tile, const Step *step) {
    const Head *head = modifiers->head;
    Changes rest = modifiers->changes;
    bool has_cap = rest.cap != 0;
    if (has_cap) {
        modifiers->kernels->modify(
            tile, step, &(Changes){.scale = rest.scale, .cap = rest.cap, .dcaps = rest.dcaps});
        rest.scale = 1;
        rest.cap = 0;
    }
    if (modifiers->score_mod.program) {
        cattn_apply_score_mod(&modifiers->score_mod, head, tile, step, rest.scale);
        rest.scale = 1;
    }
    if (modifiers->block_kind & MUST_CALL_MASK_MOD)
        cattn_apply_mask_mod(&modifiers->mask_mod, head, tile, step);
    rest.keeps_hidden = rest.bias || rest.has_alibi;
    modifiers->kernels->modify(tile, step, &rest);
    if (has_slope(head->problem))
        cattn_find_slopes(&modifiers->score_mod, tile, step, rest.dcaps, has_cap);
}

void cattn_modify_scores(Modifiers *modifiers, QueryTile *tile, const Step *step) {
    Changes *changes = &modifiers->changes;
    changes->flags = gather_flags(modifiers, tile, step);
    changes->bias = modifiers->block_kind & MUST_READ(OF_BIAS) ? &modifiers->bias_rows : NULL;
    if (modifiers->score_mod.program || modifiers->block_kind & MUST_CALL_MASK_MOD)
        modify_with_functions(modifiers, tile, step);
    else if (changes->scale != 1 || !cattn_only_scales(modifiers, tile, step))
        modifiers->kernels->modify(tile, step, changes);
}
