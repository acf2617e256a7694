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

/* What one thread has. */
typedef struct Worker {
    const Problem *problem;
    const Kernels *kernels;
    Scale scale;
    Scratch scratch;
    Strip strip;
    Upcoming upcoming;
} Worker;

/* The addresses of a tile's rows in q, out or the LSE. */
static void find_rows(const Worker *worker, const QueryTile *tile, const cattn_tensor *tensor,
                      void *rows[]) {
    const Strip *strip = &worker->strip;
    int32_t group = group_size(worker->problem), member = (int32_t)(tile->first_row % group);
    int64_t token = strip->queries.start + tile->first_row / group;
    char *first = row_at(tensor, strip->queries.batch, token, (int64_t)strip->kv_head * group);
    int64_t token_bytes = tensor->stride[TOKEN] * element_bytes(tensor->dtype);
    int64_t head_bytes = tensor->stride[HEAD] * element_bytes(tensor->dtype);
    for (int64_t i = 0, offset = 0; i < tile->rows; i++) {
        rows[i] = first + (offset + member * head_bytes);
        if (++member == group) {
            member = 0;
            offset += token_bytes;
        }
    }
}

static int64_t bytes_to_prefetch(const cattn_tensor *tensor) {
    return (tensor->stride[DIM] == 1 ? tensor->shape[DIM] : 1) * element_bytes(tensor->dtype);
}

static Rows find_keys(const cattn_tensor *tensor, const Strip *strip) {
    if (strip->keys.length == 0)
        return (Rows){0};
    return (Rows){row_at(tensor, strip->keys.batch, strip->keys.start, strip->kv_head),
                  tensor->stride[TOKEN] * element_bytes(tensor->dtype), bytes_to_prefetch(tensor)};
}

/* Gives a tile its rows, and each row the keys that it sees. */
static void place_tile(const Worker *worker, int32_t index, QueryTile *tile) {
    const Visibility *rules = &worker->problem->rules;
    const Kernels *kernels = worker->kernels;
    int32_t queries = worker->strip.queries.length, keys = worker->strip.keys.length;
    int32_t group = group_size(worker->problem);
    tile->first_row = worker->strip.first_row + (int64_t)index * kernels->tile_rows;
    tile->rows = (int32_t)min64((int64_t)queries * group - tile->first_row, kernels->tile_rows);
    tile->vectors = CEIL_DIV(tile->rows, kernels->lanes);
    tile->has_output = false;

    int32_t first = first_position(rules, queries, keys) + (int32_t)(tile->first_row / group);
    int32_t position = first, member = (int32_t)(tile->first_row % group);
    for (int32_t i = 0; i < tile->vectors * kernels->lanes; i++) {
        Range visible = visible_keys(rules, position, keys);
        tile->begin[i] = visible.begin;
        tile->end[i] = visible.end;
        tile->row_max[i] = -INFINITY;
        tile->row_sum[i] = 0;
        if (i + 1 < tile->rows && ++member == group) {
            member = 0;
            position++;
        }
    }
    tile->seen = keys_of_tile(rules, first, position - first + 1, keys);
}

static void load_queries(const Worker *worker, QueryTile *tile) {
    void *rows[MAX_TILE_ROWS];
    find_rows(worker, tile, &worker->problem->q, rows);
    worker->kernels->pack_queries(tile, worker->problem, rows, worker->scale.in_queries);
}

static void store_results(const Worker *worker, const QueryTile *tile) {
    const Problem *problem = worker->problem;
    void *rows[MAX_TILE_ROWS];
    find_rows(worker, tile, &problem->out, rows);
    worker->kernels->store_output(tile, problem, rows);
    if (problem->lse.dtype == CATTN_ABSENT)
        return;
    find_rows(worker, tile, &problem->lse, rows);
    for (int32_t i = 0; i < tile->rows; i++) {
        float sum = tile->row_sum[i];
        *(float *)rows[i] =
            sum == 0 ? -INFINITY : (float)(tile->row_max[i] * worker->scale.in_softmax + logf(sum));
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

static bool is_last_step(const QueryTile *tile, const KeyBlock *block) {
    return tile->seen.some.end <= block->range.end;
}

static void expect_rows(Worker *worker, const QueryTile *tile, const cattn_tensor *tensor) {
    find_rows(worker, tile, tensor, worker->upcoming.rows);
    worker->upcoming.row_count = tile->rows;
    worker->upcoming.row_bytes = bytes_to_prefetch(tensor);
}

/* Chooses what to prefetch during a tile's step. It affects only the speed. */
static void look_ahead(Worker *worker, const QueryTile *tile, const QueryTile *last) {
    const KeyBlock *block = &worker->scratch.block;
    if (last - tile == min32(PREFETCH_TILES, worker->strip.tiles) - 1)
        worker->upcoming.keys =
            block_from(block->range.end, last->seen.some.end, worker->kernels->block_keys);
    if (tile < last && !tile[1].has_output)
        expect_rows(worker, tile + 1, &worker->problem->q);
    else if (is_last_step(tile, block))
        expect_rows(worker, tile, &worker->problem->out);
}

/* Each block of keys is packed once, and then serves every tile of the strip from the cache. */
static void attend_strip(Worker *worker) {
    const Problem *problem = worker->problem;
    const Kernels *kernels = worker->kernels;
    const Strip *strip = &worker->strip;
    QueryTile *first = worker->scratch.tiles, *last = first + strip->tiles - 1;
    KeyBlock *block = &worker->scratch.block;
    KeySource source = {find_keys(&problem->k, strip), find_keys(&problem->v, strip),
                        strip->keys.length};
    worker->upcoming = (Upcoming){.source = &source};
    Step step = {.block = block, .upcoming = &worker->upcoming, .scores = worker->scratch.scores};
    float to_exponent = (float)(worker->scale.in_softmax * LOG2_E);

    for (int32_t t = 0; t < strip->tiles; t++)
        place_tile(worker, t, first + t);

    Range keys = whole_steps(first->seen.some.begin, last->seen.some.end);
    for (int32_t key = keys.begin; key < keys.end; key = block->range.end) {
        block->range = block_from(key, keys.end, kernels->block_keys);
        kernels->pack_block(block, problem, &source);
        for (QueryTile *tile = first; tile <= last; tile++) {
            if (!find_step(tile, kernels->lanes, &step))
                continue;
            if (!tile->has_output)
                load_queries(worker, tile);
            look_ahead(worker, tile, last);

            kernels->score(tile, &step);
            kernels->softmax(tile, &step, to_exponent);
            kernels->accumulate(tile, &step);

            if (is_last_step(tile, block))
                store_results(worker, tile);
        }
    }

    for (QueryTile *tile = first; tile <= last; tile++)
        if (!tile->has_output) /* it saw no key */
            store_results(worker, tile);
}

static void attend_strips(void *argument, int32_t thread) {
    Forward *call = argument;
    char *memory = call->workspace + thread * call->scratch_bytes;
    FloatMode saved = cattn_enter_float_mode();
    Worker worker = {.problem = call->problem,
                     .kernels = call->kernels,
                     .scale = split_scale(call->problem->scale),
                     .scratch = cattn_lay_out_scratch(call->problem, call->kernels, memory)};
    while (cattn_claim_strip(&call->schedule, &worker.strip))
        attend_strip(&worker);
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
