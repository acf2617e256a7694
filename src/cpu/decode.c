/* The loop nest of decoding. Start reading at attend_split.
 *
 * All the rows that read a KV head (its GQA group, for each query) are one tile, and keys and
 * values are read in place. The tiles of a bundle take each step together, so that memory is read
 * in the order of its addresses. */
#include "cpu/decode.h"

#include "cpu/modifiers.h"
#include "cpu/overflow.h"
#include "cpu/pool.h"
#include "cpu/results.h"
#include "cpu/split_kv.h"
#include "cpu/system.h"

#include <float.h>
#include <math.h>

enum { MOST_DECODED_ROWS = 16, MOST_BANDS = MOST_BUNDLE_HEADS * MOST_DECODED_ROWS / BAND_ROWS };

/* How far ahead each stream is prefetched. Half or twice as far is up to a tenth slower. */
enum { LEAD_BYTES = 2048 };

/* A core's prefetcher follows the bands' scores from one to the next, and on past the last. Without
 * a gap of so many bands, it would keep taking the next thread's scores out of that one's cache. */
enum { GAP_BANDS = 16 };

/* What the threads of a call share. */
typedef struct Decode {
    const Kernels *kernels;
    const Summaries *summaries;
    char *partials, *scratch;
    size_t partial_bytes, scratch_bytes;
    SplitKv split_kv;
    atomic_int finished[MOST_PARTIALS]; /* splits of a bundle, counted at its first partial */
} Decode;

/* A tile's state at the end of a split. */
typedef struct Partial {
    float row_max[MOST_DECODED_ROWS], row_sum[MOST_DECODED_ROWS], peaks[MOST_DECODED_ROWS];
    float output[];
} Partial;

/* What one thread has. */
typedef struct Worker {
    Decode *call;
    const Kernels *kernels;
    DecodeScratch scratch;
    Split split;
    Head head; /* whichever of the bundle it is working on */
    Scale scales[MOST_BUNDLE_HEADS];
    Band bands[MOST_BANDS]; /* [member][tile_bands] */
    int32_t tile_bands;
    Modifiers *modifiers; /* or NULL */
} Worker;

/* With more rows than this the tiled forward is faster. It pays for packing the keys, but it has
 * less to do for each score, and to start a tile. */
static int32_t most_decoded_rows(const Problem *problem) {
    if (problem->keys.tokens < 2 * SHORT_BLOCK_KEYS)
        return BAND_ROWS;
    return problem->dim < 64 ? 2 * BAND_ROWS : MOST_DECODED_ROWS;
}

int32_t cattn_most_decoded_queries(const Problem *problem, const Kernels *kernels) {
    if (is_empty(&problem->out))
        return 0;
    int32_t rows = min32(most_decoded_rows(problem), float_kernels(kernels)->tile_rows);
    int32_t queries = min32(rows / group_size(problem), problem->queries.tokens);
    bool has_any = is_ragged(&problem->queries) || problem->queries.tokens == queries;
    return has_any && !problem->invariant ? queries : 0;
}

/* ---- Reading --------------------------------------------------------------------------------- */

/* The products read these zeros in place of a row that no query sees. They span a whole bundle. */
static const float zeros[MOST_BUNDLE_SPAN / sizeof(float)];

/* Fills the first `slots` slots of the block of these keys. */
static void find_slots(const Split *split, const cattn_tensor *tensor, Range block, int64_t slots,
                       void *unseen, void *at[]) {
    int32_t spacing = slots_in(block) / STREAMS, length = (int32_t)slots / STREAMS;
    for (int32_t stream = 0; stream < STREAMS; stream++) {
        int32_t first = block.begin + stream * spacing;
        Rows rows;
        cattn_find_keys(&split->head, (Range){first, min32(first + length, block.end)}, tensor,
                        &rows);
        for (int32_t i = 0; i < length; i++)
            at[i * STREAMS + stream] = i < rows.count && rows.at[i] ? rows.at[i] : unseen;
    }
}

/* Memory is fastest with one token of each stream at a time. With more than two multiply-adds to a
 * byte, it gains more to keep the sums in registers for longer. */
static int64_t count_sweep_keys(const Split *split, const cattn_tensor *tensor) {
    int64_t rows = (int64_t)split->head.queries.length * group_size(split->head.problem);
    bool is_memory_bound =
        rows * CATTN_QUANT_BLOCK <= 2 * storage_bytes(tensor->dtype, CATTN_QUANT_BLOCK);
    return is_memory_bound ? STREAMS : MOST_SWEEP_KEYS;
}

