/* The loop nest of the forward pass, and of forward mode. Start reading at attend_strip. */
#include "cpu/forward.h"

#include "cpu/decode.h"
#include "cpu/jvp.h"
#include "cpu/modifiers.h"
#include "cpu/overflow.h"
#include "cpu/pool.h"
#include "cpu/results.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"
#include "cpu/summarize.h"
#include "cpu/system.h"

/* The next block is prefetched while a strip's last queries take their steps. Its rows tend to
 * share a few sets of the cache, and would not last if they came sooner. */
enum { PREFETCH_QUERIES = 128 };

/* What the threads of a call share. */
typedef struct Forward {
    const Kernels *kernels;
    char *workspace;
    size_t scratch_bytes;
    const Summaries *summaries;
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
    const Jvp *jvp;       /* or NULL */
} Worker;

static void load_queries(const Worker *worker, QueryTile *tile) {
    const Head *head = &worker->strip.head;
    Rows rows;
    cattn_find_queries(head, tile, &head->problem->q, &rows);
    worker->kernels->pack_transposed(tile->queries, &rows, worker->scale.in_queries);
    if (worker->modifiers)
        cattn_load_modifiers(worker->modifiers, tile);
    if (worker->jvp)
        cattn_load_query_tangents(worker->jvp, tile);
    tile->is_loaded = true;
}

static void load_block(const Worker *worker, Range block) {
    cattn_load_keys(&worker->strip.head, worker->kernels, block, &worker->scratch.keys);
    cattn_load_values(&worker->strip.head, worker->kernels, block, &worker->scratch.values);
    if (worker->jvp)
        cattn_load_key_tangents(worker->jvp, block);
}

static void store_results(const Worker *worker, QueryTile *tile) {
    const Head *head = &worker->strip.head;
    cattn_store_row_max(head, worker->scale, tile, tile->row_max);
    cattn_finish_rows(head, worker->scale, tile);
    Rows rows, remainders;
    cattn_find_queries(head, tile, &head->problem->out, &rows);
    worker->kernels->store_output(&rows, cattn_find_out_remainders(head, tile, &remainders), tile,
                                  cattn_output_factor(head));
    if (worker->jvp)
        cattn_store_tangents(worker->jvp, tile, worker->scale);
    tile->is_stored = true;
}

static bool may_have_overflowed(const Worker *worker, const QueryTile *tile) {
    const Kernels *kernels = worker->kernels;
    const Problem *problem = worker->strip.head.problem;
    if (!can_overflow(problem) || !tile->has_output || tile->is_restarted)
        return false;
    for (int64_t v = 0; v < tile->vectors; v++)
        if (!kernels->has_finite_sum(tile->output + v * kernels->lanes, problem->value_dim,
                                     kernels->tile_rows))
            return true;
    return false;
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
        cattn_prefetch_keys(head, next, &problem->v, step->upcoming);
        cattn_prefetch_keys(head, next, &problem->k, step->upcoming);
    }
    if (tile < last && !tile[1].is_loaded)
        cattn_prefetch_queries(head, tile + 1, &problem->q, step->upcoming);
    if (is_last_step(tile, step))
        cattn_prefetch_queries(head, tile, &problem->out, step->upcoming);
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
    if (worker->jvp)
        cattn_push_step(worker->jvp, tile, step, modifiers ? &modifiers->changes : NULL);
    else if (modifiers && modifiers->changes.threshold)
        kernels->drop(tile, step, &modifiers->changes);
    kernels->accumulate(tile, step, &worker->scratch.values);
}

/* Each block of keys is packed once, and then serves all the tiles from the cache. */
static void attend_keys(Worker *worker, QueryTile *first, QueryTile *last) {
    const Kernels *kernels = worker->kernels;
    Step step = {.upcoming = &worker->upcoming, .scores = worker->scratch.scores};
    Modifiers *modifiers = worker->modifiers;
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
            if (is_last_step(tile, &step) && !may_have_overflowed(worker, tile))
                store_results(worker, tile);
        }
    }
}

/* The headroom that it gives a row is no part of that row's largest score. */
static void attend_again(Worker *worker, QueryTile *tile) {
    const Head *head = &worker->strip.head;
    QueryTile before = *tile;
    cattn_restart_overflowed_rows(head, worker->scale, tile, 1, worker->kernels->tile_rows);
    attend_keys(worker, tile, tile);
    if (!tile->is_stored)
        store_results(worker, tile);
    cattn_store_row_max(head, worker->scale, &before, before.row_max);
}

