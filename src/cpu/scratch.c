#include "cpu/scratch.h"

#include "cpu/tiles.h"

#include "cpu/arena.h"
#include "cpu/bias_sums.h"
#include "cpu/functions.h"

/* Longer strips pack the keys less often. But a strip's tiles are revisited for each block of keys,
 * so they should fit in a core's share of the caches. */
enum { STRIP_ROWS = 2048, STRIP_BYTES = 1024 * 1024 };

/* [count][tile_rows] */
static Word *take_lanes(Arena *arena, int32_t count) {
    return take(arena, (size_t)count * arena->kernels->tile_rows, sizeof(Word));
}

static Word *take_transposed(Arena *arena, int32_t dim) {
    return take_lanes(arena, ROUND_UP(CEIL_DIV(dim, arena->kernels->word_elements), LINE_WORDS));
}

static Panel take_panel(Arena *arena, int32_t rows, int32_t width, int32_t lines) {
    return (Panel){take(arena, (size_t)rows * lines, CACHE_LINE), width, lines * LINE_WORDS};
}

/* Rows of an odd number of cache lines spread a column's words over all the sets of the cache. */
static Panel take_along(Arena *arena, int32_t rows, int32_t dim) {
    int32_t width = CEIL_DIV(dim, arena->kernels->word_elements);
    return take_panel(arena, rows, width, CEIL_DIV(width, LINE_WORDS) | 1);
}

static Panel take_across(Arena *arena, int32_t rows, int32_t dim) {
    return take_panel(arena, rows / arena->kernels->word_elements, dim,
                      CEIL_DIV(dim, LINE_WORDS) | 1);
}

static RowTerms *take_terms(Arena *arena, const Problem *problem) {
    bool has_terms = is_given(&problem->alibi) || problem->dropout.threshold;
    return has_terms ? take(arena, 1, sizeof(RowTerms)) : NULL;
}

static void take_tile(Arena *arena, const Problem *problem, int32_t output_dim, QueryTile *tile) {
    tile->terms = take_terms(arena, problem);
    tile->queries = take_transposed(arena, problem->dim);
    tile->output = take_lanes(arena, ROUND_UP(output_dim, LINE_WORDS));
}

static void take_gradient_tile(Arena *arena, const Problem *problem, GradientTile *tile) {
    take_tile(arena, problem, problem->dim, &tile->base);
    tile->douts = take_transposed(arena, problem->value_dim);
    tile->query_rows = take_across(arena, arena->kernels->tile_rows, problem->dim);
    tile->dout_rows = take_across(arena, arena->kernels->tile_rows, problem->value_dim);
}

static KeySums take_sums(Arena *arena, const Problem *problem, int32_t keys, int32_t dim) {
    KeySums sums = {.run = take_panel(arena, keys, dim, CEIL_DIV(dim, LINE_WORDS))};
    int64_t tiles = tiles_per_head(problem, arena->kernels->tile_rows, problem->queries.tokens);
    bool in_two_stages = problem->q.dtype == CATTN_F32 && tiles > RUN_TILES;
    sums.total = in_two_stages ? take_panel(arena, keys, dim, CEIL_DIV(dim, LINE_WORDS)) : sums.run;
    return sums;
}

static ModifierScratch take_modifiers(Arena *arena, const Problem *problem, int32_t keys) {
    ModifierScratch scratch = {0};
    if (is_given(&problem->mask) || is_given(&problem->block_mask) || is_given(&problem->tree_mask))
        scratch.flags = take(arena, arena->kernels->tile_rows, sizeof(Flags));
    if (problem->dropout.threshold)
        scratch.key_words = (uint32_t *)take_lanes(arena, keys);
    if ((problem->softcap != 0 && (is_backward(problem) || problem->tangents)) ||
        has_slope(problem))
        scratch.dcaps = take_lanes(arena, keys);
    if (!is_empty(&problem->dbias) || wants_dcaptured(problem))
        scratch.dbias = take_lanes(arena, keys);
    if (has_functions(problem))
        scratch.shape = cattn_shape_of_steps(problem, arena->kernels, keys);
    if (problem->score_mod)
        scratch.score_mod =
            take(arena, 1, cattn_evaluator_bytes(problem->score_mod, scratch.shape));
    if (problem->mask_mod)
        scratch.mask_mod = take(arena, 1, cattn_evaluator_bytes(problem->mask_mod, scratch.shape));
    return scratch;
}

static int32_t count_strip_tiles(const Problem *problem, int32_t tile_rows, size_t tile_bytes) {
    int64_t tiles = tiles_per_head(problem, tile_rows, problem->queries.tokens);
    return clamp32((int32_t)min64(tiles, STRIP_BYTES / (int64_t)tile_bytes), 1,
                   STRIP_ROWS / tile_rows);
}

static TangentScratch take_tangents(Arena *arena, const Problem *problem, int32_t tiles) {
    const Tangents *t = problem->tangents;
    int32_t keys = arena->kernels->block_keys;
    TangentScratch scratch = {0};
    scratch.dots[0] = take_lanes(arena, keys);
    if (is_given(&t->k)) {
        scratch.dots[1] = take_lanes(arena, keys);
        scratch.keys = take_along(arena, keys, problem->dim);
    }
    if (is_given(&t->v))
        scratch.values = take_across(arena, keys, problem->value_dim);
    scratch.tiles = take(arena, tiles, sizeof *scratch.tiles);
    QueryTile measured;
    for (int32_t i = 0; i < tiles; i++)
        take_tile(arena, problem, problem->value_dim,
                  arena->memory ? &scratch.tiles[i].base : &measured);
    return scratch;
}

