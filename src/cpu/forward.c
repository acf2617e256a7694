/* The loop nest of the forward pass. Start reading at attend_strip. */
#include "cpu/forward.h"

#include "cpu/modifiers.h"
#include "cpu/pool.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"
#include "cpu/sinks.h"
#include "cpu/summarize.h"
#include "cpu/system.h"

#include <math.h>

/* The next block is prefetched while a strip's last queries take their steps. Its rows tend to
 * share a few sets of the cache, and would not last if they came sooner. */
enum { PREFETCH_QUERIES = 128 };

/* What the threads of a call share. */
typedef struct Forward {
    const Kernels *kernels;
    char *workspace;
    size_t scratch_bytes;
    Cells cells[SOURCES];
    Schedule schedule;
} Forward;

/* What one thread has. */
typedef struct Worker {
    const Kernels *kernels;
    Scale scale;
    ForwardScratch scratch;
    Strip strip;
    Upcoming upcoming;
    Modifiers *modifiers; /* or NULL */
} Worker;

static void load_queries(const Worker *worker, QueryTile *tile) {
    const Head *head = &worker->strip.head;
    Rows rows;
    cattn_find_queries(head, tile, &head->problem->q, &rows);
    worker->kernels->pack_transposed(tile->queries, &rows, worker->scale.in_queries);
    if (worker->modifiers)
        cattn_load_modifiers(worker->modifiers, tile);
    tile->is_loaded = true;
}

static void load_block(const Worker *worker, Range block) {
    const Head *head = &worker->strip.head;
    Rows rows;
    cattn_find_keys(head, block, &head->problem->k, &rows);
    worker->kernels->pack_along(&worker->scratch.keys, &rows);
    cattn_find_keys(head, block, &head->problem->v, &rows);
    worker->kernels->pack_values(&worker->scratch.values, &rows);
}

static void find_lse(Scale scale, const QueryTile *tile, float lse[]) {
    for (int32_t i = 0; i < tile->rows; i++) {
        float sum = tile->row_sum[i];
        lse[i] = sum == 0 ? -INFINITY : (float)(tile->row_max[i] * scale.in_softmax + logf(sum));
    }
}

static void store_results(const Worker *worker, QueryTile *tile) {
    const Head *head = &worker->strip.head;
    const Problem *problem = head->problem;
    float lse[MAX_TILE_ROWS] = {0};
    if (is_given(&problem->sinks))
        cattn_add_sinks(head, worker->scale, tile, lse);
    else if (is_given(&problem->lse))
        find_lse(worker->scale, tile, lse);

    Rows rows;
    cattn_find_queries(head, tile, &problem->out, &rows);
    worker->kernels->store_output(&rows, tile, dropout_factor(problem));
    if (is_given(&problem->lse)) {
        cattn_find_queries(head, tile, &problem->lse, &rows);
        for (int32_t i = 0; i < tile->rows; i++)
            *(float *)rows.at[i] = lse[i];
    }
    tile->is_stored = true;
}

/* Chooses what to prefetch during a tile's step. */
static void look_ahead(Worker *worker, const QueryTile *tile, const QueryTile *last,
                       const Step *step) {
    const Head *head = &worker->strip.head;
    const Problem *problem = head->problem;
    step->upcoming->tile = (uintptr_t)(tile < last ? tile + 1 : worker->scratch.tiles)->queries;
    int32_t last_tiles = CEIL_DIV(PREFETCH_QUERIES, worker->kernels->tile_rows);
    step->upcoming->can_wait = worker->strip.tiles >= last_tiles && !worker->modifiers;
    if (last - tile == min32(last_tiles, worker->strip.tiles) - 1) {
        Range next = block_from(step->block.end, last->seen.some.end, worker->kernels->block_keys);
        cattn_expect_keys(head, next, &problem->v, step->upcoming);
        cattn_expect_keys(head, next, &problem->k, step->upcoming);
    }
    if (tile < last && !tile[1].is_loaded)
        cattn_expect_queries(head, tile + 1, &problem->q, step->upcoming);
    else if (is_last_step(tile, step))
        cattn_expect_queries(head, tile, &problem->out, step->upcoming);
}