/* After it, the block of `next_keys` is read in the tensor `next`. */
static void find_block(const Worker *worker, const cattn_tensor *tensor, Range keys,
                       const cattn_tensor *next, Range next_keys, Block *block) {
    const Split *split = &worker->split;
    int64_t token_bytes = storage_bytes(tensor->dtype, tensor->shape[DIM]) * split->heads;
    block->tensor = tensor;
    block->count = slots_in(keys);
    block->member_bytes = storage_bytes(tensor->dtype, tensor->stride[HEAD]);
    block->staged = must_stage(tensor, worker->kernels) ? worker->scratch.staged : NULL;
    block->sweep_keys = block->staged ? MOST_SWEEP_KEYS : count_sweep_keys(split, tensor);
    block->lead = min64(ROUND_UP(CEIL_DIV(LEAD_BYTES, token_bytes) * STREAMS, block->sweep_keys),
                        min64(block->count, MOST_LEAD));
    void *unseen = block->staged ? NULL : (void *)zeros;
    find_slots(split, tensor, keys, block->count, unseen, block->at);
    find_slots(split, next, next_keys, block->lead, unseen, block->at + block->count);
}

/* ---- A tile's start and end ------------------------------------------------------------------ */

static Panel output_of(const Worker *worker, const QueryTile *tile) {
    int32_t width = ROUND_UP(worker->head.problem->value_dim, worker->kernels->lanes);
    return (Panel){tile->output, width, width};
}

/* The rows' largest scores, without any headroom. Decoding has no other use for that array. */
static float *peaks_of(QueryTile *tile) {
    return tile->next_max;
}

static QueryTile *enter_member(Worker *worker, int32_t member) {
    worker->head.kv_head = worker->split.head.kv_head + member;
    return worker->scratch.tiles + member;
}

static void start_tile(Worker *worker, int32_t member) {
    const Head *head = &worker->head;
    const Kernels *kernels = worker->kernels;
    QueryTile *tile = enter_member(worker, member);
    cattn_place_tile(head, kernels, 0, tile);
    worker->scales[member] = cattn_scale_of(head);
    if (worker->modifiers)
        cattn_load_modifiers(worker->modifiers, tile);
    int64_t width = ROUND_UP(head->problem->dim, kernels->lanes);
    int64_t value_width = output_of(worker, tile).width;

    Rows rows;
    cattn_find_queries(head, tile, &head->problem->q, &rows);
    worker->tile_bands = CEIL_DIV(tile->rows, BAND_ROWS);
    for (int32_t i = 0; i < worker->tile_bands; i++) {
        int64_t index = member * worker->tile_bands + i, rows_before = index * BAND_ROWS;
        Band *band = worker->bands + index;
        *band = (Band){.tile = tile,
                       .first_row = i * BAND_ROWS,
                       .rows = min32(tile->rows - i * BAND_ROWS, BAND_ROWS),
                       .member = member,
                       .queries = worker->scratch.queries + rows_before * width,
                       .sums = worker->scratch.sums + rows_before * value_width,
                       .scores =
                           worker->scratch.scores + rows_before * decode_block_keys(head->problem)};
        kernels->start_band(band, &rows, worker->scales[member].in_queries, value_width);
    }
}

static void store_results(const Worker *worker, QueryTile *tile, Scale scale) {
    const Head *head = &worker->head;
    Panel output = output_of(worker, tile);
    cattn_store_row_max(head, scale, tile, peaks_of(tile));
    cattn_finish_rows(head, scale, tile);
    for (int32_t i = 0; i < tile->rows; i++) {
        float *row = output.words + i * output.stride;
        float ratio = cattn_output_factor(head) / tile->row_sum[i];
        if (tile->row_sum[i] == 0) /* the row may hold NaN from a hidden value */
            memset(row, 0, sizeof(float) * output.width);
        else
            for (int32_t column = 0; column < output.width; column++)
                row[column] *= ratio;
    }
    Rows rows;
    cattn_find_queries(head, tile, &head->problem->out, &rows);
    worker->kernels->store_panel(&rows, &output, 1);
    if (cattn_find_out_remainders(head, tile, &rows))
        worker->kernels->store_remainders(&rows, &output, head->problem->out.dtype);
}

static Partial *partial_at(const Decode *call, int32_t index) {
    return (Partial *)(call->partials + index * call->partial_bytes);
}

