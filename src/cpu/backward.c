/* The loop nest of the backward pass. Start reading at differentiate_strip.
 *
 * With the weights P = exp(scores - lse) and delta = dout . out - dlse for each row:
 *
 *     dP = dout V^T       dS = P * (dP - delta)
 *     dV = P^T dout       dK = scale * dS^T Q       dQ = scale * dS K
 *
 * Dropout multiplies dP, and the P in dV. dbias is dS, and so is the gradient of score_mod's
 * result. That function and a soft cap then multiply dS by their derivatives.
 */
#include "cpu/backward.h"

#include "base/remainders.h"
#include "cpu/bias_sums.h"
#include "cpu/dsinks.h"
#include "cpu/functions.h"
#include "cpu/key_sums.h"
#include "cpu/modifiers.h"
#include "cpu/partition.h"
#include "cpu/pool.h"
#include "cpu/results.h"
#include "cpu/scratch.h"
#include "cpu/summarize.h"
#include "cpu/system.h"

#include <math.h>

/* What the threads of a call share. */
typedef struct Backward {
    char *workspace;
    size_t scratch_bytes;
    Summaries summaries;
    Partition partition;
    CapturedSums *dcaptured; /* or NULL */
} Backward;

/* What one thread has. */
typedef struct Worker {
    const Kernels *kernels;
    Scale scale;
    BackwardScratch scratch;
    Slice slice;
    Upcoming upcoming;
    Modifiers *modifiers;    /* or NULL */
    BiasSums *dbias;         /* or NULL */
    CapturedSums *dcaptured; /* or NULL */
} Worker;

static int64_t rows_of(const Head *head) {
    return (int64_t)head->queries.length * group_size(head->problem);
}

/* Takes each row's LSE. A row is live if it has one and sees a key. The others get weights of 0. */
static void load_lse(const Worker *worker, GradientTile *tile) {
    const Head *head = &worker->slice.head;
    QueryTile *base = &tile->base;
    Rows rows, remainders;
    cattn_find_queries(head, base, &head->problem->lse, &rows);
    bool has_remainders = is_given(&head->problem->lse_remainder);
    if (has_remainders)
        cattn_find_queries(head, base, &head->problem->lse_remainder, &remainders);
    tile->has_large_lse = false;
    for (int32_t i = 0, lanes = base->vectors * worker->kernels->lanes; i < lanes; i++) {
        tile->lse[i] = INFINITY;
        tile->large_lse[i] = tile->lse_remainder[i] = 0;
        base->rescale[i] = 1;
    }
    for (int32_t i = 0; i < rows.count; i++) {
        float lse = *(float *)rows.at[i];
        if (lse == -INFINITY || base->begin[i] >= base->end[i])
            continue;
        if (is_large_lse(lse)) {
            tile->has_large_lse = true;
            tile->large_lse[i] = lse;
            lse = has_remainders ? *(float *)remainders.at[i] : 0;
        }
        float rounded = (float)(lse / worker->scale.in_softmax);
        tile->lse[i] = rounded;
        tile->lse_remainder[i] =
            isinf(rounded) ? 0 : (float)((rounded * worker->scale.in_softmax - lse) * LOG2_E);
        base->row_sum[i] = 1;
    }
}

/* The other rows read as zeros, since a weight of 0 would not hide a NaN in them. */
static void find_live_rows(const Head *head, const GradientTile *tile, const cattn_tensor *tensor,
                           Rows *rows) {
    cattn_find_queries(head, &tile->base, tensor, rows);
    for (int32_t i = 0; i < rows->count; i++)
        if (tile->base.row_sum[i] == 0)
            rows->at[i] = NULL;
}