static void attend_step(Worker *worker, QueryTile *tile, const Step *step) {
    const Kernels *kernels = worker->kernels;
    Modifiers *modifiers = worker->modifiers;
    if (modifiers)
        cattn_prepare_changes(modifiers, tile, step);

    kernels->score(tile, step, &worker->scratch.keys);
    if (modifiers)
        cattn_modify_scores(modifiers, tile, step);
    kernels->softmax(tile, step, (float)(worker->scale.in_softmax * LOG2_E));
    if (modifiers && modifiers->changes.threshold)
        kernels->drop(tile, step, &modifiers->changes);
    kernels->accumulate(tile, step, &worker->scratch.values);
}

/* Each block of keys is packed once, and then serves every tile of the strip from the cache. */
static void attend_strip(Worker *worker) {
    const Kernels *kernels = worker->kernels;
    const Strip *strip = &worker->strip;
    const ForwardScratch *scratch = &worker->scratch;
    QueryTile *first = scratch->tiles, *last = first + strip->tiles - 1;
    Step step = {.upcoming = &worker->upcoming, .scores = scratch->scores};
    Modifiers *modifiers = worker->modifiers;

    for (int32_t t = 0; t < strip->tiles; t++)
        cattn_place_tile(&strip->head, kernels, strip->first_tile + t, first + t);

    Range keys = whole_steps(kernels, first->seen.some.begin, last->seen.some.end);
    for (int32_t key = keys.begin; key < keys.end; key = step.block.end) {
        step.block = block_from(key, keys.end, kernels->block_keys);
        if (modifiers && !cattn_enter_block(modifiers, first, last, step.block))
            continue;
        load_block(worker, step.block);
        worker->upcoming.count = 0;
        for (QueryTile *tile = first; tile <= last; tile++) {
            if (!cattn_find_step(tile, kernels, &step) ||
                (modifiers && !cattn_narrow_step(modifiers, tile, &step)))
                continue;
            if (!tile->is_loaded)
                load_queries(worker, tile);
            look_ahead(worker, tile, last, &step);
            attend_step(worker, tile, &step);
            if (is_last_step(tile, &step))
                store_results(worker, tile);
        }
    }

    for (QueryTile *tile = first; tile <= last; tile++)
        if (!tile->is_stored) /* it saw no key, or its last step was hidden */
            store_results(worker, tile);
}

static void attend_strips(void *argument, int32_t thread) {
    Forward *call = argument;
    const Problem *problem = call->schedule.problem;
    char *memory = call->workspace + thread * call->scratch_bytes;
    FloatMode saved = cattn_enter_float_mode();
    Worker worker = {.kernels = call->kernels,
                     .scale = cattn_split_scale(problem->scale),
                     .scratch = cattn_lay_out_forward(problem, call->kernels, memory)};
    Modifiers modifiers;
    if (has_modifiers(problem)) {
        modifiers = (Modifiers){.kernels = call->kernels,
                                .head = &worker.strip.head,
                                .cells = call->cells,
                                .scratch = worker.scratch.modifiers};
        cattn_start_modifiers(&modifiers, problem, &worker.scale);
        worker.modifiers = &modifiers;
    }
    if (worker.kernels->enter)
        worker.kernels->enter();
    while (cattn_claim_strip(&call->schedule, &worker.strip))
        attend_strip(&worker);
    if (worker.kernels->leave)
        worker.kernels->leave();
    cattn_restore_float_mode(saved);
}

size_t cattn_cpu_forward_bytes(const Problem *problem, const Kernels *kernels,
                               const cattn_where *where) {
    if (is_empty(&problem->out))
        return 0;
    int32_t threads =
        cattn_most_useful_threads(problem, kernels->tile_rows, cattn_count_threads(where));
    return cattn_missing_summary_bytes(problem) +
           threads * cattn_lay_out_forward(problem, kernels, NULL).bytes;
}

void cattn_cpu_forward(const Problem *problem, const Kernels *kernels, const cattn_where *where) {
    ForwardScratch sizes = cattn_lay_out_forward(problem, kernels, NULL);
    size_t summaries = cattn_missing_summary_bytes(problem);
    Forward call = {
        .kernels = kernels,
        .workspace = (char *)where->workspace + summaries,
        .scratch_bytes = sizes.bytes,
        .schedule = {.problem = problem,
                     .tile_rows = kernels->tile_rows,
                     .strip_tiles = sizes.strip_tiles,
                     .threads = (int32_t)((where->workspace_bytes - summaries) / sizes.bytes)},
    };
    if (has_cells(problem))
        cattn_prepare_cells(problem, where, call.cells);
    cattn_expect_writes(&problem->out);
    cattn_start_schedule(&call.schedule);
    cattn_run_in_parallel(where, call.schedule.threads, attend_strips, &call);
}
