/* The loop nest that finds the weights again. Start reading at weigh_strip.
 *
 * A thread claims a split of one KV head's keys, and takes all the tiles past it in order. So a few
 * queries on a long cache keep every thread busy, and no total depends on the threads. */
#include "cpu/weights.h"

#include "base/remainders.h"
#include "cpu/modifiers.h"
#include "cpu/pool.h"
#include "cpu/schedule.h"
#include "cpu/summarize.h"
#include "cpu/system.h"

/* Enough that packing the queries anew for each split costs little. */
enum { SPLIT_BLOCKS = 8 };

/* What the threads of a call share. */
typedef struct Weigh {
    const Problem *problem;
    const Kernels *kernels;
    char *workspace;
    size_t scratch_bytes;
    Summaries summaries;
    _Atomic int64_t claimed;
} Weigh;

/* What one thread has. */
typedef struct Worker {
    const Kernels *kernels;
    Scale scale;
    WeightScratch scratch;
    Upcoming upcoming;
    Modifiers *modifiers; /* or NULL */

    /* Its latest claim. Claims only move forward, so the search for a sequence resumes here. */
    Head head;
    Range keys;
    int32_t sequence;
    int64_t claims_before_sequence;
} Worker;

/* ---- One step -------------------------------------------------------------------------------- */

static void load_tile(const Worker *worker, WeightTile *tile) {
    const Head *head = &worker->head;
    const Problem *problem = head->problem;
    Rows rows;
    cattn_find_queries(head, &tile->base, &problem->q, &rows);
    worker->kernels->pack_transposed(tile->base.queries, &rows, worker->scale.in_queries);

    cattn_find_queries(head, &tile->base, &problem->lse, &rows);
    tile->has_large_lse = false;
    for (int32_t i = 0; i < MAX_TILE_ROWS; i++) {
        tile->lse[i] = i < rows.count ? *(const float *)rows.at[i] : -INFINITY;
        tile->lse_remainder[i] = 0;
        tile->has_large_lse |= is_large_lse(tile->lse[i]);
    }
    if (tile->has_large_lse && is_given(&problem->lse_remainder)) {
        cattn_find_queries(head, &tile->base, &problem->lse_remainder, &rows);
        for (int32_t i = 0; i < rows.count; i++)
            tile->lse_remainder[i] = is_large_lse(tile->lse[i]) ? *(const float *)rows.at[i] : 0;
    }
    if (worker->modifiers)
        cattn_load_modifiers(worker->modifiers, &tile->base);
    tile->base.is_loaded = true;
}

static void add_to_totals(const Worker *worker, const QueryTile *tile, const Step *step) {
    const Head *head = &worker->head;
    const cattn_tensor *totals = &head->problem->weighing->key_totals;
    Range keys = keys_of_step(head, tile, step);
    float sums[MAX_ROWS];
    worker->kernels->sum_over_rows(sums, tile, step);
    float *to = row_at(totals, head->keys.batch, head->keys.start + keys.begin, head->kv_head);
    for (int32_t i = 0; i < keys.end - keys.begin; i++)
        to[i * totals->stride[TOKEN]] += sums[i];
}

static void add_to_chosen_rows(const Worker *worker, const QueryTile *tile, const Step *step) {
    const Head *head = &worker->head;
    const Weighing *weighing = head->problem->weighing;
    Range keys = keys_of_step(head, tile, step);
    cattn_tensor columns = columns_of(
        &weighing->rows, (Range){head->keys.start + keys.begin, head->keys.start + keys.end});
    Rows rows;
    rows.tensor = &columns;
    rows.count = 0;
    Row row = first_row_of(head, tile);
    for (int32_t i = 0; i < tile->rows; i++, row = next_row(head, row)) {
        int32_t index = head->queries.start + row.query - weighing->first_query;
        bool is_chosen = 0 <= index && index < columns.shape[TOKEN];
        rows.at[i] = is_chosen ? row_at(&columns, head->queries.batch, index, row.head) : NULL;
        rows.count = is_chosen ? i + 1 : rows.count;
    }
    worker->kernels->add_transposed(&rows, step->scores, step);
}