static void save_partial(const Worker *worker, QueryTile *tile, Partial *partial) {
    memcpy(partial->peaks, peaks_of(tile), sizeof(float) * tile->rows);
    memcpy(partial->row_max, tile->row_max, sizeof(float) * tile->rows);
    memcpy(partial->row_sum, tile->row_sum, sizeof(float) * tile->rows);
    memcpy(partial->output, tile->output,
           sizeof(float) * tile->rows * output_of(worker, tile).width);
}

/* Gives a tile's row the state that one pass over all the splits would have left, with weights that
 * are taken against `row_max`. */
static void combine_row(const Worker *worker, QueryTile *tile, int32_t i, float row_max,
                        Scale scale, Range partials) {
    int32_t width = output_of(worker, tile).width;
    float *output = tile->output + i * width;
    tile->row_max[i] = row_max;
    tile->row_sum[i] = 0;
    memset(output, 0, sizeof(float) * width);
    for (int32_t index = partials.begin; index < partials.end; index++) {
        const Partial *partial = partial_at(worker->call, index);
        float weight = expf((partial->row_max[i] - row_max) * (float)scale.in_softmax);
        tile->row_sum[i] += weight * partial->row_sum[i];
        for (int32_t column = 0; column < width; column++)
            output[column] += weight * partial->output[i * width + column];
    }
}

static void combine_partials(const Worker *worker, QueryTile *tile, Scale scale, Range partials) {
    int32_t width = output_of(worker, tile).width, lanes = worker->kernels->lanes;
    for (int32_t i = 0; i < tile->rows; i++) {
        float row_max = -FLT_MAX;
        for (int32_t index = partials.begin; index < partials.end; index++) {
            const Partial *partial = partial_at(worker->call, index);
            row_max = fmaxf(row_max, partial->row_max[i]);
            peaks_of(tile)[i] = fmaxf(peaks_of(tile)[i], partial->peaks[i]);
        }
        combine_row(worker, tile, i, row_max, scale, partials);
        if (!worker->kernels->has_finite_sum(tile->output + i * width, width / lanes, lanes))
            combine_row(worker, tile, i, row_max + cattn_headroom(&worker->head, scale), scale,
                        partials);
    }
}

/* The scale that is left to the softmax of a bundle's head. The modifiers take the rest. */
static Scale softmax_scale(const Worker *worker, int64_t member) {
    Scale scale = worker->scales[member];
    if (worker->modifiers)
        cattn_move_scale_to_modifiers(worker->modifiers, &scale);
    return scale;
}

/* Of a sequence's splits, whichever is finished last combines them all, in the order of their keys.
 */
static void finish_split(Worker *worker) {
    const Split *split = &worker->split;
    QueryTile *tiles = worker->scratch.tiles;
    if (split->count > 1) {
        for (int32_t member = 0; member < split->heads; member++)
            save_partial(worker, tiles + member,
                         partial_at(worker->call, partial_of(split, member, split->index)));
        if (++worker->call->finished[partial_of(split, 0, 0)] < split->count)
            return;
    }
    for (int32_t member = 0; member < split->heads; member++) {
        enter_member(worker, member);
        Scale scale = softmax_scale(worker, member);
        if (split->count > 1)
            combine_partials(
                worker, tiles + member, scale,
                (Range){partial_of(split, member, 0), partial_of(split, member, split->count)});
        store_results(worker, tiles + member, scale);
    }
}

/* ---- The modifiers --------------------------------------------------------------------------- */

/* Sets the keys of the block that a mask leaves to the tile. False if that is nothing. */
static bool find_step(Worker *worker, const QueryTile *tile, Range block, Step *step) {
    Modifiers *modifiers = worker->modifiers;
    step->block = block;
    step->first_key = block.begin;
    for (int32_t v = 0; v < tile->vectors; v++)
        step->keys[v] = block.end - block.begin;
    return !modifiers || (cattn_enter_block(modifiers, tile, tile, block) &&
                          cattn_narrow_step(modifiers, tile, step));
}

/* Copies the scores of a tile's bands to the step, where the modifiers work on them, or back. */
static void exchange_scores(const Worker *worker, const Band bands[], const Step *step,
                            bool to_step) {
    int32_t slots = slots_in(step->block);
    int32_t slot = slot_of(step->first_key - step->block.begin, slots);
    for (int64_t key = 0; key < step->keys[0]; key++) {
        for (const Band *band = bands; band < bands + worker->tile_bands; band++) {
            float *in_step = step->scores + key * worker->kernels->tile_rows + band->first_row;
            float *in_band = band->scores + (int64_t)slot * BAND_ROWS;
            memcpy(to_step ? in_step : in_band, to_step ? in_band : in_step,
                   BAND_ROWS * sizeof(float));
        }
        slot += slot + STREAMS < slots ? STREAMS : STREAMS + 1 - slots; /* into the next stream */
    }
}

