/* The loop nest of the forward pass. Start reading at attend_strip. */
#include "cpu/forward.h"

#include "cpu/pool.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"
#include "cpu/system.h"

#include <float.h>
#include <math.h>

#define LOG2_E 1.4426950408889634

/* The next block is prefetched during a strip's last tiles. Its rows tend to share a few sets of
 * the cache, and would not last if they came sooner. */
enum { PREFETCH_TILES = 2 };

/* scale = in_queries * in_softmax. The first is the sign and a power of two, which costs even a
 * bf16 query no precision. The second is at least 1, so it keeps the order of the scores, and the
 * dot products are finite wherever the scores are. */
typedef struct Scale {
    float in_queries;
    double in_softmax;
} Scale;

static Scale split_scale(double scale) {
    if (fabs(scale) < FLT_MIN)
        return (Scale){(float)scale, 1};
    int exponent = min32(ilogb(scale), 0);
    if (fabs(scale) > FLT_MAX / 2) /* leave room for the factor LOG2_E */
        exponent = 1;
    return (Scale){(float)copysign(ldexp(1, exponent), scale), ldexp(fabs(scale), -exponent)};
}

/* What the threads of a call share. */
typedef struct Forward {
    const Problem *problem;
    const Kernels *kernels;
    char *workspace;
    size_t scratch_bytes;
    Schedule schedule;
} Forward;

/* The addresses in q, out or the LSE of `count` rows. */
static void find_rows(const Problem *problem, const cattn_tensor *tensor, const Strip *strip,
                      int64_t first_row, int32_t count, void *rows[]) {
    int32_t group = group_size(problem), member = (int32_t)(first_row % group);
    int64_t token = strip->queries.start + first_row / group;
    char *first = row_at(tensor, strip->queries.batch, token, (int64_t)strip->kv_head * group);
    int64_t token_bytes = tensor->stride[TOKEN] * element_bytes(tensor->dtype);
    int64_t head_bytes = tensor->stride[HEAD] * element_bytes(tensor->dtype);
    for (int64_t i = 0, offset = 0; i < count; i++) {
        rows[i] = first + (offset + member * head_bytes);
        if (++member == group) {
            member = 0;
            offset += token_bytes;
        }
    }
}

static Rows find_keys(const cattn_tensor *tensor, const Strip *strip) {
    if (strip->keys.length == 0)
        return (Rows){0};
    return (Rows){row_at(tensor, strip->keys.batch, strip->keys.start, strip->kv_head),
                  tensor->stride[TOKEN] * element_bytes(tensor->dtype), bytes_to_prefetch(tensor)};
}

static void start_tile(const Forward *call, const Strip *strip, int64_t first_row, Scale scale,
                       QueryTile *tile) {
    const Problem *problem = call->problem;
    const Kernels *kernels = call->kernels;
    int32_t group = group_size(problem), member = (int32_t)(first_row % group);
    int32_t queries = strip->queries.length, keys = strip->keys.length;
    tile->rows = (int32_t)min64((int64_t)queries * group - first_row, kernels->tile_rows);
    tile->vectors = CEIL_DIV(tile->rows, kernels->lanes);

    int32_t first = first_position(&problem->rules, queries, keys) + (int32_t)(first_row / group);
    int32_t position = first;
    for (int32_t i = 0; i < tile->vectors * kernels->lanes; i++) {
        Range visible = visible_keys(&problem->rules, position, keys);
        tile->begin[i] = visible.begin;
        tile->end[i] = visible.end;
        if (i + 1 < tile->rows && ++member == group) {
            member = 0;
            position++;
        }
    }
    tile->seen = keys_of_tile(&problem->rules, first, position - first + 1, keys);

    void *rows[MAX_TILE_ROWS];
    find_rows(problem, &problem->q, strip, first_row, tile->rows, rows);
    kernels->start_tile(tile, problem, rows, scale.in_queries);
}

static void finish_tile(const Forward *call, const Strip *strip, int64_t first_row, Scale scale,
                        const QueryTile *tile) {
    const Problem *problem = call->problem;
    void *rows[MAX_TILE_ROWS];
    find_rows(problem, &problem->out, strip, first_row, tile->rows, rows);
    call->kernels->finish_tile(tile, problem, rows);
    if (problem->lse.dtype == CATTN_ABSENT)
        return;
    find_rows(problem, &problem->lse, strip, first_row, tile->rows, rows);
    for (int32_t i = 0; i < tile->rows; i++) {
        float sum = tile->row_sum[i];
        *(float *)rows[i] =
            sum == 0 ? -INFINITY : (float)(tile->row_max[i] * scale.in_softmax + logf(sum));
    }
}