static void attend_strip(Worker *worker) {
    const Strip *strip = &worker->strip;
    QueryTile *first = worker->scratch.tiles, *last = first + strip->tiles - 1;
    worker->scale = cattn_scale_of(&strip->head);
    if (worker->modifiers)
        cattn_move_scale_to_modifiers(worker->modifiers, &worker->scale);
    for (int32_t t = 0; t < strip->tiles; t++)
        cattn_place_tile(&strip->head, worker->kernels, strip->first_tile + t, first + t);

    attend_keys(worker, first, last);

    for (QueryTile *tile = first; tile <= last; tile++) {
        if (!tile->is_stored && may_have_overflowed(worker, tile))
            attend_again(worker, tile);
        if (!tile->is_stored) /* it saw no key, or its last step was hidden */
            store_results(worker, tile);
    }
}

static void attend_strips(void *argument, int32_t thread) {
    Forward *call = argument;
    const Problem *problem = call->schedule.problem;
    char *memory = call->workspace + thread * call->scratch_bytes;
    FloatMode saved = cattn_enter_float_mode();
    Worker worker = {.kernels = call->kernels,
                     .scratch = cattn_lay_out_forward(problem, call->kernels, memory)};
    Modifiers modifiers;
    if (changes_scores(problem)) {
        modifiers = (Modifiers){.kernels = call->kernels,
                                .head = &worker.strip.head,
                                .summaries = call->summaries,
                                .scratch = worker.scratch.modifiers};
        cattn_start_modifiers(&modifiers, problem);
        worker.modifiers = &modifiers;
    }
    Jvp jvp;
    if (problem->tangents) {
        jvp = (Jvp){call->kernels, &worker.strip.head, &worker.scratch,
                    cattn_split_scale(problem->scale)};
        worker.jvp = &jvp;
    }
    if (worker.kernels->enter)
        worker.kernels->enter();
    while (cattn_claim_strip(&call->schedule, &worker.strip))
        attend_strip(&worker);
    if (worker.kernels->leave)
        worker.kernels->leave();
    cattn_restore_float_mode(saved);
}

static int32_t most_threads(const Problem *problem, const Kernels *kernels,
                            const cattn_where *where) {
    return cattn_most_useful_threads(problem, kernels->tile_rows, cattn_count_threads(where));
}

/* The decoding kernels have no forward mode. */
static int32_t decoded_queries(const Problem *problem, const Kernels *kernels) {
    return problem->tangents ? 0 : cattn_most_decoded_queries(problem, kernels);
}

bool cattn_needs_tiles(const Problem *problem, const Kernels *kernels) {
    return problem->tangents || !cattn_decodes_all(problem, kernels);
}

/* All the sequences that are not decoded. */
static void attend_in_tiles(const Problem *problem, const Kernels *kernels,
                            const Summaries *summaries, const cattn_where *where) {
    ForwardScratch sizes = cattn_lay_out_forward(problem, kernels, NULL);
    int64_t room = (int64_t)(where->workspace_bytes / sizes.bytes);
    Forward call = {
        .kernels = kernels,
        .workspace = where->workspace,
        .scratch_bytes = sizes.bytes,
        .summaries = summaries,
        .schedule = {.problem = problem,
                     .tile_rows = kernels->tile_rows,
                     .strip_tiles = sizes.strip_tiles,
                     .threads = (int32_t)min64(most_threads(problem, kernels, where), room),
                     .decoded_queries = decoded_queries(problem, kernels)},
    };
    cattn_start_schedule(&call.schedule);
    cattn_run_in_parallel(where, call.schedule.threads, attend_strips, &call);
}

/* The tiles and then decoding use the same memory, after the summaries. */
size_t cattn_cpu_forward_bytes(const Problem *problem, const Kernels *kernels,
                               const cattn_where *where) {
    if (is_empty(&problem->out))
        return 0;
    size_t tiled = 0, decoded = 0;
    if (cattn_needs_tiles(problem, kernels))
        tiled = most_threads(problem, kernels, where) *
                cattn_lay_out_forward(problem, kernels, NULL).bytes;
    if (decoded_queries(problem, kernels))
        decoded = cattn_decode_bytes(problem, kernels, where);
    return cattn_missing_summary_bytes(problem) + (tiled > decoded ? tiled : decoded);
}

void cattn_cpu_forward(const Problem *problem, const Kernels *kernels, const cattn_where *where) {
    Summaries summaries = {0};
    if (has_cells(problem))
        cattn_prepare_summaries(problem, kernels, where, &summaries);
    size_t taken = cattn_missing_summary_bytes(problem);
    cattn_where rest = *where;
    rest.workspace = (char *)where->workspace + taken;
    rest.workspace_bytes -= taken;

    cattn_advise_huge_pages(&problem->out);
    if (cattn_needs_tiles(problem, kernels))
        attend_in_tiles(problem, kernels, &summaries, &rest);
    if (decoded_queries(problem, kernels))
        cattn_decode(problem, kernels, &summaries, &rest);
}