static void load_tile(const Worker *worker, GradientTile *tile) {
    const Kernels *kernels = worker->kernels;
    const Head *head = &worker->slice.head;
    const Problem *problem = head->problem;
    Rows rows, douts, remainders;
    load_lse(worker, tile);

    find_live_rows(head, tile, &problem->q, &rows);
    kernels->pack_transposed(tile->base.queries, &rows, worker->scale.in_queries);
    kernels->pack_across(&tile->query_rows, &rows);

    find_live_rows(head, tile, &problem->dout, &douts);
    kernels->pack_transposed(tile->douts, &douts, 1);
    kernels->pack_across(&tile->dout_rows, &douts);

    find_live_rows(head, tile, &problem->out, &rows);
    kernels->dot_rows(tile->delta, &douts, &rows,
                      cattn_find_out_remainders(head, &tile->base, &remainders));
    if (is_given(&problem->dlse)) {
        find_live_rows(head, tile, &problem->dlse, &rows);
        for (int32_t i = 0; i < rows.count; i++)
            tile->delta[i] -= rows.at[i] ? *(float *)rows.at[i] : 0;
    }
    if (worker->modifiers)
        cattn_load_modifiers(worker->modifiers, &tile->base);
    tile->base.is_loaded = true;
}

static void load_block(const Worker *worker, Range block) {
    const BackwardScratch *scratch = &worker->scratch;
    const Head *head = &worker->slice.head;
    Rows rows;
    cattn_find_keys(head, block, &head->problem->k, &rows);
    worker->kernels->pack_along(&scratch->keys, &rows);
    if (scratch->keys_across.words != scratch->keys.words)
        worker->kernels->pack_values(&scratch->keys_across, &rows);
    cattn_find_keys(head, block, &head->problem->v, &rows);
    worker->kernels->pack_along(&scratch->values, &rows);
}

static void store_dq(const Worker *worker, const GradientTile *tile) {
    const Head *head = &worker->slice.head;
    Rows rows;
    cattn_find_queries(head, &tile->base, &head->problem->dq, &rows);
    worker->kernels->store_output(&rows, NULL, &tile->base, (float)head->problem->scale);
}

/* Whether one strip takes all the head's tiles, so that a block's dk and dv are complete after its
 * steps. */
static bool is_one_strip(const Worker *worker) {
    const Slice *slice = &worker->slice;
    int64_t owned = slice->end_tile - slice->first_tile;
    return slice->tiles_in_head <= min32(worker->scratch.strip_tiles, RUN_TILES) &&
           (owned == 0 || owned == slice->tiles_in_head);
}

static void prefetch_tile(const Head *head, const QueryTile *tile, Upcoming *upcoming) {
    cattn_prefetch_queries(head, tile, &head->problem->out, upcoming);
    cattn_prefetch_queries(head, tile, &head->problem->dout, upcoming);
    cattn_prefetch_queries(head, tile, &head->problem->q, upcoming);
}

static void prefetch_block(const Head *head, Range block, Upcoming *upcoming) {
    cattn_prefetch_keys(head, block, &head->problem->v, upcoming);
    cattn_prefetch_keys(head, block, &head->problem->k, upcoming);
}

/* False after the last head. */
static bool enter_next_head(Head *head) {
    const Problem *problem = head->problem;
    if (++head->kv_head < problem->kv_heads)
        return true;
    if (++head->sequence == problem->sequences)
        return false;
    head->kv_head = 0;
    head->queries = sequence_span(&problem->queries, head->sequence);
    head->keys = sequence_span(&problem->keys, head->sequence);
    return true;
}

/* After a head's last strip, this is a guess. It is right where it matters, since short heads are
 * claimed in runs. */
static void prefetch_next_strip(const Worker *worker, const QueryTile *last, Upcoming *upcoming) {
    Head head = worker->slice.head;
    QueryTile tile;
    tile.first_row = last->first_row + last->rows;
    if (tile.first_row == rows_of(&head)) {
        if (!enter_next_head(&head) || rows_of(&head) == 0)
            return;
        tile.first_row = 0;
        prefetch_block(&head, (Range){0, worker->kernels->backward_block_keys}, upcoming);
    }
    tile.rows = (int32_t)min64(rows_of(&head) - tile.first_row, worker->kernels->tile_rows);
    prefetch_tile(&head, &tile, upcoming);
}