static void modify_bands(const Worker *worker, const Band bands[], const Step *step) {
    Modifiers *modifiers = worker->modifiers;
    cattn_prepare_changes(modifiers, bands->tile, step);
    if (!cattn_only_scales(modifiers, bands->tile, step)) {
        exchange_scores(worker, bands, step, true);
        cattn_modify_scores(modifiers, bands->tile, step);
        exchange_scores(worker, bands, step, false);
        return;
    }
    float scale = modifiers->changes.scale;
    int32_t count = scale == 1 ? 0 : slots_in(step->block) * BAND_ROWS;
    for (const Band *band = bands; band < bands + worker->tile_bands; band++)
        for (int32_t i = 0; i < count; i++)
            band->scores[i] *= scale;
}

/* ---- The loops ------------------------------------------------------------------------------- */

/* A cache's scales for blocks of keys go into the scores, and those for values into the weights. */
static void apply_block_scales(const Worker *worker, const Band bands[], Range block,
                               const cattn_tensor *scales) {
    if (!has_block_scales(&worker->head, scales))
        return;
    float found[LONG_BLOCK_KEYS];
    int32_t slots = slots_in(block), spacing = slots / STREAMS;
    for (int32_t i = 0; i < slots; i += MAX_ROWS)
        cattn_find_block_scales(&worker->head,
                                (Range){block.begin + i, block.begin + min32(i + MAX_ROWS, slots)},
                                scales, found + i);
    for (const Band *band = bands; band < bands + worker->tile_bands; band++)
        for (int64_t slot = 0; slot < slots; slot++)
            for (int32_t r = 0; r < BAND_ROWS; r++)
                band->scores[slot * BAND_ROWS + r] *=
                    found[slot % STREAMS * spacing + slot / STREAMS];
}

/* Turns the scores of one tile's bands into weights. */
static void weigh_tile(Worker *worker, const Band bands[], Range block) {
    const Kernels *kernels = worker->kernels;
    Modifiers *modifiers = worker->modifiers;
    QueryTile *tile = enter_member(worker, (int32_t)bands->member);
    Scale scale = softmax_scale(worker, bands->member);
    Step step = {.scores = worker->scratch.step_scores};
    find_step(worker, tile, block, &step);
    apply_block_scales(worker, bands, block, &worker->head.problem->k_scale);
    if (modifiers)
        modify_bands(worker, bands, &step);
    for (int32_t i = 0; i < worker->tile_bands; i++)
        kernels->softmax_in_place(bands + i, block, keys_of_step(&worker->head, tile, &step),
                                  (float)(scale.in_softmax * LOG2_E));
    if (modifiers && modifiers->changes.threshold) {
        exchange_scores(worker, bands, &step, true);
        kernels->drop(tile, &step, &modifiers->changes);
        exchange_scores(worker, bands, &step, false);
    }
    apply_block_scales(worker, bands, block, &worker->head.problem->v_scale);
}

static void attend_block(Worker *worker, Range block) {
    const Split *split = &worker->split;
    Band bands[MOST_BANDS];
    int32_t count = 0;
    for (int32_t member = 0; member < split->heads; member++)
        if (find_step(worker, enter_member(worker, member), block, &(Step){0}))
            for (int32_t i = 0; i < worker->tile_bands; i++)
                bands[count++] = worker->bands[member * worker->tile_bands + i];
    if (count == 0)
        return;

    const cattn_tensor *k = &split->head.problem->k, *v = &split->head.problem->v;
    Block keys, values;
    find_block(worker, k, block, v, block, &keys);
    find_block(
        worker, v, block, k,
        (Range){block.end, max32(min32(2 * block.end - block.begin, split->keys.end), block.end)},
        &values);
    worker->kernels->score_in_place(bands, count, &keys);
    for (int32_t first = 0; first < count; first += worker->tile_bands)
        weigh_tile(worker, bands + first, block);
    worker->kernels->accumulate_in_place(bands, count, &values);
}

static void attend_keys(Worker *worker) {
    const Split *split = &worker->split;
    Range keys = whole_steps(worker->kernels, split->keys.begin, split->keys.end);
    int32_t size = decode_block_keys(split->head.problem);
    if (split->keys.begin < split->keys.end)
        for (int32_t key = keys.begin; key < keys.end; key += size)
            attend_block(worker, (Range){key, min32(key + size, keys.end)});
}