ForwardScratch cattn_lay_out_forward(const Problem *problem, const Kernels *kernels, void *memory) {
    Arena arena = {kernels, memory, 0}, one_tile = {kernels, NULL, 0};
    QueryTile measured;
    take_tile(&one_tile, problem, problem->value_dim, &measured);

    ForwardScratch scratch = {0};
    scratch.scores = take_lanes(&arena, kernels->block_keys);
    scratch.keys = take_along(&arena, kernels->block_keys, problem->dim);
    scratch.values = take_across(&arena, kernels->block_keys, problem->value_dim);
    scratch.modifiers = take_modifiers(&arena, problem, kernels->block_keys);
    scratch.strip_tiles = count_strip_tiles(problem, kernels->tile_rows,
                                            one_tile.bytes * (problem->tangents ? 2 : 1));
    scratch.tiles = take(&arena, scratch.strip_tiles, sizeof *scratch.tiles);
    for (int32_t i = 0; i < scratch.strip_tiles; i++)
        take_tile(&arena, problem, problem->value_dim, memory ? scratch.tiles + i : &measured);
    if (problem->tangents)
        scratch.tangents = take_tangents(&arena, problem, scratch.strip_tiles);
    scratch.bytes = arena.bytes;
    return scratch;
}

WeightScratch cattn_lay_out_weights(const Problem *problem, const Kernels *kernels, void *memory) {
    Arena arena = {kernels, memory, 0}, one_tile = {kernels, NULL, 0};
    QueryTile measured;
    take_tile(&one_tile, problem, 0, &measured);

    WeightScratch scratch;
    scratch.scores = take_lanes(&arena, kernels->block_keys);
    scratch.keys = take_along(&arena, kernels->block_keys, problem->dim);
    scratch.modifiers = take_modifiers(&arena, problem, kernels->block_keys);
    scratch.strip_tiles = count_strip_tiles(problem, kernels->tile_rows, one_tile.bytes);
    scratch.tiles = take(&arena, scratch.strip_tiles, sizeof *scratch.tiles);
    for (int32_t i = 0; i < scratch.strip_tiles; i++)
        take_tile(&arena, problem, 0, memory ? &scratch.tiles[i].base : &measured);
    scratch.bytes = arena.bytes;
    return scratch;
}

static float *take_rows(Arena *arena, int32_t rows, int32_t dim) {
    return take(arena, (size_t)rows * ROUND_UP(dim, LINE_WORDS), sizeof(float));
}

DecodeScratch cattn_lay_out_decode(const Problem *problem, const Kernels *kernels, int32_t tiles,
                                   int32_t rows, void *memory) {
    Arena arena = {kernels, memory, 0};
    QueryTile measured;
    DecodeScratch scratch = {0};
    int32_t keys = decode_block_keys(problem);
    rows = ROUND_UP(rows, BAND_ROWS);
    scratch.scores = take_rows(&arena, tiles * rows, keys);
    scratch.sums = take_rows(&arena, tiles * rows, problem->value_dim);
    scratch.queries = take_rows(&arena, tiles * rows, problem->dim);
    if (must_stage(&problem->k, kernels) || must_stage(&problem->v, kernels))
        scratch.staged =
            take_rows(&arena, MOST_SWEEP_KEYS, max32(problem->dim, problem->value_dim));
    if (changes_scores(problem))
        scratch.step_scores = take_lanes(&arena, keys);
    scratch.modifiers = take_modifiers(&arena, problem, keys);
    scratch.tiles = take(&arena, tiles, sizeof *scratch.tiles);
    for (int32_t i = 0; i < tiles; i++) {
        QueryTile *tile = memory ? scratch.tiles + i : &measured;
        tile->terms = take_terms(&arena, problem);
        tile->output = take_rows(&arena, rows, problem->value_dim);
    }
    scratch.bytes = arena.bytes;
    return scratch;
}

BackwardScratch cattn_lay_out_backward(const Problem *problem, const Kernels *kernels,
                                       int32_t owned_keys, void *memory) {
    Arena arena = {kernels, memory, 0}, one_tile = {kernels, NULL, 0};
    GradientTile measured;
    take_gradient_tile(&one_tile, problem, &measured);

    BackwardScratch scratch = {0};
    GradientStep *step = &scratch.step;
    int32_t keys = kernels->backward_block_keys, dim = problem->dim, value_dim = problem->value_dim;
    /* Where a word is one float, along and across are the same layout, and share their memory. */
    step->dscores = step->base.scores = take_lanes(&arena, keys);
    step->weights = step->dweights = take_lanes(&arena, keys);
    scratch.keys_across = scratch.keys = take_along(&arena, keys, dim);
    if (kernels->word_elements > 1) {
        step->dscores = take_lanes(&arena, keys / kernels->word_elements);
        step->weights = take_lanes(&arena, keys / kernels->word_elements);
        scratch.keys_across = take_across(&arena, keys, dim);
    }
    scratch.values = take_along(&arena, keys, value_dim);
    scratch.modifiers = take_modifiers(&arena, problem, keys);
    scratch.strip_tiles = count_strip_tiles(problem, kernels->tile_rows, one_tile.bytes);
    scratch.tiles = take(&arena, scratch.strip_tiles, sizeof *scratch.tiles);
    for (int32_t i = 0; i < scratch.strip_tiles; i++)
        take_gradient_tile(&arena, problem, memory ? scratch.tiles + i : &measured);
    scratch.dk = take_sums(&arena, problem, owned_keys, dim);
    scratch.dv = take_sums(&arena, problem, owned_keys, value_dim);
    size_t bias_sums = cattn_count_bias_sums(problem, owned_keys);
    if (bias_sums) /* the last row is read in whole vectors */
        scratch.bias_sums = take(&arena, bias_sums + LINE_WORDS, sizeof(float));
    scratch.bytes = arena.bytes;
    return scratch;
}