/* Chooses what to prefetch during a tile's step. */
static void look_ahead(const Worker *worker, const GradientTile *tile, const GradientTile *last,
                       const Step *step, int32_t end) {
    const Head *head = &worker->slice.head;
    Upcoming *upcoming = step->upcoming;
    Range next = block_from(step->block.end, end, worker->kernels->backward_block_keys);
    bool ends_strip = tile == last && next.begin == end;
    upcoming->tile = (uintptr_t)(tile < last ? tile + 1 : worker->scratch.tiles)->base.queries;
    upcoming->can_wait = !worker->modifiers && !ends_strip;
    if (ends_strip)
        prefetch_next_strip(worker, &last->base, upcoming);
    else if (tile == last)
        prefetch_block(head, next, upcoming);
    else if (!tile[1].base.is_loaded)
        prefetch_tile(head, &tile[1].base, upcoming);
    if (is_last_step(&tile->base, step))
        cattn_prefetch_queries(head, &tile->base, &head->problem->dq, upcoming);
    if (tile == last && is_one_strip(worker)) {
        cattn_prefetch_keys(head, intersect(step->block, worker->slice.keys), &head->problem->dv,
                            upcoming);
        cattn_prefetch_keys(head, intersect(step->block, worker->slice.keys), &head->problem->dk,
                            upcoming);
    }
}

/* A large LSE is subtracted on its own, and leaves only its remainder to the kernels: see
 * base/remainders.h. */
static void subtract_large_lse(const Worker *worker, const GradientTile *tile, const Step *step) {
    int64_t tile_rows = worker->kernels->tile_rows;
    double unscale = 1 / worker->scale.in_softmax;
    for (int32_t i = 0; i < tile->base.rows; i++) {
        float lse = tile->large_lse[i], *score = step->scores + i;
        int32_t keys = lse == 0 ? 0 : step->keys[i / worker->kernels->lanes];
        for (int32_t key = 0; key < keys; key++, score += tile_rows)
            *score = (float)((rounded_score(worker->scale, *score) - lse) * unscale);
    }
}

static void differentiate_step(Worker *worker, GradientTile *tile, const GradientStep *step,
                               bool owns_tile, bool owns_block) {
    const Kernels *kernels = worker->kernels;
    const BackwardScratch *scratch = &worker->scratch;
    Modifiers *modifiers = worker->modifiers;
    if (owns_block && worker->dbias)
        cattn_find_bias_sums(worker->dbias, &worker->slice.head, &tile->base, &step->base);
    if (modifiers)
        cattn_prepare_changes(modifiers, &tile->base, &step->base);

    kernels->score(&tile->base, &step->base, &scratch->keys);
    if (modifiers)
        cattn_modify_scores(modifiers, &tile->base, &step->base);
    if (tile->has_large_lse)
        subtract_large_lse(worker, tile, &step->base);
    kernels->differentiate_weights(tile, step, &scratch->values);
    kernels->differentiate_scores(tile, step, (float)(worker->scale.in_softmax * LOG2_E),
                                  modifiers ? &modifiers->changes : NULL);
    if (owns_tile)
        kernels->accumulate(&tile->base, &step->base, &scratch->keys_across);
    if (!owns_block)
        return;
    if (worker->dbias)
        kernels->add_transposed(&worker->dbias->rows, scratch->modifiers.dbias, &step->base);
    if (modifiers && worker->dcaptured)
        cattn_add_terms(&modifiers->score_mod, &tile->base, &step->base, scratch->modifiers.dbias,
                        worker->dcaptured);
    Panel dk = sums_from(&scratch->dk, step->base.first_key);
    Panel dv = sums_from(&scratch->dv, step->base.first_key);
    kernels->add_to_keys(&dk, tile, &step->base, step->dscores, &tile->query_rows);
    kernels->add_to_keys(&dv, tile, &step->base, step->weights, &tile->dout_rows);
}

static void start_sums(Worker *worker, Range keys) {
    cattn_clear_sums(&worker->scratch.dk, keys);
    cattn_clear_sums(&worker->scratch.dv, keys);
}

static void end_run(const Worker *worker, Range seen) {
    cattn_end_run(&worker->scratch.dk, seen);
    cattn_end_run(&worker->scratch.dv, seen);
}

static void store_sums(const Worker *worker) {
    const Head *head = &worker->slice.head;
    const Problem *problem = head->problem;
    const BackwardScratch *scratch = &worker->scratch;
    cattn_store_sums(&scratch->dk, worker->kernels, head, &problem->dk, (float)problem->scale);
    cattn_store_sums(&scratch->dv, worker->kernels, head, &problem->dv, dropout_factor(problem));
}

/* In a head of one strip, stores the sums so far and starts those up to `end` in the same memory,
 * which then never leaves the cache. */