static bool may_have_overflowed(const Worker *worker) {
    int32_t lanes = worker->kernels->lanes;
    const QueryTile *tiles = worker->scratch.tiles;
    int64_t vectors = (int64_t)tiles->rows * CEIL_DIV(worker->head.problem->value_dim, lanes);
    for (int32_t member = 0; member < worker->split.heads; member++)
        if (!worker->kernels->has_finite_sum(tiles[member].output, vectors, lanes))
            return true;
    return false;
}

static void restart_tile(Worker *worker, int32_t member) {
    QueryTile *tile = enter_member(worker, member);
    int32_t width = output_of(worker, tile).width;
    cattn_restart_overflowed_rows(&worker->head, softmax_scale(worker, member), tile, width, 1);
    memset(tile->output, 0, sizeof(float) * tile->rows * width);
}

static void attend_split(Worker *worker) {
    const Split *split = &worker->split;
    worker->head = split->head;
    for (int32_t member = 0; member < split->heads; member++)
        start_tile(worker, member);
    attend_keys(worker);
    for (QueryTile *tile = worker->scratch.tiles; tile < worker->scratch.tiles + split->heads;
         tile++)
        memcpy(peaks_of(tile), tile->row_max, sizeof(float) * tile->rows);
    if (can_overflow(split->head.problem) && may_have_overflowed(worker)) {
        for (int32_t member = 0; member < split->heads; member++)
            restart_tile(worker, member);
        attend_keys(worker);
    }
    finish_split(worker);
}

static DecodeScratch lay_out(const Problem *problem, const Kernels *kernels, void *memory) {
    int32_t rows = cattn_most_decoded_queries(problem, kernels) * group_size(problem);
    return cattn_lay_out_decode(problem, kernels, cattn_most_bundle_heads(problem), rows, memory);
}

static void attend_splits(void *argument, int32_t thread) {
    Decode *call = argument;
    const Problem *problem = call->split_kv.problem;
    const Kernels *kernels = call->kernels;
    FloatMode saved = cattn_enter_float_mode();
    Worker worker = {.call = call,
                     .kernels = kernels,
                     .scratch =
                         lay_out(problem, kernels, call->scratch + thread * call->scratch_bytes)};
    Modifiers modifiers;
    if (changes_scores(problem)) {
        modifiers = (Modifiers){.kernels = kernels,
                                .head = &worker.head,
                                .summaries = call->summaries,
                                .scratch = worker.scratch.modifiers};
        cattn_start_modifiers(&modifiers, problem);
        worker.modifiers = &modifiers;
    }
    while (cattn_claim_split(&call->split_kv, &worker.split))
        attend_split(&worker);
    cattn_restore_float_mode(saved);
}

/* ---- A call ---------------------------------------------------------------------------------- */

/* Sets the sizes and the most threads, and returns the bytes of all the partials. */
static size_t measure(Decode *call, const Problem *problem, const Kernels *kernels,
                      int32_t threads) {
    kernels = call->kernels = float_kernels(kernels);
    int32_t queries = cattn_most_decoded_queries(problem, kernels);
    size_t floats =
        (size_t)queries * group_size(problem) * ROUND_UP(problem->value_dim, LINE_WORDS);
    call->partial_bytes = sizeof(Partial) + floats * sizeof(float);
    call->scratch_bytes = lay_out(problem, kernels, NULL).bytes;
    call->split_kv.problem = problem;
    call->split_kv.most_queries = queries;
    call->split_kv.threads = cattn_most_decoding_threads(problem, queries, threads);
    if (call->split_kv.threads > 1)
        call->scratch_bytes += sizeof(float[GAP_BANDS][BAND_ROWS]) * decode_block_keys(problem);
    return cattn_most_partials(problem) * call->partial_bytes;
}

size_t cattn_decode_bytes(const Problem *problem, const Kernels *kernels,
                          const cattn_where *where) {
    Decode call;
    size_t partials = measure(&call, problem, kernels, cattn_count_threads(where));
    return partials + call.split_kv.threads * call.scratch_bytes;
}

void cattn_decode(const Problem *problem, const Kernels *kernels, const Summaries *summaries,
                  const cattn_where *where) {
    Decode call = {.summaries = summaries, .partials = where->workspace};
    size_t partials = measure(&call, problem, kernels, cattn_count_threads(where));
    call.scratch = call.partials + partials;
    call.split_kv.threads = (int32_t)min64(
        call.split_kv.threads, (int64_t)((where->workspace_bytes - partials) / call.scratch_bytes));
    cattn_plan_splits(&call.split_kv);
    cattn_run_in_parallel(where, call.split_kv.threads, attend_splits, &call);
}