static Range whole_steps(int32_t begin, int32_t end) {
    return (Range){begin - begin % KEY_STEP, ROUND_UP(end, KEY_STEP)};
}

/* The block that starts at `key`. Blocks end on multiples of their size wherever the strip's keys
 * begin, so that a tile is cut into the same steps in any strip. */
static Range block_from(int32_t key, int32_t end, int32_t block_keys) {
    return (Range){key, min32(key - key % block_keys + block_keys, end)};
}

/* Finds what the tile sees of the step's block. False if that is nothing. */
static bool find_step(const QueryTile *tile, int32_t lanes, Step *step) {
    Range block = step->block->range;
    for (int32_t v = 0; v < tile->vectors; v++) {
        Range seen = whole_steps(tile->seen.some.begin, tile->end[(v + 1) * lanes - 1]);
        step->first_key = max32(seen.begin, block.begin);
        step->keys[v] = max32(min32(seen.end, block.end) - step->first_key, 0);
    }
    return step->keys[tile->vectors - 1] > 0;
}

/* Each block of keys is packed once, and then serves every tile of the strip from the cache. */
static void attend_strip(const Forward *call, const Strip *strip, Scratch *scratch) {
    const Problem *problem = call->problem;
    const Kernels *kernels = call->kernels;
    QueryTile *tiles = scratch->tiles;
    KeyBlock *block = &scratch->block;
    KeySource source = {.keys = find_keys(&problem->k, strip),
                        .values = find_keys(&problem->v, strip),
                        .length = strip->keys.length};
    Step step = {.source = &source, .block = block, .scores = scratch->scores};
    Scale scale = split_scale(problem->scale);
    float to_exponent = (float)(scale.in_softmax * LOG2_E);

    for (int64_t t = 0; t < strip->tiles; t++)
        start_tile(call, strip, strip->first_row + t * kernels->tile_rows, scale, &tiles[t]);

    Range seen = {tiles[0].seen.some.begin, tiles[strip->tiles - 1].seen.some.end};
    Range keys = whole_steps(seen.begin, seen.end);
    for (int32_t key = keys.begin; key < keys.end; key = block->range.end) {
        block->range = block_from(key, keys.end, kernels->block_keys);
        kernels->pack_block(block, problem, &source);
        for (int32_t t = 0; t < strip->tiles; t++) {
            if (t == max32(strip->tiles - PREFETCH_TILES, 0))
                source.upcoming = block_from(block->range.end, seen.end, kernels->block_keys);
            if (!find_step(&tiles[t], kernels->lanes, &step))
                continue;
            kernels->score(&tiles[t], &step);
            kernels->softmax(&tiles[t], &step, to_exponent);
            kernels->accumulate(&tiles[t], &step);
        }
    }

    for (int64_t t = 0; t < strip->tiles; t++)
        finish_tile(call, strip, strip->first_row + t * kernels->tile_rows, scale, &tiles[t]);
}

static void attend_strips(void *argument, int32_t thread) {
    Forward *call = argument;
    Scratch scratch = cattn_lay_out_scratch(call->problem, call->kernels,
                                            call->workspace + thread * call->scratch_bytes);
    FloatMode saved = cattn_enter_float_mode();
    for (Strip strip = {0}; cattn_claim_strip(&call->schedule, &strip);)
        attend_strip(call, &strip, &scratch);
    cattn_restore_float_mode(saved);
}

size_t cattn_cpu_forward_bytes(const Problem *problem, const Kernels *kernels,
                               const cattn_where *where) {
    if (is_empty(&problem->out))
        return 0;
    return cattn_most_useful_threads(problem, kernels->tile_rows, cattn_count_threads(where)) *
           cattn_lay_out_scratch(problem, kernels, NULL).bytes;
}

void cattn_cpu_forward(const Problem *problem, const Kernels *kernels, const cattn_where *where) {
    Scratch sizes = cattn_lay_out_scratch(problem, kernels, NULL);
    Forward call = {
        .problem = problem,
        .kernels = kernels,
        .workspace = where->workspace,
        .scratch_bytes = sizes.bytes,
        .schedule = {.problem = problem,
                     .tile_rows = kernels->tile_rows,
                     .strip_tiles = sizes.strip_tiles,
                     .threads = (int32_t)(where->workspace_bytes / sizes.bytes)},
    };
    cattn_start_schedule(&call.schedule);
    cattn_run_in_parallel(where, call.schedule.threads, attend_strips, &call);
}