static void advance_sums(Worker *worker, int32_t end) {
    Range keys = worker->scratch.dk.keys;
    if (end <= keys.end)
        return;
    end_run(worker, keys);
    store_sums(worker);
    start_sums(worker, (Range){keys.end, end});
}

/* As in the forward, each block of keys is packed once and serves a strip of tiles. The slice owns
 * either all of the strip's tiles or none. Returns the keys that they see. */
static Range differentiate_strip(Worker *worker, int64_t first_tile, int32_t tiles) {
    const Kernels *kernels = worker->kernels;
    const BackwardScratch *scratch = &worker->scratch;
    const Slice *slice = &worker->slice;
    GradientTile *first = scratch->tiles, *last = first + tiles - 1;
    bool owns_tiles = first_tile >= slice->first_tile && first_tile < slice->end_tile;
    GradientStep step = scratch->step;
    step.base.upcoming = &worker->upcoming;
    Modifiers *modifiers = worker->modifiers;

    for (int32_t t = 0; t < tiles; t++)
        cattn_place_tile(&slice->head, kernels, first_tile + t, &first[t].base);

    Range seen = whole_steps(kernels, first->base.seen.some.begin, last->base.seen.some.end);
    Range keys = owns_tiles ? seen : intersect(seen, slice->keys);
    for (int32_t key = keys.begin; key < keys.end; key = step.base.block.end) {
        bool owns_block = key >= slice->keys.begin && key < slice->keys.end;
        step.base.block = block_from(key, keys.end, kernels->backward_block_keys);
        if (modifiers && !cattn_enter_block(modifiers, &first->base, &last->base, step.base.block))
            continue;
        if (owns_block && is_one_strip(worker))
            advance_sums(worker, step.base.block.end);
        load_block(worker, step.base.block);
        worker->upcoming.count = 0;
        for (GradientTile *tile = first; tile <= last; tile++) {
            if (!cattn_find_step(&tile->base, kernels, &step.base) ||
                (modifiers && !cattn_narrow_step(modifiers, &tile->base, &step.base)))
                continue;
            if (!tile->base.is_loaded)
                load_tile(worker, tile);
            look_ahead(worker, tile, last, &step.base, keys.end);
            differentiate_step(worker, tile, &step, owns_tiles, owns_block);
        }
    }

    for (GradientTile *tile = first; owns_tiles && tile <= last; tile++)
        store_dq(worker, tile);
    return seen;
}

/* Takes the tiles from `begin` to `end` in strips, and returns the keys that they see. */
static Range differentiate_run(Worker *worker, int64_t begin, int64_t end) {
    const Slice *slice = &worker->slice;
    Range seen = {INT32_MAX, 0};
    for (int64_t tile = begin, next; tile < end; tile = next) {
        next = min64(tile + worker->scratch.strip_tiles, end);
        bool owns_later_tiles = max64(tile, slice->first_tile) < slice->end_tile;
        if (owns_later_tiles) /* stop where the ownership changes */
            next = min64(next, tile < slice->first_tile ? slice->first_tile : slice->end_tile);
        Range keys = differentiate_strip(worker, tile, (int32_t)(next - tile));
        seen = (Range){min32(seen.begin, keys.begin), keys.end};
    }
    return seen;
}

static void differentiate_slice(Worker *worker) {
    const Slice *slice = &worker->slice;
    start_sums(worker, is_one_strip(worker) ? block_from(slice->keys.begin, slice->keys.end,
                                                         worker->kernels->backward_block_keys)
                                            : slice->keys);
    if (worker->dbias && slice->is_first_member)
        cattn_clear_bias_sums(worker->dbias, slice);
    for (int64_t tile = 0; tile < slice->tiles_in_head; tile += RUN_TILES) {
        Range seen = differentiate_run(worker, tile, min64(tile + RUN_TILES, slice->tiles_in_head));
        end_run(worker, seen);
    }
    advance_sums(worker, slice->keys.end);
    store_sums(worker);
    if (worker->dbias && slice->members_left == 0)
        cattn_store_bias_sums(worker->dbias, worker->kernels);
}

static const Kernels *kernels_for_head(const Kernels *kernels, const Head *head) {
    const Kernels *thin = kernels->for_thin;
    return thin && rows_of(head) <= thin->most_rows ? thin : kernels;
}