static void weigh_step(Worker *worker, WeightTile *tile, const Step *step) {
    const Weighing *weighing = worker->head.problem->weighing;
    if (worker->modifiers)
        cattn_prepare_changes(worker->modifiers, &tile->base, step);
    worker->kernels->score(&tile->base, step, &worker->scratch.keys);
    if (worker->modifiers)
        cattn_modify_scores(worker->modifiers, &tile->base, step);
    worker->kernels->find_weights(tile, step, worker->scale.in_softmax);
    if (!is_empty(&weighing->key_totals))
        add_to_totals(worker, &tile->base, step);
    if (!is_empty(&weighing->rows))
        add_to_chosen_rows(worker, &tile->base, step);
}

/* ---- One split ------------------------------------------------------------------------------- */

/* As in the forward, each block of keys is packed once and serves a strip of tiles. */
static void weigh_strip(Worker *worker, int64_t first_tile, int32_t tiles) {
    const Kernels *kernels = worker->kernels;
    const Head *head = &worker->head;
    Modifiers *modifiers = worker->modifiers;
    WeightTile *first = worker->scratch.tiles, *last = first + tiles - 1;
    for (int32_t t = 0; t < tiles; t++)
        cattn_place_tile(head, kernels, first_tile + t, &first[t].base);

    Step step = {.upcoming = &worker->upcoming, .scores = worker->scratch.scores};
    Range seen = whole_steps(kernels, first->base.seen.some.begin, last->base.seen.some.end);
    Range keys = intersect(seen, worker->keys);
    for (int32_t key = keys.begin; key < keys.end; key = step.block.end) {
        step.block = block_from(key, keys.end, kernels->block_keys);
        if (modifiers && !cattn_enter_block(modifiers, &first->base, &last->base, step.block))
            continue;
        cattn_load_keys(head, kernels, step.block, &worker->scratch.keys);
        worker->upcoming.count = 0;
        cattn_prefetch_keys(head, block_from(step.block.end, keys.end, kernels->block_keys),
                            &head->problem->k, &worker->upcoming);
        for (WeightTile *tile = first; tile <= last; tile++) {
            if (!cattn_find_step(&tile->base, kernels, &step) ||
                (modifiers && !cattn_narrow_step(modifiers, &tile->base, &step)))
                continue;
            if (!tile->base.is_loaded)
                load_tile(worker, tile);
            worker->upcoming.tile = (uintptr_t)(tile < last ? tile + 1 : first)->base.queries;
            weigh_step(worker, tile, &step);
        }
    }
}

/* Of a sequence, counted from its first. The totals need them all. */
static Range needed_queries(const Weighing *weighing, Span queries) {
    Range all = {0, queries.length};
    int32_t first = weighing->first_query - queries.start;
    return is_empty(&weighing->key_totals)
               ? intersect(all, (Range){first, first + (int32_t)weighing->rows.shape[TOKEN]})
               : all;
}

static void weigh_split(Worker *worker) {
    const Problem *problem = worker->head.problem;
    int32_t tile_rows = worker->kernels->tile_rows, most = worker->scratch.strip_tiles;
    Range queries = needed_queries(problem->weighing, worker->head.queries);
    worker->scale = cattn_scale_of(&worker->head);
    if (worker->modifiers)
        cattn_move_scale_to_modifiers(worker->modifiers, &worker->scale);
    int64_t end = tiles_per_head(problem, tile_rows, queries.end);
    for (int64_t tile = (int64_t)queries.begin * group_size(problem) / tile_rows; tile < end;
         tile += most)
        weigh_strip(worker, tile, (int32_t)min64(end - tile, most));
}

/* ---- Threads --------------------------------------------------------------------------------- */

static int32_t split_keys(const Kernels *kernels) {
    return SPLIT_BLOCKS * kernels->block_keys;
}