static BackwardScratch lay_out(const Partition *partition, void *memory) {
    return cattn_lay_out_backward(partition->problem, partition->kernels, partition->most_keys,
                                  memory);
}

static void differentiate_slices(void *argument, int32_t thread) {
    Backward *call = argument;
    Partition *partition = &call->partition;
    const Problem *problem = partition->problem;
    FloatMode saved = cattn_enter_float_mode();
    Worker worker = {.kernels = partition->kernels,
                     .scale = cattn_split_scale(problem->scale),
                     .scratch = lay_out(partition, call->workspace + thread * call->scratch_bytes)};
    Modifiers modifiers;
    BiasSums dbias;
    if (has_modifiers(problem)) {
        modifiers = (Modifiers){.kernels = worker.kernels,
                                .head = &worker.slice.head,
                                .summaries = &call->summaries,
                                .scratch = worker.scratch.modifiers};
        cattn_start_modifiers(&modifiers, problem);
        cattn_move_scale_to_modifiers(&modifiers, &worker.scale);
        worker.modifiers = &modifiers;
        dbias.memory = worker.scratch.bias_sums;
        worker.dbias = is_empty(&problem->dbias) ? NULL : &dbias;
        worker.dcaptured = call->dcaptured;
    }
    if (partition->kernels->enter)
        partition->kernels->enter();
    while (cattn_claim_slice(partition, &worker.slice)) {
        worker.kernels = kernels_for_head(partition->kernels, &worker.slice.head);
        differentiate_slice(&worker);
    }
    if (partition->kernels->leave)
        partition->kernels->leave();
    cattn_restore_float_mode(saved);
}

static bool has_slices(const Problem *problem) {
    return problem->sequences > 0 && !(is_empty(&problem->dq) && is_empty(&problem->dk));
}

size_t cattn_cpu_backward_bytes(const Problem *problem, const Kernels *kernels,
                                const cattn_where *where) {
    if (!has_slices(problem))
        return cattn_captured_sums_bytes(problem);
    Partition partition;
    cattn_plan_partition(&partition, problem, backward_kernels(kernels),
                         cattn_count_threads(where));
    return cattn_captured_sums_bytes(problem) + cattn_missing_summary_bytes(problem) +
           partition.threads * lay_out(&partition, NULL).bytes;
}

static void differentiate(const Problem *problem, const Kernels *kernels, const cattn_where *where,
                          CapturedSums *dcaptured) {
    if (!is_empty(&problem->dsinks))
        cattn_differentiate_sinks(problem, kernels, where);
    if (!has_slices(problem)) {
        cattn_clear_tensor(&problem->dbias);
        return;
    }
    Backward call = {.workspace = (char *)where->workspace + cattn_missing_summary_bytes(problem),
                     .dcaptured = dcaptured};
    if (has_cells(problem))
        cattn_prepare_summaries(problem, kernels, where, &call.summaries);
    cattn_plan_partition(&call.partition, problem, backward_kernels(kernels),
                         cattn_count_threads(where));
    call.scratch_bytes = lay_out(&call.partition, NULL).bytes;
    cattn_advise_huge_pages(&problem->dq);
    cattn_advise_huge_pages(&problem->dk);
    cattn_advise_huge_pages(&problem->dv);
    if (!is_empty(&problem->dbias))
        cattn_advise_huge_pages(&problem->dbias);
    cattn_start_partition(&call.partition);
    cattn_run_in_parallel(where, call.partition.threads, differentiate_slices, &call);
}

/* The sums for captured tensors come first in the workspace. */
void cattn_cpu_backward(const Problem *problem, const Kernels *kernels, const cattn_where *where) {
    if (!wants_dcaptured(problem)) {
        differentiate(problem, kernels, where, NULL);
        return;
    }
    CapturedSums dcaptured;
    size_t taken = cattn_captured_sums_bytes(problem);
    cattn_where rest = *where;
    rest.workspace = (char *)where->workspace + taken;
    rest.workspace_bytes -= taken;
    cattn_start_captured_sums(&dcaptured, problem->score_mod, where->workspace);
    differentiate(problem, kernels, &rest, &dcaptured);
    cattn_finish_captured_sums(&dcaptured);
}