static int64_t count_splits(const Weigh *call, int32_t sequence) {
    const Problem *problem = call->problem;
    Range queries = needed_queries(problem->weighing, sequence_span(&problem->queries, sequence));
    int64_t keys = sequence_span(&problem->keys, sequence).length;
    return queries.begin < queries.end ? CEIL_DIV(keys, split_keys(call->kernels)) : 0;
}

/* False once every split is claimed. A split's heads come together, as they do in memory. */
static bool claim_split(Weigh *call, Worker *worker) {
    const Problem *problem = call->problem;
    int64_t claim = atomic_fetch_add(&call->claimed, 1);
    for (; worker->sequence < problem->sequences; worker->sequence++) {
        int64_t claims = count_splits(call, worker->sequence) * problem->kv_heads;
        int64_t index = claim - worker->claims_before_sequence;
        if (index < claims) {
            int32_t first_key = (int32_t)(index / problem->kv_heads) * split_keys(call->kernels);
            cattn_enter_sequence(&worker->head, problem, worker->sequence);
            worker->head.kv_head = (int32_t)(index % problem->kv_heads);
            worker->keys = (Range){first_key, first_key + split_keys(call->kernels)};
            return true;
        }
        worker->claims_before_sequence += claims;
    }
    return false;
}

static void weigh_splits(void *argument, int32_t thread) {
    Weigh *call = argument;
    const Problem *problem = call->problem;
    char *memory = call->workspace + thread * call->scratch_bytes;
    FloatMode saved = cattn_enter_float_mode();
    Worker worker = {.kernels = call->kernels,
                     .scratch = cattn_lay_out_weights(problem, call->kernels, memory)};
    Modifiers modifiers;
    if (changes_scores(problem)) {
        modifiers = (Modifiers){.kernels = call->kernels,
                                .head = &worker.head,
                                .summaries = &call->summaries,
                                .scratch = worker.scratch.modifiers};
        cattn_start_modifiers(&modifiers, problem);
        worker.modifiers = &modifiers;
    }
    if (worker.kernels->enter)
        worker.kernels->enter();
    while (claim_split(call, &worker))
        weigh_split(&worker);
    if (worker.kernels->leave)
        worker.kernels->leave();
    cattn_restore_float_mode(saved);
}

/* The most that can be of use, judged by the shapes alone. */
static int32_t most_threads(const Problem *problem, const Kernels *kernels,
                            const cattn_where *where) {
    const Weighing *weighing = problem->weighing;
    int32_t queries = is_empty(&weighing->key_totals) ? (int32_t)weighing->rows.shape[TOKEN]
                                                      : problem->queries.tokens;
    double heads = (double)problem->sequences * problem->kv_heads;
    int64_t splits = CEIL_DIV((int64_t)problem->keys.tokens, split_keys(kernels));
    double tiles = heads * (double)tiles_per_head(problem, kernels->tile_rows, queries);
    return useful_threads(cattn_count_threads(where), heads * (double)splits,
                          tiles * tile_cost(problem, kernels->tile_rows, problem->keys.tokens) / 2);
}

size_t cattn_cpu_weigh_bytes(const Problem *problem, const Kernels *kernels,
                             const cattn_where *where) {
    if (is_empty(&problem->q))
        return 0;
    return cattn_missing_summary_bytes(problem) +
           most_threads(problem, kernels, where) *
               cattn_lay_out_weights(problem, kernels, NULL).bytes;
}

void cattn_cpu_weigh(const Problem *problem, const Kernels *kernels, const cattn_where *where) {
    if (is_empty(&problem->q))
        return;
    size_t summaries = cattn_missing_summary_bytes(problem);
    Weigh call = {.problem = problem,
                  .kernels = kernels,
                  .workspace = (char *)where->workspace + summaries,
                  .scratch_bytes = cattn_lay_out_weights(problem, kernels, NULL).bytes};
    if (has_cells(problem))
        cattn_prepare_summaries(problem, kernels, where, &call.summaries);
    int64_t room = (int64_t)((where->workspace_bytes - summaries) / call.scratch_bytes);
    cattn_run_in_parallel(where, (int32_t)min64(most_threads(problem, kernels, where), room),
                          weigh_splits, &call);
}
